"""Quantum (2.21) and quantum-classical (2.22) logical graphs.

A space lists the dimensions of projective spaces, so ``(1, 1)`` is two qubits. A state is a list with the
complex amplitudes of each factor, shaped (rows, dimension + 1), or (dimension + 1,) for all rows alike; they
need no normalizing. The outcome of a run is one more measurement at the sink, and outcomes are numbered as in
`FuzzyGraph.probabilities`.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.logic.fuzzy import FuzzyGraph, arrow_table
from logifold.logic.geometry.cells import require_affine
from logifold.logic.guards import Affine
from logifold.logic.inputs import as_count, as_numbers
from logifold.logic.states import (
    Space,
    as_space,
    corner_probabilities,
    count_corners,
    distributions,
    independent,
    widths,
)

#: The most results that the measurements at one vertex may have, for exact probabilities.
MAX_TALLIES = 5_000

Prepare = Callable[[Tensor], Sequence[Any]]
Arrow = tuple[Prepare, "QuantumClassicalGraph"]


def born(state: Any, space: Space) -> Tensor:
    """The moment map, from a state to points of the product of simplices, (rows, coordinates).

    >>> born([[1, 1j], [0, 2]], (1, 1)).tolist()
    [[0.5, 1.0]]
    """
    sizes = [width + 1 for width in widths(space)]
    listed = state if isinstance(state, list | tuple) else [state]
    factors = [
        torch.atleast_2d(as_numbers(factor, "Amplitudes", torch.complex128)).abs() for factor in listed
    ]
    rows = {len(factor) for factor in factors} - {1}
    if [factor.shape[1:] for factor in factors] != [(size,) for size in sizes] or len(rows) > 1:
        raise LogifoldError(
            f"A state of the space {space} is a list of one array per factor, with {sizes} amplitudes and "
            f"equally many rows, not shapes {[tuple(factor.shape) for factor in factors]}."
        )
    if not all(factor.any(1).all() for factor in factors):
        raise LogifoldError("The zero vector is not a quantum state. Give each factor a non-zero amplitude.")
    count = rows.pop() if rows else 1
    squares = [(factor / factor.amax(1, keepdim=True)).square() for factor in factors]
    shares = [(square / square.sum(1, keepdim=True))[:, 1:].expand(count, -1) for square in squares]
    return torch.cat([torch.empty(count, 0, dtype=torch.float64), *shares], dim=1)


def _measure(points: Tensor, space: Space, copies: int, random: np.random.Generator) -> Tensor:
    """How many copies of each factor are seen in each basis state but the first, (rows, coordinates)."""
    counts = [random.multinomial(copies, shares.numpy())[:, 1:] for shares in distributions(points, space)]
    return torch.from_numpy(np.hstack([np.empty((len(points), 0)), *counts]))


def _observe(points: Tensor, space: Space, random: np.random.Generator) -> Tensor:
    """The position of the basis state that one copy is seen in, (rows,)."""
    return corner_probabilities(_measure(points, space, 1, random), space).argmax(1)


def _tallies(dimension: int, copies: int) -> Tensor:
    """Every way for the copies to fall on the basis states, (ways, dimension + 1), by stars and bars."""
    bars = [
        (-1, *bars, copies + dimension)
        for bars in itertools.combinations(range(copies + dimension), dimension)
    ]
    return torch.tensor(bars, dtype=torch.float64).diff() - 1


def _multinomial(shares: Tensor, tallies: Tensor) -> Tensor:
    """The probability of each tally, (rows, ways), given (rows, dimension + 1) shares."""
    ways = (tallies.sum(1) + 1).lgamma() - (tallies + 1).lgamma().sum(1)
    # A finite stand-in for log 0, so that a share of zero counted zero times contributes nothing.
    return (ways + shares.log().clamp(min=-1e200) @ tallies.T).exp()


class QuantumClassicalGraph:
    """A graph whose vertex measures many copies of a state, averages them, and branches on the average.

    An arrow is ``(prepare, graph)``, where ``prepare`` maps (rows, coordinates) averages to a state of the
    next graph's space. The arguments are otherwise those of `FuzzyGraph`. ``limit`` is the fuzzy graph that
    infinitely many copies give.
    """

    def __init__(
        self,
        space: Iterable[int],
        guard: Affine | None = None,
        arrows: Mapping[str, Arrow] | Arrow | None = None,
    ) -> None:
        def classical(
            prepare: Prepare, head: QuantumClassicalGraph
        ) -> tuple[Callable[[Tensor], Tensor], FuzzyGraph]:
            def move(averages: Tensor) -> Tensor:
                points = born(prepare(averages), head.space)
                return points.expand(len(averages), -1) if len(points) == 1 else points

            return move, head.limit

        self.space = as_space(space, lines=False)
        table = {
            p: classical(*arrow) for p, arrow in arrow_table(guard, arrows, QuantumClassicalGraph).items()
        }
        self.limit: FuzzyGraph = (
            FuzzyGraph(self.space, arrows=table.get(""))
            if guard is None
            else FuzzyGraph(self.space, require_affine(guard), table)
        )

    def sample(self, state: Any, copies: int, seed: int = 0) -> Tensor:
        """The outcome of one run for each row of the state. Shape (rows,)."""
        copies = as_count(copies, "`copies`")
        columns, _ = self.limit._columns()
        random = np.random.default_rng(as_count(seed, "`seed`", 0))
        points = born(state, self.space)
        outcomes = torch.empty(len(points), dtype=torch.long)
        arrivals = self.limit._arrivals(points, lambda at, x: _measure(x, at.space, copies, random), copies)
        for sink, rows, final in arrivals:
            outcomes[rows] = columns[sink].start + _observe(final, sink.space, random)
        return outcomes

    def probabilities(self, state: Any, copies: int) -> Tensor:
        """The distribution of the outcome, summed over all results of measuring. Shape (rows, outcomes)."""
        copies = as_count(copies, "`copies`")
        columns, total = self.limit._columns()

        @cache
        def onward(vertex: FuzzyGraph) -> tuple[list[Tensor], Tensor]:
            """Each factor's tallies, and the distribution of the outcome after each combination of them."""
            if math.prod(math.comb(copies + d, d) for d in widths(vertex.space)) > MAX_TALLIES:
                raise LogifoldError(
                    f"Measuring {copies:,} copies in the space {vertex.space} has more than {MAX_TALLIES:,} "
                    "results. Use fewer copies, `sample` or `limit`."
                )
            tallies = [_tallies(d, copies) for d in widths(vertex.space)]
            combinations = itertools.product(*(tally[:, 1:].tolist() for tally in tallies))
            counts = torch.tensor(
                [list(itertools.chain(*parts)) for parts in combinations], dtype=torch.float64
            )
            table = counts.new_zeros(len(counts), total)
            for pattern, rows in vertex._route(counts, copies):
                table[rows] = distribution(*vertex._cross(pattern, counts[rows] / copies))
            return tallies, table

        def distribution(vertex: FuzzyGraph, points: Tensor) -> Tensor:
            if vertex in columns:
                result = points.new_zeros(len(points), total)
                result[:, columns[vertex]] = corner_probabilities(points, vertex.space)
                return result
            tallies, table = onward(vertex)
            factors = list(map(_multinomial, distributions(points, vertex.space), tallies))
            return independent(factors, len(points)) @ table

        return distribution(self.limit, born(state, self.space))


