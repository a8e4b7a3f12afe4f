"""A quick estimate of a society's accuracy, cheap enough to repeat as members join."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from logifold.report.survey import varied_first
from logifold.voting.baselines import class_probabilities
from logifold.voting.evidence import Evidence
from logifold.voting.glued import Glued
from logifold.voting.targets import Atlas, flat_target

#: On the real pools, a fit on this many rows is within 0.3 points of one on ten times as many.
FITTED_ROWS = 1000
SCORED_ROWS = 5000
#: The charts of one fit, and the most that it takes on in order to cover every class.
CHARTS, MOST_CHARTS = 16, 64
#: Rows times classes. With many classes, fewer rows and charts keep the cost level.
VALUES = 2**18


@dataclass(frozen=True)
class Standing:
    """Accuracies on the scored rows. The society has none while its charts leave some class out."""

    society: float | None
    best_member: float


class Gauge:
    """Fits the glued vote on some validation rows and scores it on others, always the same ones."""

    def __init__(self, n_rows: int, n_classes: int) -> None:
        most = max(VALUES // n_classes, 600)
        self.n_fitted = min(FITTED_ROWS, n_rows // 2, most // 3)
        order = torch.randperm(n_rows, generator=torch.Generator().manual_seed(0))
        self.rows = order[: min(self.n_fitted + SCORED_ROWS, most)]
        self.n_scored = len(self.rows) - self.n_fitted
        self.n_charts = max(min(CHARTS, 16 * VALUES // max(len(self.rows) * n_classes, 1)), 4)
        self._on_fitted: dict[str, float] = {}
        self._on_scored: dict[str, float] = {}

    def measure(self, evidence: Evidence, names: Sequence[str]) -> Standing:
        """The standing of some of the charts. Only newcomers and those that are fitted are read."""
        labels, cut = evidence.labels[self.rows], self.n_fitted
        for name in names:
            if name not in self._on_scored:
                said = class_probabilities(evidence.atlas, name, evidence.logits[name][self.rows]).argmax(1)
                self._on_fitted[name] = int((said == labels)[:cut].sum()) / max(cut, 1)
                self._on_scored[name] = int((said == labels)[cut:].sum()) / max(self.n_scored, 1)
        best = max(self._on_scored[name] for name in names)
        chosen = self._committee(evidence.charts(names).atlas)
        if not chosen or not cut:
            return Standing(None, best)
        logits = {name: evidence.logits[name][self.rows] for name in chosen}
        fitted = {name: values[:cut] for name, values in logits.items()}
        unmarked = torch.zeros_like(labels[:cut], dtype=torch.bool)
        rule = Glued().fit(Evidence(evidence.charts(chosen).atlas, fitted, labels[:cut], unmarked))
        vote = rule.vote({name: values[cut:] for name, values in logits.items()})
        return Standing(int((vote.prediction == labels[cut:]).sum()) / self.n_scored, best)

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
