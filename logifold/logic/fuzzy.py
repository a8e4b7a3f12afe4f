"""Fuzzy linear logical graphs (2.10). `logifold.logic.states` says how a state is written."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.logic.geometry.cells import (
    MAX_CHAMBERS,
    check_patterns,
    no_arrow,
    require_affine,
    split,
    too_many,
)
from logifold.logic.graph import MAX_VALUES, Graph
from logifold.logic.guards import Affine, Guard, by_pattern
from logifold.logic.states import (
    Space,
    as_cell,
    as_space,
    as_states,
    corner_probabilities,
    count_corners,
    widths,
)

Move = Callable[[Tensor], Tensor]
Arrow = tuple[Move, "FuzzyGraph"]


class FuzzyValue(NamedTuple):
    """The position of each row's sink, (rows,), and its state there, (rows, widest sink), padded with 0."""

    sink: Tensor
    state: Tensor


def unchanged(states: Tensor) -> Tensor:
    return states


def arrow_table(guard: Guard | None, arrows: Any, kind: type) -> dict[str, Any]:
    """Arrows by sign pattern. A vertex without a guard has the empty pattern."""
    table = arrows if guard is not None else {} if arrows is None else {"": arrows}
    if not isinstance(table, Mapping) or not all(
        isinstance(arrow, tuple) and len(arrow) == 2 and callable(arrow[0]) and isinstance(arrow[1], kind)
        for arrow in table.values()
    ):
        raise LogifoldError(
            f"An arrow is a pair (function, {kind.__name__}). Give a guard and a dict of arrows by sign "
            "pattern, or one arrow and no guard, or neither for a sink."
        )
    return dict(table)


