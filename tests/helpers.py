"""Small data, networks and runs that many tests share."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from logifold import Chart, Harvest, Society
from logifold.training.recipe import Recipe

ROOT = Path(__file__).resolve().parents[1]
CLASSES = ["cat", "dog", "fox"]


#: For tests of what happens to epochs, where means and heads would only add time.
only_epochs = partial(Harvest, average=False, heads=False)


def blobs(rows, seed, n_classes=3):
    """Overlapping clusters in six dimensions, which a linear chart gets about 85% right."""
    generator = torch.Generator().manual_seed(seed)
    labels = (torch.arange(rows) % n_classes)[torch.randperm(rows, generator=generator)]
    return TensorDataset(torch.randn(rows, 6, generator=generator) + 2 * torch.eye(6)[labels], labels)


def loader(rows, seed, **options):
    return DataLoader(blobs(rows, seed), **{"batch_size": 16, **options})


def network(outputs=3, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, outputs))


def trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    checkpointing = any(isinstance(callback, L.pytorch.callbacks.Checkpoint) for callback in callbacks)
    defaults = {"accelerator": "cpu", "devices": 1, "max_epochs": 3, "enable_checkpointing": checkpointing}
    return L.Trainer(callbacks=list(callbacks), **{**quiet, **defaults, **options})


def chart(targets=None, seed=0):
    return Chart(network(len(targets or CLASSES), seed), CLASSES, targets, recipe=Recipe(lr=0.03))


def trained_society(path):
    """Nine members of a complete, a coarse and a partial run, and the `build` that runs them."""
    society, build = Society(path, CLASSES), {}
    for name, targets in (("general", None), ("coarse", ["cat", ["dog", "fox"]]), ("pair", ["fox", "dog"])):
        module = chart(targets)
        trainer(only_epochs(society, name)).fit(module, loader(192, 0, shuffle=True), loader(121, 1))
        build[name] = module.net
    return society, build


def python(*arguments, cwd=None, timeout=600, check=True):
    """Run Python in a process of its own, as DDP needs, with the tests importable."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout)
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done
