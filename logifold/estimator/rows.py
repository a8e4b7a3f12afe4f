"""The rows that `LogifoldClassifier` is fitted on, and estimators' answers to them out of fold."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold, check_cv
from sklearn.utils import _safe_indexing, check_array, indexable
from sklearn.utils.validation import has_fit_parameter
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.society.adding.estimator_traces import input_keys
from logifold.society.splitting import from_splitter, numbered, require_whole_groups
from logifold.voting.copies import FEWEST, first_alike, has_many_copies
from logifold.voting.row_checks import warn_of_copies

FOLDS = 5


@dataclass(frozen=True)
class TrainingRows:
    """The inputs ``X`` as they were given. The others are (rows,)."""

    X: Any
    y: np.ndarray
    weights: np.ndarray | None
    groups: Tensor | None
    folds: Tensor | None = None

    @classmethod
    def checked(cls, X: Any, y: np.ndarray, weights: Any, groups: Any) -> "TrainingRows":
        """The arguments of ``fit``."""
        (X,) = indexable(X)
        n_rows = X.shape[0] if hasattr(X, "shape") else len(X)
        if n_rows != len(y):
            raise LogifoldError(f"There are {n_rows:,} rows for {len(y):,} labels. Give one per row.")
        if not n_rows:
            raise LogifoldError("There are no rows to fit on. Give at least one of each class.")
        if weights is not None:
            weights = check_array(weights, ensure_2d=False, dtype=float, input_name="sample_weight")
            if weights.shape != y.shape or weights.min() < 0 or not weights.any():
                raise LogifoldError(
                    f"`sample_weight` must give each of the {len(y):,} rows a weight of 0 or more, and must "
                    "contain at least one non-zero number."
                )
        return cls(X, y, weights, None if groups is None else numbered(groups, len(y), "groups"))

    def take(self, rows: np.ndarray) -> "TrainingRows":
        """Those at some positions."""
        others = (
            None if column is None else column[rows] for column in (self.weights, self.groups, self.folds)
        )
        return TrainingRows(_safe_indexing(self.X, rows), self.y[rows], *others)  # type: ignore[arg-type]

    def distinct(self) -> "TrainingRows":
        """Those that count, and one of each set of copies, which might lie on both sides of a fold."""
        if self.weights is not None and not self.weights.all():
            return self.take(self.weights.nonzero()[0]).distinct()
        keys = input_keys(self.X)
        if len(keys) != len(self.y):
            return self
        alike = first_alike(keys)
        if not has_many_copies(alike):
            return self
        first = first_alike(keys, self._positions())
        kept = first.unique().numpy()
        n_repeated = int((alike.bincount() > 1).sum())
        # Coarse inputs recur by chance, and then they do so under other labels too.
        if len(kept) < FEWEST or len(kept) - len(alike.unique()) > 0.05 * n_repeated:
            return self
        warn_of_copies(len(kept), len(self.y))
        return self.take(kept)

    def in_folds(self, cv: Any) -> "TrainingRows":
        """With each row's fold."""
        labels = self._positions()
        if cv is None:
            most = labels.bincount().max() if self.groups is None else len(self.groups.unique())
            cv = min(FOLDS, int(most))
            if cv < 2:
                cause = "No class has more than 1 sample" if self.groups is None else "There is only 1 group"
                raise LogifoldError(
                    f"{cause}, so there can be no folds. Give more rows, or fit the estimators first."
                )
        if isinstance(cv, Integral):
            cv = (StratifiedKFold if self.groups is None else StratifiedGroupKFold)(cv)
        folds = from_splitter(check_cv(cv), labels, self.groups, most=len(labels))
        require_whole_groups(folds, self.groups)
        return replace(self, folds=folds)

    def _positions(self) -> Tensor:
        return torch.from_numpy(np.unique(self.y, return_inverse=True)[1])

    def train(self, estimator: Any, name: str) -> Any:
        """A copy of an estimator, trained on these rows."""
        if self.weights is None:
            return clone(estimator).fit(self.X, self.y)
        # A pipeline hands each of its steps the parameters that bear that step's name.
        step, last = estimator.steps[-1] if hasattr(estimator, "steps") else (None, estimator)
        key = "sample_weight" if step is None else f"{step}__sample_weight"
        if not has_fit_parameter(last, "sample_weight"):
            raise LogifoldError(f"Chart {name!r} takes no `sample_weight`. Leave that out, or fit it first.")
        return clone(estimator).fit(self.X, self.y, **{key: self.weights})

    def out_of_fold(self, estimator: Any, name: str, classes: Any) -> np.ndarray:
        """Each row's probabilities from a copy that was not trained on it, (rows, classes).

        `cross_val_predict` would train on encoded labels, which a `class_weight` by name does not fit.
        """
        assert self.folds is not None
        place = {label: column for column, label in enumerate(np.asarray(classes).tolist())}
        probabilities = np.zeros((len(self.y), len(place)))
        for fold in self.folds.unique():
            train, held = (mask.nonzero()[:, 0].numpy() for mask in (self.folds != fold, self.folds == fold))
            model = self.take(train).train(estimator, name)
            columns = [place[label] for label in np.asarray(model.classes_).tolist()]
            probabilities[np.ix_(held, columns)] = model.predict_proba(_safe_indexing(self.X, held))
        return probabilities
