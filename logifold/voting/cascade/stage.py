"""One stage of a cascade: which inputs a chart is asked about, and how its answer revises the probabilities.

A chart only moves probability between its *groups*: its targets, and the classes that it does not know.
Tensors here put the rows last, because torch reduces a short last axis slowly.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from logifold.voting.routing import add_lines

#: No probability falls below this, so that a later chart can always overrule an earlier one.
FLOOR = 1e-9
#: The weights that leave the probabilities as they are. A full chart has only the first `FULL_TERMS`.
NEUTRAL = (1.0, 0.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0)
FULL_TERMS = 5


@dataclass(frozen=True)
class Stage:
    """A chart's place in a cascade.

    Attributes:
        chart: Its name.
        threshold: It is asked about the inputs whose `doubt` is at least this.
        weights: One for each of the `terms`.
        operating_point: In a first stage, the `OperatingPoint` of the society that the cascade imitates, as
            plain data. It is empty if that keeps none, and ``None`` if it is not known.
    """

    chart: str
    threshold: float
    weights: tuple[float, ...]
    operating_point: dict[str, Any] | None = field(default=None, hash=False)


def group_masses(probabilities: Tensor, group: Tensor, n_targets: int) -> Tensor:
    """Add up (classes, rows) probabilities by their (classes,) group, to (targets + 1, rows)."""
    return add_lines(probabilities.new_zeros(n_targets + 1, probabilities.shape[1]), group, probabilities)


def doubt(masses: Tensor) -> Tensor:
    """The probability of the chart's second likeliest target over that of the likeliest group, (rows,).

    A close runner-up is easier to promote than the same probability spread over many targets. The doubt is
    small where the answer is already certain, and small outside the chart's flat target, so one threshold
    both exits and routes.

    >>> doubt(torch.tensor([[0.5, 0.8, 0.1], [0.5, 0.2, 0.1], [0.0, 0.0, 0.8]]))
    tensor([1.0000, 0.2500, 0.1250])
    """
    return masses[:-1].topk(2, dim=0).values[1] / masses.amax(0)


def read(logits: Tensor) -> Tensor:
    """A chart's (targets, rows) float32 probabilities, from (rows, targets) logits."""
    values = logits.T.contiguous().to(torch.promote_types(logits.dtype, torch.float32))
    return values.softmax(0).float().clamp_(min=FLOOR)


def terms(masses: Tensor, said: Tensor, full: bool) -> Tensor:
    """What the groups' new scores are a weighted sum of, (terms, groups, rows).

    ``said`` is from `read`. A full chart has no group of unknown classes.
    """
    inside = masses[:-1].sum(0)
    certainty = said.amax(0)
    logarithm = said.log()
    held = masses[:-1] / inside
    known = torch.stack([held.log(), held, logarithm, logarithm * certainty, said])
    if full:
        return known
    table = known.new_zeros(len(NEUTRAL), *masses.shape)
    table[:FULL_TERMS, :-1] = known
    table[FULL_TERMS, -1] = (masses[-1] / inside).log()
    table[FULL_TERMS + 1, -1] = (1.001 - certainty).log()
    table[FULL_TERMS + 2, -1] = 1
    return table


def revise(probabilities: Tensor, masses: Tensor, group: Tensor, table: Tensor, weights: Tensor) -> Tensor:
    """The new (classes, rows) probabilities. The classes of one group keep their ratios."""
    revised = (weights @ table.flatten(1)).view(table.shape[1:]).softmax(0)
    return (revised / masses[: len(revised)]).index_select(0, group).mul_(probabilities).clamp_(min=FLOOR)


def fit_weights(table: Tensor, wanted: Tensor, start: Tensor, offset: Tensor | float = 0.0) -> Tensor:
    """The weights whose revision is nearest the (groups, rows) wanted masses, by Newton's method.

    ``offset`` is added to the scores, where each group that is given stands for others that are not.
    """
    neutral = torch.tensor(NEUTRAL[: len(table)])
    flat = table.flatten(1)
    # A weak pull towards changing nothing settles the weights that the rows leave free.
    pull = 0.05 * torch.eye(len(table))
    aim = flat @ wanted.flatten()

    def evaluate(weights: Tensor) -> tuple[float, Tensor]:
        logarithms = ((weights @ flat).view_as(wanted) + offset).log_softmax(0)
        loss = (weights - neutral) @ pull @ (weights - neutral) / 2 - logarithms.flatten() @ wanted.flatten()
        return float(loss), logarithms.clamp_(min=-30).exp_()

    weights = start
    (loss, revised) = evaluate(start)
    for _ in range(20):
        means = (table * revised).sum(1, keepdim=True)
        centred = (table - means).mul_(revised.sqrt()).flatten(1)
        gradient = means.sum((1, 2)) - aim + pull @ (weights - neutral)
        hessian = centred @ centred.T
        step = torch.linalg.solve(hessian + pull + 1e-5 * hessian.diag().diag(), gradient)
        if float(step @ gradient) < 2e-3 * wanted.shape[1]:
            return weights - step
        for halvings in range(12):
            trial = weights - step / 2**halvings
            trial_loss, revised = evaluate(trial)
            if trial_loss < loss:
                break
        else:
            break
        weights = trial
        loss = trial_loss
    return weights
