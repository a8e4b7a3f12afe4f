"""The shift alarm for a service, which sees a batch at a time."""

import threading
from typing import Any

from torch import Tensor

from logifold.errors import LogifoldError
from logifold.voting.certificate import check_level
from logifold.voting.evidence import Evidence
from logifold.voting.rule import Rule
from logifold.voting.shift import FALSE_ALARMS, FEWEST_ROWS, Reference, Shift, withholds
from logifold.voting.vote import Vote


class Monitor:
    """Tests each window of rows as it fills, and keeps only that window's sums. Threads may share one.

    Window k gets the share 1 / (k (k + 1)) of the rate. These add up to 1, so the chance of ever raising a
    false alarm stays within the rate however long the service runs.

    Args:
        rule: The fitted rule whose votes will be shown.
        evidence: What it was fitted on.
        window: Rows in a window.
        rate: The chance of any false alarm.

    Attributes:
        shift: The latest window's finding. An alarm stays, unless one that withholds takes its place.
    """

    def __init__(self, rule: Rule, evidence: Evidence, window: int = 500, rate: float = FALSE_ALARMS) -> None:
        if not isinstance(window, int) or window < FEWEST_ROWS:
            raise LogifoldError(
                f"`window` must be a whole number of {FEWEST_ROWS} rows or more, not {window!r}."
            )
        self.window = window
        self.rate = check_level(rate, "rate")
        self.shift = Shift("none", 0)
        self._reference = Reference(rule, evidence)
        self._totals: Tensor | float = 0.0
        self._rows = self._windows = 0
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def update(self, vote: Vote) -> Shift:
        """Take a batch's vote, and return `shift`. Once that withholds, clear the vote's ``accepted``."""
        with self._lock:
            rest = vote
            while len(rest) and not self._is_settled():
                room = self.window - self._rows
                self._add(rest[:room])
                rest = rest[room:]
            shift = self.shift
        vote.accepted = shift.applied(vote).accepted
        return shift

    def _is_settled(self) -> bool:
        # A harmless change may be followed by a harmful one.
        return self.shift.withheld if withholds(self._reference.rule) else self.shift.alarm

    def _add(self, part: Vote) -> None:
        totals = self._reference.totals(part) + self._totals
        self._totals = totals
        self._rows += len(part)
        if self._rows < self.window:
            return
        self._totals = 0.0
        self._rows = 0
        self._windows += 1
        shift = self._reference.compare(totals, self.rate / self._windows / (self._windows + 1))
        if shift.withheld or not self.shift.alarm:
            self.shift = shift
