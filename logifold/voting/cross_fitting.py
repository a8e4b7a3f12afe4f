"""Probabilities for the validation rows, each from a fit that never saw it."""

import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from logifold.voting.evidence import Evidence
from logifold.voting.rule import Rule


def draw_folds(units: Tensor, folds: int, seed: int) -> Tensor:
    """Each row's fold, from the (rows,) numbers from 0 of the units that must stay whole."""
    order = torch.randperm(int(units.max()) + 1, generator=torch.Generator().manual_seed(seed))
    return (order % folds)[units]


def held_out(evidence: Evidence, folds: int = 4, seed: int = 0) -> Iterator[Tensor]:
    """Each fold's (rows,) mask, on the CPU. Copies and groups stay in one fold."""
    fold = draw_folds(evidence.units(), folds, seed)
    return (fold == number for number in fold.unique())


def cross_fitted(
    make: Callable[[], Rule], evidence: Evidence, folds: int = 4, seed: int = 0, most: int | None = None
) -> Tensor:
    """(rows, classes) on the CPU, by the folds of `held_out`. A fit takes ``most`` rows."""
    n_rows = len(evidence.labels)
    probabilities = torch.empty(n_rows, len(evidence.atlas.classes), dtype=torch.float32)
    for held in held_out(evidence, folds, seed):
        placed = held.to(evidence.labels.device)
        with warnings.catch_warnings(action="ignore"):
            rule = make().fit(evidence.rows(~placed).at_most(most or n_rows))
        probabilities[held] = rule.vote(evidence.rows(placed).logits).probabilities.float().cpu()
    return probabilities
