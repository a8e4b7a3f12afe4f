"""Convex cells, and the chambers into which an affine map cuts them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from math import comb
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from logifold.errors import LogifoldError, listing
from logifold.logic.geometry.feasibility import contradictory, propose
from logifold.logic.guards import Affine, Guard
from logifold.logic.inputs import as_box, as_count, as_points

#: The default limit on any list of chambers, paths or cells.
MAX_CHAMBERS = 2_000


class Side(NamedTuple):
    """One side of one function of a guard: at least zero if ``plus``, else below zero."""

    guard: Affine
    row: int
    plus: bool

    def opposite(self) -> "Side":
        return Side(self.guard, self.row, not self.plus)


def sides_of(guard: Affine, pattern: str) -> list[Side]:
    """The inequalities of a chamber."""
    return [Side(guard, row, sign == "+") for row, sign in enumerate(pattern)]


class Cell:
    """The points where ``weight @ x + bias`` is positive in the ``strict`` rows and at least 0 in the rest.

    ``weight`` is (inequalities, dimension); ``bias`` and ``strict`` are (inequalities,). They are rounded to
    float64 for reading, while the methods use the exact coefficients.
    """

    def __init__(self, dimension: int, sides: Iterable[Side] = (), hint: Tensor | None = None) -> None:
        self.dimension = dimension
        self._sides = tuple(dict.fromkeys(sides))
        # A (1, dimension) point known to lie inside, which saves a linear program.
        self._point = hint if self._sides else torch.zeros(1, dimension, dtype=torch.float64)

    @cached_property
    def _rows(self) -> np.ndarray:
        rows = [guard._matrix.numpy()[row] * (1 if plus else -1) for guard, row, plus in self._sides]
        return np.array(rows).reshape(-1, self.dimension + 1)

    @property
    def weight(self) -> Tensor:
        return torch.tensor(self._rows[:, :-1])

    @property
    def bias(self) -> Tensor:
        return torch.tensor(self._rows[:, -1])

    @property
    def strict(self) -> Tensor:
        return torch.tensor([not side.plus for side in self._sides], dtype=torch.bool)

    def __str__(self) -> str:
        lines = []
        for (*weight, bias), side in zip(self._rows.tolist(), self._sides, strict=True):
            terms = " + ".join(f"{w:g} x{i}" for i, w in enumerate(weight) if w).replace("+ -", "- ")
            lines.append(f"{terms or 0} {'>=' if side.plus else '>'} {0.0 - bias:g}")
        return "\n".join(lines)

    def contains(self, points: Any) -> Tensor:
        """Which points lie in the cell. Shape (rows,)."""
        points = as_points(points, self.dimension)
        wanted = defaultdict(list)
        for guard, row, plus in self._sides:
            wanted[guard].append((row, plus))
        inside = np.ones(len(points), dtype=bool)
        for guard, pairs in wanted.items():
            rows, signs = zip(*pairs, strict=True)
            inside &= (guard._signs(points).numpy()[:, rows] == signs).all(1)
        return torch.from_numpy(inside)

    def is_empty(self) -> bool:
        """Whether no real point lies in the cell."""
        if self._point is not None:
            return False
        point, suspects = propose(self._rows)
        if point is not None and self.contains(point[None]):
            self._point = torch.from_numpy(point[None])
            return False
        attempts = (suspects, range(len(self._sides)))
        return any(
            contradictory(self._rational(rows), [not self._sides[row].plus for row in rows])
            for rows in attempts
            if rows
        )

    def has_interior(self) -> bool:
        """Whether the cell has the dimension of the whole space."""
        rows = self._rational(range(len(self._sides)))
        strict = [not side.plus or any(row) for side, row in zip(self._sides, rows, strict=True)]
        return not contradictory(rows, strict)

    def _rational(self, rows: Iterable[int]) -> np.ndarray:
        sides = (self._sides[row] for row in rows)
        exact = [guard._rational[row] if plus else -guard._rational[row] for guard, row, plus in sides]
        return np.array(exact, dtype=object).reshape(-1, self.dimension + 1)

    def _cut(self, side: Side) -> "Cell | None":
        """The part of a non-empty cell on one side of a hyperplane, if there is any."""
        if side in self._sides:
            return self
        if side.opposite() in self._sides:
            return None
        kept = self._point is not None and side.guard._signs(self._point)[0, side.row] == side.plus
        part = Cell(self.dimension, (*self._sides, side), self._point if kept else None)
        return None if part.is_empty() else part


def box_cell(low: Any, high: Any) -> Cell:
    """A closed box."""
    low, high = as_box(low, high)
    axes = torch.eye(len(low))
    walls = Affine(torch.cat([axes, -axes]), torch.cat([-low, high]))
    return Cell(len(low), sides_of(walls, "+" * len(walls)), low[None])


def region(dimension: int, within: tuple[Any, Any] | None) -> Cell:
    """The box ``within``, or else the whole space."""
    if within is not None and len(within) != 2:
        raise LogifoldError("`within` must be a pair of corners, (low, high).")
    cell = Cell(dimension) if within is None else box_cell(*within)
    if cell.dimension != dimension:
        raise LogifoldError(f"The box has {cell.dimension} coordinates, but it needs {dimension}.")
    return cell


def require_affine(guard: Guard) -> Affine:
    if not isinstance(guard, Affine):
        raise LogifoldError(f"This needs `Affine` guards, not {type(guard).__name__}, which only evaluates.")
    return guard


def too_many(what: str, limit: int) -> LogifoldError:
    return LogifoldError(
        f"{what} more than the limit of {limit:,}. Pass a larger `limit` if you can wait. "
        "Evaluating a graph and explaining an input need no such list."
    )


def split(cell: Cell, guard: Guard, limit: int) -> Iterator[tuple[str, Cell]]:
    """Each sign pattern that occurs in a non-empty cell, with its part of the cell."""
    guard = require_affine(guard)
    limit = as_count(limit, "`limit`")
    # Hyperplanes in general position make the most patterns, even counting those without interior.
    if sum(comb(len(guard), k) for k in range(min(len(guard), guard.dimension, 64) + 1)) > limit:
        raise too_many(f"The chambers of {len(guard)} hyperplanes in R^{guard.dimension} can number", limit)
    pending = [("", cell)]
    while pending:
        pattern, part = pending.pop()
        if len(pattern) == len(guard):
            yield pattern, part
            continue
        for sign in "-+":
            if piece := part._cut(Side(guard, len(pattern), sign == "+")):
                pending.append((pattern + sign, piece))


def chambers(
    guard: Affine, within: tuple[Any, Any] | None = None, limit: int = MAX_CHAMBERS
) -> dict[str, Cell]:
    """Every chamber of an affine map by its sign pattern, in the box ``within=(low, high)`` if given.

    Zero counts as ``+``, so a chamber may have no interior:

    >>> {pattern: cell.has_interior() for pattern, cell in chambers(Affine([[1], [-1]])).items()}
    {'++': False, '+-': True, '-+': True}
    """
    return dict(split(region(require_affine(guard).dimension, within), guard, limit))


def check_patterns(guard: Guard, patterns: Collection[str], cell: Cell) -> None:
    """Refuse arrows that are misspelled, or that leave out a chamber which meets the cell."""
    if wrong := [p for p in patterns if not isinstance(p, str) or len(p) != len(guard) or set(p) - set("+-")]:
        raise LogifoldError(
            f"The arrow {listing(wrong)} names no chamber. Write one + or - for each of the guard's "
            f"{len(guard)} functions, such as {'+' * len(guard)!r}."
        )
    if isinstance(guard, Affine) and len(patterns) < 2 ** len(guard):
        # The search needs no limit, as it stops at the first chamber beyond those that were listed.
        for pattern, _ in split(cell, guard, 2 ** len(guard)):
            if pattern not in patterns:
                raise no_arrow(pattern)


def no_arrow(pattern: str) -> LogifoldError:
    return LogifoldError(f"The chamber {pattern!r} occurs but has no arrow. Add one; zero counts as +.")
