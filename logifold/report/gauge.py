"""A quick estimate of a society's accuracy, cheap enough to repeat as members join."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from logifold.report.views.survey import varied_first
from logifold.voting.baselines import class_probabilities
from logifold.voting.evidence import Evidence
from logifold.voting.glued.rule import plain_glued
from logifold.voting.targets import Atlas, Targets, flat_target

FITTED_ROWS = 1000
SCORED_ROWS = 5000
#: The charts that a fit hears singly, and the most that it takes on in order to cover every class.
CHARTS, MOST_CHARTS = 12, 64
#: Rows times classes. With many classes, fewer rows and charts keep the cost level.
VALUES = 2**18
#: In nats. No pooled chart may veto a class by giving it an exact zero.
FLOOR = 20


@dataclass(frozen=True)
class Standing:
    """Accuracies on the scored rows. The society has none while its charts leave some class out."""

    society: float | None
    best_member: float


def _shuffled(size: int) -> Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(0))


class Gauge:
    """Fits the glued vote on some validation rows and scores it on others, always the same ones.

    The first measurement moves rows as it must to keep each group, or set of copies, on one side.
    """

    def __init__(self, n_rows: int, n_classes: int) -> None:
        most = max(VALUES // n_classes, 600)
        self.n_fitted = min(FITTED_ROWS, n_rows // 2, most // 3)
        self.rows = _shuffled(n_rows)[: min(self.n_fitted + SCORED_ROWS, most)]
        self.n_scored = len(self.rows) - self.n_fitted
        self.n_charts = max(min(CHARTS, 16 * VALUES // max(len(self.rows) * n_classes, 1)), 8)
        self._on_fitted: dict[str, float] = {}
        self._on_scored: dict[str, float] = {}
        self._sums: dict[Targets, tuple[set[str], Tensor]] = {}

    def measure(self, evidence: Evidence, names: Sequence[str]) -> Standing:
        """The standing of some of the charts. Only newcomers and those that are fitted are read."""
        names = list(evidence.charts(names).sound().atlas.charts)
        if not self._on_scored:
            self._keep_together(evidence.charts(names).units())
        labels, cut = evidence.labels[self.rows], self.n_fitted
        for name in names:
            if name not in self._on_scored:
                said = class_probabilities(evidence.atlas, name, evidence.logits[name][self.rows]).argmax(1)
                self._on_fitted[name] = int((said == labels)[:cut].sum()) / max(cut, 1)
                self._on_scored[name] = int((said == labels)[cut:].sum()) / max(self.n_scored, 1)
        # Chosen on the rows that the vote is fitted on, so that neither has seen the rows that score it.
        best = self._on_scored[max(names, key=self._on_fitted.__getitem__)]
        atlas = evidence.charts(names).atlas
        if not cut or not (chosen := self._committee(atlas)):
            return Standing(None, best)
        # Numbered, so that a chart's name cannot clash with that of a pooled one.
        ballots = [(atlas.charts[name], evidence.logits[name][self.rows]) for name in chosen]
        for targets in dict.fromkeys(atlas.charts[name] for name in chosen):
            family = [name for name in names if atlas.charts[name] == targets]
            if not set(family) <= set(chosen):
                ballots.append((targets, self._pooled(evidence, targets, family)))
        voters = Atlas(atlas.classes, {str(place): ballot[0] for place, ballot in enumerate(ballots)})
        fitted, scored = (
            {str(place): ballot[1][rows] for place, ballot in enumerate(ballots)}
            for rows in (slice(cut), slice(cut, None))
        )
        unmarked = torch.zeros_like(labels[:cut], dtype=torch.bool)
        groups = None if evidence.groups is None else evidence.groups[self.rows[:cut]]
        vote = plain_glued().fit(Evidence(voters, fitted, labels[:cut], unmarked, groups=groups)).vote(scored)
        return Standing(int((vote.prediction == labels[cut:]).sum()) / self.n_scored, best)

    def _keep_together(self, units: Tensor) -> None:
        """Draw the rows again, so that none of the (rows,) units is both fitted and scored."""
        if not self.n_fitted:
            return
        place = _shuffled(int(units.max()) + 1).argsort()[units]
        # The last unit is always scored.
        last_fitted = min(int(place.sort().values[self.n_fitted - 1]), int(place.max()) - 1)
        order = _shuffled(len(units))
        is_fitted = place[order] <= last_fitted
        fitted = order[is_fitted][: self.n_fitted]
        scored = order[~is_fitted][: self.n_scored]
        self.rows = torch.cat([fitted, scored])
        self.n_fitted = len(fitted)
        self.n_scored = len(scored)

    def _pooled(self, evidence: Evidence, targets: Targets, family: list[str]) -> Tensor:
        """The (rows, targets) logits of a family merged into one, in which those left out still count."""
        added, total = self._sums.get(targets, (set(), torch.zeros(())))
        if not added <= set(family):
            added, total = set(), torch.zeros(())
        for name in family:
            if name not in added:
                total = total + evidence.logits[name][self.rows].float().log_softmax(1).clamp(min=-FLOOR)
        self._sums[targets] = set(family), total
        # A mean would be too faint beside single charts. This keeps independent errors at their size.
        return total / len(family) ** 0.5

    def _committee(self, atlas: Atlas) -> list[str]:
        chosen, unknown = list[str](), set(range(len(atlas.classes)))
        for name in varied_first(atlas, self._on_fitted):
            if len(chosen) >= self.n_charts and not unknown:
                break
            known = flat_target(atlas.charts[name])
            if len(chosen) < self.n_charts or unknown & known:
                chosen.append(name)
                unknown -= known
        return [] if unknown or len(chosen) > MOST_CHARTS else chosen
