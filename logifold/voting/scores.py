"""How good a set of answers is: intervals for accuracy, and scores for probabilities and confidences."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import torch
from torch import Tensor

from logifold.voting.goal import Goal
from logifold.voting.targets import ClassName


def _deviations(confidence: float) -> float:
    return NormalDist().inv_cdf((1 + confidence) / 2)


def accuracy_interval(correct: Tensor, confidence: float = 0.95) -> tuple[float, float]:
    """Wilson's interval for the share of a (rows,) mask that is true.

    >>> [round(end, 3) for end in accuracy_interval(torch.arange(100) < 90)]
    [0.826, 0.945]
    """
    from scipy.stats import binomtest

    if not len(correct):
        return 0.0, 1.0
    low, high = binomtest(int(correct.sum()), len(correct)).proportion_ci(confidence, "wilson")
    return float(low), float(high)


def paired_interval(correct: Tensor, other: Tensor, confidence: float = 0.95) -> tuple[float, float, float]:
    """One method's accuracy less another's on the same rows, as (difference, low, high).

    Both are (rows,) masks of right answers. The interval is Bonett and Price's, which adds one
    disagreement each way and so keeps its coverage when the two hardly differ.

    >>> [round(x, 3) for x in paired_interval(torch.arange(100) < 90, torch.arange(100) < 80)]
    [0.1, 0.034, 0.162]
    """
    n_rows = len(correct)
    wins = int((correct & ~other).sum())
    losses = int((~correct & other).sum())
    centre = (wins - losses) / (n_rows + 2)
    half = _deviations(confidence) * math.sqrt(
        ((wins + losses + 2) / (n_rows + 2) - centre**2) / (n_rows + 2)
    )
    return (wins - losses) / max(n_rows, 1), max(centre - half, -1.0), min(centre + half, 1.0)


def paired_metric_interval(
    goal: Goal, labels: Tensor, answers: Tensor, other: Tensor, classes: Sequence[ClassName]
) -> tuple[float, float, float]:
    """`paired_interval` by a goal's metric or costs, for what it judges: a jackknife of 40 blocks."""
    if goal.name == "accuracy":
        return paired_interval(answers == labels, other == labels)

    def difference(rows: Tensor) -> float:
        return goal.judge(labels[rows], answers[rows], classes) - goal.judge(
            labels[rows], other[rows], classes
        )

    blocks = min(40, len(labels))
    centre = difference(torch.ones_like(labels, dtype=torch.bool))
    if blocks < 3:
        return centre, centre - 1, centre + 1
    block = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)) % blocks
    without = torch.tensor([difference(block != number) for number in range(blocks)], dtype=torch.float64)
    half = _deviations(0.95) * float(without.std(correction=0)) * math.sqrt(blocks - 1)
    return centre, centre - half, centre + half


def binary_auroc(scores: Tensor, labels: Tensor) -> float | None:
    """The chance that a row of class 1 scores above one of class 0, from two of (rows,).

    >>> binary_auroc(torch.tensor([0.1, 0.4, 0.35, 0.8]), torch.tensor([0, 0, 1, 1]))
    0.75
    """
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(labels.cpu(), scores.cpu().double())) if len(labels.unique()) == 2 else None


def calibration_error(confidences: Tensor, correct: Tensor, bins: int = 15) -> float:
    """The mean distance between confidence and accuracy, over bins of equal width. Both are (rows,).

    >>> calibration_error(torch.tensor([0.75, 0.75]), torch.tensor([True, False]))
    0.25
    """
    # scikit-learn's calibration curve does not give the sizes of its bins.
    confidences = confidences.cpu().double()
    place = (confidences * bins).long().clamp(0, bins - 1)
    excess = confidences.new_zeros(bins).index_add_(0, place, confidences - correct.cpu().double())
    return float(excess.abs().sum() / len(confidences))


def risk_coverage(confidences: Tensor, correct: Tensor) -> tuple[Tensor, Tensor]:
    """The share accepted and the error rate among them, as rows are accepted from the most confident down.

    All four tensors are (rows,). Rows of equal confidence share their errors, so their order is no matter.

    >>> risk_coverage(torch.tensor([0.6, 0.9]), torch.tensor([False, True]))[1].tolist()
    [0.0, 0.5]
    """
    _, tie, sizes = (-confidences.cpu().double()).unique(return_inverse=True, return_counts=True)
    errors = torch.zeros(len(sizes), dtype=torch.float64).index_add_(0, tie, 1 - correct.cpu().double())
    accepted = torch.arange(1, len(tie) + 1, dtype=torch.float64)
    return accepted / len(tie), (errors / sizes).repeat_interleave(sizes).cumsum(0) / accepted
