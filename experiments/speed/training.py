"""What Harvest adds to an epoch of a config, and its training against a plain fp32 Lightning loop."""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from experiments.speed.timing import Record, ratio, spread
from logifold import Chart, Harvest, Society
from logifold.cli.config import RunSettings
from logifold.cli.profiles import read_run
from logifold.cli.trainers import make_trainer
from logifold.data.images import ImageData
from logifold.data.load import load_data
from logifold.models import build_network
from logifold.training.recipe import Recipe, best_precision, configure

QUIET = {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "enable_progress_bar": False}
ROUNDS, WARM_UP = 7, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", default="cifar10")
    parser.add_argument("--steps", type=int, default=10, help="timed training steps in a round")


def measure(settings: argparse.Namespace) -> Record:
    config = read_run(RunSettings, settings.config, [])
    data = load_data(config.data)
    record: Record = {"config": settings.config, "precision": best_precision("cpu")}
    networks = {"config": config.network, "resnet_20": {"name": "resnet_v1"}}
    for name, network in networks.items():
        network = {**network, "outputs": len(data.classes), "shape": data.shape}
        recipe = config.recipe if name == "config" else Recipe(optimizer="adam")
        rounds = [_step_seconds(network, recipe, data, settings.steps) for _ in range(ROUNDS)]
        record[f"plain_over_ours_{name}"] = ratio(*zip(*rounds, strict=True))
        if name == "config":
            record |= _harvest(Chart(build_network(network), data.classes, recipe=recipe), data)
    return record


def _harvest(chart: Chart, data: ImageData) -> Record:
    """Time the callback's own hooks inside one epoch: two epochs differ by more than the callback takes."""
    # By the clock, which includes waiting for the disk, and in CPU seconds, which exclude other programs.
    inside: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))

    def now() -> np.ndarray:
        return np.array([time.perf_counter(), time.process_time()])

    def timed(harvest: Harvest, hook: Any) -> Any:
        def call(*arguments: Any, **options: Any) -> None:
            start = now()
            hook(*arguments, **options)
            inside[harvest.options.name] += now() - start

        return call

    with tempfile.TemporaryDirectory() as folder:
        societies = [Society(Path(folder, str(number)), data.classes) for number in range(ROUNDS)]
        harvests = [Harvest(society, average=False, heads=False) for society in societies]
        for harvest in harvests:
            for name in (name for name in vars(Harvest) if name.startswith("on_")):
                setattr(harvest, name, timed(harvest, getattr(harvest, name)))
        trainer, start = make_trainer(QUIET, callbacks=harvests), now()
        trainer.fit(chart, datamodule=data)
        epoch = now() - start - sum(inside.values())
    clock, cpu = (100 * np.stack(list(inside.values())) / epoch).T.tolist()
    percents = {"harvest_percent_clock": spread(clock), "harvest_percent_cpu": spread(cpu)}
    return {"epoch_cpu_seconds": round(epoch[1], 1), **percents}


class _Stopwatch(Callback):
    """The CPU seconds from the end of the warm-up to the end of the last step, loading included."""

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == WARM_UP:
            self.start = time.process_time()
        self.stop = time.process_time()


class _Plain(LightningModule):
    def __init__(self, net: nn.Module, recipe: Recipe) -> None:
        super().__init__()
        self.net, self.recipe = net.to(memory_format=torch.contiguous_format), recipe

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        if self.recipe.optimizer == "adam":
            return torch.optim.Adam(self.parameters(), self.recipe.lr)
        return configure(self.recipe, self.net, None)


class _OneByOne(Dataset[Any]):
    """Images as torchvision's own data sets serve them."""

    def __init__(self, data: ImageData) -> None:
        from torchvision import transforms

        self.pixels, self.labels = data.train.images.permute(0, 2, 3, 1).numpy(), data.train.labels.tolist()
        steps = [transforms.ToPILImage(), transforms.RandomCrop(data.shape[1:], data.shift)]
        self.transform = transforms.Compose(
            [*steps, transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> Any:
        return self.transform(self.pixels[row]), self.labels[row]


def _step_seconds(
    network: dict[str, Any], recipe: Recipe, data: ImageData, steps: int
) -> tuple[float, float]:
    """The same steps by the plain loop, and by ours."""
    plain, ours = _Stopwatch(), _Stopwatch()
    limits = QUIET | {"max_steps": WARM_UP + steps, "limit_val_batches": 0}
    loader = DataLoader(_OneByOne(data), data.batch_size, shuffle=True)
    make_trainer(limits, precision="32-true", callbacks=[plain]).fit(
        _Plain(build_network(network), recipe), loader
    )
    chart = Chart(build_network(network), data.classes, recipe=recipe)
    make_trainer(limits, callbacks=[ours]).fit(chart, datamodule=data)
    return plain.stop - plain.start, ours.stop - ours.start
