"""The first stage of the glued vote: how far to trust each chart."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from logifold.voting.evidence import Evidence
from logifold.voting.glued.newton import Prior, fit_softmax
from logifold.voting.glued.scarce import LEAST_ROWS
from logifold.voting.glued.terms import TERMS, Reading, unit_scale
from logifold.voting.row_checks import scarce_classes
from logifold.voting.targets import Targets, owners, spread

#: The prior's standard deviation for the weight of each of the `TERMS`.
DEVIATIONS = (0.5, 0.25, 1.0, 0.5, 0.5, 3.0)
#: With more classes than this, each row is fitted on its label and a sample of its rivals.
SHORTLIST = 32
#: Values that the fit may hold. Rows beyond them are left out, at random.
MAX_VALUES = 2**27


@dataclass(frozen=True)
class Trust:
    """The fitted first stage, on the CPU, with the charts in the order of their names.

    Attributes:
        scales: (charts,) see `unit_scale`.
        weights: (charts, terms), without the offsets.
        bias: (classes,) the offsets of the charts that know each class, and the effect of its frequency.
    """

    scales: Tensor
    weights: Tensor
    bias: Tensor


def fit_trust(evidence: Evidence) -> Trust:
    """Fit the weights to the evidence by cross-entropy. None is negative, so many end at exactly zero."""
    atlas = evidence.atlas
    names = sorted(evidence.atlas.charts)
    n_classes = len(atlas.classes)
    widths = [3 if atlas.is_full(name) else len(TERMS) for name in names]
    counts = evidence.labels.cpu().bincount(evidence.weights, n_classes).float()
    scarce = scarce_classes(evidence.labels, n_classes)
    values_per_row = max((sum(widths) + 1) * min(n_classes, SHORTLIST), 4 * n_classes)
    evidence = evidence.at_most(MAX_VALUES // values_per_row)
    labels = evidence.labels.cpu()
    row_weights = evidence.weights
    choices, offset = _shortlist(evidence, names)
    # A scarce class is no rival, so that no chart gains by silencing it or loses by naming it.
    if len(labels) >= LEAST_ROWS:
        offset[1:] -= 30 * scarce[choices[1:]]

    terms = counts.new_empty(sum(widths) + 1, *choices.shape)
    owner = {targets: owners(targets, n_classes) for targets in set(atlas.charts.values())}
    knows = torch.stack([owner[atlas.charts[name]] >= 0 for name in names]).float()
    scales = counts.new_ones(len(names))
    for chart, (name, block) in enumerate(zip(names, terms[:-1].split(widths), strict=True)):
        output = owner[atlas.charts[name]][choices]
        reading, scales[chart] = _read(evidence, name)
        known = reading.terms(output.clamp(min=0), not atlas.is_full(name)).mul_(output >= 0)
        torch.sub(known, known[:, :1], out=block)
    # It counts as the rarest class that is measured, so that the charts can still name it.
    counts = counts.clamp(min=counts[~scarce].min() if len(labels) else 0)
    frequency = (counts + 1).log()
    # A row does not count towards its own label's frequency, which would flatter rare classes.
    label_counts = counts[labels] if row_weights is None else (counts[labels] + 1 - row_weights).clamp(min=1)
    terms[-1] = frequency[choices] - label_counts.log()
    terms[-1, 0] = 0

    used = torch.arange(len(TERMS)) < torch.tensor(widths)[:, None]
    # With no evidence, each class hears the mean of the charts that know it.
    mean = counts.new_zeros(used.shape)
    mean[:, 0] = (knows / knows.sum(0).clamp(min=1)).sum(1) / knows.sum(1)
    mean[:, TERMS.index("lead")] = mean[:, 0]

    def pack(table: Tensor, for_frequency: float) -> Tensor:
        values = table.expand(used.shape)[used]
        return torch.cat([values, values.new_tensor([for_frequency])])

    groupings = [
        pack(1 + torch.tensor(family)[:, None] * len(TERMS) + torch.arange(len(TERMS)), 0)
        for family in _families([atlas.charts[name] for name in names])
    ]
    prior = Prior(
        mean=pack(mean, 0).double(),
        precision=pack(counts.new_tensor(DEVIATIONS), 1).double() ** -2,
        signed=pack(torch.tensor([term == "offset" for term in TERMS]), False),
        family=groupings[0],
    )
    fitted = fit_softmax(terms, offset, prior, groupings, row_weights).float()
    weights = counts.new_zeros(used.shape).masked_scatter(used, fitted[:-1])
    bias = weights[:, -1] @ knows + fitted[-1] * frequency
    return Trust(scales, weights[:, :-1].contiguous(), bias - bias.mean())


def _families(charts: list[Targets]) -> list[list[int]]:
    """Number the charts that may be equals: by their targets, and by their targets' sizes."""

    def number(keys: list[Hashable]) -> list[int]:
        numbers: dict[Hashable, int] = {}
        return [numbers.setdefault(key, len(numbers)) for key in keys]

    same = number([frozenset(targets) for targets in charts])
    alike = number([tuple(sorted(map(len, targets))) for targets in charts])
    return [same] if same == alike else [same, alike]


def _read(evidence: Evidence, name: str) -> tuple[Reading, float]:
    """One chart's reading on the CPU, and the scale that it was given."""
    logits = evidence.logits[name].detach().cpu()
    truth = owners(evidence.atlas.charts[name], len(evidence.atlas.classes))[evidence.labels.cpu()]
    scale = unit_scale(logits, truth)
    return Reading.of(logits, scale), scale


def _shortlist(evidence: Evidence, names: list[str]) -> tuple[Tensor, Tensor]:
    """The classes that each row is fitted on, its label first, and their offsets. Both are (choices, rows).

    Rivals are drawn by priority sampling, the likelier ones more often. Offsetting each score by the
    logarithm of its chance of being drawn makes the weights estimate those of the full softmax.
    """
    labels = evidence.labels.cpu()
    n_classes = len(evidence.atlas.classes)
    if n_classes <= SHORTLIST:
        choices = (labels + torch.arange(n_classes)[:, None]) % n_classes
        return choices, torch.zeros_like(choices).float()
    likely = torch.full((len(labels), n_classes), 0.1 * len(names) / n_classes, dtype=torch.float32)
    for name in names:
        (reading, _) = _read(evidence, name)
        targets = evidence.atlas.charts[name]
        likely += spread((reading.odds * reading.certainty).T, targets, n_classes)
    luck = 1 - torch.rand(likely.shape, dtype=torch.float32, generator=torch.Generator().manual_seed(2))
    priority, rivals = (likely / luck).scatter_(1, labels[:, None], 0).topk(SHORTLIST, dim=1)
    choices = torch.cat([labels[:, None], rivals[:, :-1]], dim=1)
    offset = -(likely.gather(1, choices) / priority[:, -1:]).clamp(max=1).log()
    return choices.T.contiguous(), (offset - offset[:, :1]).T.contiguous()
