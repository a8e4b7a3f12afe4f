"""Which network is best, by a measure with less noise than accuracy."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from logifold.errors import LogifoldError
from logifold.society.member import Member
from logifold.society.membership import Membership
from logifold.voting.metrics import Metric, row_weights
from logifold.voting.targets import owners, resolve_targets

_SCALES = 2 ** (torch.arange(-8, 5) / 4)


def tempered_loss(society: Membership, member: Member, logits: Tensor, metric: Metric = "accuracy") -> float:
    """The cross-entropy of (rows, targets) validation logits at their best temperature.

    It takes the rows in the member's flat target, and no calibration row. An overconfident epoch is not held
    to account for that, since the vote mends it.
    """
    classes, validation = society.classes, society.validation
    assert validation is not None
    truth = owners(resolve_targets(classes, member.targets, member.name), len(classes))[validation.labels]
    rows = (truth >= 0) & ~validation.calibration
    logits, truth = logits.cpu()[rows].float(), truth[rows]
    weights = row_weights(metric, truth)
    losses = [
        functional.cross_entropy(logits * scale, truth, reduction="none") @ weights for scale in _SCALES
    ]
    return float(torch.stack(losses).min()) / max(len(truth), 1)


def ranked(society: Membership, members: Iterable[Member], metric: Metric = "accuracy") -> list[Member]:
    """The sound members that have weights and are no view, best first. Those with more targets lead."""
    able = {m.name: m for m in members if m.weights is not None and m.lineage.operation != "view"}
    evidence = society.evidence(list(able)).sound()

    def rank(member: Member) -> tuple[int, float]:
        return -len(member.targets), tempered_loss(society, member, evidence.logits[member.name], metric)

    if not (sound := [able[name] for name in evidence.atlas.charts if society.is_whole(able[name])]):
        raise LogifoldError("No such member has weights. Harvest with weights=True, or add the model itself.")
    return sorted(sound, key=rank)
