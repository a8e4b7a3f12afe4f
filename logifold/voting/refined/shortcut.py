"""The best cell of the history that an input could reach, so that it is walked at one level and not all."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from logifold.voting.domains import answers
from logifold.voting.outputs import Logits, count_rows
from logifold.voting.refined.tree import Node
from logifold.voting.refined.walk import Voter


class Heard:
    """The charts' `answers` on logits that are at hand, each worked out once and only where it is needed."""

    def __init__(self, logits: Logits, device: torch.device) -> None:
        self.logits = logits
        self.device = device
        self.n_rows = count_rows(logits)
        self._answers: dict[str, tuple[Tensor, Tensor]] = {}
        self._whole: set[str] = set()

    def listen(self, name: str, rows: Tensor) -> tuple[Tensor, Tensor]:
        """A chart's answers on the sorted (rows,) positions, which are kept for `recall`."""
        if name in self._whole:
            return self.recall(name, rows)
        logits = self.logits[name].to(self.device)
        # Picking out most of the rows costs more than it saves. A second node's rows may be new ones.
        if 2 * len(rows) > self.n_rows or name in self._answers:
            self._answers[name] = answers(logits)
            self._whole.add(name)
            return self.recall(name, rows)
        said, certainty = answers(logits.index_select(0, rows))
        self._answers[name] = (
            said.new_zeros(self.n_rows).scatter_(0, rows, said),
            certainty.new_zeros(self.n_rows).scatter_(0, rows, certainty),
        )
        return said, certainty

    def recall(self, name: str, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The same, for rows that were listened to."""
        said, certainty = self._answers[name]
        return (said, certainty) if len(rows) == self.n_rows else (said.take(rows), certainty.take(rows))


def cell_ranks(history: Tensor) -> Tensor:
    """Number the (steps, levels) cells from worst to best. Of equals, the earliest is the best."""
    order = history.flatten().argsort(descending=True, stable=True)
    return order.flip(0).argsort().view_as(history)


def best_possible(tree: Sequence[Node], voters: Mapping[str, Voter], heard: Heard, ranks: Tensor) -> Tensor:
    """The highest rank of a cell in which each input could be certain. Shape (rows,).

    An input can become certain only on a page with a certain chart, and can enter a node only if some chart
    above has named one of its classes. Neither needs any votes. Each chart is heard wherever a walk may ask.
    """
    # An input stays certain at later steps, and is certain at every lower level, level 0 included.
    onwards = ranks.flip(0).cummax(0).values.flip(0).cummax(1).values
    by_count = iter(torch.cat([onwards[:, :1], onwards], dim=1))
    everyone = torch.arange(heard.n_rows, device=ranks.device)
    bound = onwards[0, 0].repeat(heard.n_rows)
    # named[d] is the (classes, rows) mask of what the charts above depth d have named.
    named = [everyone.new_zeros(len(tree[0].classes), heard.n_rows, dtype=torch.uint8)]
    for node, following in zip(tree, [*tree[1:], tree[0]], strict=True):
        del named[node.depth + 1 :]
        rows = named[-1][list(node.classes)].amax(0).nonzero().squeeze(1) if node.depth else everyone
        if has_children := following.depth > node.depth:
            named.append(named[-1].clone())
        for page in node.pages:
            count = torch.zeros_like(rows)
            for name in page if len(rows) else ():
                voter = voters[name]
                (said, certainty) = heard.listen(name, rows)
                torch.maximum(count, voter.certain_levels(said, certainty), out=count)
                if has_children:
                    _name(named[-1], voter, said, rows)
            bound.scatter_(0, rows, next(by_count).take(count).clamp_(min=bound.take(rows)))
    return bound


def _name(named: Tensor, voter: Voter, said: Tensor, rows: Tensor) -> None:
    """Mark, in the (classes, all rows) mask, the classes of the target that was said on each of the rows."""
    n_rows = named.shape[1]
    if voter.fine:
        named.view(-1).scatter_(0, rows.add(voter.first.take(said), alpha=n_rows), 1)
    else:
        # The spare last target stands for the classes that the chart lacks.
        targets = named.new_zeros(len(voter.size) + 1, n_rows)
        targets.view(-1).scatter_(0, rows.add(said, alpha=n_rows), 1)
        named |= targets.index_select(0, voter.owner)
