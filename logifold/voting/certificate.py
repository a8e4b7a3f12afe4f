"""A promise of accuracy among the accepted inputs, certified by exact binomial tests."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from numbers import Real
from statistics import NormalDist
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.voting.scores import accuracy_interval
from logifold.voting.targets import UNCLASSIFIED, ClassName

#: How many thresholds are tested at most.
CANDIDATES = 200
#: Where testing starts, as a fraction of the likeliest size to pass, and each start's share of the error.
STARTS = ((0.33, 0.1), (1.0, 0.9))
#: New rows are taken to have this many times the errors that the fitted rows' confidences let one expect.
CAUTION = 1.25
#: How often the rows that a refusal asks for should be enough.
POWER = 0.9
#: The most lower accuracies that a refusal lists.
MOST_OFFERS = 3
#: The accuracies that are offered when the wanted one cannot be promised.
OFFERS = (0.9999, 0.9995, 0.999, 0.998, 0.995, 0.99, 0.98, 0.97, 0.95, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5)
#: How often the labels of new rows may seem to disprove a promise that is just true.
FALSE_DISPROOF = 0.01
_OF_AN_ESTIMATE = ("accuracy", "threshold", "interval", "calibration_rows", "coverage", "classes", "message")

ClassEntry = TypedDict(
    "ClassEntry", {"class": ClassName, "threshold": float | None, "rows": int, "rows_needed": int | None}
)


class Offer(TypedDict):
    """An accuracy that can be promised, and the share of the calibration rows that it accepts."""

    accuracy: float
    coverage: float


def check_level(level: float, name: str) -> float:
    """Refuse a confidence or a coverage that is not strictly between 0 and 1."""
    if not (isinstance(level, Real) and 0 < level < 1):
        raise LogifoldError(f"`{name}` must be a fraction between 0 and 1, such as 0.95, not {level!r}.")
    return float(level)


@dataclass(frozen=True)
class Promise:
    """The outcome of `certify`. With no ``confidence`` it is only an estimate, and says nothing else.

    Attributes:
        accuracy: The wanted accuracy among the accepted inputs.
        confidence: The chance, over the draw of the calibration rows, that no false promise is made.
        threshold: Inputs at least this confident are accepted; ``None`` if no promise can be made.
        calibration_rows: How many rows the tests had.
        coverage: The share of them that is accepted.
        offers: Without a promise, some lower accuracies that these rows do certify, highest first.
        rows_needed: Without a promise, roughly the calibration rows that it would take, if more would help.
        validation_rows_needed: The size of a validation set that has those.
        coverage_then: The share that it is expected to accept.
        interval: For an estimate, the 95% interval of the accuracy of the accepted calibration rows.
        withheld: Why the rows can certify nothing, if they cannot.
        classes: For a promise per class, each one's ``class``, ``threshold``, the calibration ``rows`` that
            were answered so, and the ``rows_needed`` if it is never accepted and more would help.
        caveat: What else the promise rests on.
    """

    accuracy: float
    confidence: float | None
    threshold: float | None
    calibration_rows: int
    coverage: float
    offers: list[Offer] = field(default_factory=list)
    rows_needed: int | None = None
    validation_rows_needed: int | None = None
    coverage_then: float | None = None
    interval: list[float] | None = None
    withheld: str | None = None
    classes: list[ClassEntry] | None = None
    caveat: str = ""

    @property
    def certified(self) -> bool:
        """Whether the promise is made."""
        return self.confidence is not None and self.threshold is not None

    @property
    def offer(self) -> float | None:
        """The highest of the `offers`."""
        return self.offers[0]["accuracy"] if self.offers else None

    @property
    def offer_coverage(self) -> float | None:
        """The share of the rows that it accepts."""
        return self.offers[0]["coverage"] if self.offers else None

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

    def among(self, n_rows: int) -> "Promise":
        """The same in terms of so many calibration rows, of which the untested ones are never accepted."""
        if n_rows == self.calibration_rows:
            return self
        tested = self.calibration_rows / n_rows
        return replace(
            self,
            calibration_rows=n_rows,
            coverage=self.coverage * tested,
            offers=[{**offer, "coverage": offer["coverage"] * tested} for offer in self.offers],
            rows_needed=self.rows_needed and math.ceil(self.rows_needed / (tested or 1)),
            coverage_then=self.coverage_then and self.coverage_then * tested,
        )

    @property
    def message(self) -> str:
        """The promise in plain words, or what can be promised instead."""
        if self.confidence is None:
            return self._estimate_message()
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
        if self.accuracy == 1:
            message += "No number of rows can prove 100%. "
        elif self.rows_needed is None:
            message += f"Even the most confident answers fall short of {wanted}: it takes better charts. "
        return (message + self._ways_out()).rstrip()

    def _ways_out(self) -> str:
        """A sentence, and under it a table."""
        ways = [
            (f"accuracy={offer['accuracy']:g}", f"{offer['coverage']:.0%}", "these") for offer in self.offers
        ]
        if self.validation_rows_needed:
            accepts = f"about {self.coverage_then:.0%}" if self.coverage_then else "-"
            rows = f"about {self.validation_rows_needed:,} in all"
            ways.insert(0, (f"accuracy={self.accuracy:g}", accepts, rows))
        if not ways:
            return ""
        table = [("Ask for", "Accepts", "Validation rows"), *ways]
        lines = "".join(f"\n  {asked:<17}{accepts:<12}{rows}" for asked, accepts, rows in table)
        return (
            f"Glued(confidence=None) estimates a threshold with no guarantee. These can be promised:{lines}"
        )

    def _estimate_message(self) -> str:
        wanted = _percent(self.accuracy)
        rows = f"{self.calibration_rows:,} calibration rows"
        if self.interval is None:
            reason = self.withheld or f"none reaches it on the {rows}."
            return f"No threshold is estimated for an accuracy of {wanted}, so nothing is accepted: {reason}"
        low, high = self.interval
        return (
            f"The threshold for an accuracy of {wanted} is an estimate, with no guarantee. It accepts "
            f"{self.coverage:.1%} of the {rows}, whose accuracy has the 95% interval {low:.1%} to "
            f"{high:.1%}.{self._never_accepted()}{self.caveat}"
        )

    def _never_accepted(self) -> str:
        def reason(entry: ClassEntry) -> str:
            needed = entry["rows_needed"]
            return (
                f"has {entry['rows']:,} such answers and needs about {needed:,}" if needed else "falls short"
            )

        left = [
            f"{entry['class']!r} {reason(entry)}"
            for entry in self.classes or ()
            if entry["threshold"] is None and entry["class"] != UNCLASSIFIED
        ]
        more = f", and {len(left) - 8} more" * (len(left) > 8)
        return f" Never accepted: {', '.join(left[:8])}{more}." if left else ""

    def summary(self) -> dict[str, Any]:
        """Plain data for a report."""
        plain = asdict(self) | {"message": self.message}
        if self.confidence is None:
            return {key: plain[key] for key in _OF_AN_ESTIMATE}
        del plain["interval"]
        offer = {"offer": self.offer, "offer_coverage": self.offer_coverage}
        return plain | offer | {"certified": self.certified}


def _percent(fraction: float) -> str:
    return f"{100 * fraction:.10g}%"


def certify(
    confidences: Tensor,
    correct: Tensor,
    reference: Tensor,
    accuracy: float,
    confidence: float | None = 0.95,
    offers: Sequence[float] = OFFERS,
) -> Promise:
    """Find the lowest threshold at which an accuracy can be promised.

    Args:
        confidences: (rows,) on the calibration rows, which must have fitted and chosen nothing.
        correct: (rows,) whether each of those answers is right.
        reference: Confidences on other rows, such as those of the fit. They fix in advance which thresholds
            are tested and where testing starts. A poor reference costs coverage, never validity.
        accuracy: The wanted accuracy among the accepted inputs.
        confidence: How sure the promise must be. With ``None``, the rows need only reach the accuracy.
        offers: The accuracies to try if the wanted one fails, highest first.

    >>> sure = torch.full((400,), 0.999)
    >>> certify(sure, torch.ones(400, dtype=torch.bool), sure, 0.99).coverage
    1.0
    >>> certify(sure[:100], torch.ones(100, dtype=torch.bool), sure, 0.99).certified
    False
    """
    n_rows = len(confidences)
    tests = _Tests(confidences.detach().float().cpu(), correct.cpu(), reference.detach().float().cpu())

    def at(accuracy: float, place: int | None) -> Promise:
        if place is None:
            return Promise(accuracy, confidence, None, n_rows, 0.0)
        coverage = int(tests.accepted[place]) / max(n_rows, 1)
        return Promise(accuracy, confidence, float(tests.thresholds[place]), n_rows, coverage)

    if confidence is None:
        estimate = at(accuracy, tests.last_reached(accuracy))
        return _with_interval(estimate, correct[estimate.accepts(confidences)])
    risk = 1 - check_level(confidence, "confidence")
    promise = at(accuracy, tests.last_passed(accuracy, risk))
    if promise.certified:
        return promise
    attempts = (at(lower, tests.last_passed(lower, risk)) for lower in offers if lower < accuracy)
    ways: list[Offer] = []
    for attempt in islice((each for each in attempts if each.certified), MOST_OFFERS):
        if not ways or attempt.coverage > ways[-1]["coverage"]:
            ways.append({"accuracy": attempt.accuracy, "coverage": attempt.coverage})
    rows_needed, coverage_then = tests.rows_needed(accuracy, risk)
    return replace(promise, offers=ways, rows_needed=rows_needed, coverage_then=coverage_then)


def _with_interval(estimate: Promise, correct: Tensor) -> Promise:
    """The estimate with its interval, from the (rows,) mask of the accepted answers that are right."""
    return replace(estimate, interval=list(accuracy_interval(correct))) if len(correct) else estimate


def certify_classes(
    confidences: Tensor,
    answers: Tensor,
    labels: Tensor,
    held: Tensor,
    reference: Tensor,
    *,
    classes: Sequence[ClassName],
    accuracy: float,
    confidence: float | None,
) -> Promise:
    """`certify` the answers of each class apart, with the risk shared equally among the classes.

    All the tensors are (rows,). ``held`` masks the calibration rows, and ``reference`` the others.
    """
    class_confidence = None if confidence is None else 1 - (1 - confidence) / len(classes)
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
    if confidence is None:
        promise = _with_interval(promise, (answers == labels)[held][accepted])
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
        self.confidences, order = confidences.double().sort()
        self.wrong = ~correct.bool()[order]
        self.accepted, self.errors = self._above(self.confidences, self.wrong)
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
        room = self.expected_size.sqrt() * (1 - accuracy - CAUTION * self.expected_rate)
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

    def last_reached(self, accuracy: float) -> int | None:
        """The most lenient threshold at which the rows themselves have the accuracy."""
        reached = (self.accepted > 0) & (self.errors <= (1 - accuracy) * self.accepted + 1e-9)
        return int(reached.nonzero().max()) if reached.any() else None

    def rows_needed(self, accuracy: float, risk: float) -> tuple[int | None, float | None]:
        """The calibration rows that would pass with a chance of `POWER`, and the share then accepted."""
        if accuracy == 1:
            return None, None
        least = clean_rows_needed(accuracy, risk)
        if not self.n_rows:
            return least, None
        size = torch.arange(1, self.n_rows + 1)
        errors = self.wrong.flip(0).double().cumsum(0)
        # The few errors among the surest rows are mostly luck, so a curve through all the rows stands in for
        # them, unless they are clearly more than it allows.
        smooth = _chances_of_error(self.confidences, self.wrong).flip(0).cumsum(0)
        rate = torch.maximum(smooth, errors - errors.sqrt()) / size
        room = 1 - accuracy - rate
        # No threshold parts rows of equal confidence.
        is_last = torch.cat([self.confidences.flip(0).diff() != 0, torch.tensor([True])])
        hopeful = (room > 0) & is_last & (size >= min(least, self.n_rows) / 10)
        if not hopeful.any():
            return (least if self.n_rows < least else None), None
        # The size of a one-sided test of a proportion, with a correction for continuity.
        spread = NormalDist().inv_cdf(1 - STARTS[-1][1] * risk) * math.sqrt(accuracy * (1 - accuracy))
        spreads = spread + NormalDist().inv_cdf(POWER) * (rate * (1 - rate)).sqrt()
        accepted = ((spreads + (spreads.square() + 2 * room).sqrt()) / (2 * room)).square()
        rows, place = (accepted * self.n_rows / size).where(hopeful, math.inf).min(0)
        # If these rows should have been enough, they were unlucky, and a few more must outweigh that.
        return math.ceil(max(float(rows), least, 1.1 * self.n_rows)), int(size[place]) / self.n_rows


def _chances_of_error(confidences: Tensor, wrong: Tensor) -> Tensor:
    """A logistic curve of the errors on the confidences' log-odds. All three are (rows,)."""
    from scipy.optimize import minimize

    doubts = (1 - confidences).logit(1e-4).numpy()
    is_wrong = wrong.numpy()

    def loss(line: np.ndarray) -> float:
        scores = line[0] + line[1] * doubts
        # On few errors, a weak prior takes the confidences at their word.
        prior = line[0] ** 2 / 50 + 2 * (line[1] - 1) ** 2
        return float((np.logaddexp(0, scores) - is_wrong * scores).sum() + prior)

    offset, slope = minimize(loss, [0.0, 1.0]).x
    return torch.from_numpy(offset + slope * doubts).sigmoid()
