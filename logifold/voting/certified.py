"""Probabilities in, a `Vote` out: the one place where answers are chosen, accepted and given their sets."""

import json
import math
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logifold.errors import listing
from logifold.voting.certificate import Promise, certify, certify_classes, check_level
from logifold.voting.conformal import class_sets, conformal_cutoff, safe_targets, thick_targets
from logifold.voting.decision import Decision
from logifold.voting.evidence import Evidence
from logifold.voting.goal import Goal
from logifold.voting.metrics import Metric
from logifold.voting.operating_point import OperatingPoint, find_operating_point
from logifold.voting.outputs import Logits
from logifold.voting.row_checks import scarce_classes
from logifold.voting.rule import Rule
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


class Opinion(NamedTuple):
    """What a rule makes of some rows, before any answer is chosen. `Vote` describes the fields."""

    probabilities: Tensor
    strangeness: Tensor | None = None
    disagreement: Tensor | None = None


class CertifiedRule(Rule):
    """A rule that gives probabilities. Its `learn` ends with `certify`, and its `forward` with `decide`.

    `Glued` documents the arguments.

    Attributes:
        promise: What was certified, if an accuracy was asked for.
        operating_point: The network whose choice of classes the answers keep, if they keep one's.
    """

    promise: Promise | None
    certificate: Tensor  # JSON, since casting the module to half precision must not move a threshold
    _thick: Tensor  # (thick targets, classes)
    decision: Decision | None
    operating_point: OperatingPoint | None
    _class_cutoffs: list[float] | None
    _strangest: float | None

    def __init__(
        self,
        confidence: float = 0.95,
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
        self.confidence = check_level(confidence, "confidence")
        self.coverage = check_level(coverage, "coverage")
        self.goal = Goal.checked(metric, costs, prior, per_class, strangers, on_shift)
        self.promise = None
        self.decision = None
        self.operating_point = None

    def fitting_rows(self, evidence: Evidence) -> Evidence:
        """The rows that may shape the probabilities: all of them, unless something is to be certified."""
        # Refused now, rather than after the fit.
        self.goal.cost_matrix(self.atlas.classes), self.goal.shares(self.atlas.classes)
        return evidence if self.accuracy is None and not self.goal.per_class else evidence.for_choosing()

    def certify(
        self, hear: Callable[[Logits], Opinion], evidence: Evidence, unseen: Callable[[Evidence], Tensor]
    ) -> None:
        """Fit the decision on the `fitting_rows`, and test it on the calibration rows.

        ``unseen`` gives (rows, classes) probabilities for some evidence, from fits that never saw its rows.
        """
        certificate: dict[str, Any] = {}
        decision = None
        fitting = self.fitting_rows(evidence)
        if self.goal.moves_answers:
            decision = fit_decision(
                self.goal,
                self.atlas.classes,
                hear(fitting.logits).probabilities,
                fitting.labels,
                lambda: unseen(fitting),
                fitting.groups,
            )
        elif self.goal.keeps_operating_point and len(fitting.labels):
            probabilities = hear(fitting.logits).probabilities
            if point := self._find_operating_point(fitting, probabilities):
                decision = point.decision(probabilities)
                certificate["operating_point"] = asdict(point)
        if decision is not None:
            certificate["decision"] = decision.to_plain()
        if self.accuracy is not None or self.goal.per_class or self.goal.strangers:
            opinion = Opinion(*(x if x is None else x.cpu() for x in hear(evidence.logits)))  # type: ignore[arg-type]
            certificate |= self._test(opinion, decision, evidence)
        self.register_buffer("certificate", torch.tensor(list(json.dumps(certificate).encode())).byte())
        self.to(evidence.labels.device)

    def _find_operating_point(self, evidence: Evidence, probabilities: Tensor) -> OperatingPoint | None:
        return find_operating_point(evidence, probabilities)

    def _test(self, opinion: Opinion, decision: Decision | None, evidence: Evidence) -> dict[str, Any]:
        labels, marks, found = evidence.labels.cpu(), evidence.calibration.cpu(), dict[str, Any]()
        held, familiar = marks & evidence.independent().cpu(), torch.ones_like(marks)
        truth = opinion.probabilities.gather(1, labels[:, None])[:, 0]
        if self.goal.strangers and opinion.strangeness is not None:
            # Labels play no part in it, so the rows that pass are still a fair sample of those that will.
            scores = opinion.strangeness[marks if self.accuracy is not None else familiar]
            if (n_beyond := math.floor((len(scores) + 1) * self.goal.strangers + 1e-9)) > 0:
                found["strangest"] = float(scores.topk(n_beyond).values[-1])
                familiar = opinion.strangeness < found["strangest"]
        if self.goal.per_class:
            own = (truth[held & (labels == position)] for position in range(len(self.atlas.classes)))
            found["class_cutoffs"] = [
                0.0 if evidence.trained else conformal_cutoff(part, self.coverage) for part in own
            ]
        if self.accuracy is None:
            return found
        if reason := _OTHER_MIX if self.goal.prior is not None else _trained(evidence):
            promise = Promise(self.accuracy, self.confidence, None, int(held.sum()), 0.0, withheld=reason)
            return found | {"promise": asdict(promise), "cutoffs": [0.0, 0.0]}
        _, sure, said = _answer(opinion.probabilities, decision)
        # The rows say nothing of how often such an answer is right where its class does occur.
        scarce = scarce_classes(labels, len(self.atlas.classes))
        found["scarce"] = scarce.nonzero()[:, 0].tolist()
        eligible = familiar & ~scarce[said]
        tested, others = held & eligible, ~marks & eligible
        if self.goal.per_class:
            levels = {"classes": self.atlas.classes, "accuracy": self.accuracy, "confidence": self.confidence}
            promise = certify_classes(sure, said, labels, tested, others, **levels)  # type: ignore[arg-type]
        else:
            promise = certify(
                sure[tested], (said == labels)[tested], sure[others], self.accuracy, self.confidence
            )
        caveat = _BY_GROUP * (evidence.groups is not None) + _OUT_OF_FOLD * evidence.out_of_fold
        if found["scarce"]:
            names = listing([self.atlas.classes[position] for position in found["scarce"]], 8)
            caveat += f" The answers {names} are never accepted, as those classes have too few rows."
        accepted = promise.accepts(sure, said) & eligible
        # The rejected rows get a cutoff to themselves: one shared with the easy rows would fail them.
        cutoffs = [conformal_cutoff(truth[held & part], self.coverage) for part in (~accepted, accepted)]
        return found | {"promise": asdict(replace(promise, caveat=caveat)), "cutoffs": cutoffs}

    def _certificate(self) -> dict[str, Any]:
        return json.loads(bytes(self.certificate.tolist()))

    def prepare(self) -> None:
        certificate = self._certificate()
        self.promise = Promise(**certificate["promise"]) if "promise" in certificate else None
        self.decision = Decision.from_plain(certificate["decision"]) if "decision" in certificate else None
        self._cutoffs, self._class_cutoffs = certificate.get("cutoffs", []), certificate.get("class_cutoffs")
        self._strangest = certificate.get("strangest")
        self._scarce: list[int] = certificate.get("scarce", [])
        point = certificate.get("operating_point")
        self.operating_point = OperatingPoint(**point) if point else None
        if self.promise is not None or self.goal.per_class:
            self.register_buffer("_thick", thick_targets(self.atlas).to(self.device), persistent=False)
        if self.promise is not None and not self.promise.certified:
            warnings.warn(self.promise.message, stacklevel=4)
        if self.goal.strangers and self._strangest is None:
            warnings.warn(
                f"No stranger is turned away: a rate of {self.goal.strangers:g} takes "
                f"{math.ceil(1 / self.goal.strangers) - 1:,} validation rows, or with `accuracy` as many "
                "calibration rows.",
                stacklevel=4,
            )

    def decide(self, opinion: Opinion, decision: Decision | None = None) -> Vote:
        """The answers, by the fitted decision unless another is given."""
        decision = decision or self.decision
        shifted, confidence, prediction = _answer(opinion.probabilities, decision)
        promised = self.promise.accepts(confidence, prediction) if self.promise else None
        accepted = torch.ones_like(prediction, dtype=torch.bool) if promised is None else promised
        if self._scarce:
            accepted &= ~torch.isin(prediction, prediction.new_tensor(self._scarce))
        if self._strangest is not None and opinion.strangeness is not None:
            accepted &= opinion.strangeness < self._strangest
        vote = Vote(prediction, confidence, accepted, shifted, self.atlas.classes)
        vote.strangeness, vote.disagreement = opinion.strangeness, opinion.disagreement
        if decision is not None and decision.prior is not None:
            vote.prior = dict(zip(self.atlas.classes, decision.prior.tolist(), strict=True))
        if self._class_cutoffs is not None:
            vote.class_set = opinion.probabilities >= shifted.new_tensor(self._class_cutoffs)
        elif self.promise is not None:
            cutoffs = torch.full_like(confidence, self._cutoffs[0]).masked_fill_(accepted, self._cutoffs[1])
            vote.class_set = class_sets(opinion.probabilities, cutoffs)
        if vote.class_set is not None:
            vote.safe_target = safe_targets(
                vote.class_set.scatter_(1, prediction[:, None], True), self._thick
            )
        return vote

    def vote(self, logits: Logits) -> Vote:
        return self.conclude(super().vote(logits))

    def vote_on_part(self, logits: Logits) -> Vote:
        return super().vote(logits) if self.goal.prior == "adapt" else self.vote(logits)

    def conclude(self, vote: Vote) -> Vote:
        if self.goal.prior != "adapt" or self.decision is None:
            return vote
        opinion = Opinion(self.plain_probabilities(vote), vote.strangeness, vote.disagreement)
        self.to(vote.probabilities.device)
        return self.decide(opinion, self.decision.adapted(opinion.probabilities))

    def plain_probabilities(self, vote: Vote) -> Tensor:
        if vote.prior is None or self.decision is None:
            return vote.probabilities
        used = replace(self.decision, prior=torch.tensor(list(vote.prior.values())))
        return used.to(vote.probabilities.device).unshifted(vote.probabilities)

    def summary(self) -> dict[str, Any]:
        summary = {}
        if self.promise:
            summary["promise"] = {**self.promise.summary(), "set_coverage": self.coverage}
        if self.operating_point:
            summary["operating_point"] = self.operating_point.summary(self.atlas.classes)
        return summary

    def exported_decision(self) -> dict[str, Any]:
        """The part of `exported` that `decide` stands for."""
        certificate = self._certificate()
        plan = {key: certificate.get(key) for key in ("decision", "cutoffs", "class_cutoffs", "strangest")}
        thick = [row.nonzero()[:, 0].tolist() for row in thick_targets(self.atlas)]
        thresholds = self.promise.thresholds if self.promise else [0.0]
        if self._scarce:
            each = thresholds * (len(self.atlas.classes) // len(thresholds))
            thresholds = [2.0 if position in self._scarce else x for position, x in enumerate(each)]
        return plan | {"thresholds": thresholds, "thick": thick}


def _answer(probabilities: Tensor, decision: Decision | None) -> tuple[Tensor, Tensor, Tensor]:
    """The (rows, classes) probabilities under the prior, and the (rows,) confidences and answers."""
    if decision is not None:
        decision = decision.to(probabilities.device)
        probabilities = decision.shifted(probabilities)
    worth = probabilities if decision is None else decision.worth(probabilities)
    confidence, prediction = worth.max(1)
    if worth is not probabilities:
        confidence = probabilities.gather(1, prediction[:, None])[:, 0]
    # Rounding may have left it just above 1.
    return probabilities, confidence.clamp(max=1), prediction


def _trained(evidence: Evidence) -> str | None:
    if not evidence.trained:
        return None
    return (
        f"the validation rows were used to train {listing(sorted(evidence.trained), 3)}. Validate on other "
        "rows, or vote without those charts."
    )
