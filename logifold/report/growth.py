"""A quick estimate of a society's accuracy, cheap enough to repeat as members join.

The vote is fitted and the best member chosen on some validation rows, and both are scored on others. A few
charts are treated separately and the rest merged by their targets, so it can understate a society of many
independent charts.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from logifold.report.views.survey import varied_first
from logifold.voting.evidence import Evidence
from logifold.voting.glued.rule import plain_glued
from logifold.voting.ranking import merits
from logifold.voting.targets import Atlas, Targets, flat_target

FITTED_ROWS = 1000
SCORED_ROWS = 5000
#: The charts that a fit hears singly, and the most that it takes on in order to cover every class.
CHARTS = 12
MOST_CHARTS = 64
#: Rows times classes. With many classes, fewer rows and charts keep the cost level.
VALUES = 2**18
#: In nats. No pooled chart may veto a class by giving it an exact zero.
FLOOR = 20


@dataclass(frozen=True)
class Accuracies:
    """On the scored rows. The society has none while its charts leave some class out."""

    society: float | None
    best_member: float


def _shuffled(size: int) -> Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(0))


class GrowthEstimator:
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

    def measure(self, evidence: Evidence, names: Sequence[str]) -> Accuracies:
        """The accuracies of some of the charts. Only newcomers and those that are fitted are read."""
        evidence = evidence.charts(names).sound()
        atlas = evidence.atlas
        if not self._on_scored:
            self._keep_together(evidence.units())
        for name, targets in atlas.charts.items():
            if name not in self._on_scored:
                fitted, scored = self._split(evidence, {name: (targets, evidence.logits[name][self.rows])})
                self._on_fitted |= merits(fitted, "score", all_rows=True)
                self._on_scored |= merits(scored, "score", all_rows=True)
        # Chosen on the rows that the vote is fitted on, so that neither has seen the rows that score it.
        best = self._on_scored[max(atlas.charts, key=self._on_fitted.__getitem__)]
        chosen = self._committee(evidence) if self.n_fitted else []
        if not chosen:
            return Accuracies(None, best)
        voters = [(atlas.charts[name], evidence.logits[name][self.rows]) for name in chosen]
        for targets in dict.fromkeys(atlas.charts[name] for name in chosen):
            family = [name for name in atlas.charts if atlas.charts[name] == targets]
            if not set(family) <= set(chosen):
                voters.append((targets, self._pooled(evidence, targets, family)))
        # Numbered, so that a chart's name cannot clash with that of a pooled one.
        fitted, scored = self._split(evidence, {str(place): voter for place, voter in enumerate(voters)})
        vote = plain_glued().fit(fitted).vote(scored.logits)
        return Accuracies(int((vote.prediction == scored.labels).sum()) / self.n_scored, best)

    def _split(self, evidence: Evidence, charts: Mapping[str, tuple[Targets, Tensor]]) -> Iterator[Evidence]:
        """The fitted and the scored rows of some charts, each with its (``self.rows``, targets) logits."""
        atlas = Atlas(evidence.atlas.classes, {name: targets for name, (targets, _) in charts.items()})
        for part in (slice(self.n_fitted), slice(self.n_fitted, None)):
            logits = {name: values[part] for name, (_, values) in charts.items()}
            labels = evidence.labels[self.rows[part]]
            groups = None if evidence.groups is None else evidence.groups[self.rows[part]]
            yield Evidence(atlas, logits, labels, torch.zeros_like(labels, dtype=torch.bool), groups=groups)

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
            added = set()
            total = torch.zeros(())
        for name in family:
            if name not in added:
                total = total + evidence.logits[name][self.rows].float().log_softmax(1).clamp(min=-FLOOR)
        self._sums[targets] = set(family), total
        # A mean would be too faint beside single charts. This keeps independent errors at their size.
        return total / len(family) ** 0.5

    def _committee(self, evidence: Evidence) -> list[str]:
        atlas = evidence.atlas
        chosen: list[str] = []
        unknown = set(range(len(atlas.classes)))
        for name in varied_first(evidence, self._on_fitted):
            if len(chosen) >= self.n_charts and not unknown:
                break
            known = flat_target(atlas.charts[name])
            if len(chosen) < self.n_charts or unknown & known:
                chosen.append(name)
                unknown -= known
        return [] if unknown or len(chosen) > MOST_CHARTS else chosen
