"""Linear logical graphs (2.1) and their algebra."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from logifold.errors import LogifoldError, listing
from logifold.logic.geometry.cells import (
    MAX_CHAMBERS,
    Cell,
    check_patterns,
    no_arrow,
    region,
    require_affine,
    sides_of,
    split,
    too_many,
)
from logifold.logic.guards import Affine, Guard, by_pattern
from logifold.logic.inputs import as_numbers, as_points

#: The extra value * of Theorem 3.6: no answer.
STAR = -1
#: The most values that a tuple of graphs, or outcomes that a fuzzy graph, may have.
MAX_VALUES = 100_000

Value = int | tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Path:
    """A way from the source to a sink, and the cell of the inputs that take it."""

    value: Value
    patterns: tuple[str, ...]
    cell: Cell = field(repr=False)
    vertices: tuple["Graph", ...] = field(repr=False)


@dataclass(frozen=True, eq=False)
class Explanation(Path):
    """One input's path. Every point within ``radius`` of the input takes it too."""

    radius: float


def as_value(value: Any) -> Value:
    """A sink's label as built-in integers."""
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, tuple) and value and all(isinstance(part, Integral) for part in value):
        return tuple(map(int, value))
    raise LogifoldError(f"A sink is labelled by an integer or a tuple of integers, not {value!r}.")


def _coordinates(value: Value) -> tuple[int, ...]:
    return value if isinstance(value, tuple) else (value,)


