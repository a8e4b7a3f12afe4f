"""A promise of accuracy among the accepted inputs, certified by exact binomial tests."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from numbers import Real
from typing import Any, TypedDict

import torch
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.voting.targets import ClassName

#: How many thresholds are tested at most.
CANDIDATES = 200
#: Where testing starts, as a fraction of the likeliest size to pass, and each start's share of the error.
STARTS = ((0.25, 0.15), (0.5, 0.15), (1.0, 0.7))
#: The accuracies that are offered when the wanted one cannot be promised.
OFFERS = (0.9999, 0.9995, 0.999, 0.998, 0.995, 0.99, 0.98, 0.97, 0.95, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5)
#: How often the labels of new rows may seem to disprove a promise that is just true.
FALSE_DISPROOF = 0.01

ClassEntry = TypedDict(
    "ClassEntry", {"class": ClassName, "threshold": float | None, "rows": int, "rows_needed": int | None}
)


def check_level(level: float, name: str) -> float:
    """Refuse a confidence or a coverage that is not strictly between 0 and 1."""
    if not (isinstance(level, Real) and 0 < level < 1):
        raise LogifoldError(f"`{name}` must be a fraction between 0 and 1, such as 0.95, not {level!r}.")
    return float(level)


@dataclass(frozen=True)
class Promise:
    """The outcome of `certify`.

    Attributes:
        accuracy: The wanted accuracy among the accepted inputs.
        confidence: The chance, over the draw of the calibration rows, that no false promise is made.
        threshold: Inputs at least this confident are accepted; ``None`` if no promise can be made.
        calibration_rows: How many rows the tests had.
        coverage: The share of them that is accepted.
        offer: Without a promise, a lower accuracy that these rows do certify, if there is one.
        offer_coverage: The share of the rows that the offer accepts.
        rows_needed: Without a promise, roughly the calibration rows that it would take, if more would help.
        withheld: Why the rows can certify nothing, if they cannot.
        classes: For a promise per class, each one's ``class``, ``threshold``, the calibration ``rows`` that
            were answered so, and the ``rows_needed`` if it is never accepted and more would help.
        caveat: What else the promise rests on.
    """

    accuracy: float
    confidence: float
    threshold: float | None
    calibration_rows: int
    coverage: float
    offer: float | None = None
    offer_coverage: float | None = None
    rows_needed: int | None = None
    withheld: str | None = None
    classes: list[ClassEntry] | None = None
    caveat: str = ""

    @property
    def certified(self) -> bool:
        """Whether the promise is made."""
        return self.threshold is not None

    @property
    def thresholds(self) -> list[float]:
        """One for each class, or one for all. No confidence reaches 2."""
        given = [entry["threshold"] for entry in self.classes] if self.classes else [self.threshold]
        return [2.0 if threshold is None else threshold for threshold in given]

    def accepts(self, confidences: Tensor, answers: Tensor | None = None) -> Tensor:
        """The (rows,) mask of the answers that the promise covers. A promise per class needs the answers."""
        if not self.classes:
            return confidences.float() >= self.thresholds[0]
        return confidences.float() >= confidences.float().new_tensor(self.thresholds)[answers]

    @property
    def message(self) -> str:
        """The promise in plain words, or what can be promised instead."""
        wanted = _percent(self.accuracy)
        sure = _percent(self.confidence)
        rows = f"{self.calibration_rows:,}"
        if self.certified:
            scope = "accepted answers of each class" if self.classes else "accepted answers"
            return (
                f"With {sure} confidence, at least {wanted} of the {scope} are right, for data "
                f"drawn like the validation set; {self.coverage:.1%} of the {rows} calibration rows "
                f"are accepted.{self._never_accepted()}{self.caveat}"
            )
        if self.withheld:
            return f"An accuracy of {wanted} cannot be promised, so nothing is accepted: {self.withheld}"
        message = (
            f"An accuracy of {wanted} cannot be promised with {sure} confidence from {rows} calibration "
            "rows, so nothing is accepted. "
        )
        if self.classes:
            return message.rstrip() + self._never_accepted()
        if self.offer is not None:
            message += f"accuracy={self.offer:g} can be, and accepts {self.offer_coverage:.1%} of them. "
        if self.accuracy == 1:
            return message + "No number of rows can prove 100%."
        if self.rows_needed is None:
            return (
                message + f"Even the most confident answers fall short of {wanted}: it takes better charts."
            )
        return message + f"It would take roughly {self.rows_needed:,} calibration rows or more."

    def _never_accepted(self) -> str:
        def reason(entry: ClassEntry) -> str:
            needed = entry["rows_needed"]
            return (
                f"has {entry['rows']:,} such answers and needs about {needed:,}" if needed else "falls short"
            )

        left = [
            f"{entry['class']!r} {reason(entry)}"
            for entry in self.classes or ()
            if entry["threshold"] is None
        ]
        more = f", and {len(left) - 8} more" * (len(left) > 8)
        return f" Never accepted: {', '.join(left[:8])}{more}." if left else ""

    def summary(self) -> dict[str, Any]:
        """Plain data for a report."""
        return {**asdict(self), "certified": self.certified, "message": self.message}


def _percent(fraction: float) -> str:
    return f"{100 * fraction:.10g}%"


def certify(
    confidences: Tensor,
    correct: Tensor,
    reference: Tensor,
    accuracy: float,
    confidence: float = 0.95,
    offers: Sequence[float] = OFFERS,
) -> Promise:
    """Find the lowest threshold at which an accuracy can be promised.

    Args:
        confidences: (rows,) on the calibration rows, which must have fitted and chosen nothing.
        correct: (rows,) whether each of those answers is right.
        reference: Confidences on other rows, such as those of the fit. They fix in advance which thresholds
            are tested and where testing starts. A poor reference costs coverage, never validity.
        accuracy: The wanted accuracy among the accepted inputs.
        confidence: How sure the promise must be.
        offers: The accuracies to try if the wanted one fails, highest first.

    >>> sure = torch.full((400,), 0.999)
    >>> certify(sure, torch.ones(400, dtype=torch.bool), sure, 0.99).coverage
    1.0
    >>> certify(sure[:100], torch.ones(100, dtype=torch.bool), sure, 0.99).rows_needed
    299
    """
    risk = 1 - check_level(confidence, "confidence")
    n_rows = len(confidences)
    tests = _Tests(confidences.detach().float().cpu(), correct.cpu(), reference.detach().float().cpu())

    def attempt(accuracy: float) -> Promise:
        passed = tests.last_passed(accuracy, risk)
        if passed is None:
            return Promise(accuracy, confidence, None, n_rows, 0.0)
        coverage = int(tests.accepted[passed]) / max(n_rows, 1)
        return Promise(accuracy, confidence, float(tests.thresholds[passed]), n_rows, coverage)

    promise = attempt(accuracy)
    if promise.certified:
        return promise
    promise = replace(promise, rows_needed=tests.rows_needed(accuracy, risk))
    for offer in (attempt(lower) for lower in offers if lower < accuracy):
        if offer.certified:
            return replace(promise, offer=offer.accuracy, offer_coverage=offer.coverage)
    return promise


def certify_classes(
    confidences: Tensor,
    answers: Tensor,
    labels: Tensor,
    held: Tensor,
    reference: Tensor,
    *,
    classes: Sequence[ClassName],
    accuracy: float,
    confidence: float,
) -> Promise:
    """`certify` the answers of each class apart, with the risk shared equally among the classes.

    All the tensors are (rows,). ``held`` masks the calibration rows, and ``reference`` the others.
    """
    class_confidence = 1 - (1 - confidence) / len(classes)
    entries: list[ClassEntry] = []
    for position, name in enumerate(classes):
        rows = held & (answers == position)
        others = reference & (answers == position)
        correct = labels[rows] == position
        found = certify(
            confidences[rows], correct, confidences[others], accuracy, class_confidence, offers=()
        )
        entries.append(
            {
                "class": name,
                "threshold": found.threshold,
                "rows": found.calibration_rows,
                "rows_needed": found.rows_needed,
            }
        )
    lowest = min((entry["threshold"] for entry in entries if entry["threshold"] is not None), default=None)
    promise = Promise(accuracy, confidence, lowest, int(held.sum()), 0.0, classes=entries)
    accepted = promise.accepts(confidences[held], answers[held])
    return replace(promise, coverage=int(accepted.sum()) / max(len(accepted), 1))


def disproves(correct: Tensor, accuracy: float, tests: int = 1) -> bool:
    """Whether the (rows,) mask of the accepted answers that are right falls short by more than chance.

    >>> disproves(torch.arange(1000) < 940, 0.95), disproves(torch.arange(1000) < 930, 0.95)
    (False, True)
    """
    from scipy.special import bdtr

    return bool(bdtr(int(correct.sum()), len(correct), accuracy) < FALSE_DISPROOF / tests)


def clean_rows_needed(accuracy: float, risk: float) -> int:
    """How many accepted rows, none of them wrong, prove an accuracy strictly between 0 and 1.

    >>> clean_rows_needed(0.99, 0.05)
    299
    """
    return math.ceil(math.log(risk) / math.log(accuracy))


class _Tests:
    """The candidate thresholds, from the strictest down to 0, and the calibration rows that reach each."""

    def __init__(self, confidences: Tensor, correct: Tensor, reference: Tensor) -> None:
        self.n_rows = len(confidences)
        reference = reference.double().sort().values
        places = torch.arange(1, CANDIDATES) * len(reference) // CANDIDATES
        quantiles = reference[places] if len(reference) else reference
        self.thresholds = torch.cat([quantiles, reference.new_zeros(1)]).unique().flip(0)
        confidences, order = confidences.double().sort()
        self.accepted, self.errors = self._above(confidences, ~correct.bool()[order])
        # What the reference leads one to expect of the calibration rows, were its confidences exact.
        size, errors = self._above(reference, 1 - reference)
        self.expected_size = size * self.n_rows / max(len(reference), 1)
        self.expected_rate = errors / size.clamp(min=1)

    def _above(self, ascending: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """How many rows reach each threshold, and the sum of their values."""
        count = len(ascending) - torch.searchsorted(ascending, self.thresholds)
        return count, torch.cat([ascending.new_zeros(1), values.flip(0).double().cumsum(0)])[count]

    def last_passed(self, accuracy: float, risk: float) -> int | None:
        """Test in a fixed sequence. Each start adds its share of the risk, and a failure spends what is held.

        This is Wiens's fallback procedure: the chance that any false threshold passes is at most ``risk``.
        """
        from scipy.special import bdtr

        last = len(self.thresholds) - 1
        if not 0 < accuracy < 1:
            return last if accuracy == 0 else None
        # Testing starts where the expected errors lie the most standard deviations under those allowed.
        room = self.expected_size.sqrt() * (1 - accuracy - self.expected_rate)
        likeliest = float(self.expected_size[room.argmax()])
        shares = [0.0] * len(self.thresholds)
        for fraction, share in STARTS:
            # The margin allows for the calibration rows reaching a threshold less often than expected.
            size = max(fraction * likeliest, 1.15 * clean_rows_needed(accuracy, share * risk))
            start = int((self.expected_size < size).sum())
            shares[start if start < last and self.expected_size[start] < self.n_rows else last] += share
        chances = bdtr(self.errors.long().numpy(), self.accepted.numpy(), 1 - accuracy)
        held = 0.0
        passed = None
        for place, (share, chance) in enumerate(zip(shares, chances, strict=True)):
            held += share * risk
            if held and chance <= held:
                passed = place
            else:
                held = 0.0
        return passed

    def rows_needed(self, accuracy: float, risk: float) -> int | None:
        """The calibration rows at which the error rates seen here would pass, by Chernoff's bound."""
        if accuracy == 1:
            return None
        least = clean_rows_needed(accuracy, risk)
        rate = self.errors / self.accepted.clamp(min=1)
        # A handful of right answers at the very top is no sign that more rows would help.
        hopeful = (
            (rate < 1 - accuracy) & (self.accepted >= min(least, self.n_rows) / 10) & (self.accepted > 0)
        )
        if not hopeful.any():
            return least if self.n_rows < least else None
        divergence = torch.xlogy(rate, rate / (1 - accuracy)) + torch.xlogy(1 - rate, (1 - rate) / accuracy)
        rows = -math.log(risk) / divergence * self.n_rows / self.accepted
        estimate = math.ceil(float(rows[hopeful].min()))
        return estimate if estimate > self.n_rows else 2 * self.n_rows
