"""What the glued vote notes of each input beside its classes: how strange it is, and how the charts differ.

The voters' logits are averaged by their trust. The strangeness is the energy of that mean (Liu and others,
2020), and the disagreement is how far its top lies under the mean of the voters' own tops. Where a head gives
distances, the strangeness rests on those instead.
"""

from collections.abc import Mapping

from torch import Tensor

from logifold.voting.evidence import Evidence
from logifold.voting.outputs import is_normalised
from logifold.voting.targets import Atlas


def signal_shares(atlas: Atlas, trust: Mapping[str, float]) -> dict[str, float]:
    """Each voter's share of the mean.

    Only complete voters count if there are any, as most rows are strange to a specialist.
    """
    names = [name for name in trust if atlas.is_complete(name)] or list(trust)
    total = sum(trust[name] + 1e-6 for name in names)
    return {name: (trust[name] + 1e-6) / total for name in names}


def nearness_weights(evidence: Evidence, trust: Mapping[str, float]) -> dict[str, float]:
    """The weights of the charts whose largest logits, added up, tell how much at home a row is.

    There are none unless a complete chart gives distances. The most trusted of those counts as much as the
    most trusted network, each in units of its own spread.
    """
    complete = [name for name in evidence.atlas.charts if evidence.atlas.is_complete(name)]
    heads = [name for name in complete if name in evidence.distances]
    if not heads:
        return {}
    networks = [name for name in complete if trust[name] and name not in evidence.heads]
    networks = [name for name in networks if not is_normalised(evidence.logits[name])]
    chosen = [max(names, key=trust.__getitem__) for names in (heads, networks) if names]
    spreads = {name: evidence.logits[name].float().amax(1).std(correction=0) for name in chosen}
    return {name: 1 / max(float(spread), 1e-6) for name, spread in spreads.items()}


class MeanLogits:
    """The weighted mean of some voters' logits, as its (rows,) top and the (classes, rows) gaps to that."""

    def __init__(self) -> None:
        self.top: Tensor | None = None
        self.gap: Tensor | None = None
        self.nearness: Tensor | None = None

    def add_nearness(self, values: Tensor) -> None:
        """Count one chart's (rows,) weighted largest logits."""
        self.nearness = values if self.nearness is None else self.nearness + values

    def add(self, share: float, top: Tensor, gap: Tensor | None) -> None:
        """Count one voter. Only a complete one has a gap for each class."""
        self.top = top * share if self.top is None else self.top.add_(top, alpha=share)
        if gap is not None:
            self.gap = gap * share if self.gap is None else self.gap.add_(gap, alpha=share)

    def strangeness(self) -> Tensor | None:
        """(rows,), if any voter counted."""
        if self.nearness is not None:
            return -self.nearness
        if self.top is None:
            return None
        if self.gap is None:
            return -self.top
        # No gap is far under zero, so the plain sum cannot underflow.
        return -(self.gap.exp().sum(0).log() + self.top)

    def disagreement(self) -> Tensor | None:
        """(rows,), if a complete voter counted."""
        return None if self.gap is None else -self.gap.amax(0)
