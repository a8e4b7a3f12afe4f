import itertools
from fractions import Fraction
from math import comb

import numpy as np
import pytest
import torch

from logifold import LogifoldError, logic
from logifold.logic.geometry.feasibility import contradictory
from logifold.logic.guards import by_pattern, fractions
from tests.logic.helpers import cloud, grid, seeds, whole_affine

LARGER = [pytest.param(n, d, marks=pytest.mark.long) for n, d in [(25, 2), (12, 3), (9, 4)]]


@pytest.mark.parametrize(("n", "d"), [(5, 1), (2, 2), (7, 2), (3, 3), (6, 3), (4, 6), *LARGER])
def test_general_position_gives_the_closed_formula(n, d):
    rows = cloud(n, d + 1, seed=n)
    found = logic.chambers(logic.Affine(rows[:, :-1], rows[:, -1]))
    assert len(found) == sum(comb(n, k) for k in range(d + 1))


def test_lines_through_a_point_may_leave_it_a_chamber_of_its_own():
    found = logic.chambers(logic.Affine([[1, 0], [0, 1], [-1, -1]]))
    assert len(found) == 7
    assert [pattern for pattern, cell in found.items() if not cell.has_interior()] == ["+++"]
    assert len(logic.chambers(logic.Affine([[1, 0], [0, 1], [1, 1]]))) == 6


def test_constant_functions_have_one_sign():
    found = logic.chambers(logic.Affine([[0], [0], [1]], [0, -1, 0]))
    assert set(found) == {"+-+", "+--"}
    assert all(cell.has_interior() for cell in found.values())


def test_no_chamber_is_too_thin_or_too_far():
    assert set(logic.chambers(logic.Affine([[1], [1]], [0, -1e-300]))) == {"++", "+-", "--"}
    assert len(logic.chambers(logic.Affine([[1, 1], [1, 1 + 2**-52]], [0, 1]))) == 4
    # The one point of "++" is 1/3, which is no float.
    assert "++" in logic.chambers(logic.Affine([[3], [-3]], [-1, 1]))


def eliminate(rows):
    """Fourier and Motzkin's test of (coefficients, strict) rows, as an independent reference."""
    while len(rows[0][0]) > 1:
        pairs = itertools.product([r for r in rows if r[0][0] > 0], [r for r in rows if r[0][0] < 0])
        mixed = [(a[0] * b - b[0] * a, s or t) for (a, s), (b, t) in pairs]
        rows = [(a[1:], s) for a, s in mixed + [r for r in rows if r[0][0] == 0]]
        if not rows:
            return True
    return all(a[0] > 0 if strict else a[0] >= 0 for a, strict in rows)


@pytest.mark.parametrize("seed", seeds(3))
def test_degenerate_arrangements_agree_with_elimination(seed):
    guard = whole_affine(np.random.default_rng(seed), 6)
    rows, found = torch.column_stack([guard.weight, guard.bias]).numpy(), logic.chambers(guard)
    for signs in itertools.product("+-", repeat=6):
        system = [(row if sign == "+" else -row, sign == "-") for row, sign in zip(rows, signs, strict=True)]
        occurs = eliminate(system)
        assert ("".join(signs) in found) == occurs
        assert contradictory(fractions(np.array([a for a, _ in system])), [s for _, s in system]) != occurs
    assert {pattern for pattern, _ in by_pattern(guard.signs(grid()))} <= set(found)


def test_signs_are_exact_where_float64_is_not():
    points = cloud(200, 3)
    points[:, 2] = -(0.1 * points[:, 0] + 0.7 * points[:, 1]) / 0.3
    guard = logic.Affine([0.1, 0.7, 0.3])
    exact = [
        sum(Fraction(w) * Fraction(x) for w, x in zip([0.1, 0.7, 0.3], p, strict=True)) >= 0
        for p in points.tolist()
    ]
    assert guard.signs(points)[:, 0].tolist() == exact
    assert (guard(points)[:, 0] >= 0).tolist() != exact


def test_signs_survive_underflow_and_overflow():
    assert not logic.Affine([1e-200]).signs([[-1e-200]])
    assert logic.Affine([1e200, -1e200], -1).signs([[1e200, 1e200], [2e200, 1e200]]).tolist() == [
        [False],
        [True],
    ]
    assert not logic.Polynomial({(3,): 1}).signs([[-1e-200]])


def test_a_box_keeps_its_boundary():
    assert set(logic.chambers(logic.Affine([1], -1), within=([0], [1]))) == {"+", "-"}
    assert set(logic.chambers(logic.Affine([1]), within=([0], [1]))) == {"+"}


def test_a_large_arrangement_is_refused():
    with pytest.raises(LogifoldError, match=r"300 hyperplanes in R\^64 .* 2,000"):
        logic.chambers(logic.Affine(cloud(300, 64)))
