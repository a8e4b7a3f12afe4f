"""A small trained society, and ways to look at its members."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from logifold import Chart, Society
from logifold.evolution import Training
from logifold.members.runner import Runner
from logifold.training.recipe import Recipe
from tests.helpers import blobs, only_epochs, trainer

CLASSES = ["cat", "dog", "fox", "owl"]
QUIET = {"accelerator": "cpu", "enable_progress_bar": False}


def network(outputs=4):
    # The first layer is large enough for a society to store it once for all who share it.
    return nn.Sequential(nn.Linear(6, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Linear(48, outputs))


def rows(count, seed, n_classes=4):
    return blobs(count, seed, n_classes)


def loaders(val=None):
    return DataLoader(rows(512, 0), 64, shuffle=True), DataLoader(val or rows(601, 1), 256)


def found(path, val=None, epochs=2):
    """A society of one briefly trained run, ``base``."""
    torch.manual_seed(0)
    society, chart = Society(path, CLASSES), Chart(network(), CLASSES, recipe=Recipe(lr=0.004))
    trainer(only_epochs(society, "base"), max_epochs=epochs).fit(chart, *loaders(val))
    return society


def training(val=None, **options):
    options = {"build": {"base": network}, "trainer": QUIET, "epochs": 2, **options}
    return Training(*loaders(val), **options)


def weights(society, member):
    return society._store.tensors.get(member.weights)


def stored(society, member):
    return society._store.logits(member)


def rerun(society, member, build=None, inputs=None):
    """The member's validation logits from its stored weights, as a new process would get them."""
    inputs = rows(601, 1).tensors[0] if inputs is None else inputs
    return Runner(Society(society.path), build or {"base": network}).logits(member, [inputs])


def with_other_calibration_rows(society):
    """The validation set with noise and wrong labels in place of the calibration rows."""
    marked, (inputs, labels) = society.evidence().calibration, rows(601, 1).tensors
    noise = 3 * torch.randn(inputs.shape, generator=torch.Generator().manual_seed(5))
    return TensorDataset(torch.where(marked[:, None], noise, inputs), torch.where(marked, 0, labels))
