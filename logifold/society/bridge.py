"""Between `logifold.logic` and societies: a graph as a chart, and a fitted society as a fuzzy logifold."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from logifold.errors import LogifoldError
from logifold.logic.fuzzy import FuzzyGraph
from logifold.logic.graph import Graph
from logifold.logic.logifolds import LocalChart, Logifold, as_batch
from logifold.members.chunk import Chunk, Voters
from logifold.members.runner import Build, Runner
from logifold.society.fitted import fit_rule
from logifold.society.membership import Committee
from logifold.society.society import Society
from logifold.voting.outputs import LOG_ZERO
from logifold.voting.rule import Rule, check_accuracy
from logifold.voting.rules import make_rule
from logifold.voting.targets import spread

__all__ = ["GraphChart", "as_logifold"]


class GraphChart(nn.Module):
    """A graph, fuzzy graph or logifold as a module that gives logits, for `Society.add`.

    Its values or outcomes are the positions of the chart's targets. Where it has no answer, as on `STAR`,
    all targets are equally likely, which is the least certain that a chart can be.
    """

    def __init__(self, graph: Graph | FuzzyGraph | Logifold, n_targets: int) -> None:
        super().__init__()
        if not isinstance(graph, Graph | FuzzyGraph | Logifold):
            raise LogifoldError(
                f"`graph` must be a Graph, FuzzyGraph or Logifold, not {type(graph).__name__}."
            )
        model = graph.membership if isinstance(graph, Logifold) else graph
        self._logifold = Logifold([LocalChart(model)], n_targets)
        # Members get inputs in the type of their weights, and float32 could move a point across a wall.
        self.register_buffer("precision", torch.zeros(1, dtype=torch.float64))

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (rows, ...) inputs to (rows, targets) logits."""
        membership = self._logifold.membership(inputs)
        unclaimed = (1 - membership.sum(1, keepdim=True)).clamp(min=0)
        return (membership + unclaimed / membership.shape[1]).log().clamp(min=LOG_ZERO).to(inputs.device)


class _SocietyLogifold(Logifold):
    """Any one chart's weight takes a whole vote, so the methods vote once for all the charts."""

    def __init__(self, runner: Runner, rule: Rule) -> None:
        self._rule = rule
        members = runner.society.members
        self._voters = Voters(runner, {name: members[name] for name in rule.atlas.charts})
        charts = [
            LocalChart(partial(self._ballot, column), weight=partial(self._weight, column))
            for column in range(len(rule.atlas.charts))
        ]
        super().__init__(charts, len(rule.atlas.classes))

    def _vote(self, points: Any) -> tuple[Tensor, Iterator[Tensor]]:
        """The (rows, charts) weights, and each chart's (rows, classes) ballot."""
        logits = Chunk(self._voters, [as_batch(points)], keep=True).logits(self._rule.device)
        reasons, standing = self._rule.reasons(logits), self._rule.vote(logits).probabilities > 0

        def ballots() -> Iterator[Tensor]:
            for said, targets in zip(reasons.said.T, reasons.atlas.charts.values(), strict=True):
                # The walk strikes out the classes outside the node that an input enters.
                ballot = spread(one_hot(said, len(targets)).double(), targets, self.n_classes) * standing
                yield nn.functional.normalize(ballot, p=1)

        return nn.functional.normalize(reasons.weight.double(), p=1), ballots()

    def _weight(self, column: int, points: Tensor) -> Tensor:
        return self.weights(points)[:, column]

    def _ballot(self, column: int, points: Tensor) -> Tensor:
        return list(self._vote(points)[1])[column]

    def weights(self, points: Any) -> Tensor:
        return self._vote(points)[0]

    def membership(self, points: Any) -> Tensor:
        weights, ballots = self._vote(points)
        total = weights.new_zeros(len(weights), self.n_classes)
        for weight, ballot in zip(weights.T, ballots, strict=True):
            total += weight[:, None] * ballot
        return total


def as_logifold(
    society: Society,
    rule: str | Rule = "refined",
    accuracy: float | None = None,
    committee: Committee = None,
    build: Build | None = None,
) -> Logifold:
    """A fitted society as a fuzzy logifold on raw inputs, with a chart for each member that can be run.

    A chart's model is the member's ballot, and its weight is the member's share of the answer. Under the
    refined rule the membership is the vote's ``probabilities``. A rule that does not add up ballots, as the
    glued one does not, may answer otherwise than its logifold.
    """
    runner = Runner(society, build)
    able = runner.runnable(society.select(committee))
    # A cascade does not add up ballots, so a compressed committee's members are fitted as a plain list.
    fitted = fit_rule(society, make_rule(rule), check_accuracy(accuracy), committee and able, able)
    return _SocietyLogifold(runner, fitted)
