"""State spaces: products of simplices, written as their dimensions.

A point of the simplex of dimension d has d coordinates: the probabilities of the corners 1 to d, corner 0
taking the rest. So ``(1, 1)`` is the unit square, ``(2,)`` a triangle and ``()`` a point. ``None`` stands
for a whole real line, which spares rescaling an input.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.logic.geometry.cells import Cell, sides_of
from logifold.logic.guards import Affine
from logifold.logic.inputs import as_count, as_points

Space = tuple[int | None, ...]
#: How far a state may stray from its simplex, which allows for probabilities computed in float32.
SLACK = 1e-6


def as_space(space: Any, lines: bool) -> Space:
    """Check a space, which may hold real lines only if ``lines``."""
    if not isinstance(space, Iterable):
        raise LogifoldError(f"A space lists its factors' dimensions, such as (1, 1), not {space!r}.")
    return tuple(None if d is None and lines else as_count(d, "A simplex's dimension", 0) for d in space)


def widths(space: Space) -> list[int]:
    """How many coordinates each factor has."""
    return [1 if dimension is None else dimension for dimension in space]


def count_corners(space: Space) -> int:
    return math.prod(width + 1 for width in widths(space))


def _owners(space: Space) -> tuple[Tensor, Tensor]:
    """For each coordinate, its factor and whether that is a simplex."""
    owner = torch.repeat_interleave(torch.tensor(widths(space), dtype=torch.long))
    return owner, torch.tensor([d is not None for d in space], dtype=torch.bool)[owner]


def as_states(values: Any, space: Space, what: str = "A state") -> Tensor:
    """A batch of points of the space, (rows, coordinates)."""
    owner, bounded = _owners(space)
    states = as_points(values, len(owner))
    shares = states[:, bounded]
    totals = states.new_zeros(len(states), len(space)).index_add_(1, owner[bounded], shares)
    if (shares < -SLACK).any() or (totals > 1 + SLACK).any():
        raise LogifoldError(
            f"{what} lies outside its space. In each simplex the coordinates must be at least 0 and add up "
            "to at most 1; write None in a space for an unbounded coordinate."
        )
    return states


def as_cell(space: Space) -> Cell:
    """The space as a subset of its coordinates' R^n."""
    owner, bounded = _owners(space)
    if not bounded.any():
        return Cell(len(owner))
    floors = Affine(torch.eye(len(owner))[bounded])
    ceilings = Affine(-(owner[bounded].unique()[:, None] == owner).double(), 1)
    sides = sides_of(floors, "+" * len(floors)) + sides_of(ceilings, "+" * len(ceilings))
    return Cell(len(owner), sides, torch.zeros(1, len(owner), dtype=torch.float64))


def distributions(states: Tensor, space: Space) -> list[Tensor]:
    """Each factor's probabilities over all its corners, (rows, dimension + 1)."""
    factors = states.split(widths(space), dim=1) if space else ()
    return [torch.column_stack([1 - factor.sum(1), factor]).clamp(0, 1) for factor in factors]


def independent(factors: list[Tensor], rows: int) -> Tensor:
    """The joint distribution of (rows, cases) factors, the last varying fastest."""
    joint = torch.ones(rows, 1, dtype=torch.float64)
    for factor in factors:
        joint = (joint[:, :, None] * factor[:, None]).flatten(1)
    return joint


def corner_probabilities(states: Tensor, space: Space) -> Tensor:
    """The probability of each corner of the product, (rows, corners).

    >>> corner_probabilities(torch.tensor([[0.5, 0.25]]), (1, 1)).tolist()
    [[0.375, 0.125, 0.375, 0.125]]
    """
    return independent(distributions(states, space), len(states))
