import math

import numpy as np
import pytest
import torch

from logifold import LogifoldError, logic
from logifold.logic import Affine, Graph, SemilinearSet
from tests.logic.helpers import cloud, grid, random_graph, seeds, whole_affine

POINTS = torch.cat([grid(), 2 * cloud(100)])
HALF = Graph(Affine([1, 0]), {"+": 1, "-": 0})


@pytest.fixture(params=seeds(2))
def random(request):
    return np.random.default_rng(request.param)


def test_exactly_one_path_term_is_not_zero(random):
    graph = random_graph(random, values=3)
    terms = graph.path_terms(POINTS)
    assert (terms.count_nonzero(dim=(0, 2)) == 1).all()
    assert torch.equal(terms.sum(0) @ torch.tensor(graph.values).double(), graph(POINTS).double())


def test_tuples(random):
    graphs = [random_graph(random, values=3) for _ in range(3)]
    triple = graphs[0].pair(graphs[1]).pair(graphs[2])
    assert torch.equal(triple(POINTS), torch.stack([graph(POINTS) for graph in graphs], dim=1))


def test_ring_laws(random):
    f, g, h = (random_graph(random, depth=1) for _ in range(3))
    zero, one = (Graph(Affine([0, 0]), {"+": value}) for value in (0, 1))
    assert torch.equal((f ^ g)(POINTS), f(POINTS) ^ g(POINTS))
    assert torch.equal((f & g)(POINTS), f(POINTS) & g(POINTS))
    for left, right in [
        (f ^ g, g ^ f),
        (f & g, g & f),
        ((f ^ g) ^ h, f ^ (g ^ h)),
        ((f & g) & h, f & (g & h)),
        (f & (g ^ h), (f & g) ^ (f & h)),
        (f ^ zero, f),
        (f & one, f),
        (f ^ f, zero),
        (f & f, f),
        (~f, f ^ one),
        (f | g, f ^ g ^ (f & g)),
    ]:
        # No path ends in 1, so the two sides agree on the whole plane.
        assert {path.value for path in (left ^ right).paths()} == {0}


def test_the_zero_locus_is_the_graph(random):
    graph = random_graph(random, values=3)
    for y in (-1, 0, 0.9, 1, 2):
        lifted = torch.column_stack([POINTS, torch.full((len(POINTS),), y)])
        assert torch.equal(graph.zero_locus()(lifted) == 0, graph(POINTS) == y)
    both = graph.pair(HALF)
    assert not both.zero_locus()(torch.column_stack([POINTS, both(POINTS)])).any()


def test_a_finite_domain_is_parametrized():
    graph, positions = random_graph(np.random.default_rng(0), values=3), torch.arange(len(POINTS))
    identity = logic.approximate_sample(POINTS, positions)
    assert torch.equal(identity.pair(graph)(POINTS), torch.column_stack([positions, graph(POINTS)]))


def test_round_trip_through_semilinear_sets(random):
    graph = random_graph(random, values=3)
    fibres = logic.fibres(graph)
    for value, fibre in fibres.items():
        assert torch.equal(fibre.contains(POINTS), graph(POINTS) == value)
    again = logic.from_fibres(fibres)
    assert torch.equal(again(POINTS), graph(POINTS))
    assert {path.value for path in again.paths()} == {path.value for path in graph.paths()}


def test_set_operations(random):
    line, wedge, half = whole_affine(random, 1), whole_affine(random, 2), whole_affine(random, 1)
    a, b = SemilinearSet(zero=line) | SemilinearSet(positive=wedge), SemilinearSet(nonnegative=half)
    in_a, in_b = (line(POINTS) == 0).all(1) | (wedge(POINTS) > 0).all(1), half(POINTS)[:, 0] >= 0
    for found, wanted in (
        (a, in_a),
        (a | b, in_a | in_b),
        (a & b, in_a & in_b),
        (a - b, in_a & ~in_b),
        (~a, ~in_a),
    ):
        assert torch.equal(found.contains(POINTS), wanted)
        assert torch.equal(found.indicator()(POINTS), wanted.long())
    back = logic.fibres(a.indicator())[1]
    assert (back - a).is_empty() and (a - back).is_empty()
    assert (~(a | ~a)).is_empty()


