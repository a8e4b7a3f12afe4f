"""A user's own project, and short ways to run the commands."""

import csv
from pathlib import Path

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from logifold.cli import main
from logifold.data.load import load_data
from logifold.data.settings import DataSettings
from tests.helpers import CLASSES, network


class Project(L.LightningModule):
    def __init__(self, settings=None, seed=0):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.model = network(seed=seed)

    def forward(self, inputs):
        return self.model(inputs)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.03)


def reader():
    """A network that tells `pictures` apart: class k is brighter in channel k."""
    net = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3, bias=False))
    net[2].weight.data = 30 * torch.eye(3)
    return net


def first_three():
    """A network that tells `blobs` apart."""
    net = nn.Linear(6, 3, bias=False)
    net.weight.data = torch.eye(3, 6)
    return net


def inverted_reader():
    """The same, for images that went through its own preprocessing."""
    net = reader()
    net[2].weight.data *= -1
    return net, lambda images: 1 - images


def pictures(rows, seed):
    """uint8 (rows, 8, 8, 3) images, and their labels."""
    labels = np.arange(rows) % 3
    noise = np.random.default_rng(seed).integers(0, 150, (rows, 8, 8, 3))
    return (noise + 40 * np.eye(3)[labels][:, None, None]).astype(np.uint8), labels


def save_pictures(path="pictures.npz"):
    splits = {"train": pictures(12, 0), "val": pictures(60, 1), "test": pictures(12, 2)}
    arrays = {f"{axis}_{split}": pair["xy".index(axis)] for split, pair in splits.items() for axis in "xy"}
    np.savez(path, classes=CLASSES, **arrays)
    return DataLoader(load_data(DataSettings(name=str(path))).val, 32)


def stored(society, name):
    return society._store.logits(society.members[name])


def run(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def refused(capsys, *arguments):
    """The one line with which the command refuses."""
    capsys.readouterr()
    assert main([str(argument) for argument in arguments]) == 2
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
    return line


def predictions(folder="results"):
    with Path(folder, "predictions.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))
