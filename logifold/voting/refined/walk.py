"""The refined vote's walk through the target tree, for all inputs and levels at once.

Tensors here put the rows last, so that sums and maxima over classes run along whole rows of memory.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from logifold.voting.outputs import take_last
from logifold.voting.refined.tree import Node

TIE = 1e-9

#: ``hear(chart, rows)`` gives that chart's `answers` on a (rows,) tensor of sorted positions.
Hear = Callable[[str, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Voter:
    """A chart as the walk needs it.

    Attributes:
        cutoff: (levels, targets) the certainty that an answer must exceed to be certain.
        weight: (levels, targets) its ballot's weight then.
        uncertain_weight: (targets,) its weight otherwise.
        owner: (classes,) the target that holds each class, or else the number of targets.
        first: (targets,) each target's first class.
        size: (targets,) how many classes each target holds.
        fine: Whether every size is 1.
        ladder: (the paper's levels,) their cutoffs, which never fall and are the same for all targets.
        reach: (targets,) at how many of those levels each can be certain at all, from the lowest on.
    """

    cutoff: Tensor
    weight: Tensor
    uncertain_weight: Tensor
    owner: Tensor
    first: Tensor
    size: Tensor
    fine: bool
    ladder: Tensor
    reach: Tensor

    def certain_levels(self, said: Tensor, certainty: Tensor) -> Tensor:
        """At how many of the paper's levels each answer is certain, (rows,)."""
        # Torch compares several times faster into floats than into booleans.
        above = torch.gt(
            certainty, self.ladder[:, None], out=certainty.new_empty(len(self.ladder), len(said))
        )
        return above.sum(0).long().clamp_(max=self.reach.take(said))

    def certain_ballot(self, said: Tensor, certainty: Tensor, level: Tensor) -> Tensor:
        """The weight of each answer where it is certain and 0 elsewhere, (levels, rows).

        ``level`` holds positions in the tables, (levels, 1) or (1, rows).
        """
        if level.shape[1] == 1:
            tables, index = (self.weight[level[:, 0]], self.cutoff[level[:, 0]]), said.expand(len(level), -1)
        else:
            tables = self.weight.reshape(1, -1), self.cutoff.reshape(1, -1)
            index = said.add(level, alpha=len(self.size))
        return tables[0].gather(1, index).mul_(certainty > tables[1].gather(1, index))


@dataclass(frozen=True)
class Step:
    """One page of one node.

    Attributes:
        node: The node.
        page: The page's charts.
        rows: (entering,) the inputs that entered the node at some level.
        entered: (levels, entering) at which levels they did.
        counted: (levels, entering) where this page's ballots now stand in the votes.
        page_certain: (levels, entering) where some chart of the page was certain.
    """

    node: Node
    page: tuple[str, ...]
    rows: Tensor
    entered: Tensor
    counted: Tensor
    page_certain: Tensor


def winners(votes: Tensor) -> Tensor:
    """The lowest class within rounding of the most votes: (classes, ...) to (...)."""
    descending = torch.arange(len(votes), 0, -1, dtype=votes.dtype, device=votes.device)
    leading = torch.ge(votes, votes.amax(0) - TIE, out=torch.empty_like(votes))
    return len(votes) - leading.mul_(descending.view(-1, *[1] * (votes.ndim - 1))).amax(0).long()


class Walk:
    """Iterate to take the steps. After each, the attributes hold the state of every input.

    ``level`` picks among the wanted accuracies ``levels``: it is (levels, 1) to walk all the inputs at the
    same ones, or (1, rows) to walk each at its own. ``until``, (rows,), stops each input after a step of its
    own. A chart is heard only on the rows that enter its node.

    Attributes:
        votes: (classes, levels, rows).
        certain: (levels, rows).
    """

    def __init__(
        self,
        tree: Sequence[Node],
        voters: Mapping[str, Voter],
        levels: Tensor,
        level: Tensor,
        hear: Hear,
        n_rows: int,
        until: Tensor | None = None,
    ) -> None:
        self.tree, self.voters, self.levels, self.level, self.hear = tree, voters, levels, level, hear
        self.until = until
        self.votes = levels.new_zeros(()).expand(len(tree[0].classes), len(level), n_rows)
        self.certain = torch.zeros(len(level), n_rows, dtype=torch.bool, device=levels.device)

    def __iter__(self) -> Iterator[Step]:
        # waiting[d] marks who is in the open node above depth d and has entered none of its children yet.
        waiting, step = [torch.ones_like(self.certain)], 0
        for node in self.tree:
            inside = self.levels.new_zeros(len(self.votes))
            inside[list(node.classes)] = 1
            del waiting[node.depth + 1 :]
            entered = waiting[node.depth] & (True if self.until is None else self.until >= step)
            if node.depth and entered.view(torch.uint8).any():
                entered &= torch.tensordot(2 * inside - 1, self.votes, dims=1) >= -TIE
            waiting[node.depth] &= ~entered
            waiting.append(entered)
            yield from self._visit(node, inside, entered, step)
            step += len(node.pages)

    def level_of(self, rows: Tensor) -> Tensor:
        """`level` for some of the rows."""
        return self.level if self.level.shape[1] == 1 else take_last(self.level, rows)

    def _visit(self, node: Node, inside: Tensor, entered: Tensor, step: int) -> Iterator[Step]:
        rows = entered.view(torch.uint8).amax(0).nonzero().squeeze(1)
        if not len(rows):
            nobody = entered[:, :0]
            yield from (Step(node, page, rows, nobody, nobody, nobody) for page in node.pages)
            return
        entered, was_certain = take_last(entered, rows), take_last(self.certain, rows)
        before = now = take_last(self.votes, rows)
        settled, level = torch.zeros_like(entered), self.level_of(rows)
        for number, page in enumerate(node.pages):
            votes, page_certain = self._page_vote(page, rows, level)
            certain = page_certain | (self.levels == 0).take(level)
            if number and self.until is not None:
                certain &= self.until.take(rows) >= step + number
            counted = entered & (certain & ~settled if number else certain | ~was_certain)
            settled |= entered & certain
            if node.depth:
                votes.addcmul_(before, inside[:, None, None])
            if node.depth or number:
                votes = torch.where(counted, votes, now, out=votes)
            now = votes
            self.votes, self.certain = (
                _put(self.votes, rows, votes),
                _put(self.certain, rows, was_certain | settled),
            )
            yield Step(node, page, rows, entered, counted, page_certain)

    def _page_vote(self, page: Sequence[str], rows: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        """The page's votes, (classes, levels, rows), and where some chart is certain, (levels, rows)."""
        votes = self.levels.new_zeros(len(self.votes), len(level), len(rows))
        total, heard = votes.new_zeros(1, *votes.shape[1:]), []
        for name in page:
            voter, (said, certainty) = self.voters[name], self.hear(name, rows)
            first, ballot = voter.first.take(said), voter.certain_ballot(said, certainty, level)[None]
            votes.scatter_add_(0, first.expand_as(ballot), ballot)
            total += ballot
            heard.append((voter, said, first))
        # Where no chart is certain, all ballots count. They are the same at every level.
        uncertain, alone = total[0].eq_(0), len(level) == 1
        all_votes = votes[:, 0] if alone else votes.new_zeros(len(votes), len(rows))
        for voter, said, first in heard:
            weight = (voter.uncertain_weight / voter.size).take(said)[None]
            if alone:
                weight *= uncertain
            if voter.fine:
                all_votes.scatter_add_(0, first[None], weight)
            else:
                by_target = weight.new_zeros(len(voter.size) + 1, len(rows)).scatter_(0, said[None], weight)
                all_votes += by_target.index_select(0, voter.owner)
        return votes if alone else votes.addcmul_(all_votes[:, None], uncertain), uncertain == 0


def _put(values: Tensor, rows: Tensor, new: Tensor) -> Tensor:
    """The values with new ones at those positions. The old tensor may be changed."""
    return new if len(rows) == values.shape[-1] else values.scatter_(-1, rows.expand_as(new), new)