def test_a_closed_box_exceeds_the_open_one_by_its_boundary():
    rim = SemilinearSet.box([0], [1]) - SemilinearSet(positive=Affine([[1], [-1]], [0, 1]))
    assert rim.contains([[-1], [0], [0.5], [1]]).tolist() == [False, True, False, True]
    assert not any(cell.has_interior() for cell in rim.cells)


def test_star_stands_where_sets_overlap_or_none_applies():
    graph = logic.from_fibres({0: SemilinearSet.box([0], [2]), 1: SemilinearSet.box([1], [3])})
    assert graph([[-1], [0], [1], [2], [3]]).tolist() == [logic.STAR, 0, logic.STAR, logic.STAR, 1]
    assert (~SemilinearSet(zero=Affine([0]))).indicator()([[1]]).tolist() == [0]


def test_polynomial_guards():
    disc = Graph(logic.Polynomial({(0, 0): 4, (2, 0): -1, (0, 2): -1}), {"+": 1, "-": 0})
    inside = POINTS.square().sum(1) <= 4
    assert torch.equal((disc & HALF)(POINTS), (inside & (POINTS[:, 0] >= 0)).long())
    assert not disc.zero_locus()(torch.column_stack([POINTS, inside])).any()
    with pytest.raises(LogifoldError, match="only evaluates"):
        disc.paths()
    with pytest.raises(LogifoldError, match="'-' occurs but has no arrow"):
        Graph(disc.guard, {"+": 1})([[9, 9]])


@pytest.mark.parametrize(("norm", "radius"), [(1, 5 / 4), (2, 1), (math.inf, 5 / 7)])
def test_the_radius_is_the_distance_to_the_nearest_wall(norm, radius):
    graph = Graph(Affine([[3, -4], [0, 0]], [-5, 0]), {"++": 1, "-+": 0})
    explanation = graph.explain([0, 0], norm)
    assert radius - 1e-12 < explanation.radius < radius
    assert (explanation.value, str(explanation.cell)) == (0, "-3 x0 + 4 x1 > -5\n0 >= 0")
    assert explanation.cell.strict.tolist() == [True, False]
    assert graph.explain([3, 1], norm).radius == 0


def test_no_points_give_no_answers():
    assert HALF(torch.empty(0, 2)).shape == (0,)
    assert HALF.pair(HALF)(torch.empty(0, 2)).shape == (0, 2)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Graph(Affine([[1], [-1]]), {"+-": 0, "-+": 1}), r"'\+\+' occurs but has no arrow"),
        (lambda: Graph(Affine([1]), {"+": 0, "0": 1}), "'0' names no chamber"),
        (lambda: Graph(Affine([1]), {"+": HALF, "-": 0}), "dimensions are 1, 2"),
        (lambda: Graph(Affine([1]), {"+": "cat", "-": 0}), "not 'cat'"),
        (lambda: Graph(Affine([1]), {"+": (0, 1), "-": 0}), "tuples of one length"),
        (lambda: Graph(Affine([1, 0]), {"+": 2, "-": 0}) ^ HALF, "values 0 and 1"),
        (lambda: Affine([[1, 2]], [1, 2]), "shaped"),
        (lambda: Affine([[1, 2], [3]]), "array of numbers"),
        (lambda: logic.Polynomial({(1, 0): 1, (1,): 2}), "one exponent per coordinate"),
        (lambda: HALF([1, 2]), r"\(rows, 2\)"),
        (lambda: HALF([[math.nan, 2]]), "finite"),
        (lambda: HALF.explain([1, 2], norm=3), "norm"),
        (lambda: HALF.paths(within=([0], [1])), "needs 2"),
        (lambda: SemilinearSet.box([1], [0]), "low <= high"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises(LogifoldError, match=message):
        attempt()


def test_drawn_chambers_tile_the_rectangle():
    from matplotlib.figure import Figure

    graph = random_graph(np.random.default_rng(0), values=3)
    ax = logic.draw_chambers(graph, [-3, -2], [3, 2], Figure().subplots())
    outlines = [path.vertices.T for path in ax.collections[0].get_paths()]
    assert sum(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 for x, y in outlines) == pytest.approx(24)


def test_the_drawing_shows_each_arrow_and_sink():
    from matplotlib.figure import Figure

    ax = logic.draw_graph(Graph(Affine([0, 1]), {"+": HALF, "-": logic.STAR}), Figure().subplots())
    assert sorted(filter(None, (text.get_text() for text in ax.texts))) == ["*", "+", "+", "-", "-", "0", "1"]
