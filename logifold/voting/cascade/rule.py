"""A rule that asks a few charts in turn, each only about the inputs that are still in doubt."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from logifold.voting.cascade.stage import Stage, doubt, group_masses, read, revise, terms
from logifold.voting.domains import answers
from logifold.voting.evidence import Evidence
from logifold.voting.outputs import Logits, asker, count_rows
from logifold.voting.promise.certificate import Promise, certify_vote
from logifold.voting.promise.conformal import class_sets, safe_targets, thick_targets
from logifold.voting.rule import Ask, Rule
from logifold.voting.targets import owners
from logifold.voting.vote import Reasons, Vote


class Cascade(Rule):
    """The rule of a compressed committee. Its stages are given, so fitting only certifies a promise.

    Args:
        stages: In the order of asking. They must have been chosen without the calibration rows.
        confidence: How sure a promise of accuracy must be.
        coverage: How often `Vote.class_set` must hold the label.

    Attributes:
        promise: What was certified, if an accuracy was asked for.
    """

    name = "cascade"
    groups: Tensor  # (stages, classes)
    thick: Tensor  # (thick targets, classes)

    def __init__(self, stages: Sequence[Stage], confidence: float = 0.95, coverage: float = 0.95) -> None:
        super().__init__()
        self.stages, self.confidence, self.coverage = tuple(stages), confidence, coverage
        self.promise: Promise | None = None

    def learn(self, evidence: Evidence) -> None:
        charts = [self.atlas.charts[stage.chart] for stage in self.stages]
        groups = [owners(targets, len(self.atlas.classes)) % (len(targets) + 1) for targets in charts]
        self.register_buffer("groups", torch.stack(groups))
        self.register_buffer("thick", thick_targets(self.atlas))
        self.to(evidence.labels.device)
        self.promise = None
        if self.accuracy is not None:
            evidence = evidence.distinct()
            self.promise, self._cutoffs = certify_vote(
                self.vote(evidence.logits).probabilities,
                evidence,
                self.accuracy,
                self.confidence,
                self.coverage,
            )
            if not self.promise.certified:
                warnings.warn(self.promise.message, stacklevel=3)

    def forward(self, logits: Logits) -> Vote:
        return self.vote_lazily(asker(logits, self.device), count_rows(logits))

    @torch.no_grad()
    def vote_lazily(self, ask: Ask, n_rows: int) -> Vote:
        probabilities = self._uniform(n_rows)
        for _ in self._revisions(ask, probabilities):
            pass
        probabilities = probabilities.T.contiguous()
        confidence, prediction = probabilities.max(1)
        vote = Vote(prediction, confidence.clamp_(max=1), confidence >= 0, probabilities, self.atlas.classes)
        if self.promise is not None:
            vote.accepted = self.promise.accepts(confidence)
            cutoffs = torch.full_like(confidence, self._cutoffs[0]).masked_fill_(
                vote.accepted, self._cutoffs[1]
            )
            vote.class_set = class_sets(probabilities, cutoffs)
            vote.safe_target = safe_targets(vote.class_set, self.thick)
        return vote

    @torch.no_grad()
    def reasons(self, logits: Logits) -> Reasons:
        """A chart's weight is its share of all the probability that the stages moved."""
        names, n_rows = list(self.atlas.charts), count_rows(logits)
        probabilities = self._uniform(n_rows)
        moved = probabilities.new_zeros(n_rows, len(names))
        for stage, rows, before, after in self._revisions(asker(logits, self.device), probabilities):
            moved[rows, names.index(stage.chart)] = (after - before).abs().sum(0) + 1e-30
        heard = [answers(logits[name].to(self.device)) for name in names]
        said, certainty = (torch.stack(columns, dim=1) for columns in zip(*heard, strict=True))
        return Reasons(self.atlas, said, certainty.float(), moved / moved.sum(1, keepdim=True))

    def summary(self) -> dict[str, Any]:
        if self.promise is None:
            return {}
        return {"promise": {**self.promise.summary(), "set_coverage": self.coverage}}

    def _uniform(self, n_rows: int) -> Tensor:
        n_classes = len(self.atlas.classes)
        return torch.full((n_classes, n_rows), 1 / n_classes, dtype=torch.float32, device=self.device)

    def _revisions(self, ask: Ask, probabilities: Tensor) -> Iterator[tuple[Stage, Tensor, Tensor, Tensor]]:
        """Revise the (classes, rows) probabilities in place. Yields each stage's rows, before and after."""
        for stage, group in zip(self.stages, self.groups, strict=True):
            masses = group_masses(probabilities, group, len(self.atlas.charts[stage.chart]))
            rows = (doubt(masses) >= stage.threshold).nonzero().squeeze(1)
            if not len(rows):
                continue
            # The network runs at the caller's precision, and only the vote is shielded from autocast.
            logits = ask(stage.chart, rows)
            with torch.autocast(self.device.type, enabled=False):
                before, masses = probabilities[:, rows], masses[:, rows]
                table = terms(masses, read(logits), self.atlas.is_full(stage.chart))
                probabilities[:, rows] = after = revise(
                    before, masses, group, table, table.new_tensor(stage.weights)
                )
            yield stage, rows, before, after
