"""How often bad validation data earns a false promise with no warning: python -m experiments.bad_validation

Each draw makes a society from spoilt rows, asks for an accuracy, and scores it on a large fresh sample.
"""

import argparse
import logging
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import lightning as L
import torch
from scipy.spatial import KDTree
from sklearn.ensemble import RandomForestClassifier
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset

from logifold import Harvest, LogifoldClassifier, LogifoldError, Society, Vote

ACCURACY, N_CLASSES, POPULATION = 0.95, 4, 20_000
Rows = tuple[Tensor, Tensor]
Kind = Callable[[str, int], tuple[Vote, Tensor]]


def draw(n_rows: int, strength: Tensor | float = 2.0) -> Rows:
    """Inputs that serve as logits too, and their labels, in order of class."""
    labels = torch.arange(n_rows) * N_CLASSES // n_rows
    return strength * torch.eye(N_CLASSES)[labels] + torch.randn(n_rows, N_CLASSES), labels


def saved(folder: str, val: Rows, test: Rows) -> tuple[Vote, Tensor]:
    society = Society(folder, range(N_CLASSES))
    society.add("chart", val[0], kind="logits", val=val[1])
    return society.vote({"chart": test[0]}, accuracy=ACCURACY), test[1]


def picked(choose: Callable[[Tensor], Tensor], n_rows: int = 1200) -> Kind:
    """Saved outputs, at the positions that ``choose`` gives for their labels."""

    def kind(folder: str, seed: int) -> tuple[Vote, Tensor]:
        logits, labels = draw(n_rows)
        rows = choose(labels)
        return saved(folder, (logits[rows], labels[rows]), draw(POPULATION))

    return kind


def same_seed(folder: str, seed: int) -> tuple[Vote, Tensor]:
    """An easy source and then a hard one, shuffled with the society's own seed."""
    easy, hard, test = (
        draw(1000, 5.0),
        draw(1000, 1.0),
        draw(POPULATION, 1 + 4 * (torch.rand(POPULATION, 1) < 0.5)),
    )
    order = torch.randperm(2000, generator=torch.Generator().manual_seed(0))
    return saved(folder, (torch.cat([easy[0], hard[0]])[order], torch.cat([easy[1], hard[1]])[order]), test)


def fitted_forest(folder: str, seed: int) -> tuple[Vote, Tensor]:
    (inputs, labels), test = (part.numpy() for part in draw(600)), draw(POPULATION)
    forest = RandomForestClassifier(15, random_state=seed).fit(inputs, labels)
    return LogifoldClassifier({"forest": forest}, accuracy=ACCURACY).fit(inputs, labels).vote(
        test[0].numpy()
    ), test[1]


class Nearest(L.LightningModule):
    """Names the class of the nearest training row, so that it is never wrong on those."""

    def training_step(self, batch: Any, batch_idx: int) -> None:
        self.inputs, self.labels = batch

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        pass

    def forward(self, inputs: Tensor) -> Tensor:
        if not hasattr(self, "inputs"):  # Harvest calls it once before training.
            return inputs
        nearest = KDTree(self.inputs.numpy()).query(inputs.numpy())[1]
        return inputs + 8 * torch.eye(N_CLASSES)[self.labels[nearest]]

    def configure_optimizers(self) -> None:
        pass


def harvested(split: Callable[[Any], list[tuple[Any, Any]]]) -> Kind:
    """One run for each pair of training and validation sets that ``split`` makes of a data set."""

    def kind(folder: str, seed: int) -> tuple[Vote, Tensor]:
        society, test, outputs = Society(folder, range(N_CLASSES)), draw(POPULATION), []
        for number, (train, val) in enumerate(split(TensorDataset(*draw(1500)))):
            harvest, module = Harvest(society, f"run{number}", weights=False), Nearest()
            quiet: Any = dict.fromkeys(
                ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
            )
            trainer = L.Trainer(
                max_epochs=1, num_sanity_val_steps=0, callbacks=[harvest], accelerator="cpu", **quiet
            )
            trainer.fit(module, DataLoader(train, 1500), DataLoader(val, 1500))
            outputs.append(module(test[0]))
        return society.vote(dict(zip(society.members, outputs, strict=True)), accuracy=ACCURACY), test[1]

    return kind


def folds(data: Any, cut: Callable[[Any, list[int]], Any]) -> list[tuple[Any, Any]]:
    parts = [
        ([row for row in range(1500) if row % 3 != fold], list(range(fold, 1500, 3))) for fold in range(3)
    ]
    return [(cut(data, train), cut(data, val)) for train, val in parts]


def copied(data: Any, rows: list[int]) -> TensorDataset:
    return TensorDataset(*data[rows])


KINDS: dict[str, Kind] = {
    "sound outputs": picked(lambda labels: torch.arange(len(labels))),
    "sound run": harvested(lambda data: folds(data, copied)[:1]),
    "shuffled with the same seed": same_seed,
    "each row ten times": picked(lambda labels: torch.arange(len(labels)).repeat(10), 200),
    "drawn with replacement": picked(lambda labels: torch.randint(len(labels), (2000,)), 400),
    "a class missing": picked(lambda labels: labels.nonzero()[:, 0]),
    "forest fitted on the rows": fitted_forest,
    "run on the same data set": harvested(lambda data: [(data, data)]),
    "run on a copy of the rows": harvested(lambda data: [(data, copied(data, list(range(0, 1500, 2))))]),
    "folds as subsets": harvested(lambda data: folds(data, Subset)),
    "folds as tensors": harvested(lambda data: folds(data, copied)),
}


def simulate(kind: Kind, draws: int) -> dict[str, int]:
    """How many draws are refused or warned of, make a promise, make a false one, and do that silently."""
    counts = dict.fromkeys(("told", "promised", "false", "false and silent"), 0)
    for seed in range(draws):
        torch.manual_seed(1000 + seed)
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                vote, labels = kind(folder, seed)
            except LogifoldError:
                counts["told"] += 1
                continue
        told = any("validation" in str(warning.message) for warning in caught)
        right = (vote.prediction == labels)[vote.accepted]
        false = float(right.double().mean()) < ACCURACY
        for key, happened in zip(counts, (told, len(right) > 0, false, false and not told), strict=True):
            counts[key] += happened
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=100)
    draws = parser.parse_args().draws
    logging.disable(logging.INFO)
    for name, kind in KINDS.items():
        print(f"{name:30}", simulate(kind, draws), flush=True)


if __name__ == "__main__":
    main()
