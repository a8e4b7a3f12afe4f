"""Semilinear sets (3.1), and their equivalence with logical graphs (3.2)."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.logic.geometry.cells import MAX_CHAMBERS, Cell, Side, box_cell, require_affine, sides_of
from logifold.logic.graph import STAR, Graph, Value, as_value, same_dimension
from logifold.logic.guards import Affine
from logifold.logic.inputs import as_points


class SemilinearSet:
    """The points where ``zero`` vanishes, ``positive`` is positive and ``nonnegative`` is at least zero.

    ``|``, ``&``, ``-`` and ``~`` make every other semilinear set, held as a union of non-empty ``cells``.

    >>> ray, origin = SemilinearSet(positive=Affine([1])), SemilinearSet(zero=Affine([1]))
    >>> (~(ray | origin)).contains([[-1], [0], [1]])
    tensor([ True, False, False])
    """

    def __init__(
        self, *, zero: Affine | None = None, positive: Affine | None = None, nonnegative: Affine | None = None
    ) -> None:
        given = [require_affine(guard) for guard in (zero, positive, nonnegative) if guard is not None]
        if not given:
            raise LogifoldError("A semilinear set needs `zero`, `positive` or `nonnegative`.")
        sides: list[Side] = []
        for guard, negate, sign in (
            (zero, False, "+"),
            (zero, True, "+"),
            (positive, True, "-"),
            (nonnegative, False, "+"),
        ):
            if guard is not None:
                sides += sides_of(
                    guard._then(Affine(-torch.eye(len(guard)))) if negate else guard, sign * len(guard)
                )
        self.dimension = same_dimension(*given)
        cell = Cell(self.dimension, sides)
        self.cells: tuple[Cell, ...] = () if cell.is_empty() else (cell,)

    @staticmethod
    def _of(dimension: int, cells: Iterable[Cell]) -> "SemilinearSet":
        union = SemilinearSet.__new__(SemilinearSet)
        union.dimension = dimension
        union.cells = tuple(cells)
        return union

    @staticmethod
    def box(low: Any, high: Any) -> "SemilinearSet":
        """The closed box between two corners."""
        cell = box_cell(low, high)
        return SemilinearSet._of(cell.dimension, [cell])

    def contains(self, points: Any) -> Tensor:
        """Which points lie in the set. Shape (rows,)."""
        points = as_points(points, self.dimension)
        inside = torch.zeros(len(points), dtype=torch.bool)
        for cell in self.cells:
            inside |= cell.contains(points)
        return inside

    def is_empty(self) -> bool:
        """Whether no real point lies in the set. Two sets are equal when both differences are empty."""
        return not self.cells

    def indicator(self) -> Graph:
        """The graph that is 1 on the set and 0 elsewhere."""
        return from_fibres({1: self}, otherwise=0)

    def __or__(self, other: "SemilinearSet") -> "SemilinearSet":
        if not isinstance(other, SemilinearSet):
            return NotImplemented
        return self._of(same_dimension(self, other), self.cells + other.cells)

    def __and__(self, other: "SemilinearSet") -> "SemilinearSet":
        if not isinstance(other, SemilinearSet):
            return NotImplemented
        dimension = same_dimension(self, other)
        _check_size(len(self.cells) * len(other.cells))
        meetings = (_meet(first, second) for first in self.cells for second in other.cells)
        return self._of(dimension, (cell for cell in meetings if not cell.is_empty()))

    def __sub__(self, other: "SemilinearSet") -> "SemilinearSet":
        if not isinstance(other, SemilinearSet):
            return NotImplemented
        dimension = same_dimension(self, other)
        cells = list(self.cells)
        for hole in other.cells:
            _check_size(len(cells))
            cells = [piece for cell in cells for piece in _without(cell, hole)]
        return self._of(dimension, cells)

    def __invert__(self) -> "SemilinearSet":
        return self._of(self.dimension, [Cell(self.dimension)]) - self


def _check_size(cells: int) -> None:
    if cells > MAX_CHAMBERS:
        raise LogifoldError(
            f"This takes {cells:,} cells, and the limit is {MAX_CHAMBERS:,}. "
            "Combine the sets' `indicator()` graphs instead, which lists no cells."
        )


def _meet(first: Cell, second: Cell) -> Cell:
    return Cell(first.dimension, first._sides + second._sides)


def _without(cell: Cell, hole: Cell) -> list[Cell]:
    """Disjoint pieces of the cell, one for each inequality of the hole that is the first to fail."""
    if _meet(cell, hole).is_empty():
        return [cell]
    pieces = []
    for side in hole._sides:
        if outside := cell._cut(side.opposite()):
            pieces.append(outside)
            cell = Cell(cell.dimension, (*cell._sides, side))
    return pieces


def fibres(
    graph: Graph, within: tuple[Any, Any] | None = None, limit: int = MAX_CHAMBERS
) -> dict[Value, SemilinearSet]:
    """For each value, the set of the points that the graph sends to it."""
    paths = graph.paths(within, limit)
    return {
        value: SemilinearSet._of(graph.dimension, (path.cell for path in paths if path.value == value))
        for value in graph.values
    }


def from_fibres(sets: Mapping[Value, SemilinearSet], otherwise: Value | None = None) -> Graph:
    """The graph with each value on its set, and ``otherwise``, by default `STAR`, on none or on several."""
    if (
        not isinstance(sets, Mapping)
        or not sets
        or not all(isinstance(s, SemilinearSet) for s in sets.values())
    ):
        raise LogifoldError("Give the fibres as a dict from values to semilinear sets.")
    dimension = same_dimension(*sets.values())
    values = [as_value(value) for value in sets]
    star = (STAR,) * len(values[0]) if isinstance(values[0], tuple) else STAR
    fallback = star if otherwise is None else as_value(otherwise)
    places: dict[tuple[Affine, int], int] = {}
    demands = [
        (value, [(places.setdefault((guard, row), len(places)), plus) for guard, row, plus in cell._sides])
        for value, fibre in zip(values, sets.values(), strict=True)
        for cell in fibre.cells
    ]

    def head(pattern: str) -> Value:
        met = {
            value for value, signs in demands if all((pattern[place] == "+") == plus for place, plus in signs)
        }
        return met.pop() if len(met) == 1 else fallback

    guard = Affine._gathered(list(places)) if places else Affine(torch.zeros(dimension))
    return Graph._lazy(guard, head, [*values, fallback])
