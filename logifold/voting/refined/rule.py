"""The paper's refined vote, with its validation history."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.voting.domains import LEVELS, FuzzyDomain, answers
from logifold.voting.evidence import Evidence
from logifold.voting.outputs import CHUNK_VALUES, Logits, chunks, count_rows
from logifold.voting.refined.shortcut import Heard, best_possible, cell_ranks
from logifold.voting.refined.tree import Node, target_tree
from logifold.voting.refined.walk import Hear, Step, Voter, Walk, winners
from logifold.voting.routing import Ask, asker, is_traced, put_last, rows_with, take_last, without_autocast
from logifold.voting.rule import Rule
from logifold.voting.targets import groups_of, is_fine
from logifold.voting.vote import Reasons, Vote

_STANDARD = slice(len(LEVELS))
_WANTED = slice(len(LEVELS), None)
#: Rows times classes below which walking at every level costs less than finding which level to walk at.
SHORTCUT_FROM = 2048


@dataclass(frozen=True)
class Levels:
    """The state after the last step at each of the paper's levels.

    Attributes:
        prediction: (rows, levels).
        certain: (rows, levels).
        entered: (nodes,) the share of the inputs that enters each node of the tree at level 0.
    """

    prediction: Tensor
    certain: Tensor
    entered: Tensor


def _hearing(ask: Ask) -> Hear:
    return lambda name, rows: answers(ask(name, rows))


def _among(heard: Heard, some: Tensor, name: str, rows: Tensor) -> tuple[Tensor, Tensor]:
    return heard.recall(name, some[rows])


class Refined(Rule, rival=True):
    """The refined vote of Jung and Lau. It needs at least one full chart.

    Without a wanted accuracy it answers by validation history. With one, it answers from the last step at
    that level and accepts the inputs that are certain there, which is no promise.

    Attributes:
        history: (steps, levels) the validation accuracy in the certain part.
        tree: The target tree, in walk order.
    """

    name = "refined"
    tree: list[Node]
    history: Tensor
    levels: Tensor
    chart_accuracy: Tensor
    # The charts' `Voter` tables, side by side.
    cutoff: Tensor
    weight: Tensor
    uncertain_weight: Tensor
    # The validation accuracy of the uncertain and the certain part at the wanted accuracy.
    part_accuracy: Tensor
    _ranks: Tensor  # (steps, levels), see `cell_ranks`
    _expected: Tensor  # (ranks,) the accuracy of an answer of each rank

    def signature(self) -> list[str | int]:
        return [self.name, 1]

    def summary(self) -> dict[str, Any]:
        return {"history": self.history.tolist()}

    def values_per_row(self) -> int:
        # The votes are float64 and are copied on the way down. Of a chart, only its answer is kept.
        return 4 * len(self.atlas.classes) * len(self.levels) + 6 * len(self.atlas.charts)

    def _chunks(self, logits: Logits) -> Iterator[Logits]:
        # `forward` walks at one level, and so needs less room than `vote_lazily`.
        per_row = 8 * len(self.atlas.classes) + 6 * len(self.atlas.charts) + 2 * len(LEVELS)
        return (chunk for _, chunk in chunks(logits, per_row))

    def learn(self, evidence: Evidence) -> None:
        atlas = evidence.atlas
        labels = evidence.labels
        if not any(map(atlas.is_full, atlas.charts)):
            raise LogifoldError(
                "The refined vote needs a full chart, one whose targets cover every class. "
                "Add one, or use the glued rule, which needs none."
            )
        wanted = LEVELS.new_tensor([] if self.accuracy is None else [self.accuracy])
        levels = torch.cat([LEVELS, wanted]).to(labels.device)
        tables = []
        for name, targets in atlas.charts.items():
            domain = FuzzyDomain.measure(evidence.logits[name], targets, labels, len(atlas.classes))
            tables.append((domain.accuracy[:1], *domain.at_levels(levels), domain.uncertain_weights()))
        self.register_buffer("levels", levels)
        keys = ("chart_accuracy", "cutoff", "weight", "uncertain_weight")
        for key, parts in zip(keys, zip(*tables, strict=True), strict=True):
            self.register_buffer(key, torch.cat(parts, dim=-1))
        self._build_tree()
        self._learn_history(evidence)

    def _build_tree(self) -> None:
        accuracy = dict(zip(self.atlas.charts, self.chart_accuracy.tolist(), strict=True))
        self.tree = target_tree(self.atlas, sorted(accuracy, key=lambda name: (-accuracy[name], name)))
        self._voters: dict[torch.device, dict[str, Voter]] = {}

    def prepare(self) -> None:
        self._build_tree()
        expected = self.history.flatten().sort().values if self.accuracy is None else self.part_accuracy
        self.register_buffer("_ranks", cell_ranks(self.history), persistent=False)
        self.register_buffer("_expected", expected.clone(), persistent=False)

    def forward(self, logits: Logits) -> Vote:
        n_rows = count_rows(logits)
        if self.accuracy is not None or is_traced() or n_rows * len(self.atlas.classes) < SHORTCUT_FROM:
            return self.vote_lazily(asker(logits, self.device), n_rows)
        heard = Heard(logits, self.device)
        rank = best_possible(self.tree, self._placed_voters(), heard, self._ranks)
        cell = self._ranks.flatten().argsort()
        level = (cell % len(LEVELS)).take(rank)
        step = (cell // len(LEVELS)).take(rank)
        walk = self._walk(heard.recall, n_rows, level[None], until=step)
        for _ in walk:
            pass
        votes = walk.votes[:, 0]
        # The few inputs that are not certain there after all are walked again, at every level.
        short = rows_with(~walk.certain[0])
        for rows in short.split(max(CHUNK_VALUES // self.values_per_row(), 1)) if len(short) else ():
            again = self._walk(partial(_among, heard, rows), len(rows), _STANDARD)
            votes[:, rows], rank[rows] = self._answer(again)
        return self._vote(votes, rank)

    @torch.no_grad()
    def vote_lazily(self, ask: Ask, n_rows: int) -> Vote:
        """The same answers as `vote`, asking a chart only about the inputs that enter its node."""
        with without_autocast(self.device):
            return self._vote(*self._answer(self._answering_walk(_hearing(ask), n_rows)))

    def by_level(self, logits: Logits) -> Levels:
        """What the paper's table is made from."""
        predictions = []
        certain = []
        entered = torch.zeros(len(self.tree))
        place = {id(node): position for position, node in enumerate(self.tree)}
        for _, chunk in chunks(logits, self.values_per_row()):
            walk = self._walk(_hearing(asker(chunk, self.device)), chunk.n_rows, _STANDARD)
            for step in walk:
                if step.page == step.node.pages[0]:
                    entered[place[id(step.node)]] += int(step.entered[0].sum())
            predictions.append(winners(walk.votes).T)
            certain.append(walk.certain.T)
        return Levels(torch.cat(predictions), torch.cat(certain), entered / max(count_rows(logits), 1))

    def reasons(self, logits: Logits) -> Reasons:
        """A chart's weight is its share of the answering step's votes."""
        per_row = self.values_per_row() + 2 * len(self.atlas.charts) * len(self.levels)
        parts = [self._reasons(chunk) for _, chunk in chunks(logits, per_row)]
        return Reasons(self.atlas, *map(torch.cat, zip(*parts, strict=True)))

    def _learn_history(self, evidence: Evidence) -> None:
        right = self.levels.new_zeros(sum(len(node.pages) for node in self.tree), len(self.levels))
        size = torch.zeros_like(right)
        right_at_last = 0
        # Stored charts are read whole, so reading them once for many rows beats small chunks.
        for rows, chunk in chunks(evidence.logits, self.values_per_row() // 4):
            walk = self._walk(_hearing(asker(chunk, self.device)), chunk.n_rows, slice(None))
            labels = evidence.labels[rows]
            for number, step in enumerate(walk):
                if len(step.rows):
                    correct = winners(walk.votes) == labels
                right[number] += (correct & walk.certain).sum(1)
                size[number] += walk.certain.sum(1)
            right_at_last += int(correct[-1].sum())
        history = right / size.clamp(min=1)
        uncertain = (right_at_last - right[-1, -1]) / (len(evidence.labels) - size[-1, -1]).clamp(min=1)
        self.register_buffer("history", history[:, _STANDARD].contiguous())
        self.register_buffer("part_accuracy", torch.stack([uncertain, history[-1, -1]]))

    def _placed_voters(self) -> dict[str, Voter]:
        if self.device not in self._voters:
            self._voters[self.device] = dict(self._make_voters())
        return self._voters[self.device]

    def _walk(self, hear: Hear, n_rows: int, level: slice | Tensor, until: Tensor | None = None) -> Walk:
        if isinstance(level, slice):
            level = torch.arange(len(self.levels), device=self.device)[level, None]
        return Walk(self.tree, self._placed_voters(), self.levels, level, hear, n_rows, until)

    def _make_voters(self) -> Iterator[tuple[str, Voter]]:
        widths = [len(targets) for targets in self.atlas.charts.values()]
        tables = (table.split(widths, dim=-1) for table in (self.cutoff, self.weight, self.uncertain_weight))
        for name, cutoff, weight, uncertain in zip(self.atlas.charts, *tables, strict=True):
            targets = self.atlas.charts[name]
            voter = Voter(
                cutoff=cutoff.contiguous(),
                weight=weight.contiguous(),
                uncertain_weight=uncertain.clone(),
                owner=groups_of(targets, len(self.atlas.classes)).to(self.device),
                first=torch.tensor([target[0] for target in targets], device=self.device),
                size=torch.tensor([len(target) for target in targets], device=self.device),
                fine=is_fine(targets),
                ladder=cutoff[_STANDARD].amin(1),
                reach=cutoff[_STANDARD].isfinite().sum(0),
            )
            yield name, voter

    def _answering_walk(self, hear: Hear, n_rows: int) -> Walk:
        return self._walk(hear, n_rows, _STANDARD if self.accuracy is None else _WANTED)

    def _best_cells(self, walk: Walk) -> Iterator[tuple[Step, Tensor, Tensor]]:
        """Each step, with the (rows,) rank of the best cell that a row reaches there, and that cell's level.

        A row that reaches none has the rank -1. With a wanted accuracy only the last step answers, and the
        rank is whether the row is certain.
        """
        nowhere = walk.level.new_full(walk.certain.shape[1:], -1)
        only_level = torch.zeros_like(nowhere)
        for number, step in enumerate(walk):
            if self.accuracy is None:
                # The level rides in the remainder, since torch finds a maximum far faster than its place.
                codes = (self._ranks[number][walk.level] + 1) * len(LEVELS) + walk.level
                best = (walk.certain * codes).amax(0)
                yield step, best // len(LEVELS) - 1, best % len(LEVELS)
            elif number == len(self.history) - 1:
                yield step, walk.certain[0].long(), only_level
            else:
                yield step, nowhere, only_level

    def _answer(self, walk: Walk) -> tuple[Tensor, Tensor]:
        """The answering cells' votes, (classes, rows), and their ranks."""
        n_classes, _, n_rows = walk.votes.shape
        votes = walk.votes.new_zeros(n_classes, n_rows)
        rank = walk.level.new_full((n_rows,), -1)
        for _, reached, level in self._best_cells(walk):
            better = reached > rank
            rows = rows_with(better)
            cells = (take_last(level, rows) * n_rows + rows).expand(n_classes, -1)
            found = walk.votes.flatten(1).gather(1, cells)
            votes = put_last(votes, rows, found.where(take_last(better, rows), take_last(votes, rows)))
            rank = torch.maximum(rank, reached)
        return votes, rank

    def _vote(self, votes: Tensor, rank: Tensor) -> Vote:
        accepted = torch.ones_like(rank, dtype=torch.bool) if self.accuracy is None else rank > 0
        probabilities = (votes / votes.sum(0)).T.to(torch.float32, memory_format=torch.contiguous_format)
        return Vote(winners(votes), self._expected[rank].float(), accepted, probabilities, self.atlas.classes)

    def _reasons(self, logits: Logits) -> tuple[Tensor, Tensor, Tensor]:
        column = {name: position for position, name in enumerate(self.atlas.charts)}
        heard = Heard(logits, self.device)
        everyone = torch.arange(count_rows(logits), device=self.device)
        said, certainty = map(
            torch.stack, zip(*(heard.listen(name, everyone) for name in column), strict=True)
        )
        walk = self._answering_walk(heard.recall, len(everyone))
        # A thick ballot loses the classes outside each node that counts later, so it is kept per class.
        per_class = walk.votes.new_zeros(len(column), *walk.certain.shape)
        alive = torch.zeros_like(per_class)
        weight = torch.zeros_like(certainty)
        rank = torch.full_like(everyone, -1)
        for step, reached, level in self._best_cells(walk):
            inside = list(step.node.classes)
            in_node = {name for page in step.node.pages for name in page}
            for name, voter in walk.voters.items() if len(step.rows) else ():
                chart = column[name]
                cells = chart, slice(None), step.rows
                target = said[chart, step.rows]
                left = voter.owner[inside].bincount(minlength=len(voter.size))[target]
                alive[cells] = torch.where(step.counted, left, alive[cells])
                if name in in_node:
                    ballot = voter.certain_ballot(target, certainty[chart, step.rows], walk.level)
                    ballot = torch.where(step.page_certain, ballot, voter.uncertain_weight[target])
                    ballot = ballot / voter.size[target] * (name in step.page)
                    per_class[cells] = torch.where(step.counted, ballot, per_class[cells])
            rows = rows_with(reached > rank)
            weight[:, rows] = per_class[:, level[rows], rows] * alive[:, level[rows], rows]
            rank = torch.maximum(rank, reached)
        return said.T, certainty.T.float(), (weight / weight.sum(0)).T.float()
