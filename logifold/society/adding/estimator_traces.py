"""The traces that its training rows leave in a fitted scikit-learn estimator."""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logifold.society.sampling import content_key
from logifold.voting.copies import TOLERATED, shared_rows


def input_keys(inputs: Any) -> Tensor:
    """A (rows,) hash of a table, a sparse matrix or a list of inputs."""
    if hasattr(inputs, "tolil"):
        table = inputs.tolil()
        inputs = [str(row) for row in zip(table.rows, table.data, strict=True)]
    rows = inputs if isinstance(inputs, list | tuple) else np.asarray(inputs)
    return torch.tensor([content_key(row)[0] for row in rows], dtype=torch.long)


def was_fitted_on(estimator: Any, inputs: Any) -> bool:
    """Whether it shows: in the rows that it keeps, or in the leaves of a tree."""
    # An estimator that only resembles these has no traces to read, which is no fault of its own.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        if hasattr(estimator, "best_estimator_"):
            return was_fitted_on(estimator.best_estimator_, inputs)
        if hasattr(estimator, "steps"):
            last = estimator[:-1].transform(inputs) if len(estimator) > 1 else inputs
            # A scaler that saw the rows has learnt no label, so only the last step counts.
            return was_fitted_on(estimator[-1], last)
        for kept in ("_fit_X", "support_vectors_"):
            if hasattr(estimator, kept):
                own = getattr(estimator, kept)
                keys = input_keys(inputs if hasattr(inputs, "tolil") else np.asarray(inputs, own.dtype))
                return shared_rows(keys, input_keys(own)) > TOLERATED * min(len(keys), own.shape[0])
        first = getattr(estimator, "estimators_", [estimator])[0]
        tree = first[0] if isinstance(first, np.ndarray) else first
        leaves = tree.tree_.children_left < 0
        own = tree.tree_.n_node_samples[leaves]
        n_rows = tree.tree_.weighted_n_node_samples[0]
        sizes = np.bincount(tree.apply(inputs), minlength=len(leaves))[leaves]
        # A forest's tree drew only some of the rows, and fresh rows would leave some of its leaves short.
        filled = len(own) >= 30 and sizes.sum() <= 1.5 * n_rows and (sizes >= own).all()
        return bool(filled or (len(own) >= 6 and (sizes == own).all()))
    return False
