"""What each chart knows, and how well, on the validation rows."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from logifold.voting.evidence import Evidence
from logifold.voting.targets import owners


@dataclass(frozen=True)
class Survey:
    """Each chart's answers, counted by class.

    Attributes:
        recall: (charts, classes) how often a chart names the target that holds the label. NaN for a class
            that it does not know, or that has no row.
        thick: (charts, classes) where that target holds other classes too.
        accuracy: Per chart, inside its flat target.
    """

    recall: Tensor
    thick: Tensor
    accuracy: dict[str, float]

    @staticmethod
    def of(evidence: Evidence) -> "Survey":
        """Read each chart once."""
        labels = evidence.labels.cpu()
        n_classes = len(evidence.atlas.classes)
        sizes = labels.bincount(minlength=n_classes)
        recall = []
        thick = []
        accuracy = {}
        for name, targets in evidence.atlas.charts.items():
            owner = owners(targets, n_classes)
            said = evidence.logits[name].argmax(1).cpu()
            right = labels[said == owner[labels]].bincount(minlength=n_classes)
            recall.append(torch.where(owner >= 0, right / sizes, torch.nan))
            thick.append((torch.tensor(list(map(len, targets)))[owner] > 1) & (owner >= 0))
            accuracy[name] = int(right.sum()) / max(int(sizes[owner >= 0].sum()), 1)
        return Survey(torch.stack(recall), torch.stack(thick), accuracy)


def run_of(evidence: Evidence, chart: str) -> str:
    """The run that a chart is shown under. A pool's charts have only their names to tell it."""
    return evidence.runs.get(chart) or chart.rpartition("/epoch-")[0] or chart


def varied_first(evidence: Evidence, accuracy: Mapping[str, float]) -> list[str]:
    """The charts in an order whose every beginning is a fair sample: the best of each kind come first.

    Sets of targets take turns, and within each set so do the runs.
    """
    atlas = evidence.atlas
    order = sorted(atlas.charts, key=lambda name: -accuracy[name])
    for kind in (partial(run_of, evidence), atlas.charts.__getitem__):
        seen = Counter[object]()
        turn = {}
        for name in order:
            turn[name] = seen[key := kind(name)]
            seen[key] += 1
        order.sort(key=turn.__getitem__)
    return order
