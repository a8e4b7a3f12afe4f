"""Whether a system of strict and weak linear inequalities has a solution.

A row (w, b) stands for w @ x + b > 0 if it is strict, and w @ x + b >= 0 if not. A floating-point solver
cannot tell the two apart, so SciPy only proposes, and its proposal is then proved in fractions.
"""

from fractions import Fraction

import numpy as np

from logifold.logic.guards import fractions


def propose(rows: np.ndarray) -> tuple[np.ndarray | None, list[int]]:
    """The point that satisfies the rows by the widest margin, and the rows that hold that margin down."""
    from scipy.optimize import linprog

    scale = np.abs(rows).max(1, keepdims=True)
    rows = rows / np.where(scale > 0, scale, 1)
    dimension = rows.shape[1] - 1
    result = linprog(
        c=[0] * dimension + [-1],
        A_ub=np.column_stack([-rows[:, :-1], np.ones(len(rows))]),
        b_ub=rows[:, -1],
        bounds=[(None, None)] * dimension + [(None, 1)],
        options={"presolve": False},
    )
    if not result.success:
        return None, []
    return result.x[:-1], np.flatnonzero(result.ineqlin.marginals).tolist()


def contradictory(rows: np.ndarray, strict: list[bool]) -> bool:
    """Whether no real point satisfies the rows, which are fractions shaped (rows, dimension + 1).

    By Motzkin's theorem, none does exactly when a non-negative combination of the rows and of 1 > 0
    vanishes and gives the strict ones a total weight of 1. This looks for that combination by the first
    phase of the simplex method, with Bland's rule against cycling.

    >>> opposite = fractions(np.array([[1, 0], [-1, 0]], dtype=float))
    >>> contradictory(opposite, [False, False]), contradictory(opposite, [False, True])
    (False, True)
    """
    unknowns = len(rows) + 1
    table = np.full((rows.shape[1] + 1, unknowns + 1), Fraction(0))
    table[:-1, : len(rows)] = rows.T
    table[-2, len(rows)] = Fraction(1)
    table[-1] = fractions([*strict, True, True])
    basis = list(range(unknowns, unknowns + len(table)))
    residual = table.sum(0)
    while residual[-1] > 0:
        column = next((j for j in range(unknowns) if residual[j] > 0), None)
        if column is None:
            return False
        *_, row = min(
            (line[-1] / line[column], basis[i], i) for i, line in enumerate(table) if line[column] > 0
        )
        pivot = table[row] / table[row, column]
        table -= np.outer(table[:, column], pivot)
        table[row], basis[row] = pivot, column
        residual -= residual[column] * pivot
    return True
