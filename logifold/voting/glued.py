"""The glued vote: a fuzzy logifold whose weights are learned. docs/rules.md gives the formula."""

import json
import warnings
from collections import defaultdict
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from logifold.voting import glued_correction
from logifold.voting.conformal import class_sets, conformal_cutoff, safe_targets, thick_targets
from logifold.voting.evidence import Evidence
from logifold.voting.glued_terms import LONG_ROW, Reading
from logifold.voting.glued_trust import at_most, fit_trust
from logifold.voting.guarantees import Promise, certify, check_level
from logifold.voting.outputs import LazyLogits, Logits, count_rows
from logifold.voting.rule import Ask, Rule
from logifold.voting.targets import Targets, owners
from logifold.voting.vote import Reasons, Vote

#: Raised whenever the same evidence would give other buffers, so that saved fits go stale.
ALGORITHM = 3
#: Values that the correction's fit may hold. Rows beyond them are left out, at random.
CORRECTION_VALUES = 2**25


class Glued(Rule):
    """Trusts each chart by its certainty on the input, and glues the charts along the classes they share.

    It takes any mix of partial and coarse charts and gives calibrated probabilities. Without a wanted
    accuracy it fits on all rows. With one it fits on the rows that may choose, and certifies a threshold
    and conformal sets on the calibration rows.

    Args:
        confidence: How sure a promise of accuracy must be.
        coverage: How often `Vote.class_set` must hold the label.

    Attributes:
        voters: The charts with any weight. No other chart is read.
        promise: What was certified, if an accuracy was asked for.
    """

    name = "glued"
    # Buffers. Charts go in the order of their names and outputs in the order of their classes, so that
    # the order in which either was declared changes nothing.
    scales: Tensor  # (charts,)
    weights: Tensor  # (charts, terms)
    bias: Tensor  # (classes,)
    correction: Tensor  # (classes, the voters' outputs), or (classes, 0) without one
    certificate: Tensor  # JSON, since casting the module to half precision must not move a threshold

    def __init__(self, confidence: float = 0.95, coverage: float = 0.95) -> None:
        super().__init__()
        self.confidence = check_level(confidence, "confidence")
        self.coverage = check_level(coverage, "coverage")

    def signature(self) -> dict[str, Any]:
        return {"algorithm": ALGORITHM, "confidence": self.confidence, "coverage": self.coverage}

    @torch.no_grad()
    def learn(self, evidence: Evidence) -> None:
        # Fitting runs on the CPU, so every device gets the same weights.
        fitting = evidence if self.accuracy is None else evidence.for_choosing()
        for key, tensor in vars(fit_trust(fitting)).items():
            self.register_buffer(key, tensor)
        self.register_buffer("correction", self.bias.new_zeros(len(self.bias), 0))
        self._arrange()
        self._correct(fitting)
        certificate = {} if self.accuracy is None else self._certify(evidence, self.accuracy)
        self.register_buffer("certificate", torch.tensor(list(json.dumps(certificate).encode())).byte())
        self.to(evidence.labels.device)

    def _correct(self, evidence: Evidence) -> None:
        n_classes, n_outputs = len(self.atlas.classes), self.values_per_row() - len(self.atlas.classes)
        if (
            n_classes > glued_correction.MAX_CLASSES
            or not 0 < n_outputs <= glued_correction.MAX_OUTPUTS
            or len(evidence.labels) < glued_correction.MIN_ROWS
        ):
            return
        evidence = at_most(evidence, CORRECTION_VALUES // (n_outputs + 20 * n_classes))
        roots = torch.cat([self._read(evidence.logits, name).roots() for name in self.voters])
        scores = self._scores(evidence.logits)
        fitted = glued_correction.fit_correction(roots[self._class_order()], scores, evidence.labels.cpu())
        if fitted is not None:
            self.correction, self.bias = fitted[0], self.bias + fitted[1]
            self._arrange()

    def _certify(self, evidence: Evidence, accuracy: float) -> dict[str, Any]:
        probabilities, labels = self._probabilities(evidence.logits), evidence.labels.cpu()
        confidences, predictions = probabilities.max(1)
        held = evidence.calibration.cpu()
        correct = predictions == labels
        promise = certify(confidences[held], correct[held], confidences[~held], accuracy, self.confidence)
        # The rejected rows get a cutoff of their own: one shared with the easy rows would fail them.
        truth, accepted = probabilities.gather(1, labels[:, None])[:, 0], promise.accepts(confidences)
        cutoffs = [conformal_cutoff(truth[held & part], self.coverage) for part in (~accepted, accepted)]
        return {"promise": asdict(promise), "cutoffs": cutoffs}

    def prepare(self) -> None:
        self._arrange()
        certificate = json.loads(bytes(self.certificate.tolist()))
        self.promise = Promise(**certificate["promise"]) if certificate else None
        if self.promise is not None:
            self._cutoffs = certificate["cutoffs"]
            self._derive("_thick", thick_targets(self.atlas))
            if not self.promise.certified:
                warnings.warn(self.promise.message, stacklevel=3)

    def _arrange(self) -> None:
        """Lay the buffers out for `_scores`. Voters with the same targets add up before they are placed."""
        names, n_classes = sorted(self.atlas.charts), len(self.atlas.classes)
        self._scale = dict(zip(names, self.scales.tolist(), strict=True))
        self._weights = dict(zip(names, self.weights.tolist(), strict=True))
        self.voters = tuple(name for name in names if any(self._weights[name]))
        groups: dict[Targets, list[str]] = defaultdict(list)
        for name in self.voters:
            groups[self.atlas.charts[name]].append(name)
        in_order = tuple((position,) for position in range(n_classes))
        # Per group: its voters, and where its classes lie in `_places`, unless they need no placing.
        self._groups: list[tuple[list[str], slice | None]] = []
        places, start = [torch.zeros(2, 0, dtype=torch.long)], 0
        for targets, voters in groups.items():
            owner = owners(targets, n_classes)
            (classes,) = (owner >= 0).nonzero().T
            places.append(torch.stack([classes, owner[classes]]))
            self._groups.append((voters, None if targets == in_order else slice(start, start + len(classes))))
            start += len(classes)
        self._derive("_places", torch.cat(places, dim=1))
        if self.correction.numel():
            self._derive("_declared_order", self._class_order().argsort())

    def _derive(self, key: str, tensor: Tensor) -> None:
        self.register_buffer(key, tensor.to(self.device), persistent=False)

    def _class_order(self) -> Tensor:
        """The permutation of the voters' outputs, end to end, that sorts each voter's by class."""
        outputs = [(name, target) for name in self.voters for target in self.atlas.charts[name]]
        return torch.tensor(sorted(range(len(outputs)), key=outputs.__getitem__))

    def _read(self, logits: Logits, name: str) -> Reading:
        return Reading.of(logits[name].detach().to(self.device), self._scale[name])

    def _scores(self, logits: Logits) -> Tensor:
        """The unnormalized log-probabilities, (classes, rows), reading one chart at a time."""
        bias, n_rows = self.bias.float(), count_rows(logits)
        scores = bias[:, None].repeat(1, n_rows) if len(bias) < LONG_ROW else bias.repeat(n_rows, 1).T
        roots = {}
        for voters, place in self._groups:
            total = scores if place is None else None
            for name in voters:
                reading = self._read(logits, name)
                ballot = reading.ballot(self._weights[name])
                total = ballot if total is None else total.add_(ballot)
                if self.correction.numel():
                    roots[name] = reading.roots()
            if place is not None and total is not None:
                classes, outputs = self.get_buffer("_places")[:, place]
                if scores.is_contiguous():
                    scores.index_add_(0, classes, total.index_select(0, outputs))
                else:
                    scores.T.index_add_(1, classes, total.T.index_select(1, outputs))
        if roots:
            correction = self.correction.float()[:, self.get_buffer("_declared_order")]
            scores.addmm_(correction, torch.cat([roots[name] for name in self.voters]))
        return scores

    def _probabilities(self, logits: Logits) -> Tensor:
        scores = self._scores(logits)
        return scores.softmax(0).T.contiguous() if len(scores) < LONG_ROW else scores.T.softmax(1)

    def values_per_row(self) -> int:
        return sum(len(self.atlas.charts[name]) for name in self.voters) + len(self.atlas.classes)

    def forward(self, logits: Logits) -> Vote:
        probabilities = self._probabilities(logits)
        confidence, prediction = probabilities.max(1)
        if self.promise is None:
            return Vote(prediction, confidence, torch.ones_like(prediction, dtype=torch.bool), probabilities)
        accepted = self.promise.accepts(confidence)
        cutoffs = torch.full_like(confidence, self._cutoffs[0]).masked_fill_(accepted, self._cutoffs[1])
        sets = class_sets(probabilities, cutoffs)
        safe = safe_targets(sets, self.get_buffer("_thick"))
        return Vote(prediction, confidence, accepted, probabilities, class_set=sets, safe_target=safe)

    def vote_lazily(self, ask: Ask, n_rows: int) -> Vote:
        rows = torch.arange(n_rows, device=self.device)
        answers = {name: ask(name, rows) for name in self.voters}
        return self.vote(LazyLogits(answers, n_rows, lambda name, part: answers[name][part]))

    @torch.no_grad()
    def reasons(self, logits: Logits) -> Reasons:
        """Weigh each chart by how far its ballot lifts its answer, times the chance that it is at home.

        A chart is at home when the label lies in its flat target, so a specialist abroad counts for little.
        """
        probabilities = self.vote(logits).probabilities
        said, certainty, weight = [], [], []
        for name, targets in self.atlas.charts.items():
            values = logits[name].to(self.device)
            ballot = Reading.of(values, self._scale[name]).ballot(self._weights[name])
            known = owners(targets, len(self.atlas.classes)).to(self.device) >= 0
            lift = (ballot.amax(0) - ballot.mean(0)).clamp(min=0)
            weight.append(lift * probabilities[:, known].sum(1))
            if name in self.voters or not self.voters:
                # Where no ballot lifts anything, the voters share the answer evenly.
                weight[-1] += 1e-30
            said.append(values.argmax(1))
            certainty.append(values.to(torch.promote_types(values.dtype, torch.float32)).softmax(1).amax(1))
        weights = torch.stack(weight, dim=1)
        shares = weights / weights.sum(1, keepdim=True)
        return Reasons(self.atlas, torch.stack(said, dim=1), torch.stack(certainty, dim=1).float(), shares)

    def summary(self) -> dict[str, Any]:
        if self.promise is None:
            return {}
        return {"promise": {**self.promise.summary(), "set_coverage": self.coverage}}