class FuzzyGraph:
    """A fuzzy graph, given by its source: a state space, a guard on it, and an arrow for each chamber.

    An arrow is ``(move, graph)``, where ``move`` maps a batch of states into the next graph's space. Without
    a guard, ``arrows`` is the one arrow. Without either, the vertex is a sink.

    >>> square = FuzzyGraph((1,), arrows=(lambda x: x * x, FuzzyGraph((1,))))
    >>> square.probabilities([[0.5]]).tolist()
    [[0.75, 0.25]]
    """

    def __init__(
        self,
        space: Iterable[int | None],
        guard: Guard | None = None,
        arrows: Mapping[str, Arrow] | Arrow | None = None,
    ) -> None:
        space = as_space(space, lines=arrows is not None)
        table = arrow_table(guard, arrows, FuzzyGraph)
        if guard is not None:
            if not isinstance(guard, Guard) or guard.dimension != sum(widths(space)):
                raise LogifoldError(f"The space {space} needs a guard on {sum(widths(space))} coordinates.")
            check_patterns(guard, table, as_cell(space))
        sinks = dict.fromkeys(sink for _, head in table.values() for sink in head.sinks)
        self._set(space, guard, table.get if table else None, tuple(sinks) or (self,))

    def _set(
        self,
        space: Space,
        guard: Guard | None,
        arrow: Callable[[str], Arrow | None] | None,
        sinks: Sequence["FuzzyGraph"],
    ) -> None:
        self.space = space
        self.guard = guard
        self._arrow = arrow
        self.dimension = sum(widths(space))
        #: In the order in which the arrows first reach them.
        self.sinks: tuple[FuzzyGraph, ...] = tuple(sinks)

    @staticmethod
    def _lazy(
        space: Space, guard: Guard | None, arrow: Callable[[str], Arrow], sinks: Sequence["FuzzyGraph"]
    ) -> "FuzzyGraph":
        graph = FuzzyGraph.__new__(FuzzyGraph)
        graph._set(space, guard, arrow, sinks)
        return graph

    def __deepcopy__(self, memo: dict[int, Any]) -> "FuzzyGraph":
        # A graph never changes, and its arrows know their sinks by identity.
        return self

    @staticmethod
    def from_graph(graph: Graph) -> "FuzzyGraph":
        """A crisp graph as a fuzzy one, with a point as the sink of each of its values (2.11)."""
        sinks = {value: FuzzyGraph(()) for value in graph.values}

        def vertex(crisp: Graph) -> FuzzyGraph:
            def arrow(pattern: str) -> Arrow:
                head = crisp._follow(pattern)
                return (
                    (unchanged, vertex(head))
                    if isinstance(head, Graph)
                    else (lambda x: x[:, :0], sinks[head])
                )

            return FuzzyGraph._lazy((None,) * crisp.dimension, crisp.guard, arrow, tuple(sinks.values()))

        return vertex(graph)

    def _follow(self, pattern: str) -> Arrow:
        if self._arrow is None or (arrow := self._arrow(pattern)) is None:
            raise no_arrow(pattern)
        return arrow

    def _cross(self, pattern: str, states: Tensor) -> tuple["FuzzyGraph", Tensor]:
        move, head = self._follow(pattern)
        moved = as_states(move(states), head.space, "An arrow's result")
        if len(moved) != len(states):
            raise LogifoldError(f"An arrow turned {len(states)} states into {len(moved)}. Keep one per row.")
        return head, moved

    def _arrivals(
        self, states: Tensor, observe: Callable[["FuzzyGraph", Tensor], Tensor] | None = None, copies: int = 1
    ) -> Iterator[tuple["FuzzyGraph", Tensor, Tensor]]:
        """Yield each sink reached, with rows and their states. ``observe`` counts outcomes among copies."""
        pending: list[tuple[FuzzyGraph, str | None, Tensor, Tensor]] = [
            (self, None, torch.arange(len(states)), states)
        ]
        while pending:
            vertex, pattern, rows, states = pending.pop()
            if pattern is not None:
                vertex, states = vertex._cross(pattern, states)
            if vertex._arrow is None:
                yield vertex, rows, states
                continue
            seen = observe(vertex, states) if observe else states
            pending += [
                (vertex, p, rows[part], seen[part] / copies) for p, part in vertex._route(seen, copies)
            ]

    def _route(self, states: Tensor, denominator: int = 1) -> Iterable[tuple[str, Tensor]]:
        if self.guard is None:
            return [("", torch.arange(len(states)))]
        if denominator == 1:
            return by_pattern(self.guard._signs(states))
        return by_pattern(require_affine(self.guard)._signs(states, denominator))

    def _columns(self) -> tuple[dict["FuzzyGraph", slice], int]:
        """Where each sink's corners stand among the outcomes, and how many outcomes there are."""
        columns = {}
        total = 0
        for sink in self.sinks:
            columns[sink] = slice(total, total := total + count_corners(sink.space))
        if total > MAX_VALUES:
            raise LogifoldError(f"The sinks have over {MAX_VALUES:,} corners. Call the graph for its states.")
        return columns, total

    def __call__(self, states: Any) -> FuzzyValue:
        """Send (rows, dimension) states to their sinks."""
        states = as_states(states, self.space)
        widest = max(sink.dimension for sink in self.sinks)
        value = FuzzyValue(torch.empty(len(states), dtype=torch.long), states.new_zeros(len(states), widest))
        for sink, rows, final in self._arrivals(states):
            value.sink[rows] = self.sinks.index(sink)
            value.state[rows, : sink.dimension] = final
        return value

    def probabilities(self, states: Any) -> Tensor:
        """The probability of each outcome, (rows, outcomes): the corners of each sink in turn."""
        states = as_states(states, self.space)
        columns, total = self._columns()
        result = states.new_zeros(len(states), total)
        for sink, rows, final in self._arrivals(states):
            result[rows, columns[sink]] = corner_probabilities(final, sink.space)
        return result

    def path_terms(self, states: Any, limit: int = MAX_CHAMBERS) -> Tensor:
        """The terms of the sum over paths (2.14), as probabilities of outcomes: (paths, rows, outcomes)."""
        states = as_states(states, self.space)
        columns, total = self._columns()
        terms = []
        pending = [(self, torch.arange(len(states)), states)]
        while pending:
            vertex, rows, reached = pending.pop()
            if vertex._arrow is None:
                terms.append(states.new_zeros(len(states), total))
                terms[-1][rows, columns[vertex]] = corner_probabilities(reached, vertex.space)
                continue
            ways = [("", torch.ones(len(rows), dtype=torch.bool))]
            if vertex.guard is not None:
                ways = [
                    (p, cell.contains(reached))
                    for p, cell in split(as_cell(vertex.space), vertex.guard, limit)
                ]
            for pattern, inside in ways:
                head, moved = vertex._cross(pattern, reached[inside])
                pending.append((head, rows[inside], moved))
            if len(terms) + len(pending) > limit:
                raise too_many("The graph's paths number", limit)
        return torch.stack(terms)

    def _attach(
        self,
        onward: Callable[["FuzzyGraph"], "FuzzyGraph"],
        sinks: Sequence["FuzzyGraph"],
        before: Space = (),
        after: Space = (),
    ) -> "FuzzyGraph":
        """Put ``onward(sink)`` in place of each sink, carrying further factors along on either side."""
        if self._arrow is None:
            return onward(self)
        left, right = sum(widths(before)), sum(widths(after))

        def arrow(pattern: str) -> Arrow:
            def move(states: Tensor) -> Tensor:
                first, own, last = states.split([left, self.dimension, right], dim=1)
                return torch.cat([first, self._cross(pattern, own)[1], last], dim=1)

            return move, self._follow(pattern)[1]._attach(onward, sinks, before, after)

        guard = None if self.guard is None else self.guard._widened(left, right)
        return FuzzyGraph._lazy(before + self.space + after, guard, arrow, sinks)

    def pair(self, other: "FuzzyGraph") -> "FuzzyGraph":
        """The graph of x -> (f(x), g(x)) (2.16), with a sink for each pair of sinks."""
        if other.space != self.space:
            raise LogifoldError(f"Both graphs must start in one space, not {self.space} and {other.space}.")
        sinks = {(a, b): FuzzyGraph(a.space + b.space) for a in self.sinks for b in other.sinks}
        ordered = tuple(sinks.values())
        both = self._attach(
            lambda a: other._attach(lambda b: sinks[a, b], ordered, before=a.space),
            ordered,
            after=other.space,
        )
        return FuzzyGraph._lazy(self.space, None, lambda _: (lambda x: x.repeat(1, 2), both), ordered)

    def subset(self) -> "FuzzyGraph":
        """The function's graph as a fuzzy subset (2.15): (x, y) goes to the probability of outcome y."""
        columns, total = self._columns()
        interval = FuzzyGraph((1,))
        walls = Affine(torch.ones(total + 1, 1), 0.5 - torch.arange(total + 1))

        def select(sink: FuzzyGraph) -> FuzzyGraph:
            def arrow(pattern: str) -> Arrow:
                corner = pattern.count("+") - 1 - columns[sink].start
                if not 0 <= corner < count_corners(sink.space):
                    return lambda x: x.new_zeros(len(x), 1), interval
                return lambda x: corner_probabilities(x[:, :-1], sink.space)[:, [corner]], interval

            return FuzzyGraph._lazy((*sink.space, None), walls._widened(sink.dimension, 0), arrow, [interval])

        return self._attach(select, [interval], after=(None,))

    def _combine(self, other: "FuzzyGraph", pick: Callable[..., Tensor]) -> "FuzzyGraph":
        if any(sink.space != (1,) for sink in self.sinks + other.sinks):
            raise LogifoldError("| and & need fuzzy subsets: graphs whose sinks all have the space (1,).")
        last = FuzzyGraph((1, 1), arrows=(lambda x: pick(x, dim=1, keepdim=True), FuzzyGraph((1,))))
        return self.pair(other)._attach(lambda _: last, last.sinks)

    def __or__(self, other: "FuzzyGraph") -> "FuzzyGraph":
        """The union of fuzzy subsets: the larger membership (2.17)."""
        return self._combine(other, torch.amax) if isinstance(other, FuzzyGraph) else NotImplemented

    def __and__(self, other: "FuzzyGraph") -> "FuzzyGraph":
        """The intersection of fuzzy subsets: the smaller membership (2.17)."""
        return self._combine(other, torch.amin) if isinstance(other, FuzzyGraph) else NotImplemented
