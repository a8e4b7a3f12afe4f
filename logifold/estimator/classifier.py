"""`LogifoldClassifier`, and the conventions of scikit-learn that it keeps.

A member's parameters are ``name__parameter``. A search over ``estimators`` passes unfitted copies, each of
which stands for the fitted member of the same name and parameters: wrap any other in ``FrozenEstimator``. It
passes ``check_estimator``, but for the check that a weight equals repeated rows, since copies count once.
"""

import warnings
from collections.abc import Mapping
from copy import copy
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils import Tags, assert_all_finite, column_or_1d, get_tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from logifold.errors import LogifoldError, listing
from logifold.estimator.rows import TrainingRows
from logifold.members.member import check_name
from logifold.society.adding.estimator_traces import was_fitted_on
from logifold.society.adding.estimators import estimator_labels
from logifold.voting.evidence import Evidence, mark_groups
from logifold.voting.outputs import to_logits
from logifold.voting.row_checks import require_home_rows, warn_if_chance, warn_of_rows
from logifold.voting.rule import Rule, check_accuracy
from logifold.voting.rules import DEFAULT_RULE, make_rule
from logifold.voting.shift import Reference, withholds
from logifold.voting.targets import Atlas, check_classes, resolve_targets
from logifold.voting.vote import Vote


