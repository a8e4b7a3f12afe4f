"""The maps whose signs choose an arrow.

Every float64 is a rational number, so a sign has one right answer. It is computed in float64 beside a bound
on the rounding error, and again in fractions for the points that the bound leaves in doubt.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from logifold.errors import LogifoldError
from logifold.logic.inputs import as_count, as_numbers, as_points

#: Twice the largest relative error of one operation. The spare half pays for rounding the bounds themselves.
EPSILON = 2.0**-52
#: Magnitudes are raised to this inside a bound, so that the bound also covers underflow.
TINY = 1e-140

fractions: Callable[[Any], np.ndarray] = np.frompyfunc(Fraction, 1, 1)


def _magnitude(values: Tensor) -> Tensor:
    return values.abs().clamp_(min=TINY).masked_fill_(values == 0, 0)


def _rounding(left: Tensor, right: Tensor, error: Tensor) -> Tensor:
    """Bound the error of ``left @ right``, where ``left`` is exact and ``right`` is off by ``error``."""
    return _magnitude(left) @ _magnitude(error + (len(right) + 2) * EPSILON * _magnitude(right))


def _in_doubt(values: Tensor, bound: Tensor) -> Tensor:
    """The rows in which rounding may have changed a sign."""
    return ~((values.isfinite() & (values.abs() > bound)) | (bound == 0)).all(1)


class Affine:
    """The map x -> weight @ x + bias, with ``weight`` shaped (functions, dimension).

    >>> Affine([[1, 0], [1, 1]], [0, -2]).signs([[0, 1]])
    tensor([[ True, False]])
    """

    def __init__(self, weight: Any, bias: Any = 0.0) -> None:
        weight = torch.atleast_2d(as_numbers(weight, "A weight"))
        bias = as_numbers(bias, "A bias")
        if weight.ndim != 2 or not len(weight) or bias.shape not in ((), weight.shape[:1]):
            raise LogifoldError(
                "An affine map needs a weight shaped (functions, dimension) and a bias shaped (functions,), "
                f"not {tuple(weight.shape)} and {tuple(bias.shape)}."
            )
        self._matrix = torch.column_stack([weight, bias.expand(len(weight))])
        self._error = torch.zeros_like(self._matrix)
        self._recipe: Callable[[np.ndarray], np.ndarray] | None = None

    @staticmethod
    def _derived(matrix: Tensor, error: Tensor, recipe: Callable[[np.ndarray], np.ndarray]) -> "Affine":
        """A map that ``matrix`` gives to within ``error``, and ``recipe`` exactly."""
        derived = Affine.__new__(Affine)
        derived._matrix = matrix
        derived._error = error
        derived._recipe = recipe
        return derived

    @property
    def weight(self) -> Tensor:
        return self._matrix[:, :-1]

    @property
    def bias(self) -> Tensor:
        return self._matrix[:, -1]

    @property
    def dimension(self) -> int:
        return self._matrix.shape[1] - 1

    def __len__(self) -> int:
        return len(self._matrix)

    def __call__(self, points: Any) -> Tensor:
        """The values in float64, (rows, functions)."""
        return as_points(points, self.dimension) @ self.weight.T + self.bias

    def signs(self, points: Any) -> Tensor:
        """Whether each function is at least zero, exactly. Shape (rows, functions)."""
        return self._signs(as_points(points, self.dimension))

    def _signs(self, points: Tensor, denominator: int = 1) -> Tensor:
        """The signs at ``points / denominator``, without rounding the quotient."""
        points = pad(points, (0, 1), value=denominator)
        values = points @ self._matrix.T
        signs = values >= 0
        doubtful = _in_doubt(values, _rounding(points, self._matrix.T, self._error.T))
        if doubtful.any():
            signs[doubtful] = torch.from_numpy(self._exact(fractions(points[doubtful].numpy().T)).T >= 0)
        return signs

    def _exact(self, columns: np.ndarray) -> np.ndarray:
        """Map homogeneous points in fractions, (dimension + 1, points), to (functions, points)."""
        return self._recipe(columns) if self._recipe else self._rational @ columns

    @cached_property
    def _rational(self) -> np.ndarray:
        """The exact coefficients, (functions, dimension + 1)."""
        if self._recipe:
            return self._recipe(fractions(np.eye(self.dimension + 1)))
        return fractions(self._matrix.numpy())

    def _clearance(self, point: Tensor, dual_norm: float) -> float:
        """A lower bound on how far one point, (1, dimension), must move for any sign to change."""
        point = pad(point, (0, 1), value=1)
        margin = (point @ self._matrix.T).abs() - _rounding(point, self._matrix.T, self._error.T)
        slope = _magnitude(self.weight.abs() + self._error[:, :-1]).norm(dual_norm, dim=1)
        distance = (margin[0] / slope).nan_to_num(0, 0, 0).clamp(min=0).masked_fill(slope == 0, torch.inf)
        return float(distance.min()) * (1 - (self.dimension + 4) * EPSILON)

    def _then(self, outer: "Affine") -> "Affine":
        """The composite x -> outer(self(x)), where ``outer`` has the coefficients it was given."""
        matrix, error = pad(self._matrix, (0, 0, 0, 1)), pad(self._error, (0, 0, 0, 1))
        matrix[-1, -1] = 1
        return self._derived(
            outer._matrix @ matrix,
            _rounding(outer._matrix, matrix, error),
            lambda columns: outer._exact(np.vstack([self._exact(columns), columns[-1:]])),
        )

    def _masked(self, keep: Tensor) -> "Affine":
        """The same map with zero in place of the functions not kept."""
        keep = keep[:, None]
        return self._derived(
            self._matrix.where(keep, 0),
            self._error.where(keep, 0),
            lambda columns: np.where(keep.numpy(), self._exact(columns), fractions([0])),
        )

    def _widened(self, before: int, after: int) -> "Affine":
        """The pull-back to a space with further coordinates on either side."""

        def widen(matrix: Tensor) -> Tensor:
            return torch.column_stack([pad(matrix[:, :-1], (before, after)), matrix[:, -1]])

        own = [*range(before, before + self.dimension), -1]
        return self._derived(
            widen(self._matrix), widen(self._error), lambda columns: self._exact(columns[own])
        )

    @staticmethod
    def _gathered(functions: Sequence[tuple["Affine", int]]) -> "Affine":
        """One map made of the given rows of others."""
        return Affine._derived(
            torch.stack([guard._matrix[row] for guard, row in functions]),
            torch.stack([guard._error[row] for guard, row in functions]),
            lambda columns: np.stack([guard._rational[row] for guard, row in functions]) @ columns,
        )


class Polynomial:
    """A polynomial map (3.5). Each function is given as ``{exponents: coefficient}``.

    >>> disc = Polynomial({(0, 0): 25, (2, 0): -1, (0, 2): -1})
    >>> disc.signs([[3, 4], [4, 4]]).tolist()
    [[True], [False]]
    """

    def __init__(self, *functions: Mapping[tuple[int, ...], float]) -> None:
        tables = all(isinstance(function, Mapping) for function in functions)
        terms = list(dict.fromkeys(term for function in functions for term in function)) if tables else []
        if not terms or not all(isinstance(term, tuple) and len(term) == len(terms[0]) for term in terms):
            raise LogifoldError(
                "Give each polynomial as {exponents: coefficient}, with one exponent per coordinate, "
                "such as {(2, 0): 1, (0, 1): -3} for x^2 - 3y."
            )
        self._functions = [dict(function) for function in functions]
        self._exponents = torch.tensor([[as_count(power, "An exponent", 0) for power in t] for t in terms])
        self._coefficients = as_numbers([[f.get(t, 0) for f in functions] for t in terms], "Coefficients")
        self.dimension = len(terms[0])

    def __len__(self) -> int:
        return len(self._functions)

    def signs(self, points: Any) -> Tensor:
        """Whether each function is at least zero, exactly. Shape (rows, functions)."""
        return self._signs(as_points(points, self.dimension))

    def _signs(self, points: Tensor) -> Tensor:
        degree = int(self._exponents.sum(1).max())
        monomials = (points[:, None] ** self._exponents).prod(2)
        values = monomials @ self._coefficients
        bound = _rounding(monomials, self._coefficients, 4 * degree * EPSILON * self._coefficients.abs())
        may_underflow = ((points != 0) & (points.abs() ** degree < TINY)).any(1)
        signs = values >= 0
        doubtful = _in_doubt(values, bound) | may_underflow
        if doubtful.any():
            exact = (
                fractions(points[doubtful, None].numpy()) ** self._exponents.numpy().astype(object)
            ).prod(2)
            signs[doubtful] = torch.from_numpy(exact @ fractions(self._coefficients.numpy()) >= 0)
        return signs

    def _widened(self, before: int, after: int) -> "Polynomial":
        left, right = (0,) * before, (0,) * after
        return Polynomial(*({left + term + right: c for term, c in f.items()} for f in self._functions))


Guard = Affine | Polynomial


def by_pattern(signs: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Group the rows of a (rows, functions) mask by sign pattern.

    >>> list(by_pattern(torch.tensor([[True, False], [False, False], [True, False]])))
    [('+-', tensor([0, 2])), ('--', tensor([1]))]
    """
    spelled = np.ascontiguousarray(np.where(signs.numpy(), b"+", b"-")).view(f"S{signs.shape[1]}")[:, 0]
    patterns, counts = np.unique(spelled, return_counts=True)
    groups = torch.from_numpy(spelled.argsort(kind="stable")).split(counts.tolist())
    return zip((pattern.decode() for pattern in patterns), groups, strict=True)


def signs_of(pattern: str) -> Tensor:
    """A sign pattern as a (functions,) mask."""
    return torch.from_numpy(np.frombuffer(pattern.encode(), "S1") == b"+")
