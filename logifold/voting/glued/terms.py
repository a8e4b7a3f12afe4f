"""What the glued vote reads from one chart's logits.

Tensors here are (targets, rows), the transpose of the usual, because torch reduces a short last axis slowly.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from logifold.voting.outputs import LOG_ZERO

#: The columns of a chart's weights. A partial chart has them all, and a full chart the first three. The
#: others are the same for all of a chart's targets, and raise its classes against those it does not know.
TERMS = ("gap", "certain gap", "probability", "lead", "conviction", "offset")
#: A chart is scaled up until the lower quartile of the margins between its top two outputs is this wide.
LEAST_MARGIN = 0.25
#: A chart is scaled down until, on its errors, the label's median gap is no wider than this.
WIDEST_MISS = 3.0
#: From this many targets on, a row fills the vector registers and transposing costs more than it saves.
LONG_ROW = 64


def unit_scale(logits: Tensor, truth: Tensor) -> float:
    """The factor that gives (rows, targets) scores the size of a network's logits; 1 if they have it.

    The floor and the priors are in nats, which would flatten cosine similarities and clip naive Bayes.
    ``truth`` is (rows,), the output that holds each label, or -1.

    >>> wrong = torch.zeros(5, dtype=torch.long)
    >>> [unit_scale(torch.tensor([[0.0, score]] * 5), wrong) for score in (0.125, 2.0, 30.0)]
    [2.0, 1.0, 0.1]
    """

    def telling(gaps: Tensor) -> Tensor:
        # A tie or an exact zero says nothing about the scale.
        return gaps[(gaps > 1e-6) & (gaps < -LOG_ZERO / 2)].sort().values

    top = logits.topk(2, dim=1).values.double()
    # Wide margins alone are no fault: an accurate chart has them. Wide margins on its errors are.
    misses = telling((top[:, 0] - logits.gather(1, truth.clamp(min=0)[:, None])[:, 0])[truth >= 0])
    if len(misses) >= 5 and (miss := float(misses[len(misses) // 2])) > WIDEST_MISS:
        return WIDEST_MISS / miss
    margins = telling(top[:, 0] - top[:, 1])
    return max(LEAST_MARGIN / float(margins[len(margins) // 4]), 1.0) if len(margins) else 1.0


@dataclass(frozen=True)
class Reading:
    """One chart's answers, in float32.

    Attributes:
        gap: (targets, rows) each log-probability less the largest, floored so that no chart has a veto.
        odds: (targets, rows) the exponential of the gap.
        certainty: (rows,) the largest probability.
        peak: (rows,) the largest logit, scaled as the gap is.
    """

    gap: Tensor
    odds: Tensor
    certainty: Tensor
    peak: Tensor

    @staticmethod
    def of(logits: Tensor, scale: float) -> "Reading":
        """Read (rows, targets) logits of any floating type."""
        n_targets = logits.shape[1]
        values = logits.T.contiguous() if n_targets < LONG_ROW else logits.T
        values = values.float() if values.itemsize < 4 else values
        peak = values.amax(0)
        gap = (values - peak).float()
        peak = peak.float()
        if scale != 1:
            gap *= scale
            peak *= scale
        odds = gap.clamp_(min=-10 - math.log(n_targets)).exp()
        return Reading(gap, odds, odds.sum(0).reciprocal(), peak)

    @property
    def lead(self) -> Tensor:
        """(rows,) how far the answer stands above the mean target."""
        return -self.gap.mean(0)

    @property
    def conviction(self) -> Tensor:
        """(rows,) the certainty on a logarithmic scale, which levels off past 99.9%."""
        return -(1.001 - self.certainty).log()

    def terms(self, output: Tensor, partial: bool) -> Tensor:
        """The `TERMS` at some outputs of each row: (choices, rows) to (terms, choices, rows)."""
        gap = self.gap.gather(0, output)
        terms = [gap, gap * self.certainty, self.odds.gather(0, output) * self.certainty]
        if partial:
            terms += [row.expand_as(gap) for row in (self.lead, self.conviction, gap.new_ones(1))]
        return torch.stack(terms)

    def cast(self, weights: list[float], box: Tensor) -> Tensor:
        """Add the ballot, the weighted sum of the `TERMS` but the offset, to a (targets, rows) box."""
        gap, certain_gap, probability, lead, conviction = weights
        if certain_gap:
            box.addcmul_(self.gap, gap + certain_gap * self.certainty)
        elif gap:
            box.add_(self.gap, alpha=gap)
        if probability:
            box.addcmul_(self.odds, self.certainty, value=probability)
        if lead or conviction:
            box += lead * self.lead + conviction * self.conviction
        return box

    def ballot(self, weights: list[float]) -> Tensor:
        """What `cast` adds."""
        return self.cast(weights, torch.zeros_like(self.gap))

    def roots(self) -> Tensor:
        """The square roots of the probabilities, (targets, rows), which the correction reads."""
        return (self.odds * self.certainty).sqrt_()
