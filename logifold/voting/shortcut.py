"""Bounds on an input's cells of the history, by which most inputs are walked at one level and not eleven."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from logifold.voting.tree import Node
from logifold.voting.walk import Voter

#: Each chart's `answers`, by its name.
Heard = Mapping[str, tuple[Tensor, Tensor]]


def cell_ranks(history: Tensor) -> Tensor:
    """Number the (steps, levels) cells from worst to best. Of equals, the earliest is the best."""
    order = history.flatten().argsort(descending=True, stable=True)
    return order.flip(0).argsort().view_as(history)


def best_possible(tree: Sequence[Node], voters: Mapping[str, Voter], heard: Heard, ranks: Tensor) -> Tensor:
    """The highest rank of a cell in which each input could be certain, or -1. Shape (levels, rows).

    An input can become certain only on a page with a certain chart, and can enter a node only if some chart
    above has named one of its classes. Neither needs any votes.
    """
    n_rows, n_levels = len(next(iter(heard.values()))[0]), ranks.shape[1]
    # An input stays certain, so it reaches the best cell from that step on.
    onwards = iter(ranks.flip(0).cummax(0).values.flip(0).int() + 1)
    bound = torch.zeros(n_levels, n_rows, dtype=torch.int32, device=ranks.device)
    bound[0] = ranks[:, 0].max() + 1
    # named[d] is the (classes, rows) mask of what the charts above depth d have named.
    named = [bound.new_zeros(len(tree[0].classes), n_rows, dtype=torch.uint8)]
    for node, following in zip(tree, [*tree[1:], tree[0]], strict=True):
        del named[node.depth + 1 :]
        possible = named[-1][list(node.classes)].amax(0).int() if node.depth else 1
        if has_children := following.depth > node.depth:
            named.append(named[-1].clone())
        for page in node.pages:
            certain = torch.zeros_like(bound, dtype=torch.bool)
            for name in page:
                voter, (said, certainty) = voters[name], heard[name]
                certain |= certainty > voter.cutoff[:n_levels].gather(1, said.expand(n_levels, -1))
                if has_children and voter.fine:
                    named[-1].scatter_(0, voter.first.take(said)[None], 1)
                elif has_children:
                    named[-1] |= voter.owner[:, None] == said
            bound = torch.maximum(bound, certain.int().mul_(possible).mul_(next(onwards)[:, None]))
    return bound.sub_(1)
