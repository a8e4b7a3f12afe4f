"""Fine-tune a pretrained image model with `Harvest`, and say what the vote has gained.

DATA is cifar10, cifar100, fashion_mnist, mnist, digits, a .npz file or a folder of images. It needs
logifold[timm], and downloads the model. The defaults take a few minutes on a CPU."""

from dataclasses import dataclass
from typing import Any

from logifold.cli.settings import read_settings
from logifold.errors import LogifoldError
from logifold.setting import setting

ARGUMENTS = ("DATA",)


@dataclass
class Settings:
    model: str = setting("resnet18.a1_in1k", "A pretrained model of timm's.")
    size: int = setting(64, "The side in pixels at which it sees the images.")
    rows: int = setting(3000, "The most training rows.")
    val_rows: int = setting(2000, "The most validation rows.")
    epochs: int = 4
    lr: float = setting(1e-3, "The highest learning rate.")
    root: str = setting("data", "Where DATA.npz is looked for, and where torchvision downloads to.")
    out: str = setting("runs/finetune", "The society's folder.")
    seed: int = 0
    trainer: dict[str, Any] = setting(
        {"accelerator": "auto", "devices": 1}, "Arguments of Lightning's Trainer."
    )

    def __post_init__(self) -> None:
        for key in ("rows", "val_rows", "epochs"):
            if getattr(self, key) < 1:
                raise LogifoldError(f"`{key}` must be 1 or more, not {getattr(self, key)}.")


def main(name: str, overrides: list[str]) -> None:
    settings = read_settings(Settings, overrides)

    from lightning import seed_everything
    from torch import nn

    from logifold import Chart, Harvest
    from logifold.cli.trainers import make_trainer
    from logifold.data.load import load_data
    from logifold.data.settings import DataSettings
    from logifold.models.pretrained import library_network
    from logifold.report.gain import measure_gain
    from logifold.training.recipe import Recipe

    recipe = Recipe(lr=settings.lr)
    seed_everything(settings.seed, verbose=False)
    sizes = {"max_train": settings.rows, "max_val": settings.val_rows, "max_test": 1}
    data = load_data(DataSettings(name, settings.root, batch_size=32, seed=settings.seed, **sizes))  # type: ignore[arg-type]
    network, transform = library_network(f"timm:{settings.model}", settings.size, True, len(data.classes))
    steps = transform.transforms  # type: ignore[attr-defined]
    chart = Chart(nn.Sequential(*steps, network.train()), data.classes, recipe=recipe)

    harvest = Harvest(settings.out, "finetune", classes=data.classes)
    trainer = make_trainer(settings.trainer, max_epochs=settings.epochs, callbacks=[harvest])
    trainer.fit(chart, datamodule=data)
    if trainer.is_global_zero:
        print(f"The society is in {settings.out}.")
        gain = measure_gain(harvest.society, harvest.run_id)
        print(f"{harvest.options.who}: {gain or 'there are too few validation rows to measure a gain.'}")
