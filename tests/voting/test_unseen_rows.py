"""No score comes from a fit that saw the row or its group, and no chart votes on what it was trained on."""

from dataclasses import replace

import pytest
import torch
from rich.console import Console
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

from logifold import Evidence, Glued, LogifoldClassifier, Refined
from logifold.deploy.compression import teacher_sample
from logifold.report.evaluation import Evaluation
from logifold.report.growth import GrowthEstimator
from logifold.report.methods import Methods
from logifold.report.terminal import print_evaluation
from logifold.report.views.history import growth_view
from logifold.voting.evidence import mark_groups
from logifold.voting.targets import Atlas
from logifold.voting.wrong_labels import Suspects
from tests.helpers import blobs
from tests.voting.mixes import EVEN, evidence, outputs


@pytest.fixture(scope="module")
def noise():
    """Charts that know nothing of four classes, on 40 groups of near copies."""
    torch.manual_seed(0)
    groups = torch.arange(40).repeat_interleave(20)
    logits = {str(n): 2 * torch.randn(40, 4)[groups] + 0.05 * torch.randn(800, 4) for n in range(40)}
    atlas = Atlas(tuple(range(4)), dict.fromkeys(logits, ((0,), (1,), (2,), (3,))))
    return Evidence(atlas, logits, groups % 4, mark_groups(groups), groups=groups)


def unlabelled(known, logits):
    methods = Methods(known, Glued().fit(known), [Refined().fit(known)])
    return Evaluation.of(methods, logits, None)


def teacher_accuracy(known):
    sample, teacher = teacher_sample(known, 0)
    return float((teacher.argmax(1) == sample.labels).float().mean())


def growth_accuracy(known):
    return GrowthEstimator(800, 4).measure(known, list(known.atlas.charts)).society


def reported_accuracy(known):
    return unlabelled(known, known.logits).report()["cross_fitted"]["methods"]["glued"]["accuracy"]


@pytest.mark.parametrize("accuracy", [teacher_accuracy, growth_accuracy, reported_accuracy])
def test_noise_stays_near_chance_when_groups_are_given(noise, accuracy):
    assert accuracy(noise) < 0.5 < accuracy(replace(noise, groups=None))


@pytest.fixture(scope="module")
def printed():
    known = evidence(1000, EVEN)
    console = Console(record=True, width=120)
    print_evaluation(unlabelled(known, outputs(100, EVEN, 1)[0]), console)
    return known, console.export_text()


def test_without_labels_each_chart_has_its_score(printed):
    known, text = printed
    lines = [[cell.strip() for cell in line.split("│")[1:3]] for line in text.splitlines()]
    assert ["b", f"{known.accuracy('b'):.2%}"] in lines


def test_without_labels_no_table_of_an_unused_rule_is_printed(printed):
    assert "certain part" not in printed[1]


@pytest.fixture(scope="module")
def leaky():
    """The chart b knows every label by heart, among them one that is wrong."""
    known = evidence(600, EVEN, strength=2)
    row = int(known.logits["a"].softmax(1)[:, 0].argmax())
    labels = known.labels.index_fill(0, torch.tensor(row), 1)
    logits = known.logits | {"b": 9 * torch.eye(3)[labels]}
    return replace(known, logits=logits, labels=labels, trained=frozenset("b")), row


@pytest.mark.parametrize("kind", [Glued, Refined])
def test_a_direct_fit_leaves_a_trained_chart_out(leaky, kind):
    assert list(kind().fit(leaky[0]).atlas.charts) == ["a"]


def test_a_trained_chart_hides_no_wrong_label(leaky):
    assert int(Suspects.of(leaky[0]).rows[0]) == leaky[1]


def test_a_trained_chart_does_not_lift_the_growth(leaky):
    assert GrowthEstimator(600, 3).measure(leaky[0], ["a", "b"]) == GrowthEstimator(600, 3).measure(
        leaky[0], ["a"]
    )


def test_a_trained_chart_makes_no_growth(leaky):
    assert growth_view(leaky[0], ["a"]) is None


def test_the_classifier_leaves_a_trained_estimator_out():
    train, val, test = ([tensor.numpy() for tensor in blobs(600, seed).tensors] for seed in range(3))
    sound = {"sound": LogisticRegression().fit(*train)}
    with pytest.warns(UserWarning, match="leaves that out"):
        both = LogifoldClassifier(sound | {"leaky": KNeighborsClassifier(1).fit(*val)}).fit(*val)
    assert (both.predict(test[0]) == LogifoldClassifier(sound).fit(*val).predict(test[0])).all()


def test_no_promise_accepts_a_class_that_validation_lacks():
    rule = Glued().fit(evidence(2000, (1, 1, 0), strength=3), 0.9)
    vote = rule.vote({name: torch.tensor([[30.0, 0, 0], [0, 0, 30]]) for name in "ab"})
    assert (vote.prediction.tolist(), vote.accepted.tolist()) == ([0, 2], [True, False])
