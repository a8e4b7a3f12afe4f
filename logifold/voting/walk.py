"""The refined vote's walk through the target tree, for all inputs and levels at once.

Tensors here put the rows last, so that sums and maxima over classes run along whole rows of memory.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from logifold.voting.tree import Node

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
        owner: (classes,) the target that holds each class, or -1.
        first: (targets,) each target's first class.
        size: (targets,) how many classes each target holds.
        fine: Whether every size is 1.
    """

    cutoff: Tensor
    weight: Tensor
    uncertain_weight: Tensor
    owner: Tensor
    first: Tensor
    size: Tensor
    fine: bool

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
    descending = torch.arange(len(votes), 0, -1, dtype=torch.int32, device=votes.device)
    leading = votes >= votes.amax(0) - TIE
    return len(votes) - (leading * descending.view(-1, *[1] * (votes.ndim - 1))).amax(0).long()


class Walk:
    """Iterate to take the steps. After each, the attributes hold the state of every input.

    ``level`` picks among the wanted accuracies ``levels``: it is (levels, 1) to walk all the inputs at the
    same ones, or (1, rows) to walk each at its own. A chart is heard only on the rows that enter its node.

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
    ) -> None:
        self.tree, self.voters, self.levels, self.level, self.hear = tree, voters, levels, level, hear
        self.votes = levels.new_zeros(len(tree[0].classes), len(level), n_rows)
        self.certain = torch.zeros(len(level), n_rows, dtype=torch.bool, device=levels.device)

    def __iter__(self) -> Iterator[Step]:
        # waiting[d] marks who is in the open node above depth d and has entered none of its children yet.
        waiting = [torch.ones_like(self.certain)]
        for node in self.tree:
            inside = self.levels.new_zeros(len(self.votes))
            inside[list(node.classes)] = 1
            del waiting[node.depth + 1 :]
            entered = waiting[node.depth].clone()
            if node.depth and entered.view(torch.uint8).any():
                entered &= torch.tensordot(2 * inside - 1, self.votes, dims=1) >= -TIE
            waiting[node.depth] &= ~entered
            waiting.append(entered)
            yield from self._visit(node, inside, entered)

    def level_of(self, rows: Tensor) -> Tensor:
        """`level` for some of the rows."""
        return self.level if self.level.shape[1] == 1 else self.level[:, rows]

    def _visit(self, node: Node, inside: Tensor, entered: Tensor) -> Iterator[Step]:
        rows = entered.view(torch.uint8).amax(0).nonzero().squeeze(1)
        if not len(rows):
            nobody = entered[:, :0]
            yield from (Step(node, page, rows, nobody, nobody, nobody) for page in node.pages)
            return
        entered, was_certain = entered[:, rows], self.certain[:, rows]
        before = now = self._votes_of(rows)
        settled, level = torch.zeros_like(entered), self.level_of(rows)
        for number, page in enumerate(node.pages):
            votes, page_certain = self._page_vote(page, rows, level)
            certain = page_certain | (self.levels == 0).take(level)
            counted = entered & (certain & ~settled if number else certain | ~was_certain)
            settled |= entered & certain
            if node.depth:
                votes.addcmul_(before, inside[:, None, None])
            if node.depth or number:
                votes = torch.where(counted, votes, now, out=votes)
            now = votes
            if len(rows) == self.votes.shape[2]:
                self.votes = votes
            else:
                self.votes.scatter_(2, rows.expand_as(votes), votes)
            self.certain[:, rows] = was_certain | settled
            yield Step(node, page, rows, entered, counted, page_certain)

    def _votes_of(self, rows: Tensor) -> Tensor:
        if len(rows) == self.votes.shape[2]:
            return self.votes
        return self.votes.gather(2, rows.expand(*self.votes.shape[:2], -1))

    def _page_vote(self, page: Sequence[str], rows: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        """The page's votes, (classes, levels, rows), and where some chart is certain, (levels, rows)."""
        certain_votes = self.levels.new_zeros(len(self.votes), len(level), len(rows))
        all_votes = self.levels.new_zeros(len(self.votes), len(rows))
        for name in page:
            voter = self.voters[name]
            said, certainty = self.hear(name, rows)
            first, weight = voter.first.take(said), voter.uncertain_weight.take(said)
            ballot = voter.certain_ballot(said, certainty, level)[None]
            certain_votes.scatter_add_(0, first.expand_as(ballot), ballot)
            if voter.fine:
                all_votes.scatter_add_(0, first[None], weight[None])
            else:
                all_votes.addcmul_((voter.owner[:, None] == said).double(), weight / voter.size.take(said))
        any_certain = certain_votes.sum(0) > 0
        return certain_votes.addcmul_(all_votes[:, None], (~any_certain).double()), any_certain
