"""Probabilities for the validation rows, each from a fit that never saw it."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from logifold.voting.evidence import Evidence
from logifold.voting.rule import Rule


def cross_fitted(
    make: Callable[[], Rule], evidence: Evidence, folds: int = 4, seed: int = 0, most: int | None = None
) -> Tensor:
    """(rows, classes) on the CPU. Copies and groups stay in one fold. A fit takes ``most`` rows."""
    n_rows = len(evidence.labels)
    first = evidence.originals() if evidence.groups is None else evidence.groups.cpu()
    first = first.unique(return_inverse=True)[1]
    fold = (torch.randperm(int(first.max()) + 1, generator=torch.Generator().manual_seed(seed)) % folds)[
        first
    ]
    probabilities = torch.empty(n_rows, len(evidence.atlas.classes), dtype=torch.float32)
    for held in (fold == number for number in fold.unique()):
        own = held.to(evidence.labels.device)
        with warnings.catch_warnings(action="ignore"):
            rule = make().fit(evidence.rows(~own).at_most(most or n_rows))
        probabilities[held] = rule.vote(evidence.rows(own).logits).probabilities.float().cpu()
    return probabilities
