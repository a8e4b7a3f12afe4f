import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from logifold import Glued, LogifoldClassifier, LogifoldError

X, POSITIONS = make_classification(900, 8, n_informative=6, n_classes=3, random_state=0)
NAMES = np.array(["ant", "bee", "cow"])[POSITIONS]


@pytest.mark.parametrize("y", [NAMES, POSITIONS + 1, 10 * POSITIONS])
def test_cross_val_predict_with_fitted_members(y):
    vote = LogifoldClassifier([("m", LogisticRegression().fit(X[:450], y[:450]))])
    probabilities = cross_val_predict(vote, X[450:], y[450:], cv=2, method="predict_proba")
    assert (np.unique(y)[probabilities.argmax(1)] == cross_val_predict(vote, X[450:], y[450:], cv=2)).all()
    assert abs(probabilities.sum(1) - 1).max() < 1e-12


def test_nested_parameters_reach_a_clone_and_never_a_fitted_member():
    fresh, fitted = (
        LogisticRegression(class_weight={"ant": 1, "bee": 2, "cow": 1}),
        LogisticRegression().fit(X[:99], NAMES[:99]),
    )
    vote = LogifoldClassifier({"fresh": fresh, "fitted": fitted}, Glued(metric="macro_f1"))
    search = GridSearchCV(vote, {"fresh__C": [1e-6, 0.5]}, cv=2, error_score="raise").fit(X[99:], NAMES[99:])
    assert (
        search.best_estimator_.estimators_["fresh"].C == 0.5 and fresh.C == vote.get_params()["fresh__C"] == 1
    )
    assert search.best_estimator_.estimators_["fitted"] is fitted
    assert list(clone(vote).set_params(fresh="drop").fit(X[99:], NAMES[99:]).estimators_) == ["fitted"]
    with pytest.raises(LogifoldError, match="never refitted"):
        vote.set_params(fitted__C=3)


def test_a_search_over_members_refits_none():
    first, second, other = (LogisticRegression().fit(X[n : n + 99], NAMES[n : n + 99]) for n in (0, 99, 198))
    grid = {"estimators": [[("a", first), ("b", second)], [("b", second), ("c", FrozenEstimator(other))]]}
    for candidate in grid["estimators"]:
        search = GridSearchCV(LogifoldClassifier(grid["estimators"][0]), {"estimators": [candidate]}, cv=2)
        kept = search.fit(X[300:], NAMES[300:]).best_estimator_.estimators_
        assert all(np.array_equal(kept[name].coef_, own.coef_) for name, own in candidate)


def test_sample_weight_reaches_the_vote_and_the_members():
    fitted, weights = LogisticRegression().fit(X[:300], NAMES[:300]), np.where(NAMES == "bee", 9.0, 1.0)
    for member in (fitted, make_pipeline(StandardScaler(), LogisticRegression())):
        vote = LogifoldClassifier([("m", member)])
        plain, even, heavy = (
            clone(vote).fit(X[300:], NAMES[300:], own).predict(X)
            for own in (None, np.full(600, 1.0), weights[300:])
        )
        assert (plain == even).all() and (heavy == "bee").mean() > (plain == "bee").mean() + 0.15
    with pytest.raises(LogifoldError, match="takes no `sample_weight`"):
        LogifoldClassifier([("m", KNeighborsClassifier())]).fit(X, NAMES, weights)


@pytest.mark.filterwarnings("ignore")
def test_groups_keep_near_copies_in_one_fold():
    draw, groups = np.random.default_rng(0), np.tile(np.arange(150), 6)
    inputs, labels = X[groups] + 0.01 * draw.normal(size=X.shape), draw.integers(2, size=150)[groups]
    vote = LogifoldClassifier([("m", KNeighborsClassifier(3))], accuracy=0.9)
    assert clone(vote).fit(inputs, labels).vote(X[150:]).accepted.any()
    assert not clone(vote).fit(inputs, labels, groups=groups).vote(X[150:]).accepted.any()
    with pytest.raises(LogifoldError, match="another fold than others of their group"):
        vote.set_params(cv=KFold(3)).fit(inputs, labels, groups=groups)


@pytest.mark.parametrize("unfitted", [None, np.array([])])
def test_a_member_that_lists_no_classes_yet_is_trained(unfitted):
    class Lazy(LogisticRegression):
        classes_ = unfitted

    assert LogifoldClassifier([("m", Lazy())], cv=3).fit(X, NAMES).score(X, NAMES) > 0.6
