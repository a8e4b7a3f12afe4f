"""Calibration marks, copies, scarce classes and the order of rows, seen in the outputs alone."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits, load_iris, load_wine, make_classification
from sklearn.ensemble import AdaBoostClassifier, GradientBoostingClassifier, RandomForestClassifier
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier

from experiments.bad_validation import KINDS
from experiments.bad_validation import simulate as simulate_kind
from logifold import Glued, LogifoldClassifier, Society
from logifold.evolution.search.judging import Trial
from logifold.pools import read_pool
from logifold.voting.baselines import average
from logifold.voting.evidence import Evidence, count_marks, mark_calibration
from logifold.voting.outputs import to_logits
from logifold.voting.row_checks import warn_if_chance, warn_of_rows
from tests.conftest import SHARED
from tests.voting.glued_helpers import MIXED, simulate, split, with_chart
from tests.voting.made_pools import manifest_of, with_real_pools

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:An accuracy of")


def at(evidence, rows):
    logits = {name: values[rows] for name, values in evidence.logits.items()}
    return Evidence(evidence.atlas, logits, evidence.labels[rows], mark_calibration(len(rows)))


@pytest.mark.parametrize("seed", [0, 1, 42])
def test_the_marks_are_unrelated_to_a_shuffle_of_the_same_seed(seed):
    marks = mark_calibration(4000, seed=seed)
    theirs = torch.randperm(4000, generator=torch.Generator().manual_seed(seed))
    for order in (theirs, theirs.argsort(), torch.from_numpy(np.random.RandomState(seed).permutation(4000))):
        assert abs((order[marks] < 2000).float().mean() - 0.5) < 0.04
    assert marks.sum() == 2000 and marks.equal(mark_calibration(4000, seed=seed))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("how", ["all", "bootstrap", "one class", "a tenth"])
def test_copies_count_once(how, dtype):
    evidence, _ = simulate(MIXED, n_rows=600)
    evidence = replace(evidence, logits={name: values.to(dtype) for name, values in evidence.logits.items()})
    extra = {
        "all": torch.arange(600).repeat(4),
        "bootstrap": torch.randint(600, (900,)),
        "one class": (evidence.labels == 2).nonzero()[:, 0].repeat(5),
        "a tenth": torch.arange(60),
    }[how]
    rows = torch.cat([torch.arange(600), extra])
    padded = at(evidence, rows)
    assert padded.originals().equal(rows)
    with pytest.warns(UserWarning, match=f"Only 600 of the {len(rows):,}"):
        warn_of_rows(padded)
    plain = Glued().fit(replace(evidence, calibration=padded.calibration[:600]), 0.7)
    rule = Glued().fit(padded, 0.7)
    assert rule.promise == plain.promise and rule.weights.equal(plain.weights)


def test_copies_of_a_few_rows_without_an_error_certify_nothing(tmp_path):
    labels = torch.arange(60) % 2
    logits = 9 * torch.eye(2)[labels] + torch.randn(60, 2)
    society = Society(tmp_path, [0, 1])
    society.add("a", logits.repeat(30, 1), kind="logits", val=labels.repeat(30))
    marks = society.evidence().calibration.view(30, 60)
    assert (marks == marks[0]).all()
    with pytest.warns(UserWarning, match="Only 60 of"):
        assert not society.fit(accuracy=0.99).promise.certified


def test_copies_share_a_fold():
    loss = Trial.of(at(simulate(MIXED, n_rows=200)[0], torch.arange(200).repeat(2)), seed=0).loss
    assert torch.allclose(loss[:200], loss[200:], atol=1e-5)


def test_the_classifier_keeps_copies_out_of_its_cross_validation():
    X, y = make_classification(400, 6, flip_y=0.3, random_state=0)
    with pytest.warns(UserWarning, match="Only 400 of the 2,000"):
        model = LogifoldClassifier({"near": KNeighborsClassifier(1)}, accuracy=0.95)
        model.fit(np.tile(X, (5, 1)), np.tile(y, 5))
    assert not model.rule_.promise.certified and model.estimators_["near"].n_samples_fit_ == 2000


def test_a_few_duplicates_change_nothing():
    evidence = at(simulate(MIXED, n_rows=1000)[0], torch.arange(1010) % 1000)
    assert evidence.distinct() is evidence


@pytest.mark.parametrize("sharpness", [1.0, 5.0, 100.0])
@pytest.mark.parametrize("n_classes", [2, 6, 30])
def test_rounded_and_hard_outputs_are_no_copies(n_classes, sharpness):
    evidence, truth = simulate({"a": (None, 0)}, n_classes, 3000, sharpness=sharpness)
    for probabilities in (truth.softmax(1).round(decimals=3), torch.eye(n_classes)[truth.argmax(1)]):
        coarse = with_chart(evidence, "a", to_logits(probabilities, "probs", n_classes, "a"))
        assert coarse.distinct() is coarse
    coarse = with_chart(evidence, "a", truth.bfloat16())
    assert coarse.distinct() is coarse


@pytest.mark.parametrize(
    "estimator",
    [
        DecisionTreeClassifier(random_state=0),
        DecisionTreeClassifier(min_samples_leaf=5, random_state=0),
        RandomForestClassifier(20, random_state=0),
        GradientBoostingClassifier(n_estimators=5, random_state=0),
        AdaBoostClassifier(n_estimators=10, random_state=0),
        KNeighborsClassifier(),
    ],
)
@pytest.mark.filterwarnings("ignore:.*than chance")
def test_estimators_on_sound_rows_raise_nothing(estimator):
    X, y = make_classification(3000, 5, random_state=0)
    sets = [load(return_X_y=True) for load in (load_iris, load_wine, load_digits)]
    for inputs, labels in (*sets, (X, y), (X.round(), y)):
        train, val, trained, held = train_test_split(
            inputs, labels, test_size=0.5, stratify=labels, random_state=0
        )
        model = LogifoldClassifier({"a": estimator.fit(train, trained)}, accuracy=0.5).fit(val, held)
        assert (
            model.rule_.promise.calibration_rows == count_marks(len(held))
            and not model.rule_.promise.withheld
        )


@pytest.mark.parametrize("n_rows", [0, 1, 2, 4])
def test_a_class_with_hardly_a_row_is_named_and_keeps_its_recall(n_rows):
    fit, held = split(simulate(MIXED)[0], 3000)
    fit = fit.rows((fit.labels != 4) | ((fit.labels == 4).cumsum(0) <= n_rows))
    with pytest.warns(UserWarning, match="of the classes 4\\."):
        warn_of_rows(fit)
    said = Glued().fit(fit).vote(held.logits).prediction
    assert (said[held.labels == 4] == 4).float().mean() > 0.6 < (held.labels[said == 4] == 4).float().mean()


@pytest.mark.parametrize("accuracy", [None, 0.8])
def test_a_chart_that_never_names_the_missing_classes_does_not_veto_them(accuracy):
    evidence, truth = simulate({"a": (None, 1.5), "b": (None, 1.5)})
    evidence = with_chart(evidence, "mute", truth - 20 * (torch.arange(6) >= 4))
    fit, held = split(evidence, 2000)
    rule = Glued().fit(fit.rows(fit.labels < 4), accuracy)
    vote = Glued().restore(evidence.atlas, accuracy, rule.state_dict()).vote(held.logits)
    right, plain = (
        said == held.labels for said in (vote.prediction, average(held.atlas, held.logits).argmax(1))
    )
    assert right[held.labels >= 4].float().mean() > 0.6 and right.sum() >= plain.sum()
    assert torch.allclose(vote.probabilities.sum(1), torch.ones(1))


@pytest.mark.parametrize("n_classes", [2, 4])
def test_a_chart_that_ranks_well_but_names_one_class_is_not_taken_for_misordered(n_classes):
    labels, targets = torch.arange(2000) % n_classes, tuple((each,) for each in range(n_classes))
    logits = 2.3 * torch.eye(n_classes)[labels] + torch.randn(2000, n_classes) + 9 * torch.eye(n_classes)[0]
    warn_if_chance("biased", logits, targets, labels, n_classes)
    for wrong in (logits[torch.randperm(2000)], logits.roll(1, 1)):
        with pytest.warns(UserWarning, match="no better than chance"):
            warn_if_chance("biased", wrong, targets, labels, n_classes)


@pytest.mark.parametrize("name", [name for name in KINDS if not name.startswith(("sound", "shuffled"))])
def test_each_kind_of_bad_rows_is_told_of(name):
    assert simulate_kind(KINDS[name], draws=2)["told"] == 2


@pytest.mark.parametrize("name", ["sound outputs", "shuffled with the same seed"])
def test_a_promise_made_in_silence_is_false_no_more_often_than_its_confidence_allows(name):
    counts = simulate_kind(KINDS[name], draws=20)
    # At 5% each, four or more of twenty would be false once in sixty times.
    assert counts["told"] == 0 and counts["promised"] >= 10 and counts["false"] <= 3


@pytest.mark.long
@pytest.mark.parametrize(
    "name", with_real_pools("made", *sorted(p.stem for p in SHARED.glob("pools/*.yaml")))
)
def test_sound_pools_raise_nothing(tmp_path, name):
    from logifold.report.evaluation import Evaluation
    from logifold.report.methods import Methods

    pool = read_pool(manifest_of(name, tmp_path))
    methods = Methods(pool.evidence, Glued().fit(pool.evidence, 0.95))
    assert not Evaluation.of(methods, pool.test, pool.test_labels).alarms()
