import pytest
import torch
from torch.testing import assert_close

from logifold import LogifoldError, Society, logic
from logifold.society.bridge import GraphChart, as_logifold
from tests.logic.helpers import cloud, network

TRAIN, VAL, TEST = (2 * cloud(rows, seed=seed) for seed, rows in enumerate([40, 300, 80]))


def quadrant(points):
    return 2 * (points[:, 0] >= 0) + (points[:, 1] >= 0)


def blurred(weight, seed):
    net = network([2, len(weight)], seed=seed)
    net[0].weight += torch.tensor(weight)
    return logic.fuzzy_from_network(net)


@pytest.fixture(scope="module")
def founded(tmp_path_factory):
    society = Society(tmp_path_factory.mktemp("bridge") / "society", list("abcd"))
    members = {
        "boxes": (logic.approximate_sample(TRAIN, quadrant(TRAIN)), list("abcd")),
        "cover": (logic.cover_sample(TRAIN[:20], quadrant(TRAIN[:20]), 1), list("abcd")),
        "fuzzy": (blurred([[-2, -2], [-2, 2], [2, -2], [2, 2]], 0), list("abcd")),
        "coarse": (blurred([[0, -2], [0, 2]], 1), [["a", "c"], ["b", "d"]]),
        "partial": (blurred([[0, -3], [0, 3]], 2), ["a", "b"]),
    }
    build = {name: GraphChart(graph, len(targets)) for name, (graph, targets) in members.items()}
    for name, (_, targets) in members.items():
        society.add(name, build[name], targets, val=[(VAL, quadrant(VAL))])
    return society, build


def test_star_is_the_least_certain_answer():
    chart = GraphChart(logic.approximate_sample([[0], [1]], [0, 1]), 2)
    assert chart(torch.tensor([[0.0], [1], [2]])).softmax(1).tolist() == [[1, 0], [0, 1], [0.5, 0.5]]


def test_a_stored_graph_keeps_float64_inputs(tmp_path):
    society = Society(tmp_path, [0, 1])
    chart = GraphChart(logic.Graph(logic.Affine([1, 0], -1), {"+": 1, "-": 0}), 2)
    society.add("wall", chart, val=[(VAL, (VAL[:, 0] >= 1).long())])
    assert as_logifold(society, build={"wall": chart})([[1 - 1e-12, 0], [1, 0]]).tolist() == [0, 1]


@pytest.mark.parametrize("accuracy", [None, 0, 0.9])
def test_membership_is_the_refined_vote(founded, accuracy):
    society, build = founded
    vote = society.vote({name: chart(TEST) for name, chart in build.items()}, "refined", accuracy)
    view = as_logifold(Society(society.path), accuracy=accuracy, build=build)
    assert_close(view.membership(TEST), vote.probabilities.double(), rtol=0, atol=1e-6)
    assert view.weights(TEST).any(0).sum() > 1


@pytest.mark.parametrize("rule", ["refined", "glued"])
def test_the_charts_alone_glue_to_the_same_logifold(founded, rule):
    society, build = founded
    view, points = (
        as_logifold(society, rule, committee=["fuzzy", "coarse", "partial"], build=build),
        TEST[:20],
    )
    assert len(view.charts) == 3
    assert_close(view.weights(points).sum(1), torch.ones(20, dtype=torch.float64))
    assert_close(logic.Logifold(view.charts, 4).membership(points), view.membership(points))


def test_a_network_is_not_a_graph():
    with pytest.raises(LogifoldError, match="not Sequential"):
        GraphChart(network([2, 2]), 2)
