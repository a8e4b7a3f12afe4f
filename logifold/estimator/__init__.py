"""The vote as a scikit-learn classifier."""

from logifold.estimator.classifier import LogifoldClassifier

__all__ = ["LogifoldClassifier"]
