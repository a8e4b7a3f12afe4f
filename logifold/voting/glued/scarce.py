"""Classes with too few validation rows to be measured."""

import torch
from torch import Tensor

from logifold.voting.evidence import Evidence
from logifold.voting.row_checks import scarce_classes
from logifold.voting.targets import Targets, owners

#: With fewer rows than this in all, classes are missing by chance and the prior holds the weights anyway.
LEAST_ROWS = 50


def find_fallbacks(evidence: Evidence, voters: tuple[str, ...]) -> tuple[Tensor, list[str]]:
    """The (classes,) mask of the scarce classes that a voter would veto, and the full charts that would not.

    A chart that never learnt a class loses nothing by it on rows that lack the class, and would then veto it.
    """
    atlas = evidence.atlas
    scarce = scarce_classes(evidence.labels, len(atlas.classes))
    nothing = torch.zeros_like(scarce)
    if not scarce.any() or len(evidence.labels) < LEAST_ROWS:
        return nothing, []
    vetoes = {name: _vetoes(evidence.logits[name], targets, scarce) for name, targets in atlas.charts.items()}
    vetoed = torch.stack([nothing, *(vetoes[name] for name in voters)]).any(0)
    fallbacks = [name for name in atlas.charts if atlas.is_full(name) and (vetoed & ~vetoes[name]).any()]
    return (vetoed if fallbacks else nothing), fallbacks


def _vetoes(logits: Tensor, targets: Targets, scarce: Tensor) -> Tensor:
    """The (classes,) mask of the scarce ones whose output lies a standard deviation under all others'."""
    owner = owners(targets, len(scarce))
    known = owner >= 0
    logits = logits.detach().cpu().float()
    logits = logits - logits.mean(1, keepdim=True)
    measured = logits[:, owner[known & ~scarce]]
    if not measured.numel():
        return torch.zeros_like(scarce)
    floor = measured.mean(0).min() - measured.std(0, correction=0).mean()
    return scarce & known & (logits.mean(0)[owner] < floor)