class QuantumGraph:
    """A graph whose vertex measures its state, and branches on the basis state seen.

    ``arrows`` maps each basis state, a tuple with one index per factor, to ``(state, graph)``.
    A sink has none.

    >>> end = QuantumGraph((1,))
    >>> reset = QuantumGraph((1,), {(0,): ([[1, 0]], end), (1,): ([[1, 1j]], end)})
    >>> reset.probabilities([[1, 1]]).tolist()
    [[0.75, 0.25]]
    """

    def __init__(
        self,
        space: Iterable[int],
        arrows: "Mapping[tuple[int, ...], tuple[Sequence[Any], QuantumGraph]] | None" = None,
    ) -> None:
        self.space = as_space(space, lines=False)
        self._arrows: list[tuple[Tensor, QuantumGraph]] = []
        if arrows is not None:
            for basis in itertools.product(*(range(d + 1) for d in widths(self.space))):
                arrow = arrows.get(basis) if isinstance(arrows, Mapping) else None
                if not (isinstance(arrow, tuple) and len(arrow) == 2 and isinstance(arrow[1], QuantumGraph)):
                    raise LogifoldError(
                        f"The basis state {basis} needs an arrow: a pair (state, QuantumGraph)."
                    )
                self._arrows.append((born(arrow[0], arrow[1].space), arrow[1]))
            if len(arrows) > len(self._arrows) or any(len(point) != 1 for point, _ in self._arrows):
                raise LogifoldError(f"Give one arrow, with one state, for each basis state of {self.space}.")
        #: In the order in which the basis states first reach them.
        self.sinks: tuple[QuantumGraph, ...] = tuple(
            dict.fromkeys(sink for _, head in self._arrows for sink in head.sinks)
        ) or (self,)

    def matrix(self) -> Tensor:
        """The distribution of the outcome for each basis state, (basis states, outcomes)."""
        sizes = [count_corners(sink.space) for sink in self.sinks]
        if sum(sizes) > MAX_TALLIES:
            raise LogifoldError(f"The sinks have more than {MAX_TALLIES:,} basis states. Use smaller spaces.")
        ends = dict(zip(self.sinks, torch.eye(sum(sizes), dtype=torch.float64).split(sizes), strict=True))

        @cache
        def matrix(vertex: QuantumGraph) -> Tensor:
            if vertex in ends:
                return ends[vertex]
            return torch.cat(
                [corner_probabilities(point, head.space) @ matrix(head) for point, head in vertex._arrows]
            )

        return matrix(self)

    def probabilities(self, state: Any) -> Tensor:
        """The distribution of the outcome, (rows, outcomes). It is linear in the Born probabilities."""
        return corner_probabilities(born(state, self.space), self.space) @ self.matrix()

    def sample(self, state: Any, seed: int = 0) -> Tensor:
        """The outcome of one run for each row of the state. Shape (rows,)."""
        random = np.random.default_rng(as_count(seed, "`seed`", 0))
        points = born(state, self.space)
        starts = dict(
            zip(self.sinks, np.cumsum([0, *(count_corners(s.space) for s in self.sinks)]), strict=False)
        )
        outcomes = torch.empty(len(points), dtype=torch.long)
        pending = [(self, torch.arange(len(points)), points)]
        while pending:
            vertex, rows, points = pending.pop()
            seen = _observe(points.expand(len(rows), -1), vertex.space, random)
            if vertex in starts:
                outcomes[rows] = starts[vertex] + seen
                continue
            for basis in seen.unique().tolist():
                point, head = vertex._arrows[basis]
                pending.append((head, rows[seen == basis], point))
        return outcomes
