import pytest
import torch
from torch.testing import assert_close

from logifold import LogifoldError, logic
from logifold.logic import STAR, Affine, Graph, LocalChart, Logifold, SemilinearSet
from tests.logic.helpers import cloud, network

LOW, HIGH, VOLUME = [-1, -1], [1, 1], 4
FRESH = 2 * torch.rand(20_000, 2, generator=torch.Generator().manual_seed(99), dtype=torch.float64) - 1
HALF = Graph(Affine([1, 0]), {"+": 1, "-": 0})


def rings(points):
    return (points.norm(dim=1) > 0.6) * (1 + (points[:, 0] > points[:, 1]))


@pytest.mark.parametrize("epsilon", [0.8, 0.3, 0.1])
def test_the_error_falls_below_epsilon(epsilon):
    graph = logic.approximate(rings, LOW, HIGH, epsilon)
    error = VOLUME * (graph(FRESH) != rings(FRESH)).double().mean()
    print(f"epsilon {epsilon}: error {error:.3f}")
    assert error < epsilon
    assert graph([[1.5, 0]]).tolist() == [STAR]


def test_repeated_covers_are_right_and_leave_less_than_epsilon():
    logifold = logic.cover(rings, LOW, HIGH, epsilon=0.04)
    answers, weights = logifold(FRESH), logifold.weights(FRESH)
    covered = answers != STAR
    assert torch.equal(answers[covered], rings(FRESH)[covered])
    assert torch.equal(weights.sum(1), covered.double()) and weights.any(0).all()
    assert VOLUME * (~covered).double().mean() < 0.04 < VOLUME * (1 - weights[:, 0].mean())


def test_a_sample_gets_its_own_labels_or_star():
    points, stars = FRESH[:500], []
    for depth in (2, 5, 7, 200):
        answers = logic.approximate_sample(points, rings(points), depth)(points)
        assert ((answers == rings(points)) | (answers == STAR)).all()
        stars.append(int((answers == STAR).sum()))
    assert stars == sorted(set(stars), reverse=True) and stars[-1] == 0


def test_neighbouring_floats_are_told_apart():
    points = [[1.0, 5], [1 + 2**-52, 5], [0.0, 5], [5e-324, 5]]
    assert logic.approximate_sample(points, [0, 1, 2, 3])(points).tolist() == [0, 1, 2, 3]


def test_a_sample_is_covered_but_for_contradictions():
    points = torch.cat([FRESH[:300], FRESH[:2]])
    labels = torch.cat([rings(FRESH[:300]), torch.tensor([3, 3])])
    logifold = logic.cover_sample(points, labels)
    assert len(logifold.charts) > 1
    assert torch.equal(logifold(points)[2:300], labels[2:300]) and (logifold(points[:2]) == STAR).all()


def test_membership_is_the_weighted_sum_of_the_charts():
    net, points = network([2, 4, 2]), cloud(50)
    upper = SemilinearSet(positive=Affine([0, 1]))
    charts = [
        LocalChart(HALF, upper, 0.25),
        LocalChart(logic.fuzzy_from_network(net), weight=lambda x: x[:, 0].sigmoid() / 2),
    ]
    crisp = torch.eye(2)[HALF(points)] * (points[:, 1:] > 0) / 4
    assert_close(
        Logifold(charts, 2).membership(points), crisp + net(points).softmax(1) * points[:, :1].sigmoid() / 2
    )
    assert Logifold(charts[:1], 2)([[1, 1], [-1, 1], [1, 0]]).tolist() == [1, 0, STAR]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Logifold([LocalChart(HALF)] * 2, 2)(FRESH[:1]), "add up to at most 1"),
        (lambda: Logifold([LocalChart(HALF, weight=-0.1)], 2)(FRESH[:1]), "at least 0"),
        (lambda: Logifold([LocalChart(HALF)], 1)(FRESH[:1]), "positions below 1"),
        (lambda: Logifold([LocalChart(lambda x: x + 5)], 2)(FRESH[:1]), "probabilities must"),
        (lambda: Logifold([HALF], 2), "LocalChart"),
        (lambda: logic.approximate(rings, LOW, HIGH, 0), "positive"),
        (lambda: logic.approximate(rings, LOW, HIGH, 1e-9), "larger `epsilon`"),
        (lambda: logic.approximate(lambda x: x[:, 0], LOW, HIGH, 0.5), "class positions"),
        (lambda: logic.approximate_sample(FRESH[:3], [0, 1]), "3 class positions"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises(LogifoldError, match=message):
        attempt()


def test_too_many_boxes_are_refused(monkeypatch):
    monkeypatch.setattr("logifold.logic.approximation.MAX_BOXES", 10)
    assert len(logic.approximate_sample(FRESH[:10], range(10)).values) == 11
    with pytest.raises(LogifoldError, match="more than 10 boxes"):
        logic.approximate_sample(FRESH[:11], range(11))
