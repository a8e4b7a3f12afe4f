"""The vote as a scikit-learn classifier."""

import warnings
from collections.abc import Mapping
from copy import copy
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.utils import Tags, _safe_indexing, assert_all_finite, column_or_1d, get_tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from logifold.errors import LogifoldError, listing
from logifold.society.admission.estimators import estimator_labels
from logifold.society.member import check_name
from logifold.society.rows.estimator_traces import input_keys, was_fitted_on
from logifold.voting.evidence import Evidence, mark_calibration
from logifold.voting.outputs import to_logits
from logifold.voting.promise.copies import FEWEST, first_alike, has_many_copies
from logifold.voting.promise.row_checks import require_home_rows, warn_if_chance, warn_of_copies, warn_of_rows
from logifold.voting.rule import Rule, check_accuracy
from logifold.voting.rules import DEFAULT_RULE, make_rule
from logifold.voting.targets import Atlas, check_classes, resolve_targets
from logifold.voting.vote import Vote

FOLDS = 5


class LogifoldClassifier(ClassifierMixin, BaseEstimator):
    """Lets fitted estimators vote, whichever classes each of them knows.

    `fit` takes validation rows that no fitted estimator was trained on, and never changes one. Cloning keeps
    them fitted. An estimator that is not fitted is trained on those rows, and judged by cross-validation.

    Args:
        estimators: ``(name, estimator)`` pairs, or a dict. Each has ``predict_proba``.
        rule: ``glued``, ``refined``, or a `Rule` of your own.
        accuracy: The accuracy wanted among the answers that `vote` accepts.
        targets: By name, for a fitted estimator whose ``classes_`` are not the labels' own: per output, a
            class or a list of classes.

    Attributes:
        classes_: Every class of the labels and of the estimators, sorted.
        estimators_: The fitted estimators by name.
        rule_: The fitted rule.
    """

    def __init__(
        self,
        estimators: Any,
        rule: str | Rule = DEFAULT_RULE,
        accuracy: float | None = None,
        targets: Mapping[str, Any] | None = None,
    ) -> None:
        self.estimators, self.rule, self.accuracy, self.targets = estimators, rule, accuracy, targets

    def fit(self, X: Any, y: Any) -> Self:
        """Learn how far to trust each estimator. ``X`` reaches them as it is."""
        rule, accuracy, estimators = make_rule(self.rule), check_accuracy(self.accuracy), self._named()
        X, y = validate_data(self, X, y, skip_check_array=True)
        y = column_or_1d(y, warn=True)
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
        trained = frozenset(name for name, estimator in estimators.items() if was_fitted_on(estimator, X))
        if trained:
            warnings.warn(
                f"These rows were used to train {listing(sorted(trained))}. The vote will trust that too "
                "much, and promises no accuracy. Fit on other rows, or pass unfitted estimators.",
                stacklevel=2,
            )
        outputs, targets, everything = {}, {}, (X, y)
        X, y = _without_copies(X, y)
        for name, estimator in estimators.items():
            if not _is_fitted(estimator):
                estimators[name] = clone(estimator).fit(*everything)
            labels = estimator_labels(estimators[name], f"Chart {name!r}")
            own = (self.targets or {}).get(name, labels)
            targets[name] = [list(target) if np.ndim(target) else [target] for target in own]
            outputs[name] = (
                estimator.predict_proba(X) if _is_fitted(estimator) else _held_out(estimator, X, y)
            )

        classes = _all_classes(y, targets)
        # As text, since scikit-learn's classes may also be floats or truth values.
        text = {label: str(label) for label in classes.tolist()}
        names = check_classes(text.values())
        charts = {
            name: resolve_targets(names, [[text[label] for label in target] for target in own], name)
            for name, own in targets.items()
        }
        atlas, positions = Atlas(names, charts), torch.from_numpy(np.searchsorted(classes, y))
        logits = _logits(atlas, outputs)
        for name, values in logits.items():
            if len(values) != len(y):
                raise LogifoldError(
                    f"There are {len(values):,} rows for {len(y):,} labels. Give one per row."
                )
            require_home_rows(name, charts[name], positions, len(names))
            warn_if_chance(name, values, charts[name], positions, len(names))
        evidence = Evidence(atlas, logits, positions, mark_calibration(len(y)), trained)
        warn_of_rows(evidence)
        self.rule_ = rule.fit(evidence, accuracy)
        self.classes_, self.estimators_ = classes, estimators
        return self

    def vote(self, X: Any) -> Vote:
        """The answers, with their confidence and whether they are accepted. Positions are in `classes_`."""
        check_is_fitted(self, "rule_")
        outputs = {name: estimator.predict_proba(X) for name, estimator in self.estimators_.items()}
        validate_data(self, X, reset=False, skip_check_array=True)
        vote = self.rule_.vote(_logits(self.rule_.atlas, outputs))
        vote.classes = tuple(self.classes_.tolist())
        return vote

    def predict(self, X: Any) -> np.ndarray:
        """The class of each row, (rows,)."""
        prediction = self.vote(X).prediction
        return self.classes_[prediction.numpy()]

    def predict_proba(self, X: Any) -> np.ndarray:
        """(rows, classes) probabilities, in the order of `classes_`."""
        return self.vote(X).probabilities.double().numpy()

    def _named(self) -> dict[str, Any]:
        pairs = list(self.estimators.items()) if isinstance(self.estimators, Mapping) else self.estimators
        if not (isinstance(pairs, list | tuple) and pairs and all(map(_is_pair, pairs))):
            raise LogifoldError("`estimators` must be one or more (name, estimator) pairs, or a dict.")
        named = {check_name(name, "chart"): estimator for name, estimator in pairs}
        if len(named) < len(pairs):
            raise LogifoldError(f"The names {listing(name for name, _ in pairs)} repeat. Use each once.")
        if unknown := [name for name in self.targets or {} if not _is_fitted(named.get(name))]:
            raise LogifoldError(f"`targets` names {listing(unknown)}. Name only fitted estimators there.")
        return named

    def __sklearn_clone__(self) -> Self:
        """Searches and cross-validation clone, which would otherwise throw the estimators' fits away."""
        return type(self)(**{key: copy(value) for key, value in self.get_params(deep=False).items()})

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        try:
            inputs = [get_tags(estimator).input_tags for estimator in self._named().values()]
        except (AttributeError, LogifoldError):
            return tags
        tags.input_tags.sparse = all(each.sparse for each in inputs)
        tags.input_tags.allow_nan = all(each.allow_nan for each in inputs)
        return tags


