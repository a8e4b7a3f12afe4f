import math

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from logifold import LogifoldError, logic
from tests.logic.helpers import cloud, grid, network, seeds


@pytest.mark.parametrize("activation", [nn.ReLU, logic.Step])
@pytest.mark.parametrize("seed", seeds(2))
def test_a_graph_equals_its_network(activation, seed):
    net, points = network([5, 12, 9, 7, 4], activation, seed), cloud(60, 5, seed)
    assert torch.equal(logic.from_network(net)(points), net(points).argmax(1))


@pytest.mark.parametrize("activation", [nn.ReLU, logic.Step])
def test_a_graph_equals_its_network_on_boundaries_and_ties(activation):
    points, walls, ties = grid(), 0, 0
    for seed in range(8):
        net = network([2, 4, 3, 3], activation, seed, whole=True)
        outputs = net(points)
        assert torch.equal(logic.from_network(net)(points), outputs.argmax(1))
        walls += (net[0](points) == 0).any(1).sum()
        ties += (outputs.topk(2).values.diff() == 0).sum()
    assert walls > 100 and ties > 50


def test_hundreds_of_units_evaluate_but_are_not_enumerated():
    net, points = network([20, 400, 300, 10]), cloud(10, 20)
    graph = logic.from_network(net)
    assert torch.equal(graph(points), net(points).argmax(1))
    with pytest.raises(LogifoldError, match="limit of 2,000"):
        graph.paths()


def test_paths_partition_the_plane():
    net, points = network([2, 4, 3, 3], seed=1), 3 * cloud(300)
    graph = logic.from_network(net)
    terms = graph.path_terms(points)
    assert (terms.sum((0, 2)) == 1).all()
    assert torch.equal(terms.sum(0).argmax(1), net(points).argmax(1))
    with pytest.raises(LogifoldError, match="paths number more than the limit of 12"):
        graph.paths(limit=12)


@pytest.mark.parametrize("seed", range(3))
def test_rounding_makes_no_chamber(seed):
    # Rounded differences of three logits would bound a sliver where each beats the next.
    graph = logic.from_network(network([2, 5, 3], nn.Identity, seed))
    assert len(graph.paths()) == math.factorial(3)


def test_a_step_network_branches_once():
    paths = logic.from_network(network([2, 4, 3, 3], logic.Step)).paths()
    assert [len(path.patterns) for path in paths] == [1] * 11


def test_layers_as_people_write_them():
    first, _, last = network([4, 6, 3])
    relu, images = nn.ReLU(inplace=True), cloud(40, 4).reshape(40, 2, 2)
    net = nn.Sequential(nn.Flatten(), relu, nn.Sequential(first, relu), nn.Dropout(), last, nn.LogSoftmax(1))
    graph, wanted = logic.from_network(net), net.eval()(images.clone()).argmax(1)
    last.weight.zero_()
    assert torch.equal(graph(images), wanted)


def test_one_output_is_the_logit_of_the_second_class():
    net, points = network([2, 4, 1], seed=2, whole=True), grid()
    wanted = (net(points)[:, 0] > 0).long()
    assert torch.equal(logic.from_network([net, nn.Sigmoid()])(points), wanted) and 0 < wanted.sum() < len(
        wanted
    )


class Doubled(nn.Linear):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (
            [nn.Linear(2, 2), nn.Sequential(nn.ReLU(), nn.Tanh())],
            r"net\[1\]\[1\] is the unsupported layer Tanh",
        ),
        ([Doubled(2, 2)], "Doubled"),
        ([nn.Linear(2, 2), nn.Softmax(0)], "layer Softmax"),
        ([nn.Linear(2, 2), nn.Sigmoid(), nn.Linear(2, 2)], "fuzzy_from_network"),
        ([nn.Linear(2, 3), nn.Linear(2, 2)], "takes 2 inputs, but is given 3"),
        ([prune.identity(nn.Linear(2, 2), "weight")], "forward hook"),
        ([nn.ReLU()], "at least one Linear"),
        ([nn.Linear(2, 101)], "limit is 100"),
    ],
)
def test_an_unsupported_network_is_named(layers, message):
    with pytest.raises(LogifoldError, match=message):
        logic.from_network(nn.Sequential(*layers))


@pytest.mark.parametrize("stride", [10, pytest.param(1, marks=pytest.mark.long)])
def test_digits(stride):
    from sklearn.datasets import load_digits

    inputs, labels = map(torch.tensor, load_digits(return_X_y=True))
    inputs, test = inputs.float() / 16, torch.arange(len(labels)) % 5 == 0
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(inputs[~test]), labels[~test]).backward()
        optimizer.step()
    graph, answers = logic.from_network(net), net(inputs[test]).argmax(1)
    accuracy = (answers == labels[test]).float().mean()
    assert accuracy > 0.9
    assert torch.equal(graph(inputs[test]), answers)

    net.double().requires_grad_(False)
    radii = []
    for point, answer in zip(inputs[test][::stride].double(), answers[::stride], strict=True):
        explanation = graph.explain(point)
        cell = explanation.cell
        # Straight at each wall is the quickest way out; random directions almost never find it.
        steps = nn.functional.normalize(torch.cat([-cell.weight, torch.randn(53, 64)]))
        nearby = point + steps * explanation.radius
        assert explanation.value == answer and explanation.radius > 0
        assert (net(nearby).argmax(1) == answer).all()
        assert (nearby @ cell.weight.T + cell.bias > 0).all()
        assert not ((point + 1.001 * steps * explanation.radius) @ cell.weight.T + cell.bias > 0).all()
        radii.append(explanation.radius)
    print(f"{len(radii)} inputs, accuracy {accuracy:.4f}, {len(steps)} points each", end=", ")
    print(f"radius {min(radii):.1e} to {max(radii):.1e}, median {torch.tensor(radii).median():.1e}")
