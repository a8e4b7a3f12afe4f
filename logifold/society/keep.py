"""Which epochs of a run stay in the society."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from logifold.errors import LogifoldError
from logifold.voting.metrics import Metric, check_metric


@dataclass(frozen=True)
class Keep:
    """An epoch stays if it meets every condition that is given. Accuracy leaves out the calibration rows.

    Attributes:
        best: Keep this many of the most accurate.
        every: Keep every n-th epoch.
        above: Keep those at least this accurate.
        metric: What stands for accuracy in both.
    """

    best: int | None = None
    every: int | None = None
    above: float | None = None
    metric: Metric = field(default="accuracy", repr=False)

    @classmethod
    def parse(cls, keep: Any, metric: Metric | None = None) -> "Keep":
        """Read what `Harvest` takes: a count, an accuracy, or a dict of the three conditions.

        >>> Keep.parse(3), Keep.parse(0.9).above
        (Keep(best=3, every=None, above=None), 0.9)
        """
        given = (
            {"best": keep} if isinstance(keep, int) else {"above": keep} if isinstance(keep, float) else keep
        )
        given = {} if given is None else given

        def sound(key: str, value: Any) -> bool:
            if key == "above":
                return isinstance(value, float) and 0 <= value <= 1
            return key in ("best", "every") and type(value) is int and value >= 1

        if not isinstance(given, Mapping) or not all(sound(*condition) for condition in given.items()):
            raise LogifoldError(
                "`keep` must be a count of best epochs such as 3, an accuracy such as 0.9, or a dict with "
                f"any of 'best', 'every' and 'above', not {keep!r}."
            )
        return cls(**given, metric=check_metric(metric))

    def admits(self, epoch: int, accuracy: float) -> bool:
        """Whether an epoch, counted from 0, passes the conditions that need no other epoch."""
        return (epoch + 1) % (self.every or 1) == 0 and (self.above is None or accuracy >= self.above)

    def surplus(self, accuracies: Mapping[str, float]) -> list[str]:
        """Those beyond the best. In a tie the earlier stays."""
        return sorted(accuracies, key=lambda name: -accuracies[name])[self.best or len(accuracies) :]
