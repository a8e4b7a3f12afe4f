"""Eight ordinary Lightning projects. Nothing here knows of logifold."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from experiments import datasets

EPOCHS = 20


def cnn(channels: int, norm: bool) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in ((channels, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.MaxPool2d(2)]
        layers += [nn.BatchNorm2d(after) if norm else nn.Identity(), nn.ReLU()]
    head = nn.Linear(64 * (16 if channels == 3 else 9), 10)
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.2), head).to(memory_format=torch.channels_last)


def pretrained() -> nn.Module:
    """The first two stages of an ImageNet ResNet-18, which one core can fine-tune."""
    import timm

    net: Any = timm.create_model("resnet18.a1_in1k", pretrained=True)
    body = nn.Sequential(net.conv1, net.bn1, net.act1, net.maxpool, net.layer1, net.layer2)
    head = nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(512, 10))
    return nn.Sequential(body, head).to(memory_format=torch.channels_last)


def mlp(features: int, classes: int) -> nn.Module:
    hidden = [nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(128, classes))


class BagOfWords(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(datasets.WORDS, 32, padding_idx=0)
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(32, len(datasets.TOPICS)))
        self.words.weight.detach().mul_(0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.words(tokens).sum(1) / (tokens > 0).sum(1, keepdim=True).clamp(min=1))


@dataclass(frozen=True)
class Project:
    """``rows`` are for training, validation and testing. ``noise`` spoils the labels of the first two."""

    data: str
    network: Callable[[], nn.Module]
    rate: float
    annealed: bool
    rows: tuple[int, int, int] = (6000, 2000, 5000)
    noise: float = 0.0
    augment: bool = False

    @property
    def has_images(self) -> bool:
        return self.data.endswith(".npz")

    def splits(self, images: Path, tables: Path, seed: int) -> list["Rows"]:
        if self.has_images:
            inputs, labels = datasets.images(images / self.data)
        else:
            inputs, labels = (
                datasets.fortunes() if self.data == "fortunes" else datasets.table(self.data, tables)[:2]
            )
        draw = torch.Generator().manual_seed(seed)
        order = torch.randperm(len(labels), generator=draw)[: sum(self.rows)]
        inputs, labels = inputs[order], labels[order]
        inputs = (inputs / 255 - 0.45) / 0.25 if self.has_images else inputs
        spoilt = torch.rand(len(labels), generator=draw) < self.noise
        spoilt[-self.rows[2] :] = False
        labels = labels.where(~spoilt, torch.randint(int(labels.max()) + 1, labels.shape, generator=draw))
        return list(map(Rows, inputs.split(self.rows), labels.split(self.rows)))


#: The defaults were chosen on the first four, and never on the others.
PROJECTS = {
    "fashion": Project("fashion_mnist.npz", lambda: cnn(1, True), 1e-3, False, augment=True),
    "cifar_plain": Project("cifar10.npz", lambda: cnn(3, False), 3e-3, True, augment=True),
    "mnist_noisy": Project("mnist.npz", lambda: cnn(1, True), 1e-3, False, noise=0.2),
    "table": Project("Satellite", lambda: mlp(36, 6), 3e-3, True, (3000, 1200, 2200)),
    "cifar": Project("cifar10.npz", lambda: cnn(3, True), 1e-3, False, augment=True),
    "fashion_noisy": Project("fashion_mnist.npz", lambda: cnn(1, False), 2e-3, False, noise=0.2),
    "pretrained": Project("cifar10.npz", pretrained, 1e-3, True, (3000, 1500, 4000), augment=True),
    "text": Project("fortunes", BagOfWords, 3e-3, False, (3000, 1000, 1400)),
}
TUNED_ON = tuple(PROJECTS)[:4]


class Rows(Dataset[Any]):
    def __init__(self, inputs: Tensor, labels: Tensor) -> None:
        self.inputs, self.labels = inputs, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        return self.inputs[row], self.labels[row]


def loader(rows: Any, shuffle: bool = False) -> DataLoader[Any]:
    return DataLoader(rows, 64 if shuffle else 128, shuffle=shuffle)


class Model(L.LightningModule):
    def __init__(self, project: Project, epochs: int = EPOCHS) -> None:
        super().__init__()
        self.net, self.rate, self.epochs = project.network(), project.rate, epochs
        self.annealed, self.augment = project.annealed, project.augment

    def forward(self, inputs: Tensor) -> Tensor:
        return self.net(inputs)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs, labels = batch
        if self.augment:
            inputs = inputs.where(torch.rand(len(inputs), 1, 1, 1) < 0.5, inputs.flip(-1))
            (down, across), side = torch.randint(5, (2,)).tolist(), inputs.shape[-1]
            inputs = nn.functional.pad(inputs, (2, 2, 2, 2), "replicate")
            inputs = inputs[..., down : down + side, across : across + side]
        return nn.functional.cross_entropy(self(inputs), labels)

    def validation_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        logits = self(batch[0])
        self.log("val_accuracy", (logits.argmax(1) == batch[1]).float().mean())
        return {"logits": logits}

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.rate)
        if not self.annealed:
            return optimizer
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.epochs)]


def trainer(*callbacks: Any, epochs: int = EPOCHS) -> L.Trainer:
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    return L.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=list(callbacks), **quiet)  # type: ignore[arg-type]
