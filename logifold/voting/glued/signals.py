"""What the glued vote notes of each input beside its classes: how strange it is, and how the charts differ.

The voters' logits are averaged by their trust. The strangeness is the energy of that mean (Liu and others,
2020), and the disagreement is how far its top lies under the mean of the voters' own tops.
"""

from collections.abc import Mapping

from torch import Tensor

from logifold.voting.targets import Atlas


def signal_shares(atlas: Atlas, trust: Mapping[str, float]) -> dict[str, float]:
    """Each voter's share of the mean.

    Only complete voters count if there are any, as most rows are strange to a specialist.
    """
    names = [name for name in trust if atlas.is_complete(name)] or list(trust)
    total = sum(trust[name] + 1e-6 for name in names)
    return {name: (trust[name] + 1e-6) / total for name in names}


class MeanLogits:
    """The weighted mean of some voters' logits, as its (rows,) top and the (classes, rows) gaps to that."""

    def __init__(self) -> None:
        self.top: Tensor | None = None
        self.gap: Tensor | None = None

    def add(self, share: float, top: Tensor, gap: Tensor | None) -> None:
        """Count one voter. Only a complete one has a gap for each class."""
        self.top = top * share if self.top is None else self.top.add_(top, alpha=share)
        if gap is not None:
            self.gap = gap * share if self.gap is None else self.gap.add_(gap, alpha=share)

    def strangeness(self) -> Tensor | None:
        """(rows,), if any voter counted."""
        if self.top is None:
            return None
        if self.gap is None:
            return -self.top
        # No gap is far under zero, so the plain sum cannot underflow.
        return -(self.gap.exp().sum(0).log() + self.top)

    def disagreement(self) -> Tensor | None:
        """(rows,), if a complete voter counted."""
        return None if self.gap is None else -self.gap.amax(0)
