"""What harvesting a late epoch costs, over what an early one does."""

import statistics
import tempfile
import time
import warnings
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from experiments.speed.timing import Record, ratio, spread
from logifold import Chart, Harvest, Society

CLASSES, FEATURES, ROWS, EARLY = 10, 32, 1000, 5
#: By name: `keep`, and whether there is a logger.
CASES = {"all": (None, False), "keep=3": (3, False), "keep=400": (400, False), "logger": (None, True)}


class _Rows(TensorDataset):
    """Gives a batch at once, so that the run is not spent on loading."""

    def __getitems__(self, rows: list[int]) -> tuple[torch.Tensor, ...]:
        return self[torch.tensor(rows)]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--epoch", type=int, default=500, help="the late epoch")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))


def measure(settings: Namespace) -> Record:
    figures: Record = {"epochs": [EARLY, settings.epoch], "rows": ROWS, "classes": CLASSES}
    for case in settings.cases:
        rounds = [_run(settings.epoch + 23, *CASES[case]) for _ in range(settings.rounds)]
        # Means, and a wide late window, so that work which is done only now and then counts too.
        early, late = (
            [1000 * statistics.mean(seconds[epoch] for epoch in epochs) for seconds in rounds]
            for epochs in (range(EARLY - 2, EARLY + 3), range(settings.epoch - 22, settings.epoch + 22))
        )
        figures[case] = {"early_ms": spread(early), "late_ms": spread(late), "ratio": ratio(late, early)}
    return figures


def _run(epochs: int, keep: int | None, logged: bool) -> dict[int, float]:
    """The CPU seconds in `Harvest`'s validation hooks, by epoch."""
    torch.manual_seed(0)
    labels = torch.randint(CLASSES, (ROWS + 256,))
    inputs = torch.randn(len(labels), FEATURES) + 2 * torch.eye(FEATURES)[labels]
    train, val = (_Rows(inputs[rows], labels[rows]) for rows in (slice(ROWS, None), slice(ROWS)))
    network = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, CLASSES))
    seconds: dict[int, float] = defaultdict(float)

    def timed(hook: Callable[..., None], trainer: Trainer, *arguments: Any) -> None:
        start = time.process_time()
        hook(trainer, *arguments)
        seconds[trainer.current_epoch] += time.process_time() - start

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        harvest = Harvest(Society(f"{folder}/society", range(CLASSES)), keep=keep, average=False, heads=False)
        for name in ("on_validation_batch_end", "on_validation_epoch_end"):
            setattr(harvest, name, partial(timed, getattr(harvest, name)))
        Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            callbacks=[harvest],
            logger=logged and CSVLogger(folder),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(
            Chart(network, list(range(CLASSES))),
            DataLoader(train, 500, collate_fn=tuple),
            DataLoader(val, 500, collate_fn=tuple),
        )
    return seconds
