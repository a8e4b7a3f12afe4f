"""What the glued vote notes of each input beside its classes: how strange it is, and how the charts differ.

The voters' logits are averaged by their trust. The strangeness is the energy of that mean (Liu and others,
2020), and the disagreement is how far its top lies under the mean of the voters' own tops.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from logifold.voting.glued.terms import Reading
from logifold.voting.targets import Atlas


class Witness(NamedTuple):
    """A voter's ``share``, whether it is ``complete``, and whether its outputs are ``normalised``."""

    share: float
    complete: bool
    normalised: bool


def choose_witnesses(
    atlas: Atlas, trust: Mapping[str, float], normalised: Mapping[str, bool]
) -> dict[str, Witness]:
    """The complete voters. Others count only if there is none, as most rows are strange to a specialist."""
    names = [name for name in trust if atlas.is_complete(name)] or list(trust)
    total = sum(trust[name] + 1e-6 for name in names)
    return {
        name: Witness((trust[name] + 1e-6) / total, atlas.is_complete(name), normalised[name])
        for name in names
    }


class Testimony:
    """The witnesses' mean top logit, (rows,), and their mean gaps, (classes, rows), on some rows."""

    def __init__(self) -> None:
        self.top: Tensor | None = None
        self.gap: Tensor | None = None

    def add(self, witness: Witness, reading: Reading, outputs: Tensor | None) -> None:
        """``outputs``, (classes,), holds each class's output if those are not in the classes' order."""
        top = reading.lead if witness.normalised else reading.peak
        self.top = top * witness.share if self.top is None else self.top.add_(top, alpha=witness.share)
        if witness.complete:
            gap = reading.gap if outputs is None else reading.gap.index_select(0, outputs)
            self.gap = gap * witness.share if self.gap is None else self.gap.add_(gap, alpha=witness.share)


def signals(testimonies: Sequence[Testimony]) -> tuple[Tensor | None, Tensor | None]:
    """The (rows,) strangeness and disagreement of some blocks of rows, where there are any."""
    tops = [each.top for each in testimonies if each.top is not None]
    gaps = [each.gap for each in testimonies if each.gap is not None]
    if not gaps:
        return -torch.cat(tops) if tops else None, None
    # No gap is far under zero, so the plain sum cannot underflow.
    disagreement = torch.cat([gap.amax(0) for gap in gaps]).neg_()
    return torch.cat([gap.exp_().sum(0) for gap in gaps]).log_().add_(torch.cat(tops)).neg_(), disagreement
