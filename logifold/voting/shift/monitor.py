"""The shift alarm for a service, which sees a batch at a time."""

from torch import Tensor

from logifold.errors import LogifoldError
from logifold.voting.evidence import Evidence
from logifold.voting.promise.certificate import check_level
from logifold.voting.rule import Rule
from logifold.voting.shift.alarm import FALSE_ALARMS, FEWEST_ROWS, Reference, Shift
from logifold.voting.vote import Vote


class Monitor:
    """Tests each window of rows as it fills, and keeps only that window's sums.

    Window k gets the share 1 / (k (k + 1)) of the rate. These add up to 1, so the chance of ever raising a
    false alarm stays within the rate however long the service runs.

    Args:
        rule: The fitted rule whose votes will be shown.
        evidence: What it was fitted on.
        window: Rows in a window.
        rate: The chance of any false alarm.

    Attributes:
        shift: The latest window's finding. An alarm stays, and nothing more is tested.
    """

    def __init__(self, rule: Rule, evidence: Evidence, window: int = 500, rate: float = FALSE_ALARMS) -> None:
        if not isinstance(window, int) or window < FEWEST_ROWS:
            raise LogifoldError(
                f"`window` must be a whole number of {FEWEST_ROWS} rows or more, not {window!r}."
            )
        self.window, self.rate = window, check_level(rate, "rate")
        self._reference, self.shift = Reference(rule, evidence), Shift("none", 0)
        self._totals: Tensor | float = 0.0
        self._rows = self._windows = 0

    def update(self, vote: Vote) -> Shift:
        """Take a batch's vote, and return `shift`."""
        while len(vote) and not self.shift.alarm:
            part, vote = vote[: self.window - self._rows], vote[self.window - self._rows :]
            totals = self._reference.totals(part) + self._totals
            self._totals, self._rows = totals, self._rows + len(part)
            if self._rows == self.window:
                self._totals, self._rows, self._windows = 0.0, 0, self._windows + 1
                self.shift = self._reference.compare(totals, self.rate / self._windows / (self._windows + 1))
        return self.shift
