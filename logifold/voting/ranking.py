"""Which chart is best. Every choice among single charts is made here."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from logifold.voting.baselines import class_probabilities
from logifold.voting.evidence import Evidence
from logifold.voting.goal import Goal
from logifold.voting.metrics import Metric, chart_score, check_metric, row_weights
from logifold.voting.targets import ClassName, Targets, owners

#: What charts are compared by.
#:
#: - ``loss``: which network to keep or train further. It is `tempered_loss`, which has less noise than a
#:   count of right answers. Charts with more targets lead, since their losses are not comparable.
#: - ``score``: which chart answers best alone. It is the goal's metric or costs over all the classes, so a
#:   class that the chart does not know counts against it.
#: - ``flat_score``: which chart does its own task best. It is the goal's metric inside its flat target.
Measure = Literal["loss", "score", "flat_score"]

_SCALES = 2 ** (torch.arange(-8, 5) / 4)


def rank(evidence: Evidence, by: Measure, goal: Goal | None = None, *, all_rows: bool = False) -> list[str]:
    """The charts, best first; of two that tie, the earlier.

    The calibration rows have no say unless ``all_rows``, which is only for what no promise rests on.
    """
    merit = merits(evidence, by, goal, all_rows=all_rows)
    names = sorted(merit, key=merit.__getitem__, reverse=True)
    if by == "loss":
        names.sort(key=lambda name: len(evidence.atlas.charts[name]), reverse=True)
    return names


def merits(
    evidence: Evidence, by: Measure, goal: Goal | None = None, *, all_rows: bool = False
) -> dict[str, float]:
    """The figure by which `rank` places each chart. Higher is better, so a loss has its sign turned."""
    if not all_rows:
        evidence = evidence.for_choosing()
    return {name: _merit(evidence, name, by, goal or Goal()) for name in evidence.atlas.charts}


def _merit(evidence: Evidence, name: str, by: Measure, goal: Goal) -> float:
    atlas = evidence.atlas
    logits = evidence.logits[name]
    if by == "score":
        answers = goal.read(class_probabilities(atlas, name, logits))
        return goal.judge(evidence.labels, answers, atlas.classes)
    metric = check_metric(goal.metric)
    if by == "flat_score":
        return chart_score(metric, logits, atlas.charts[name], evidence.labels, atlas.classes)
    return -tempered_loss(metric, logits, atlas.charts[name], evidence.labels, atlas.classes)


def tempered_loss(
    metric: Metric, logits: Tensor, targets: Targets, labels: Tensor, classes: Sequence[ClassName]
) -> float:
    """The cross-entropy of (rows, targets) logits at their best temperature, inside their flat target.

    ``labels`` is (rows,) class positions. Overconfidence does not count, since the vote mends it.
    """
    truth = owners(targets, len(classes))[labels.cpu()]
    is_known = truth >= 0
    logits = logits.cpu()[is_known].float()
    truth = truth[is_known]
    weights = row_weights(metric, truth)
    losses = [
        functional.cross_entropy(logits * scale, truth, reduction="none") @ weights for scale in _SCALES
    ]
    return float(torch.stack(losses).min()) / max(len(truth), 1)
