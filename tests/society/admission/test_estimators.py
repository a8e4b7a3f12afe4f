"""Estimators as members, and the vote as an estimator."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import check_estimator

from logifold import LogifoldClassifier, LogifoldError, Society
from tests.helpers import CLASSES, blobs, loader
from tests.society.admission.helpers import stored


def table(rows, seed):
    inputs, labels = blobs(rows, seed).tensors
    return inputs.numpy(), np.array(CLASSES)[labels]


(X, Y), VAL, TEST = table(300, 0), table(240, 1), table(300, 2)


def knowing(*classes, inputs=X):
    return LogisticRegression().fit(inputs[np.isin(Y, classes)], Y[np.isin(Y, classes)])


def pairs(inputs=X):
    return [(left, knowing(*set(CLASSES) - {left}, inputs=inputs)) for left in CLASSES]


def test_estimators_join_as_outputs_and_vote_as_the_classifier_does(society):
    for name, estimator in pairs():
        member = society.add(name, estimator, val=VAL if name == "cat" else loader(240, 1))
        assert (member.targets, member.kind, member.weights) == (
            [[c] for c in estimator.classes_],
            "probs",
            None,
        )
    vote = society.vote({name: estimator.predict_proba(TEST[0]) for name, estimator in pairs()})
    classifier = LogifoldClassifier(pairs()).fit(*VAL)
    assert classifier.predict(TEST[0]).tolist() == vote.names
    assert classifier.score(*TEST) > 0.8 > max(estimator.score(*TEST) for _, estimator in pairs())


def test_an_estimators_classes_may_be_positions_or_be_mapped(society):
    by_position = GaussianNB().fit(X[Y != "dog"], np.searchsorted(CLASSES, Y[Y != "dog"]))
    assert society.add("positions", by_position, val=VAL).targets == [["cat"], ["fox"]]
    foreign = GaussianNB().fit(X, np.char.upper(Y))
    with pytest.raises(LogifoldError, match=r"Chart 'x'.*'CAT'.*`targets`"):
        society.add("x", foreign, val=VAL)
    society.add("x", foreign, {("dog", "fox"): ["DOG", "FOX"], "cat": "CAT"}, val=VAL)
    assert np.allclose(stored(society, "x").softmax(1)[:, 1], foreign.predict_proba(VAL[0])[:, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [
        (LogisticRegression(), {}, "Fit it first"),
        (LinearSVC(), {}, "no predict_proba"),
        (knowing(*CLASSES), {"val": VAL[1]}, r"the pair \(inputs, labels\)"),
        (knowing(*CLASSES), {"val": (VAL[0], VAL[1][:9])}, "240 rows of outputs for 9 labels"),
        (knowing(*CLASSES), {"kind": "logits"}, "Leave `kind` out"),
        (knowing(*CLASSES), {"targets": ["cat", "dog"]}, "one target per output"),
    ],
)
def test_an_unusable_estimator_is_refused(society, estimator, options, message):
    with pytest.raises(LogifoldError, match=f"'x'.*{message}"):
        society.add("x", estimator, **{"val": VAL, **options})


def test_a_data_frame_is_read_by_its_header(society):
    probabilities = knowing(*CLASSES).predict_proba(VAL[0])
    frame = pd.DataFrame(probabilities, columns=CLASSES)[["fox", "cat", "dog"]]
    assert society.add("own", frame, kind="probs", val=VAL[1]).targets == [["fox"], ["cat"], ["dog"]]
    society.add("declared", frame, CLASSES, kind="probs", val=VAL[1])
    assert np.allclose(stored(society, "declared").exp(), probabilities)
    by_name = society.vote({"own": frame[CLASSES], "declared": frame})
    by_position = society.vote({"own": frame.to_numpy(), "declared": probabilities})
    assert torch.equal(by_name.probabilities, by_position.probabilities)


def test_a_column_named_fit_does_not_make_an_estimator():
    frame = pd.DataFrame(np.eye(2), columns=["unfit", "fit"])
    member = Society("s", ["fit", "unfit"]).add("a", frame, kind="probs", val=["unfit", "fit"])
    assert member.targets == [["unfit"], ["fit"]]


@pytest.mark.filterwarnings("ignore")
def test_it_passes_scikit_learns_checks():
    # Copies of a row count once here, so a weight of two cannot equal a repeat.
    known = {"check_sample_weight_equivalence_on_dense_data": "weights are not repeats"}
    results = check_estimator(
        LogifoldClassifier([("bayes", GaussianNB())]), on_fail=None, expected_failed_checks=known
    )
    assert len(results) > 40
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}


def test_a_search_over_a_pipeline_keeps_the_estimators_fitted_and_unchanged():
    estimators = pairs(StandardScaler().fit_transform(X))
    before = estimators[0][1].coef_.copy()
    pipeline = make_pipeline(StandardScaler(), LogifoldClassifier(estimators))
    search = GridSearchCV(pipeline, {"logifoldclassifier__accuracy": [None, 0.7]}, cv=2, error_score="raise")
    assert search.fit(*VAL).score(*TEST) > 0.8
    assert np.array_equal(search.best_estimator_[-1].estimators_["cat"].coef_, before)


def test_an_unfitted_estimator_is_judged_on_rows_that_it_did_not_see():
    from sklearn.tree import DecisionTreeClassifier

    classifier = LogifoldClassifier({"memorizer": DecisionTreeClassifier(random_state=0)}).fit(*VAL)
    assert abs(classifier.predict_proba(TEST[0]).max(1).mean() - classifier.score(*TEST)) < 0.1


def test_coarse_estimators_and_a_wanted_accuracy():
    estimators = {"is_cat": LogisticRegression().fit(X, Y == "cat"), "canine": knowing("dog", "fox")}
    classifier = LogifoldClassifier(estimators, accuracy=0.9, targets={"is_cat": [["dog", "fox"], "cat"]})
    vote = classifier.fit(*table(1500, 1)).vote(TEST[0])
    right = torch.tensor(np.array(vote.names) == TEST[1])
    assert 0.3 < vote.accepted.float().mean() < 1
    assert right[vote.accepted].float().mean() > 0.9


def test_inputs_reach_the_estimators_as_they_are(society):
    texts, labels = ["it purrs", "it barks", "it sneaks"] * 8, CLASSES * 8
    reader = make_pipeline(CountVectorizer(), LogisticRegression()).fit(texts, labels)
    assert LogifoldClassifier({"text": reader}).fit(texts, labels).predict(["barks"]).tolist() == ["dog"]
    society.add("text", reader, val=(texts, labels))
    assert stored(society, "text").argmax(1).tolist() == [0, 1, 2] * 8


@pytest.mark.parametrize(
    ("estimators", "targets", "message"),
    [
        ([], None, "one or more"),
        ([GaussianNB()], None, "pairs"),
        ([("a", GaussianNB())] * 2, None, "repeat"),
        ({"a": knowing("cat", "dog")}, None, "No chart knows the class 'fox'"),
        ({"a": GaussianNB().fit(X, Y == "cat")}, None, "Say with `targets`"),
        ({"a": knowing(*CLASSES)}, {"b": CLASSES}, "`targets` names 'b'"),
        ({"a": LinearSVC()}, None, "no predict_proba"),
    ],
)
def test_the_classifier_refuses(estimators, targets, message):
    with pytest.raises(LogifoldError, match=message):
        LogifoldClassifier(estimators, targets=targets).fit(*VAL)
