"""Where a chart is certain at a wanted accuracy."""

import torch
from torch import Tensor

from logifold.voting.domains import FuzzyDomain, answers
from logifold.voting.targets import Targets, owners


def cutoffs(logits: Tensor, targets: Targets, labels: Tensor, n_classes: int, accuracy: float) -> Tensor:
    """The (targets,) certainty above which an answer meets the accuracy, from validation logits.

    A thick answer counts here as a thin one does, since the question is whether the chart has learnt it.
    """
    truth = owners(targets, n_classes)[labels]
    thin = tuple((output,) for output in range(len(targets)))
    domain = FuzzyDomain.measure(logits[truth >= 0], thin, truth[truth >= 0], len(targets))
    return domain.at_levels(torch.tensor([accuracy], dtype=torch.float64))[0][0]


def certain_and_right(logits: Tensor, truth: Tensor, cutoff: Tensor) -> Tensor:
    """Mask the rows of (rows, targets) logits that name their (rows,) true target above its cutoff."""
    said, certainty = answers(logits)
    return (said == truth) & (certainty > cutoff[said])


def cover(logits: Tensor, targets: Targets, labels: Tensor, n_classes: int, accuracy: float) -> Tensor:
    """The (rows,) mask of the validation inputs where a chart is certain and right."""
    cutoff = cutoffs(logits, targets, labels, n_classes, accuracy)
    return certain_and_right(logits, owners(targets, n_classes)[labels], cutoff)