class LogifoldClassifier(ClassifierMixin, BaseEstimator):
    """Lets fitted estimators vote, whichever classes each of them knows.

    `fit` takes validation rows that no fitted estimator was trained on, and never changes one. Cloning keeps
    them fitted. An estimator that is not fitted is trained on those rows, and judged by cross-validation.

    Args:
        estimators: ``(name, estimator)`` pairs, or a dict. Each has ``predict_proba``.
        rule: ``glued``, ``refined``, or a `Rule` such as ``Glued(metric="macro_f1")``.
        accuracy: The accuracy wanted among the answers that `vote` accepts.
        targets: By name, for a fitted estimator whose ``classes_`` are not the labels' own: per output, a
            class or a list of classes.
        cv: How estimators that are not fitted are judged: a number of folds, a splitter, or a list of splits.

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
        cv: Any = None,
    ) -> None:
        self.estimators = estimators
        self.rule = rule
        self.accuracy = accuracy
        self.targets = targets
        self.cv = cv

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Learn how far to trust each estimator. ``X`` reaches them as it is.

        Args:
            sample_weight: How much each row counts, for the glued vote and for the estimators that are
                trained.
            groups: Per row, its patient, site or the like. A group stays in one fold, and the promise goes
                by group.
        """
        rule = make_rule(self.rule)
        accuracy = check_accuracy(self.accuracy)
        estimators = self._named()
        X, y = validate_data(self, X, y, skip_check_array=True)
        y = column_or_1d(y, warn=True)
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
        everything = TrainingRows.checked(X, y, sample_weight, groups)
        trained = frozenset(name for name, estimator in estimators.items() if was_fitted_on(estimator, X))
        fresh = [name for name, estimator in estimators.items() if not _is_fitted(estimator)]
        everything = everything.in_folds(self.cv) if fresh and self.cv is not None else everything
        rows = everything.distinct()
        rows = rows.in_folds(None) if fresh and self.cv is None else rows
        outputs = {}
        targets = {}
        for name, estimator in estimators.items():
            if name in fresh:
                estimators[name] = everything.train(estimator, name)
            declared = (self.targets or {}).get(name, estimator_labels(estimators[name], f"Chart {name!r}"))
            targets[name] = [list(target) if np.ndim(target) else [target] for target in declared]
            outputs[name] = (
                rows.out_of_fold(estimator, name, declared)
                if name in fresh
                else estimator.predict_proba(rows.X)
            )

        targets = _as_encoded(rows.y, targets, fresh)
        classes = _all_classes(rows.y, targets)
        # As text, since scikit-learn's classes may also be floats or truth values.
        text = {label: str(label) for label in classes.tolist()}
        names = check_classes(text.values())
        charts = {
            name: resolve_targets(names, [[text[label] for label in target] for target in declared], name)
            for name, declared in targets.items()
        }
        atlas = Atlas(names, charts)
        positions = torch.from_numpy(np.searchsorted(classes, rows.y))
        logits = _logits(atlas, outputs)
        for name, values in logits.items():
            require_home_rows(name, charts[name], positions, len(names))
            warn_if_chance(name, values, charts[name], positions, len(names))
        marks = mark_groups(torch.arange(len(positions)) if rows.groups is None else rows.groups)
        weights = None if rows.weights is None else torch.tensor(rows.weights / rows.weights.mean()).float()
        evidence = Evidence(atlas, logits, positions, marks, trained, rows.groups, bool(fresh), weights)
        _warn_of_trained(evidence)
        evidence = rule.usable(evidence)
        warn_of_rows(evidence)
        self.rule_ = rule.fit(evidence, accuracy)
        self._reference = Reference(rule, evidence) if withholds(rule) else None
        self.classes_ = classes
        self.estimators_ = estimators
        return self

    def vote(self, X: Any) -> Vote:
        """The answers, with their confidence and whether they are accepted. Positions are in `classes_`.

        With ``accuracy``, no row is accepted if the rows together show a shift that endangers it.
        """
        vote = self._vote(X)
        return vote if self._reference is None else self._reference.guard(vote)

    def _vote(self, X: Any) -> Vote:
        check_is_fitted(self, "rule_")
        outputs = {name: self.estimators_[name].predict_proba(X) for name in self.rule_.atlas.charts}
        validate_data(self, X, reset=False, skip_check_array=True)
        vote = self.rule_.vote(_logits(self.rule_.atlas, outputs))
        vote.classes = tuple(self.classes_.tolist())
        return vote

    def predict(self, X: Any) -> np.ndarray:
        """The class of each row, (rows,)."""
        prediction = self._vote(X).prediction
        return self.classes_[prediction.numpy()]

    def predict_proba(self, X: Any) -> np.ndarray:
        """(rows, classes) probabilities, in the order of `classes_`."""
        probabilities = self._vote(X).probabilities.double()
        return (probabilities / probabilities.sum(1, keepdim=True)).numpy()

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """With ``deep``, also each estimator under its name, and its parameters as ``name__parameter``."""
        params = super().get_params(deep=False)
        for name, estimator in self._addressable().items() if deep else ():
            inner = estimator.get_params() if hasattr(estimator, "get_params") else {}
            params |= {name: estimator} | {f"{name}__{key}": value for key, value in inner.items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """As in ``VotingClassifier``. A search's unfitted copy of a fitted estimator stands for it."""
        before = self._addressable()
        self.estimators = params.pop("estimators", self.estimators)
        if named := self._addressable():
            changed = {name: _kept(before.get(name), params.pop(name, each)) for name, each in named.items()}
            if any(changed[name] is not each for name, each in named.items()):
                pairs = self.estimators.items() if isinstance(self.estimators, Mapping) else self.estimators
                self.estimators = [(name, changed.get(name, each)) for name, each in pairs]
            if fixed := [
                key for key in params if "__" in key and _is_fitted(changed.get(key.split("__")[0]))
            ]:
                raise LogifoldError(
                    f"{listing(fixed)} belongs to a fitted estimator, which is never refitted."
                )
        return super().set_params(**params)

    def _addressable(self) -> dict[str, Any]:
        try:
            named = dict(self.estimators)
        except (TypeError, ValueError):
            return {}
        reserved = super().get_params(deep=False)
        return {name: each for name, each in named.items() if isinstance(name, str) and name not in reserved}

    def _named(self) -> dict[str, Any]:
        pairs = list(self.estimators.items()) if isinstance(self.estimators, Mapping) else self.estimators
        if not (isinstance(pairs, list | tuple) and pairs and all(map(_is_pair, pairs))):
            raise LogifoldError("`estimators` must be one or more (name, estimator) pairs, or a dict.")
        named = {check_name(name, "chart"): estimator for name, estimator in pairs}
        if len(named) < len(pairs):
            raise LogifoldError(f"The names {listing(name for name, _ in pairs)} repeat. Use each once.")
        if unknown := [name for name in self.targets or {} if not _is_fitted(named.get(name))]:
            raise LogifoldError(f"`targets` names {listing(unknown)}. Name only fitted estimators there.")
        return {
            name: estimator
            for name, estimator in named.items()
            if not isinstance(estimator, str) or estimator != "drop"
        }

    def __sklearn_clone__(self) -> Self:
        """Searches and cross-validation clone, which would otherwise throw the estimators' fits away."""
        params = {key: copy(value) for key, value in self.get_params(deep=False).items()}
        fresh = {
            name: clone(each, safe=False)
            for name, each in self._addressable().items()
            if not _is_fitted(each)
        }
        if fresh and isinstance(self.estimators, Mapping):
            params["estimators"] = {**self.estimators, **fresh}
        elif fresh:
            params["estimators"] = [(name, fresh.get(name, each)) for name, each in self.estimators]
        return type(self)(**params)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        try:
            inputs = [get_tags(estimator).input_tags for estimator in self._named().values()]
        except (AttributeError, LogifoldError):
            return tags
        tags.input_tags.sparse = all(each.sparse for each in inputs)
        tags.input_tags.allow_nan = all(each.allow_nan for each in inputs)
        return tags


def _warn_of_trained(evidence: Evidence) -> None:
    voting = evidence.sound().trained
    if left_out := evidence.trained - voting:
        warnings.warn(
            f"These rows were used to train {listing(sorted(left_out))}, so the vote leaves that out. Fit "
            "on other rows, or pass unfitted estimators.",
            stacklevel=3,
        )
    if voting:
        warnings.warn(
            f"These rows were used to train {listing(sorted(voting))}, and no other estimator knows all its "
            "classes. The vote will trust that too much, and promises no accuracy. Fit on other rows, or "
            "pass unfitted estimators.",
            stacklevel=3,
        )


def _is_pair(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and len(entry) == 2


def _is_fitted(estimator: Any) -> bool:
    # Some libraries set it to None, or to an empty array, before any fit.
    return (classes := getattr(estimator, "classes_", None)) is not None and len(classes) > 0


def _kept(old: Any, new: Any) -> Any:
    is_copy = type(new) is type(old) and _is_fitted(old) and not _is_fitted(new)
    return old if is_copy and hasattr(old, "get_params") and _settings(old) == _settings(new) else new


def _settings(estimator: Any) -> str:
    return repr(sorted(estimator.get_params().items(), key=lambda item: item[0]))


def _as_encoded(
    y: np.ndarray, targets: dict[str, list[list[Any]]], fresh: list[str]
) -> dict[str, list[list[Any]]]:
    """The fitted estimators' classes as positions, if the labels are. `cross_val_predict` encodes them so."""
    fitted = {name: each for name, each in targets.items() if name not in fresh}
    known = {label for each in fitted.values() for target in each for label in target}
    given = set(np.unique(y).tolist())
    if (
        y.dtype.kind not in "iu"
        or given != set(range(len(known)))
        or given == known
        or len(set(map(type, known))) > 1
    ):
        return targets
    # An estimator that is trained here may know integer classes that the fitted ones lack.
    if fresh and not isinstance(min(known), str):
        return targets
    place = {label: position for position, label in enumerate(sorted(known))}
    return targets | {
        name: [[place[label] for label in target] for target in each] for name, each in fitted.items()
    }


def _all_classes(y: np.ndarray, targets: Mapping[str, list[list[Any]]]) -> np.ndarray:
    classes = np.unique(y)
    for name, each in targets.items():
        labels = [label for target in each for label in target]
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
