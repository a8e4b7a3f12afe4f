"""An answer for inputs that are not accepted: a set of classes, and a thick target that holds it."""

import math

import torch
from torch import Tensor

from logifold.voting.targets import Atlas


def conformal_cutoff(label_probabilities: Tensor, coverage: float) -> float:
    """The largest cutoff that a new input's label reaches with a chance of at least ``coverage``.

    ``label_probabilities`` is (rows,), the probability given to each calibration row's label. Too few
    rows give 0, which every class reaches.

    >>> conformal_cutoff(torch.arange(1, 8) / 8, 0.75), conformal_cutoff(torch.ones(2), 0.75)
    (0.25, 0.0)
    """
    misses = math.floor((len(label_probabilities) + 1) * (1 - coverage) + 1e-9)
    misses = min(misses, len(label_probabilities))
    return float(label_probabilities.cpu().kthvalue(misses).values) if misses else 0.0


def class_sets(probabilities: Tensor, cutoffs: Tensor) -> Tensor:
    """The (rows, classes) mask of the classes that reach their row's cutoff. The likeliest always does."""
    return probabilities >= torch.minimum(cutoffs, probabilities.amax(1))[:, None]


def thick_targets(atlas: Atlas) -> Tensor:
    """The thick targets that the charts declare, smallest first, as a (thick targets, classes) mask."""
    thick = {target for targets in set(atlas.charts.values()) for target in targets if len(target) > 1}
    masks = torch.zeros(len(thick), len(atlas.classes), dtype=torch.bool)
    for mask, target in zip(masks, sorted(thick, key=lambda target: (len(target), target)), strict=True):
        mask[list(target)] = True
    return masks


def safe_targets(sets: Tensor, thick: Tensor) -> Tensor:
    """For each (rows, classes) set, the first of the thick targets that holds all of it, or no class.

    >>> thick = torch.tensor([[True, True, False]])
    >>> safe_targets(torch.tensor([[True, False, False], [True, False, True]]), thick)
    tensor([[ True,  True, False],
            [False, False, False]])
    """
    if not len(thick):
        return torch.zeros_like(sets)
    holds = sets.float() @ (~thick).T.float() == 0
    found, first = holds.max(1)
    return thick[first] & found[:, None]
