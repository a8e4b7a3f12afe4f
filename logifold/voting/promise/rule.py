"""Probabilities in, a `Vote` out: the one place where answers are chosen, accepted and given their sets."""

import json
import warnings
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from logifold.errors import listing
from logifold.voting.evidence import Evidence
from logifold.voting.outputs import Logits
from logifold.voting.promise.certificate import Promise, certify, check_level
from logifold.voting.promise.conformal import class_sets, conformal_cutoff, safe_targets, thick_targets
from logifold.voting.rule import Rule
from logifold.voting.vote import Vote


class CertifiedRule(Rule):
    """A rule that gives probabilities. Its `learn` ends with `certify`, and its `forward` with `decide`.

    Args:
        confidence: How sure a promise of accuracy must be.
        coverage: How often `Vote.class_set` must hold the label.

    Attributes:
        promise: What was certified, if an accuracy was asked for.
    """

    promise: Promise | None
    certificate: Tensor  # JSON, since casting the module to half precision must not move a threshold
    _thick: Tensor  # (thick targets, classes)

    def __init__(self, confidence: float = 0.95, coverage: float = 0.95) -> None:
        super().__init__()
        self.confidence = check_level(confidence, "confidence")
        self.coverage = check_level(coverage, "coverage")
        self.promise = None

    def certify(self, probabilities: Callable[[Logits], Tensor], evidence: Evidence) -> None:
        """Test a function of (rows, classes) probabilities, which the calibration rows did not shape."""
        certificate, held = {}, evidence.calibration
        if self.accuracy is not None and evidence.trained:
            reason = (
                f"the validation rows were used to train {listing(sorted(evidence.trained), 3)}. Validate on "
                "other rows, or vote without those charts."
            )
            promise = Promise(self.accuracy, self.confidence, None, int(held.sum()), 0.0, withheld=reason)
            certificate = {"promise": asdict(promise), "cutoffs": [0.0, 0.0]}
        elif self.accuracy is not None:
            given = probabilities(evidence.logits)
            labels, held = evidence.labels.to(given.device), held.to(given.device)
            sure, said = given.max(1)
            promise = certify(sure[held], (said == labels)[held], sure[~held], self.accuracy, self.confidence)
            truth, accepted = given.gather(1, labels[:, None])[:, 0], promise.accepts(sure)
            # The rejected rows get a cutoff to themselves: one shared with the easy rows would fail them.
            cutoffs = [conformal_cutoff(truth[held & part], self.coverage) for part in (~accepted, accepted)]
            certificate = {"promise": asdict(promise), "cutoffs": cutoffs}
        self.register_buffer("certificate", torch.tensor(list(json.dumps(certificate).encode())).byte())
        self.to(evidence.labels.device)

    def prepare(self) -> None:
        certificate = json.loads(bytes(self.certificate.tolist()))
        self.promise = Promise(**certificate["promise"]) if certificate else None
        if self.promise is not None:
            self._cutoffs = certificate["cutoffs"]
            self.register_buffer("_thick", thick_targets(self.atlas).to(self.device), persistent=False)
            if not self.promise.certified:
                warnings.warn(self.promise.message, stacklevel=4)

    def decide(self, probabilities: Tensor) -> Vote:
        """The answers for (rows, classes) probabilities."""
        confidence, prediction = probabilities.max(1)
        confidence = confidence.clamp(max=1)  # Rounding may have left it just above.
        accepted = self.promise.accepts(confidence) if self.promise else torch.ones_like(prediction).bool()
        vote = Vote(prediction, confidence, accepted, probabilities, self.atlas.classes)
        if self.promise is not None:
            cutoffs = torch.full_like(confidence, self._cutoffs[0]).masked_fill_(accepted, self._cutoffs[1])
            vote.class_set = class_sets(probabilities, cutoffs)
            vote.safe_target = safe_targets(vote.class_set, self._thick)
        return vote

    def summary(self) -> dict[str, Any]:
        return {"promise": {**self.promise.summary(), "set_coverage": self.coverage}} if self.promise else {}
