"""A rule that asks a few charts in turn, each only about the inputs that are still in doubt."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from logifold.voting.cascade.stage import Stage, doubt, group_masses, read, revise, terms
from logifold.voting.certified import CertifiedRule
from logifold.voting.decider import Opinion
from logifold.voting.domains import stacked_answers
from logifold.voting.evidence import Evidence
from logifold.voting.operating_point import OperatingPoint
from logifold.voting.outputs import Logits, count_rows, is_normalised
from logifold.voting.routing import Ask, asker, without_autocast
from logifold.voting.rule import Staged
from logifold.voting.targets import groups_of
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
        self, stages: Sequence[Stage], confidence: float | None = 0.95, coverage: float = 0.95, **goal: Any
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
        groups = [groups_of(targets, len(self.atlas.classes)) for targets in charts]
        self.register_buffer("groups", torch.stack(groups))
        self.to(evidence.labels.device)
        self._normalised = is_normalised(evidence.logits[self.stages[0].chart])

        def hear(logits: Logits) -> Opinion:
            return _opinion(self._last_state(asker(logits, self.device), count_rows(logits)))

        # The stages never saw a label, so their own probabilities are fit to tune on.
        distinct = evidence if self.accuracy is None else evidence.distinct()
        self.certify(hear, distinct, lambda rows: hear(rows.logits).probabilities.cpu())

    def exported(self) -> Staged:
        charts = [stage.chart for stage in self.stages]
        settings = [self._settings(stage) for stage in self.stages]
        kinds = [(self.atlas.charts[chart], number == 0) for number, chart in enumerate(charts)]
        twins = list(map(kinds.index, kinds))
        return Staged(self._start(1)[:, 0], charts, settings, twins, self._gate, self._update, self._finish)

    def forward(self, logits: Logits) -> Vote:
        return self.vote_lazily(asker(logits, self.device), count_rows(logits))

    def vote_lazily(self, ask: Ask, n_rows: int) -> Vote:
        return self._finish(self._last_state(ask, n_rows))

    @torch.no_grad()
    def reasons(self, logits: Logits) -> Reasons:
        """A chart's weight is its share of all the probability that the stages moved."""
        names = list(self.atlas.charts)
        state = self._start(count_rows(logits))
        moved = state.new_zeros(count_rows(logits), len(names))
        for stage, rows, before, after in self._revisions(asker(logits, self.device), state):
            moved[rows, names.index(stage.chart)] = (after - before)[:-1].abs().sum(0) + 1e-30
        said, certainty = stacked_answers(logits, names, self.device)
        return Reasons(self.atlas, said, certainty.float(), moved / moved.sum(1, keepdim=True))

    def _start(self, n_rows: int) -> Tensor:
        """The (classes + 1, rows) state: each class's probability, and then the strangeness."""
        n_classes = len(self.atlas.classes)
        state = torch.zeros(n_classes + 1, n_rows, dtype=torch.float32, device=self.device)
        state[:-1] = 1 / n_classes
        return state

    def _masses(self, number: int, state: Tensor) -> Tensor:
        n_targets = len(self.atlas.charts[self.stages[number].chart])
        return group_masses(state[:-1], self.groups[number], n_targets)

    def _settings(self, stage: Stage) -> Tensor:
        """Its threshold, and then its weights."""
        return torch.tensor([stage.threshold, *stage.weights], dtype=torch.float32, device=self.device)

    def _gate(self, number: int, settings: Tensor, state: Tensor) -> Tensor:
        return doubt(self._masses(number, state)) >= settings[0]

    def _update(self, number: int, settings: Tensor, state: Tensor, logits: Tensor) -> Tensor:
        stage = self.stages[number]
        masses = self._masses(number, state)
        table = terms(masses, read(logits), self.atlas.is_full(stage.chart))
        revised = revise(state[:-1], masses, self.groups[number], table, settings[1:])
        # The first chart alone sees every row.
        strangeness = state[-1] if number else self._energy(logits)
        return torch.cat([revised, strangeness[None]])

    def _energy(self, logits: Tensor) -> Tensor:
        values = logits.T.float().contiguous()
        if self._normalised:
            values = values.clamp(min=-10 - math.log(len(values)))
            values = values - values.mean(0)
        return -values.logsumexp(0)

    def _finish(self, state: Tensor) -> Vote:
        return self.decide(_opinion(state))

    @torch.no_grad()
    def _last_state(self, ask: Ask, n_rows: int) -> Tensor:
        state = self._start(n_rows)
        for _ in self._revisions(ask, state):
            pass
        return state

    def _revisions(self, ask: Ask, state: Tensor) -> Iterator[tuple[Stage, Tensor, Tensor, Tensor]]:
        """Revise the state in place. Yields each stage with its rows, and their state before and after."""
        for number, stage in enumerate(self.stages):
            settings = self._settings(stage)
            rows = self._gate(number, settings, state).nonzero().squeeze(1)
            if not len(rows):
                continue
            # The network runs at the caller's precision, and only the vote is shielded from autocast.
            logits = ask(stage.chart, rows)
            before = state[:, rows]
            with without_autocast(self.device):
                after = self._update(number, settings, before, logits)
            state[:, rows] = after
            yield stage, rows, before, after


def _opinion(state: Tensor) -> Opinion:
    return Opinion(state[:-1].T.contiguous(), state[-1].clone())