class Graph:
    """A linear logical graph, given by its source: a guard, and an arrow for each of the guard's chambers.

    An arrow leads to a value or to another graph, so there is one source and no cycle by construction.

    >>> upper = Graph(Affine([0, 1]), {"+": 1, "-": 0})
    >>> quadrant = Graph(Affine([1, 0]), {"+": upper, "-": 0})
    >>> quadrant([[2, 3], [0, 0], [-1, 3]])
    tensor([1, 1, 0])
    """

    def __init__(self, guard: Guard, arrows: Mapping[str, "Graph | Value"]) -> None:
        if not isinstance(guard, Guard) or not isinstance(arrows, Mapping) or not arrows:
            raise LogifoldError("A graph needs an `Affine` or `Polynomial` guard and a dict of arrows.")
        check_patterns(guard, arrows, Cell(guard.dimension))
        heads = {p: head if isinstance(head, Graph) else as_value(head) for p, head in arrows.items()}
        values: set[Value] = set()
        for head in heads.values():
            if isinstance(head, Graph):
                same_dimension(guard, head)
            values.update(head.values if isinstance(head, Graph) else [head])
        self._set(guard, heads.get, values)

    def _set(
        self, guard: Guard, head: Callable[[str], "Graph | Value | None"], values: Iterable[Value]
    ) -> None:
        values = set(values)
        if len({len(value) if isinstance(value, tuple) else None for value in values}) > 1:
            raise LogifoldError(
                f"Values must be all integers or all tuples of one length: {listing(values)}."
            )
        self.guard = guard
        self.dimension = guard.dimension
        self._head = head
        #: The labels of the sinks, in order.
        self.values: tuple[Value, ...] = tuple(sorted(values))

    @staticmethod
    def _lazy(guard: Guard, head: Callable[[str], "Graph | Value"], values: Iterable[Value]) -> "Graph":
        """A graph whose further vertices are made when reached, and not kept."""
        graph = Graph.__new__(Graph)
        graph._set(guard, head, values)
        return graph

    def _follow(self, pattern: str) -> "Graph | Value":
        if (head := self._head(pattern)) is None:
            raise no_arrow(pattern)
        return head

    def __call__(self, points: Any) -> Tensor:
        """Map (rows, dimension) points to their values: (rows,), or (rows, k) for k-tuples."""
        points = as_points(points, self.dimension)
        answers = torch.empty((len(points), *torch.tensor(self.values[0]).shape), dtype=torch.long)
        pending = [(self, *group) for group in by_pattern(self.guard._signs(points))]
        while pending:
            tail, pattern, rows = pending.pop()
            head = tail._follow(pattern)
            if isinstance(head, Graph):
                pending += [(head, p, rows[part]) for p, part in by_pattern(head.guard._signs(points[rows]))]
            else:
                answers[rows] = torch.tensor(head)
        return answers

    def explain(self, point: Any, norm: float = 2) -> Explanation:
        """The path of one point, and a radius in the norm 1, 2 or ``math.inf`` that keeps it there."""
        duals = {1: math.inf, 2: 2, math.inf: 1}
        if norm not in duals:
            raise LogifoldError(f"`norm` must be 1, 2 or math.inf, not {norm!r}.")
        point = as_points(as_numbers(point, "A point").reshape(1, -1), self.dimension)
        vertex: Graph | Value = self
        vertices = []
        patterns = []
        sides = []
        radius = math.inf
        while isinstance(vertex, Graph):
            guard = require_affine(vertex.guard)
            ((pattern, _),) = by_pattern(guard._signs(point))
            vertices.append(vertex)
            patterns.append(pattern)
            sides += sides_of(guard, pattern)
            radius = min(radius, guard._clearance(point, duals[norm]))
            vertex = vertex._follow(pattern)
        return Explanation(
            vertex, tuple(patterns), Cell(self.dimension, sides, point), tuple(vertices), radius
        )

    def paths(self, within: tuple[Any, Any] | None = None, limit: int = MAX_CHAMBERS) -> list[Path]:
        """Every path that some point takes, or some point of the box ``within=(low, high)``."""
        paths: list[Path] = []
        pending: list[tuple[tuple[Graph, ...], tuple[str, ...], Cell]]
        pending = [((self,), (), region(self.dimension, within))]
        while pending:
            vertices, patterns, cell = pending.pop()
            for pattern, part in split(cell, vertices[-1].guard, limit):
                head = vertices[-1]._follow(pattern)
                if isinstance(head, Graph):
                    pending.append(((*vertices, head), (*patterns, pattern), part))
                else:
                    paths.append(Path(head, (*patterns, pattern), part, vertices))
                if len(paths) + len(pending) > limit:
                    raise too_many("The graph's paths number", limit)
        return sorted(paths, key=lambda path: path.patterns)

    def path_terms(self, points: Any, limit: int = MAX_CHAMBERS) -> Tensor:
        """The terms of the sum over paths (2.5), as coefficients of the values: (paths, rows, values)."""
        points = as_points(points, self.dimension)
        paths = self.paths(limit=limit)
        terms = torch.zeros(len(paths), len(points), len(self.values), dtype=torch.float64)
        for term, path in zip(terms, paths, strict=True):
            term[:, self.values.index(path.value)] = path.cell.contains(points)
        return terms

    def _attach(
        self, onward: Callable[[Any], "Graph | Value"], values: Iterable[Value], extra: int = 0
    ) -> "Graph":
        """Put ``onward(value)`` in place of each sink, in a space with ``extra`` further coordinates."""
        values = tuple(values)

        def head(pattern: str) -> Graph | Value:
            old = self._follow(pattern)
            return old._attach(onward, values, extra) if isinstance(old, Graph) else onward(old)

        return Graph._lazy(self.guard._widened(0, extra) if extra else self.guard, head, values)

    def _join(self, other: "Graph", join: Callable[[Any, Any], Value]) -> "Graph":
        same_dimension(self, other)
        if len(self.values) * len(other.values) > MAX_VALUES:
            raise LogifoldError(f"The pair would have more than {MAX_VALUES:,} values. Pair fewer graphs.")
        values = {join(first, second) for first in self.values for second in other.values}
        return self._attach(lambda first: other._attach(lambda second: join(first, second), values), values)

    def pair(self, other: "Graph") -> "Graph":
        """The graph of x -> (f(x), g(x)) (2.4). Tuples are flat, so pairing again gives triples."""
        return self._join(other, lambda first, second: _coordinates(first) + _coordinates(second))

    def zero_locus(self) -> "Graph":
        """A graph on the points (x, y) that is 0 where y = f(x) and 1 elsewhere (2.6)."""
        axes = torch.eye(len(_coordinates(self.values[0])))

        def compare(value: Value) -> Graph:
            wanted = torch.tensor(_coordinates(value))
            guard = Affine(torch.cat([axes, -axes]), torch.cat([-wanted, wanted]))
            return Graph._lazy(guard._widened(self.dimension, 0), lambda pattern: int("-" in pattern), (0, 1))

        return self._attach(compare, (0, 1), extra=len(axes))

    def _boolean(self) -> "Graph":
        if not set(self.values) <= {0, 1}:
            raise LogifoldError(f"^, &, | and ~ need graphs with values 0 and 1, not {listing(self.values)}.")
        return self

    def __xor__(self, other: "Graph") -> "Graph":
        """The sum in the Boolean ring (2.7)."""
        return (
            self._boolean()._join(other._boolean(), operator.xor)
            if isinstance(other, Graph)
            else NotImplemented
        )

    def __and__(self, other: "Graph") -> "Graph":
        """The product in the Boolean ring (2.7)."""
        return self._boolean()._join(other._boolean(), min) if isinstance(other, Graph) else NotImplemented

    def __or__(self, other: "Graph") -> "Graph":
        return self._boolean()._join(other._boolean(), max) if isinstance(other, Graph) else NotImplemented

    def __invert__(self) -> "Graph":
        return self._boolean()._attach(lambda value: 1 - value, (0, 1))


def same_dimension(*things: Any) -> int:
    """The dimension of the one space on which guards, graphs or sets are all defined."""
    dimensions = sorted({thing.dimension for thing in things})
    if len(dimensions) != 1:
        raise LogifoldError(f"These must share one space, but their dimensions are {listing(dimensions)}.")
    return dimensions[0]
