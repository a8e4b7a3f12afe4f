"""A rule that asks a few charts in turn, each only about the inputs that are still in doubt."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from logifold.voting.cascade.stage import Stage, doubt, group_masses, read, revise, terms
from logifold.voting.certified import CertifiedRule, Opinion
from logifold.voting.domains import answers
from logifold.voting.evidence import Evidence
from logifold.voting.operating_point import OperatingPoint
from logifold.voting.outputs import Logits, asker, count_rows, is_normalised
from logifold.voting.rule import Ask
from logifold.voting.targets import owners
from logifold.voting.vote import Reasons, Vote


class Cascade(CertifiedRule):
    """The rule of a compressed committee. Its stages are given, so fitting only certifies a promise.

    Args:
        stages: In the order of asking. They must have been chosen without the calibration rows.
        confidence: How sure a promise of accuracy must be.
        coverage: How often `Vote.class_set` must hold the label.
        goal: The other keywords of `Glued`.
    """

    name = "cascade"
    groups: Tensor  # (stages, classes)
    _normalised: bool  # whether the first chart's outputs are log-probabilities

    def __init__(
        self, stages: Sequence[Stage], confidence: float = 0.95, coverage: float = 0.95, **goal: Any
    ) -> None:
        super().__init__(confidence, coverage, **goal)
        self.stages = tuple(stages)

    def usable(self, evidence: Evidence) -> Evidence:
        # Each stage was fitted to follow the earlier ones, so none can be left out.
        needed = evidence.trained.intersection(stage.chart for stage in self.stages)
        return evidence if needed else evidence.sound()

    def _find_operating_point(self, evidence: Evidence, probabilities: Tensor) -> OperatingPoint | None:
        # The network whose point the whole society keeps need not be among the stages.
        if (point := self.stages[0].operating_point) is None:
            return super()._find_operating_point(evidence, probabilities)
        return OperatingPoint(**point) if point else None

    def learn(self, evidence: Evidence) -> None:
        charts = [self.atlas.charts[stage.chart] for stage in self.stages]
        groups = [owners(targets, len(self.atlas.classes)) % (len(targets) + 1) for targets in charts]
        self.register_buffer("groups", torch.stack(groups))
        self.to(evidence.labels.device)
        self._normalised = is_normalised(evidence.logits[self.stages[0].chart])

        def hear(logits: Logits) -> Opinion:
            return self._opinion(asker(logits, self.device), count_rows(logits))

        # The stages never saw a label, so their own probabilities are fit to tune on.
        distinct = evidence if self.accuracy is None else evidence.distinct()
        self.certify(hear, distinct, lambda rows: hear(rows.logits).probabilities.cpu())

    def exported(self) -> dict[str, Any]:
        stages = [
            {"member": each.chart, "threshold": each.threshold, "weights": each.weights}
            for each in self.stages
        ]
        return {
            "rule": self.name,
            "stages": stages,
            "normalised": self._normalised,
            **self.exported_decision(),
        }

    def forward(self, logits: Logits) -> Vote:
        return self.vote_lazily(asker(logits, self.device), count_rows(logits))

    def vote_lazily(self, ask: Ask, n_rows: int) -> Vote:
        return self.decide(self._opinion(ask, n_rows))

    @torch.no_grad()
    def _opinion(self, ask: Ask, n_rows: int) -> Opinion:
        """The strangeness is the energy of the first chart, which alone sees every row."""
        probabilities = self._uniform(n_rows)
        strangeness = probabilities.new_zeros(n_rows)

        def ask_and_note(name: str, rows: Tensor) -> Tensor:
            logits = ask(name, rows)
            if name == self.stages[0].chart:
                values = logits.T.float().contiguous()
                if self._normalised:
                    values = values.clamp(min=-10 - math.log(len(values)))
                    values = values - values.mean(0)
                strangeness[rows] = -values.logsumexp(0)
            return logits

        for _ in self._revisions(ask_and_note, probabilities):
            pass
        return Opinion(probabilities.T.contiguous(), strangeness)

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
