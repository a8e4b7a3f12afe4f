"""Fits one DESlib method. Run in DESlib's own environment, which has neither torch nor logifold.

Usage: python deslib_worker.py METHOD INPUT.npz OUTPUT.npz
"""

import sys
import time
from typing import Self

import numpy as np
from deslib.des import KNORAU, METADES
from sklearn.base import BaseEstimator, ClassifierMixin


class SavedChart(ClassifierMixin, BaseEstimator):
    """A fitted classifier that reads its probabilities from its own columns of the features."""

    def __init__(self, columns: np.ndarray, classes: np.ndarray) -> None:
        self.columns, self.classes = columns, classes

    def fit(self) -> Self:
        self.classes_ = self.classes
        return self

    def predict_proba(self, features: np.ndarray) -> np.ndarray:
        return features[:, self.columns]

    def predict(self, features: np.ndarray) -> np.ndarray:
        return self.classes[self.predict_proba(features).argmax(1)]


def main(method: str, source: str, destination: str) -> None:
    """A pool has no inputs, so neighbours are found among the charts' probabilities, side by side."""
    data = np.load(source)
    val, test, labels = data["val"], data["test"], data["labels"]
    _, n_charts, n_classes = val.shape
    classes = np.unique(labels)
    charts = [SavedChart(chart * n_classes + classes, classes).fit() for chart in range(n_charts)]
    model = {"knora_u": KNORAU, "meta_des": METADES}[method](charts, voting="soft", random_state=0)
    start = time.process_time()
    model.fit(val.reshape(len(val), -1), labels)
    seconds = time.process_time() - start
    probabilities = np.zeros((len(test), n_classes))
    probabilities[:, classes] = model.predict_proba(test.reshape(len(test), -1))
    np.savez(destination, probabilities=probabilities / probabilities.sum(1, keepdims=True), seconds=seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
