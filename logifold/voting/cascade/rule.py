"""A rule that asks a few charts in turn, each only about the inputs that are still in doubt."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from logifold.voting.cascade.stage import Stage, doubt, group_masses, read, revise, terms
from logifold.voting.domains import answers
from logifold.voting.evidence import Evidence
from logifold.voting.outputs import Logits, asker, count_rows
from logifold.voting.promise.rule import CertifiedRule
from logifold.voting.rule import Ask
from logifold.voting.targets import owners
from logifold.voting.vote import Reasons, Vote


class Cascade(CertifiedRule):
    """The rule of a compressed committee. Its stages are given, so fitting only certifies a promise.

    Args:
        stages: In the order of asking. They must have been chosen without the calibration rows.
        confidence: How sure a promise of accuracy must be.
        coverage: How often `Vote.class_set` must hold the label.
    """

    name = "cascade"
    groups: Tensor  # (stages, classes)

    def __init__(self, stages: Sequence[Stage], confidence: float = 0.95, coverage: float = 0.95) -> None:
        super().__init__(confidence, coverage)
        self.stages = tuple(stages)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "thick" in self._buffers:  # Its name in older pickles.
            self._buffers["_thick"] = self._buffers.pop("thick")

    def learn(self, evidence: Evidence) -> None:
        charts = [self.atlas.charts[stage.chart] for stage in self.stages]
        groups = [owners(targets, len(self.atlas.classes)) % (len(targets) + 1) for targets in charts]
        self.register_buffer("groups", torch.stack(groups))
        self.to(evidence.labels.device)
        distinct = evidence if self.accuracy is None else evidence.distinct()
        self.certify(lambda logits: self.vote(logits).probabilities, distinct)

    def forward(self, logits: Logits) -> Vote:
        return self.vote_lazily(asker(logits, self.device), count_rows(logits))

    @torch.no_grad()
    def vote_lazily(self, ask: Ask, n_rows: int) -> Vote:
        probabilities = self._uniform(n_rows)
        for _ in self._revisions(ask, probabilities):
            pass
        return self.decide(probabilities.T.contiguous())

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
                weights = table.new_tensor(stage.weights)
                probabilities[:, rows] = after = revise(before, masses, group, table, weights)
            yield stage, rows, before, after
