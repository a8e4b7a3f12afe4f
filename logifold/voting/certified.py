"""The base of the rules that give probabilities. It fits their `Decider`, and certifies its promise."""

import json
import math
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from logifold.errors import listing
from logifold.voting.certificate import Promise, certify, certify_classes, check_level
from logifold.voting.decider import Decider, Opinion, conformal_cutoff
from logifold.voting.decision import Decision
from logifold.voting.evidence import Evidence, rows_for_marks
from logifold.voting.goal import Goal
from logifold.voting.metrics import Metric
from logifold.voting.operating_point import OperatingPoint, find_operating_point
from logifold.voting.outputs import Logits
from logifold.voting.row_checks import scarce_classes
from logifold.voting.rule import Rule
from logifold.voting.targets import UNCLASSIFIED
from logifold.voting.tuning import fit_decision
from logifold.voting.vote import Vote

_BY_GROUP = " One row of each group was tested, so every group counts equally."
_OUT_OF_FOLD = (
    " It was tested out of fold. New rows get a model that has learnt from all the folds, which tends to do "
    "better, but for which this is an estimate and no proof."
)
_OTHER_MIX = (
    "an accuracy under the validation set's mix of classes says nothing of another `prior`. Leave `prior` "
    "out, or revalidate on rows of the new mix. The sets of per_class=true hold under any mix."
)


class CertifiedRule(Rule):
    """A rule that gives probabilities. Its `learn` ends with `certify`, and its `forward` with `decide`.

    `Glued` documents the arguments.

    Attributes:
        operating_point: The network whose choice of classes the answers keep, if they keep one's.
    """

    decider: Decider
    operating_point: OperatingPoint | None
    certificate: Tensor  # the two above as JSON, since a society saves only buffers

    def __init__(
        self,
        confidence: float | None = 0.95,
        coverage: float = 0.95,
        *,
        metric: Metric | None = None,
        costs: Any = None,
        prior: Any = None,
        per_class: bool = False,
        strangers: float | None = None,
        on_shift: str | None = None,
    ) -> None:
        super().__init__()
        self.confidence = None if confidence is None else check_level(confidence, "confidence")
        self.coverage = check_level(coverage, "coverage")
        self.goal = Goal.checked(metric, costs, prior, per_class, strangers, on_shift)
        self.operating_point = None

    @property
    def promise(self) -> Promise | None:
        """What was certified, if the rule was fitted for an accuracy and with a confidence."""
        return self.decider.promise if hasattr(self, "decider") and self.confidence else None

    @property
    def decision(self) -> Decision | None:
        """How the fitted rule chooses its answers, unless they are the likeliest classes."""
        return self.decider.decision if hasattr(self, "decider") else None

    def fitting_rows(self, evidence: Evidence) -> Evidence:
        """The rows that may shape the probabilities: all of them, unless something is to be certified."""
        self.goal.require_fit(self.atlas.classes)
        return evidence if self.accuracy is None and not self.goal.per_class else evidence.for_choosing()

    def certify(
        self,
        hear: Callable[[Logits], Opinion],
        evidence: Evidence,
        unseen: Callable[[Evidence], Tensor | None],
    ) -> None:
        """Fit the decision on the `fitting_rows`, and test it on the calibration rows.

        Args:
            hear: Gives the rule's opinion of some logits.
            evidence: All the validation rows.
            unseen: Gives (rows, classes) probabilities for some evidence, from fits that never saw its rows,
                or ``None`` if the rule's own will do.
        """
        goal = self.goal
        fitting = self.fitting_rows(evidence)
        decision = point = None
        if goal.moves_answers:
            probabilities = hear(fitting.logits).probabilities
            decision = fit_decision(goal, fitting, probabilities, lambda: unseen(fitting))
        elif goal.keeps_operating_point and len(fitting.labels):
            probabilities = hear(fitting.logits).probabilities
            point = self._find_operating_point(fitting, probabilities)
            decision = point.decision(probabilities) if point else None
        decider = Decider(self.atlas, decision)
        if self.accuracy is not None or goal.per_class or goal.strangers:
            decider = self._calibrated(decider, hear(evidence.logits), evidence)
        plain = {"decider": decider.to_plain(), "operating_point": point and asdict(point)}
        self.register_buffer("certificate", torch.tensor(list(json.dumps(plain).encode())).byte())
        self.to(evidence.labels.device)

    def _find_operating_point(self, evidence: Evidence, probabilities: Tensor) -> OperatingPoint | None:
        return find_operating_point(evidence, probabilities)

    def _calibrated(self, decider: Decider, opinion: Opinion, evidence: Evidence) -> Decider:
        """The decider with its limit of strangeness, its promise and the cutoffs of its sets."""
        labels = evidence.labels.cpu()
        calibration = evidence.calibration.cpu()
        tested = calibration & evidence.independent().cpu()
        truth = opinion.probabilities.cpu().float().gather(1, labels[:, None])[:, 0]
        if self.goal.strangers and opinion.strangeness is not None:
            # Labels play no part in it, so the rows that pass are still a fair sample of those that will.
            strangeness = opinion.strangeness.cpu()
            sample = strangeness if self.accuracy is None else strangeness[calibration]
            decider = replace(decider, strangest=_strangest(sample, self.goal.strangers))
        if self.goal.per_class:
            by_class = (truth[tested & (labels == position)] for position in range(len(self.atlas.classes)))
            cutoffs = [
                0.0 if evidence.trained else conformal_cutoff(part, self.coverage) for part in by_class
            ]
            decider = replace(decider, class_cutoffs=cutoffs)
        if self.accuracy is None:
            return decider
        if obstacle := self._obstacle_to_promise(evidence):
            promise = Promise(self.accuracy, self.confidence, None, int(tested.sum()), 0.0, withheld=obstacle)
            return replace(decider, promise=promise, cutoffs=[0.0, 0.0])
        # The rows say nothing of how often such an answer is right where its class does occur.
        is_scarce = scarce_classes(labels, len(self.atlas.classes)).tolist()
        scarce = [position for position in self.atlas.in_scope if is_scarce[position]]
        decider = replace(decider, scarce=scarce)
        # How many examples of out-of-scope inputs were given says nothing of how many will come.
        in_scope = self.atlas.is_in_scope(labels)
        promise = self._promise(
            decider(opinion).to("cpu"), labels, tested & in_scope, ~calibration & in_scope
        )
        promise = promise.among(int((tested & in_scope).sum()))
        accepted = replace(decider, promise=promise)(opinion).accepted.cpu()
        promise = replace(
            promise,
            caveat=_caveat(evidence, scarce, accepted[tested & ~in_scope]),
            validation_rows_needed=_validation_rows_needed(promise, evidence),
        )
        decider = replace(decider, promise=promise)
        # The rejected rows get a cutoff to themselves: one shared with the easy rows would fail them.
        cutoffs = [conformal_cutoff(truth[tested & part], self.coverage) for part in (~accepted, accepted)]
        return replace(decider, cutoffs=cutoffs)

    def _obstacle_to_promise(self, evidence: Evidence) -> str | None:
        if self.goal.prior is not None:
            return _OTHER_MIX
        if evidence.trained:
            return (
                f"the validation rows were used to train {listing(sorted(evidence.trained), 3)}. Validate on "
                "other rows, or vote without those members."
            )
        return None

    def _promise(self, vote: Vote, labels: Tensor, tested: Tensor, reference: Tensor) -> Promise:
        """Certify a threshold among the rows that a vote still accepts. The tensors are (rows,)."""
        assert self.accuracy is not None
        tested = tested & vote.accepted
        reference = reference & vote.accepted
        if self.goal.per_class:
            return certify_classes(
                vote.confidence,
                vote.prediction,
                labels,
                tested,
                reference,
                classes=self.atlas.classes,
                accuracy=self.accuracy,
                confidence=self.confidence,
            )
        correct = vote.prediction == labels
        return certify(
            vote.confidence[tested],
            correct[tested],
            vote.confidence[reference],
            self.accuracy,
            self.confidence,
        )

    def prepare(self) -> None:
        plain = json.loads(bytes(self.certificate.tolist()))
        self.decider = Decider.from_plain(self.atlas, plain["decider"])
        self.operating_point = plain["operating_point"] and OperatingPoint(**plain["operating_point"])
        promise = self.decider.promise
        if promise is not None and promise.threshold is None:
            warnings.warn(promise.message, stacklevel=4)
        if self.goal.strangers and self.decider.strangest is None:
            warnings.warn(
                f"No stranger is turned away: a rate of {self.goal.strangers:g} takes "
                f"{math.ceil(1 / self.goal.strangers) - 1:,} validation rows, or with `accuracy` as many "
                "calibration rows.",
                stacklevel=4,
            )

    def decide(self, opinion: Opinion, decision: Decision | None = None) -> Vote:
        """The answers, by the fitted decision unless another is given."""
        decider = self.decider if decision is None else replace(self.decider, decision=decision)
        return decider(opinion)

    def conclude(self, vote: Vote) -> Vote:
        return self.decider.adapted(vote).again(vote) if self.goal.adapts else vote

    def plain_probabilities(self, vote: Vote) -> Tensor:
        return self.decider.plain_probabilities(vote)

    def summary(self) -> dict[str, Any]:
        summary = {}
        if hasattr(self, "decider") and self.decider.promise:
            key = "promise" if self.promise else "estimated_threshold"
            summary[key] = {**self.decider.promise.summary(), "set_coverage": self.coverage}
        if self.operating_point:
            summary["operating_point"] = self.operating_point.summary(self.atlas.classes)
        return summary