def _is_pair(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and len(entry) == 2


def _is_fitted(estimator: Any) -> bool:
    return hasattr(estimator, "classes_")


def _without_copies(X: Any, y: np.ndarray) -> tuple[Any, np.ndarray]:
    """One row of each set of copies, which would otherwise lie on both sides of a fold."""
    keys = input_keys(X)
    if len(keys) != len(y) or not has_many_copies(alike := first_alike(keys)):
        return X, y
    first = first_alike(keys, torch.from_numpy(np.unique(y, return_inverse=True)[1]))
    kept, n_repeated = first.unique().numpy(), int((alike.bincount() > 1).sum())
    # Coarse inputs recur by chance, and then they do so under other labels too.
    if len(kept) < FEWEST or len(kept) - len(alike.unique()) > 0.05 * n_repeated:
        return X, y
    warn_of_copies(len(kept), len(y))
    return _safe_indexing(X.tocsr() if hasattr(X, "tocsr") else X, kept), y[kept]


def _held_out(estimator: Any, X: Any, y: np.ndarray) -> np.ndarray:
    """Each row's probabilities from a copy that was not trained on it, (rows, classes)."""
    folds = min(FOLDS, np.unique(y, return_counts=True)[1].max())
    if folds < 2:
        raise LogifoldError("No class has more than 1 sample. Give more rows, or fit the estimators first.")
    return cross_val_predict(estimator, X, y, cv=StratifiedKFold(folds), method="predict_proba")


def _all_classes(y: np.ndarray, targets: Mapping[str, list[list[Any]]]) -> np.ndarray:
    classes = np.unique(y)
    for name, own in targets.items():
        labels = [label for target in own for label in target]
        if any(isinstance(label, str) != isinstance(classes[0], str) for label in labels):
            raise LogifoldError(
                f"Chart {name!r} has the classes {listing(labels)}, but the labels are like "
                f"{listing(classes.tolist(), 3)}. Say with `targets` what its outputs stand for."
            )
        classes = np.union1d(classes, labels) if set(labels) - set(classes.tolist()) else classes
    return classes


def _logits(atlas: Atlas, outputs: Mapping[str, Any]) -> dict[str, Tensor]:
    return {
        name: to_logits(values, "probs", len(atlas.charts[name]), f"Chart {name!r}")
        for name, values in outputs.items()
    }
