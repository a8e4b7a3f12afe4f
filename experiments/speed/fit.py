"""What harvesting adds to a fit: peak memory, the wait at each epoch, and the time of the extra members."""

import gc
import logging
import tempfile
import time
import warnings
from argparse import ArgumentParser, Namespace
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from experiments.speed.timing import Record, in_turns, ratio, spread
from logifold import Harvest

CLASSES = 10
VIEWS = ["mirror", "shift"]
#: A square layer of this width takes 4 MB.
WIDTH = 1000
CASES = ("memory", "storing", "extras")


class Model(L.LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, inputs: Tensor) -> Tensor:
        return self.net(inputs)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    validation_step = training_step

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), 0.003)


class Block(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + 0.01 * super().forward(inputs).tanh()


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000], help="the models' sizes")
    parser.add_argument("--rounds", type=int, default=3)


def measure(settings: Namespace) -> Record:
    record: Record = {}
    for size in settings.megabytes:
        if "memory" in settings.cases:
            record[f"memory_{size}_mb"] = _memory(size)
        if "storing" in settings.cases:
            record[f"storing_{size}_mb"] = _storing(size)
    if "extras" in settings.cases:
        record["extras"] = _extras(settings.rounds)
    return record


def _wide(megabytes: int) -> nn.Module:
    blocks = (Block(WIDTH, WIDTH) for _ in range(megabytes // 4))
    return nn.Sequential(nn.Flatten(), nn.Linear(64, WIDTH), *blocks, nn.Linear(WIDTH, CLASSES))


def noisy_patterns(n_rows: int, shape: tuple[int, ...]) -> DataLoader[Any]:
    labels = torch.arange(n_rows) % CLASSES
    patterns = torch.randn(CLASSES, *shape, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(patterns[labels] + torch.randn(n_rows, *shape), labels), 32)


def fit(model: Model, callbacks: list[Any], train: Any, val: Any, epochs: int, **options: Any) -> None:
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=any(isinstance(each, ModelCheckpoint) for each in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    with warnings.catch_warnings(action="ignore"):
        trainer.fit(model, train, val)


def megabytes(field: str) -> float:
    """A figure of this process's memory. This needs Linux."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def _one_fit(size: int, options: dict[str, Any] | None) -> tuple[float, float, float]:
    """The peak and the final megabytes, and the CPU seconds, of a fit in a fresh process."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        harvest = [] if options is None else [Harvest(folder, classes=range(CLASSES), **options)]
        model = Model(_wide(size))
        start = time.process_time()
        fit(model, harvest, noisy_patterns(96, (1, 8, 8)), noisy_patterns(64, (1, 8, 8)), 4)
        gc.collect()
        roles = [member.role for each in harvest for member in each.society.members.values()]
        if harvest and (roles.count("epoch"), roles.count("mean")) != (4, 2):
            raise RuntimeError(f"Some members did not join, so the figures would be too low: {roles}")
        return megabytes("VmHWM"), megabytes("VmRSS"), time.process_time() - start


def _memory(size: int) -> Record:
    """In sizes of the model, over a fit with no `Harvest`."""
    ways = {"plain": None, "means_and_views": {"views": VIEWS, "heads": False}, "default": {}}
    figures = {}
    for way, options in ways.items():
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            figures[way] = pool.submit(_one_fit, size, options).result()
    peak, final, seconds = figures.pop("plain")
    return {
        way: {
            "peak_added": round((own_peak - peak) / size, 2),
            "left_afterwards": round((own_final - final) / size, 2),
            "seconds_added": round(own_seconds - seconds, 1),
        }
        for way, (own_peak, own_final, own_seconds) in figures.items()
    }


def _storing(size: int) -> Record:
    """The seconds on the clock that each callback adds between two epochs, which take a while."""

    def gaps(make: Any) -> list[float]:
        marks: list[float] = []

        def train_on(trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
            marks.append(time.perf_counter())
            # It stands for an epoch on an accelerator, which leaves the host's cores free.
            time.sleep(size / 100)

        clock = LambdaCallback(
            on_train_batch_start=train_on, on_train_batch_end=lambda *_: marks.append(time.perf_counter())
        )
        with tempfile.TemporaryDirectory() as folder:
            fit(
                model, [clock, *make(folder)], noisy_patterns(32, (1, 8, 8)), noisy_patterns(32, (1, 8, 8)), 6
            )
        return [start - end for end, start in zip(marks[1:-1:2], marks[2::2], strict=True)]

    model = Model(_wide(size))
    plain = min(gaps(lambda folder: []))
    saving = gaps(lambda folder: [ModelCheckpoint(folder, save_top_k=-1, save_weights_only=True)])
    harvesting = gaps(lambda folder: [Harvest(folder, classes=range(CLASSES), average=False, heads=False)])
    saving, harvesting = ([gap - plain for gap in each] for each in (saving, harvesting))
    return {
        "checkpoint_seconds": spread(saving),
        "harvest_seconds": spread(harvesting),
        "harvest_over_checkpoint": ratio(harvesting, saving),
    }


def _extras(rounds: int) -> Record:
    """ResNet-18 on 1,000 images of 64 pixels for 3 epochs, validated on 250."""
    from torchvision.models import resnet18

    train, val = (noisy_patterns(n_rows, (3, 64, 64)) for n_rows in (1000, 250))

    def fine_tune(**options: Any) -> None:
        with tempfile.TemporaryDirectory() as folder:
            harvest = Harvest(folder, classes=range(CLASSES), **options)
            fit(Model(resnet18(num_classes=CLASSES)), [harvest], train, val, 3)

    jobs = {
        "epochs": partial(fine_tune, average=False, heads=False),
        "means_and_views": partial(fine_tune, views=VIEWS, heads=False),
    }
    seconds = in_turns(jobs, rounds)
    return {
        "epochs_seconds": spread(seconds["epochs"]),
        "means_and_views_over_epochs": ratio(seconds["means_and_views"], seconds["epochs"]),
    }