def _strangest(strangeness: Tensor, rate: float) -> float | None:
    """The limit that at most this share of new rows reach, if the (rows,) sample is large enough to tell."""
    n_beyond = math.floor((len(strangeness) + 1) * rate + 1e-9)
    return float(strangeness.topk(n_beyond).values[-1]) if n_beyond else None


def _validation_rows_needed(promise: Promise, evidence: Evidence) -> int | None:
    """The size, to two digits, of a validation set like this one with the rows that a refusal asks for."""
    if promise.rows_needed is None or evidence.share == 0:
        return None
    # Rows are marked by the group, and not every marked one is tested.
    independent = evidence.independent()
    marked = int((independent & evidence.calibration).sum())
    marks = promise.rows_needed * (marked / promise.calibration_rows if promise.calibration_rows else 1)
    rows = rows_for_marks(marks, evidence.share) * len(independent) / int(independent.sum())
    step = 10 ** max(int(math.log10(rows)) - 1, 0)
    return math.ceil(rows / step) * step


def _caveat(evidence: Evidence, scarce: list[int], let_in: Tensor) -> str:
    """What else a promise rests on. ``let_in`` is the (rows,) mask of the accepted out-of-scope rows."""
    caveat = ""
    if evidence.groups is not None:
        caveat += _BY_GROUP
    if evidence.out_of_fold:
        caveat += _OUT_OF_FOLD
    if scarce:
        names = listing([evidence.atlas.classes[position] for position in scarce], 8)
        caveat += f" The answers {names} are never accepted, as those classes have too few rows."
    if evidence.atlas.unclassified is not None:
        caveat += (
            f" That is of the inputs in scope. Of the {len(let_in):,} calibration rows that are "
            f"{UNCLASSIFIED!r}, {int(let_in.sum()):,} are accepted under another class."
        )
    return caveat
