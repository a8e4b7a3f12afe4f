"""Which epochs of a run stay in the society."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from logifold.errors import LogifoldError
from logifold.voting.metrics import Metric, check_metric


@dataclass(frozen=True)
class Keep:
    """An epoch stays if it meets every condition that is given. The metric leaves out the calibration rows.

    Attributes:
        best: Keep this many of the best.
        every: Keep every n-th epoch.
        above: Keep those whose metric is at least this.
        below: In its place for ``log_loss``, keep those whose loss is at most this.
        metric: What they are judged by.
    """

    best: int | None = None
    every: int | None = None
    above: float | None = None
    below: float | None = None
    metric: Metric = field(default="accuracy", repr=False)

    @classmethod
    def parse(cls, keep: Any, metric: Metric | None = None) -> "Keep":
        """Read what `Harvest` takes: a count, the worst metric that will do, or a dict of conditions.

        >>> Keep.parse(3).best, Keep.parse(0.9).above, Keep.parse(1.5, "log_loss").below
        (3, 0.9, 1.5)
        """
        metric = check_metric(metric)
        is_loss = metric == "log_loss"
        limit = "below" if is_loss else "above"
        given = {} if keep is None else keep
        if isinstance(keep, int | float):
            given = {"best" if isinstance(keep, int) else limit: keep}

        def sound(key: str, value: Any) -> bool:
            if key == limit:
                return isinstance(value, float) and 0 <= value <= (math.inf if is_loss else 1)
            return key in ("best", "every") and type(value) is int and value >= 1

        if not isinstance(given, Mapping) or not all(sound(*condition) for condition in given.items()):
            example = "the highest log loss such as 0.3" if is_loss else "an accuracy such as 0.9"
            raise LogifoldError(
                f"`keep` must be a count of best epochs such as 3, {example}, or a dict with "
                f"any of 'best', 'every' and {limit!r}, not {keep!r}."
            )
        return cls(**given, metric=metric)

    def admits(self, epoch: int, score: float = math.inf) -> bool:
        """Whether an epoch, counted from 0, passes the conditions that need no other epoch.

        A higher score is better, so a loss has its sign turned.
        """
        least = self.above if self.below is None else -self.below
        return (epoch + 1) % (self.every or 1) == 0 and (least is None or score >= least)

    def surplus(self, scores: Mapping[str, float]) -> list[str]:
        """Those beyond the best. In a tie the earlier stays."""
        return sorted(scores, key=lambda name: -scores[name])[self.best or len(scores) :]
