"""Classes with too few validation rows to be measured."""

import torch
from torch import Tensor

from logifold.voting.evidence import Evidence
from logifold.voting.row_checks import scarce_classes
from logifold.voting.targets import owners

#: With fewer rows than this in all, classes are missing by chance and the prior holds the weights anyway.
LEAST_ROWS = 50


def find_advocates(evidence: Evidence, voters: tuple[str, ...]) -> tuple[Tensor, list[str]]:
    """The (classes,) mask of the scarce classes that a voter silences, and the full charts that do not.

    A chart that never learnt a class loses nothing by it on rows that lack the class, and would then veto it.
    It shows by an output that lies a standard deviation under those of all the measured classes.
    """
    atlas = evidence.atlas
    scarce = scarce_classes(evidence.labels, len(atlas.classes))
    if not scarce.any() or len(evidence.labels) < LEAST_ROWS:
        return torch.zeros_like(scarce), []
    silences = {}
    for name, targets in atlas.charts.items():
        owner, logits = owners(targets, len(scarce)), evidence.logits[name].detach().cpu().float()
        logits = logits - logits.mean(1, keepdim=True)
        measured = logits[:, owner[~scarce & (owner >= 0)]]
        floor = measured.mean(0).min() - measured.std(0, correction=0).mean() if measured.numel() else -1e30
        silences[name] = scarce & (owner >= 0) & (logits.mean(0)[owner] < floor)
    silenced = torch.stack([torch.zeros_like(scarce), *(silences[name] for name in voters)]).any(0)
    speaking = [name for name in atlas.charts if atlas.is_full(name) and (silenced & ~silences[name]).any()]
    return silenced & bool(speaking), speaking
