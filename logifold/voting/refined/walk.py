"""The refined vote's walk through the target tree, for all inputs and levels at once.

Tensors here put the rows last, so that sums and maxima over classes run along whole rows of memory.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from logifold.voting.refined.tree import Node
from logifold.voting.routing import is_traced, put_last, rows_with, take_last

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
            weight = self.weight[level[:, 0]]
            cutoff = self.cutoff[level[:, 0]]
            index = said.expand(len(level), -1)
        else:
            weight = self.weight.reshape(1, -1)
            cutoff = self.cutoff.reshape(1, -1)
            index = said.add(level, alpha=len(self.size))
        return weight.gather(1, index).mul_(certainty > cutoff.gather(1, index))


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
        self.tree = tree
        self.voters = voters
        self.levels = levels
        self.level = level
        self.hear = hear
        self.until = until
        self.votes = levels.new_zeros(()).expand(len(tree[0].classes), len(level), n_rows)
        self.certain = torch.zeros(len(level), n_rows, dtype=torch.bool, device=levels.device)

    def __iter__(self) -> Iterator[Step]:
        # waiting[d] marks who is in the open node above depth d and has entered none of its children yet.
        waiting = [torch.ones_like(self.certain)]
        step = 0
        for node in self.tree:
            inside = self.levels.new_zeros(len(self.votes))
            inside[list(node.classes)] = 1
            del waiting[node.depth + 1 :]
            entered = waiting[node.depth]
            if self.until is not None:
                entered = entered & (self.until >= step)
            if node.depth and (is_traced() or entered.view(torch.uint8).any()):
                entered = entered & (torch.tensordot(2 * inside - 1, self.votes, dims=1) >= -TIE)
            waiting[node.depth] = waiting[node.depth] & ~entered
            waiting.append(entered)
            yield from self._visit(node, inside, entered, step)
            step += len(node.pages)

    def _visit(self, node: Node, inside: Tensor, entered: Tensor, step: int) -> Iterator[Step]:
        rows = rows_with(entered)
        if not rows.shape[0]:
            nobody = entered[:, :0]
            yield from (Step(node, page, rows, nobody, nobody, nobody) for page in node.pages)
            return
        entered = take_last(entered, rows)
        was_certain = take_last(self.certain, rows)
        before = now = take_last(self.votes, rows)
        settled = torch.zeros_like(entered)
        level = self.level if self.until is None else take_last(self.level, rows)
        for number, page in enumerate(node.pages):
            votes, page_certain = self._page_vote(page, rows, level)
            certain = page_certain | (self.levels[level] == 0)
            if number and self.until is not None:
                certain &= self.until.take(rows) >= step + number
            counted = entered & (certain & ~settled if number else certain | ~was_certain)
            settled = settled | (entered & certain)
            if node.depth:
                votes.addcmul_(before, inside[:, None, None])
            now = torch.where(counted, votes, now, out=votes) if node.depth or number else votes
            self.votes = put_last(self.votes, rows, now)
            self.certain = put_last(self.certain, rows, was_certain | settled)
            yield Step(node, page, rows, entered, counted, page_certain)

    def _page_vote(self, page: Sequence[str], rows: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        """The page's votes, (classes, levels, rows), and where some chart is certain, (levels, rows)."""
        n_rows = rows.shape[0]
        votes = self.levels.new_zeros(len(self.votes), len(level), n_rows)
        total = votes.new_zeros(len(level), n_rows)
        heard = []
        for name in page:
            voter = self.voters[name]
            said, certainty = self.hear(name, rows)
            first = voter.first.take(said)
            ballot = voter.certain_ballot(said, certainty, level)
            votes.scatter_add_(0, first.expand(1, *ballot.shape), ballot[None])
            total += ballot
            heard.append((voter, said, first))
        # Where no chart is certain, all ballots count. They are the same at every level.
        uncertain = total.eq_(0)
        has_one_level = len(level) == 1
        all_votes = votes[:, 0] if has_one_level else votes.new_zeros(len(votes), n_rows)
        for voter, said, first in heard:
            weight = (voter.uncertain_weight / voter.size).take(said)[None]
            if has_one_level:
                weight *= uncertain
            if voter.fine:
                all_votes.scatter_add_(0, first[None], weight)
            else:
                by_target = weight.new_zeros(len(voter.size) + 1, n_rows).scatter_(0, said[None], weight)
                all_votes += by_target.index_select(0, voter.owner)
        if not has_one_level:
            votes.addcmul_(all_votes[:, None], uncertain)
        return votes, uncertain == 0
