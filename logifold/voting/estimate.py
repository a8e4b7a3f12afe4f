"""Accuracy without labels."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from logifold.voting.decision import Decision, mix_of
from logifold.voting.shift import Reference, Shift
from logifold.voting.vote import Vote

_ROUNDS = 30


@dataclass(frozen=True)
class Estimate:
    """The ``accuracy``, from ``low`` to ``high``: a 95% interval if it is ``trusted``, and else a guess."""

    accuracy: float
    low: float
    high: float
    trusted: bool

    @property
    def message(self) -> str:
        """The estimate in plain words."""
        figures = (
            f"Without labels, the accuracy is put at {self.accuracy:.1%} ({self.low:.1%} to {self.high:.1%})."
        )
        return figures + " It cannot be trusted, since the inputs have changed." * (not self.trusted)

    def summary(self) -> dict[str, Any]:
        """Plain data for a report."""
        return {**vars(self), "message": self.message}


def estimate_accuracy(reference: Reference, vote: Vote, shift: Shift) -> Estimate:
    """The mean probability of the answers, as in NannyML's CBPE, corrected for the kind of shift.

    Under another mix of classes, the probabilities are adapted to it. Under other inputs, answers tend to
    crowd into a few classes with undue confidence, so the probabilities are scaled back to the validation
    mix.
    """
    known = reference.vote
    rule = reference.rule
    probabilities, before = (rule.plain_probabilities(each).cpu().float() for each in (vote, known))
    decision = Decision(mix_of(before))
    accuracy = float((known.prediction == reference.labels).double().mean())
    # A rule need not be calibrated, so only the change in its probabilities is believed.
    offset = accuracy - _expected(before, known) - rule.optimism()
    hopeful = estimate = _expected(probabilities, vote) + offset
    if shift.kind == "mix":
        hopeful = estimate = _expected(decision.adapted(probabilities).shifted(probabilities), vote) + offset
    elif shift.kind == "inputs":
        for _ in range(_ROUNDS):
            probabilities = Decision(mix_of(probabilities), decision.mix).shifted(probabilities)
        estimate = _expected(probabilities, vote) + offset
    estimate = min(max(estimate, 0.0), 1.0)
    spread = max(estimate * (1 - estimate), 1 / len(known))
    margin = 1.96 * math.sqrt(spread * (1 / len(vote) + 1 / len(known))) + abs(hopeful - estimate)
    return Estimate(
        estimate, max(estimate - margin, 0.0), min(estimate + margin, 1.0), shift.kind != "inputs"
    )


def _expected(probabilities: Tensor, vote: Vote) -> float:
    return float(probabilities.gather(1, vote.prediction.cpu()[:, None]).double().mean())
