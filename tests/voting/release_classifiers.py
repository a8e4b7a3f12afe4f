"""The classifiers in ``fixtures/release-f288123/classifiers.pkl``. Only that release may write the file."""

import numpy as np

from logifold import LogifoldClassifier


class Nearest:
    """An estimator whose pickle needs nothing of scikit-learn."""

    def __init__(self, classes, sharpness):
        self.classes_, self.sharpness = np.array(classes), sharpness

    def predict_proba(self, X):
        scores = np.exp(self.sharpness * X[:, self.classes_])
        return scores / scores.sum(1, keepdims=True)


def rows(n_rows, seed):
    generator = np.random.default_rng(seed)
    labels = generator.integers(4, size=n_rows)
    return 2.5 * np.eye(4)[labels] + generator.normal(size=(n_rows, 4)), labels


def answers(classifier):
    vote = classifier.vote(rows(40, seed=1)[0])
    return {key: value.tolist() for key, value in vars(vote).items() if hasattr(value, "tolist")}


def fitted_with_answers():
    estimators = {"all": Nearest(range(4), 1.0), "pair": Nearest([0, 1], 2.0), "coarse": Nearest([0, 2], 1.0)}
    classifiers = {
        (rule, accuracy): LogifoldClassifier(estimators, rule, accuracy, {"coarse": [[0, 1], [2, 3]]})
        for rule in ("glued", "refined", "order")
        for accuracy in (None, 0.95)
    }
    return {key: (each.fit(*rows(2000, seed=0)), answers(each)) for key, each in classifiers.items()}
