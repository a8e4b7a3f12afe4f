"""A chart's fuzzy domain: how accurate it is above each cutoff of its certainty."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from logifold.voting.outputs import Logits
from logifold.voting.targets import Targets, is_fine, owners

_ZERO = torch.zeros(1, dtype=torch.float64)
CUTOFFS = torch.cat([_ZERO, (torch.arange(33, dtype=torch.float64) / 2).sigmoid()])
#: The paper's "certainty thresholds", which are wanted accuracies rather than softmax values.
LEVELS = torch.cat([_ZERO, torch.arange(10, dtype=torch.float64).sigmoid()])
MIN_COVERAGE = 0.01
MIN_WEIGHT = 1e-6
#: A probability of exactly 0.5 must not rise above that cutoff on its way through a logarithm and back.
_ROUNDING = 1e-14


def answers(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The predicted target and the float64 certainty, each (rows,), from (rows, targets) logits.

    >>> answers(torch.tensor([[3.0, 3.0]]))
    (tensor([0]), tensor([0.5000], dtype=torch.float64))
    """
    largest, said = logits.max(dim=-1, keepdim=True)
    odds = logits.to(torch.float64, copy=True).sub_(largest).exp_()
    return said.squeeze(-1), (odds @ odds.new_ones(odds.shape[-1])).reciprocal_()


def stacked_answers(logits: Logits, charts: Iterable[str], device: torch.device) -> tuple[Tensor, Tensor]:
    """Some charts' `answers`, each (rows, charts)."""
    said, certainty = zip(*(answers(logits[name].to(device)) for name in charts), strict=True)
    return torch.stack(said, dim=1), torch.stack(certainty, dim=1)


@dataclass(frozen=True)
class FuzzyDomain:
    """Measured over the validation inputs in the chart's flat target that are above each cutoff.

    Attributes:
        targets: The chart's targets.
        cutoffs: (cutoffs,), from 0 until too few inputs are left.
        accuracy: (cutoffs,).
        coverage: (cutoffs,).
        precision: (cutoffs, targets); NaN for a target that is never predicted there.
        target_coverage: (cutoffs, targets); NaN for a target with no validation input.
    """

    targets: Targets
    cutoffs: Tensor
    accuracy: Tensor
    coverage: Tensor
    precision: Tensor
    target_coverage: Tensor

    @classmethod
    def measure(cls, logits: Tensor, targets: Targets, labels: Tensor, n_classes: int) -> "FuzzyDomain":
        """Measure a chart from its (rows, targets) validation logits and the (rows,) labels."""
        truth = owners(targets, n_classes).to(labels.device)[labels]
        inside = truth >= 0
        said, certainty = answers(logits[inside].to(labels.device))
        truth = truth[inside]
        cutoffs = CUTOFFS.to(labels.device)
        highest = torch.bucketize(certainty, cutoffs + _ROUNDING) - 1

        def above(cutoff: Tensor, target: Tensor) -> Tensor:
            counts = (cutoff * len(targets) + target).bincount(minlength=len(cutoffs) * len(targets))
            return counts.view(len(cutoffs), -1).flip(0).cumsum(0).flip(0).double()

        predicted = above(highest, said)
        kept = 1 + int((predicted[1:].sum(1) > MIN_COVERAGE * len(labels)).sum())
        predicted = predicted[:kept]
        labelled = above(highest, truth)[:kept]
        right = above(highest[said == truth], said[said == truth])[:kept]
        size = predicted.sum(1)
        return cls(
            targets,
            cutoffs[:kept],
            accuracy=right.sum(1) / size.clamp(min=1),
            coverage=size / size[0].clamp(min=1),
            precision=right / predicted,
            target_coverage=labelled / labelled[0],
        )

    def uncertain_weights(self) -> Tensor:
        """The weight of a ballot for each target when the chart is not certain. Shape (targets,)."""
        return self.precision[0].where(~self.precision[0].isnan(), self.accuracy[0]).clamp(min=MIN_WEIGHT)

    def at_levels(self, levels: Tensor) -> tuple[Tensor, Tensor]:
        """The cutoff that makes an answer certain, and its weight then, each (levels, targets).

        The cutoff is infinite where the chart can never be certain of that target.
        """
        worst_precision = self.precision.nan_to_num(nan=1.0).amin(1)
        reaches = (self.accuracy if is_fine(self.targets) else worst_precision) >= levels[:, None]
        row = reaches.byte().argmax(1)
        precision = self.precision[row]
        thin = torch.tensor([len(target) == 1 for target in self.targets], device=levels.device)
        possible = reaches.any(1, keepdim=True) & thin & ~precision.isnan()
        cutoff = torch.where(possible, self.cutoffs[row, None] + _ROUNDING, torch.inf)
        return cutoff, precision.nan_to_num().clamp(min=MIN_WEIGHT)
