"""What heads add to a prediction, and to a fit's memory with a million rows or 1,000 classes."""

import tempfile
from argparse import ArgumentParser, Namespace
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from experiments.speed.fit import CLASSES, Model, fit, megabytes, noisy_patterns
from experiments.speed.timing import Record, in_turns, ratio
from logifold import Harvest
from logifold.members.chunk import Chunk, Voters
from logifold.members.runner import Runner

WIDTH = 512
#: Training rows and classes.
SIZES = ((20_000, 10), (1_000_000, 10), (1_000_000, 1000))


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=7)


def measure(settings: Namespace) -> Record:
    from torchvision.models import resnet18

    labels = torch.arange(192) % CLASSES
    tokens = torch.randint(20, (192, 16)) + 20 * labels[:, None]
    record = {
        "resnet18": _prediction(
            resnet18(num_classes=CLASSES), noisy_patterns(192, (3, 64, 64)), settings.rounds
        ),
        "minilm": _prediction(_MiniLm(), DataLoader(TensorDataset(tokens, labels), 32), settings.rounds),
    }
    for n_rows, n_classes in SIZES:
        peaks = []
        for heads in (False, True):
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                peaks.append(pool.submit(_peak, n_rows, n_classes, heads).result())
        added = {key: round(peaks[1][key] - peaks[0][key]) for key in peaks[0]}
        record[f"{n_rows}_rows_{n_classes}_classes"] = added
    return record


class _MiniLm(nn.Module):
    """Its layers, with random weights and a small vocabulary."""

    def __init__(self) -> None:
        from transformers import BertConfig, BertForSequenceClassification

        super().__init__()
        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536, "vocab_size": 200}
        self.bert = BertForSequenceClassification(BertConfig(num_labels=CLASSES, **sizes))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.bert(tokens).logits


def _prediction(network: nn.Module, loader: DataLoader[Any], rounds: int) -> Record:
    """The time of a network with its heads over that of the network, on a batch of 32 and on one row."""
    model = Model(network)
    rows: Any = loader.dataset
    train, val = (DataLoader(TensorDataset(*rows[part]), 32) for part in (slice(96), slice(96, None)))
    with tempfile.TemporaryDirectory() as folder:
        harvest = Harvest(folder, "run", classes=range(CLASSES), average=False)
        fit(model, [harvest], train, val, 1)
        members = harvest.society.members
        runner = Runner(harvest.society, {"run": model})
        alone = Voters(runner, dict(list(members.items())[:1]))
        together = Voters(runner, members)

        def answer(voters: Voters, n_rows: int) -> None:
            for _ in range(8 // min(n_rows, 8)):
                Chunk(voters, [rows[:n_rows][0]], keep=True).logits(torch.device("cpu"))

        record: Record = {"heads": len(members) - 1}
        for n_rows in (32, 1):
            jobs = {"alone": partial(answer, alone, n_rows), "together": partial(answer, together, n_rows)}
            in_turns(jobs, 1)
            seconds = in_turns(jobs, rounds)
            record[f"rows_{n_rows}"] = ratio(seconds["together"], seconds["alone"])
    return record


class _Rows(Dataset[Any]):
    """They are made as they are asked for, and so take no memory."""

    def __init__(self, n_rows: int, n_classes: int) -> None:
        self.n_rows = n_rows
        self.patterns = torch.randn(n_classes, 64, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return self.n_rows

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        label = row % len(self.patterns)
        return self.patterns[label] + torch.randn(64, generator=torch.Generator().manual_seed(row)), label


def _peak(n_rows: int, n_classes: int, heads: bool) -> dict[str, float]:
    """The megabytes of a fit of ten steps, in memory and on the disk. Its embeddings have 2,048 features."""
    from logifold.society import heads as fitting
    from logifold.society.pruning import folder_size

    torch.set_num_threads(1)
    # As for a large network, which can afford all the random features.
    fitting.UNITS_SHARE = 100
    blocks = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
    network = nn.Sequential(nn.Linear(64, WIDTH), nn.Sequential(*blocks), nn.Linear(WIDTH, n_classes))
    with tempfile.TemporaryDirectory() as folder:
        harvest = Harvest(folder, classes=range(n_classes), average=False, heads=heads)
        train, val = (DataLoader(_Rows(size, n_classes), 256) for size in (n_rows, 5000))
        val.dataset.patterns = val.dataset.patterns + 0.01  # type: ignore[attr-defined]
        fit(Model(network), [harvest], train, val, 1, limit_train_batches=10)
        return {"peak_mb": megabytes("VmHWM"), "disk_mb": folder_size(harvest.society) / 1e6}
