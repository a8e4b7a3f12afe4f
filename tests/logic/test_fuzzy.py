import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from logifold import LogifoldError, logic
from logifold.logic import Affine, FuzzyGraph
from tests.logic.helpers import cloud, grid, network, random_graph

SQUARE = cloud(50).sigmoid()
TRIANGLE, POINT = FuzzyGraph((2,)), FuzzyGraph(())
#: Squares the state, and then branches on the result rather than on the input.
FORK = FuzzyGraph(
    (1, 1),
    arrows=(
        torch.square,
        FuzzyGraph(
            (1, 1),
            Affine([1, 0], -0.25),
            {"+": (lambda x: x / 2, TRIANGLE), "-": (lambda x: x[:, :0], POINT)},
        ),
    ),
)


def test_branching_tests_the_state():
    points = [[0.5, 1], [0.4, 1]]
    assert FORK(points).sink.tolist() == [0, 1]
    assert FORK(points).state.tolist() == [[0.125, 0.5], [0, 0]]
    assert FORK.probabilities(points).tolist() == [[0.375, 0.125, 0.5, 0], [0, 0, 0, 1]]


@pytest.mark.parametrize("activation", [nn.Sigmoid, nn.ReLU, logic.Step])
@pytest.mark.parametrize("seed", range(2))
def test_a_fuzzy_graph_equals_its_network(activation, seed):
    net, points = network([2, 5, 4, 3], activation, seed, whole=seed == 0), grid()
    assert_close(logic.fuzzy_from_network(net).probabilities(points), net(points).softmax(1))


def test_mixed_activations_and_a_final_sigmoid():
    net, points = network([2, 5, 4, 3, 2]).append(nn.Sigmoid()), cloud(30)
    net[3] = nn.Sigmoid()
    assert_close(logic.fuzzy_from_network(net)(points).state, net(points))
    net = network([2, 3, 1])
    assert_close(logic.fuzzy_from_network(net).probabilities(points)[:, 1:], net(points).sigmoid())


@pytest.mark.parametrize("graph", [FORK, FORK.pair(FORK), logic.fuzzy_from_network(network([2, 3, 2, 3]))])
def test_exactly_one_path_term_is_not_zero(graph):
    terms = graph.path_terms(SQUARE)
    assert len(terms) > 1 and (terms.any(2).sum(0) == 1).all()
    assert_close(terms.sum(0), graph.probabilities(SQUARE))


def test_a_crisp_graph_is_a_fuzzy_one():
    graph = random_graph(np.random.default_rng(0), values=3)
    wanted = (graph(grid())[:, None] == torch.tensor(graph.values)).double()
    assert torch.equal(FuzzyGraph.from_graph(graph).probabilities(grid()), wanted)


def test_pairs_are_independent():
    f, g = (logic.fuzzy_from_network(network([2, 4, 3], seed=seed)) for seed in range(2))
    joint = f.probabilities(SQUARE)[:, :, None] * g.probabilities(SQUARE)[:, None]
    assert_close(f.pair(g).probabilities(SQUARE), joint.flatten(1))


def test_pairing_with_a_sink_parametrizes_the_graph():
    value = FuzzyGraph((1, 1)).pair(FORK)(SQUARE)
    assert torch.equal(value.state, torch.column_stack([SQUARE, FORK(SQUARE).state]))
    assert torch.equal(value.sink, FORK(SQUARE).sink)


def test_a_function_is_a_fuzzy_subset():
    wanted = nn.functional.pad(FORK.probabilities(SQUARE), (1, 1))
    for y in range(-1, 5):
        lifted = torch.column_stack([SQUARE, torch.full((len(SQUARE),), y)])
        assert_close(FORK.subset()(lifted).state[:, 0], wanted[:, y + 1])


def test_union_and_intersection():
    nets, points = [network([2, 4, 1], seed=seed) for seed in range(2)], 3 * cloud(50)
    f, g = map(logic.fuzzy_from_network, nets)
    first, second = (net(points).sigmoid() for net in nets)
    assert_close((f | g)(points).state, torch.maximum(first, second))
    assert_close((f & g)(points).state, torch.minimum(first, second))
    assert_close((f | (f & g))(points).state, first)


def test_only_chambers_that_meet_the_simplex_need_arrows():
    arrows = {"+": (torch.clone, TRIANGLE)}
    assert FuzzyGraph((2,), Affine([-1, -1], 1), arrows).sinks == (TRIANGLE,)
    with pytest.raises(LogifoldError, match="'-' occurs"):
        FuzzyGraph((1, 1), Affine([-1, -1], 1), arrows)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: FORK([[2, 0]]), "A state lies outside"),
        (lambda: FuzzyGraph((1, 1), arrows=(torch.clone, TRIANGLE))([[1, 1]]), "result lies outside"),
        (lambda: FuzzyGraph((2,), arrows=(lambda x: x[:1], TRIANGLE))([[0, 0], [0, 1]]), "one per row"),
        (lambda: FuzzyGraph((1,), Affine([1, 1]), {"+": (torch.clone, POINT)}), "guard on 1 coordinates"),
        (lambda: FuzzyGraph((1,), arrows=POINT), "An arrow is a pair"),
        (lambda: FuzzyGraph((None,)), "whole number"),
        (lambda: FuzzyGraph((1,) * 40).probabilities(torch.zeros(1, 40)), "corners"),
        (lambda: FORK | FORK, "fuzzy subsets"),
        (lambda: FORK.pair(TRIANGLE), "one space"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises(LogifoldError, match=message):
        attempt()
