"""Dealing rows into folds, with every group and every set of copies in one fold."""

import warnings
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logifold.errors import LogifoldError, listing
from logifold.limits import MAX_FOLDS


def numbered(values: Any, n_rows: int, what: str) -> Tensor:
    """A column of names or numbers as (rows,) numbers from 0, in the order of the sorted values.

    >>> numbered(["b", "a", "b"], 3, "groups")
    tensor([1, 0, 1])
    """
    import pandas as pd

    column = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(column, str) or np.shape(column) != (n_rows,):
        raise LogifoldError(f"`{what}` must give one value for each of the {n_rows:,} rows.")
    numbers = torch.tensor(pd.factorize(pd.Series(column), sort=True)[0])
    if (numbers < 0).any():
        raise LogifoldError(f"`{what}` has no value at row {int(numbers.argmin())}. Give each row one.")
    return numbers


def deal(labels: Tensor, k: Any, groups: Tensor | None, seed: int, split: Any = None) -> Tensor:
    """Each row's fold, (rows,). ``split`` is a column of folds or a splitter, in place of ``k``."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    if split is None:
        units = len(labels) if groups is None else len(groups.unique())
        if not isinstance(k, Integral) or not 2 <= int(k) <= min(MAX_FOLDS, units):
            kind = "rows" if groups is None else "groups"
            raise LogifoldError(
                f"`k` must be from 2 to {MAX_FOLDS}, and at most the {units:,} {kind}, not {k!r}."
            )
        split = (StratifiedKFold if groups is None else StratifiedGroupKFold)(
            k, shuffle=True, random_state=seed
        )
    folds = from_splitter(split, labels, groups) if hasattr(split, "get_n_splits") else split
    folds = numbered(folds, len(labels), "split")
    if not 2 <= int(folds.max()) + 1 <= MAX_FOLDS:
        raise LogifoldError(
            f"`split` gives {int(folds.max()) + 1:,} folds. There must be from 2 to {MAX_FOLDS}."
        )
    require_whole_groups(folds, groups)
    return folds


def from_splitter(splitter: Any, labels: Tensor, groups: Tensor | None, most: int = MAX_FOLDS) -> Tensor:
    """The (rows,) folds of a splitter that holds each row out once, and trains on all the others."""
    folds, held, n_rows = torch.zeros_like(labels), torch.zeros_like(labels), len(labels)
    try:
        # A class with fewer rows than there are folds is named later, with the other scarce classes.
        with warnings.catch_warnings(action="ignore"):
            splits = splitter.split(
                np.zeros((n_rows, 1)), labels.numpy(), None if groups is None else groups.numpy()
            )
            for number, (train, val) in zip(range(most), splits, strict=False):
                folds[val], held[val] = number, held[val] + 1 + (len(train) + len(val) != n_rows)
    except ValueError as error:
        raise LogifoldError(f"The rows cannot be split into folds: {error}") from error
    if (held != 1).any():
        raise LogifoldError(
            f"{type(splitter).__name__} must hold each row out exactly once, in at most {most:,} folds, and "
            "train on all the other rows. Use one such as StratifiedKFold or GroupKFold."
        )
    return folds


def divided_rows(folds: Tensor, groups: Tensor | None) -> Tensor:
    """The positions of rows that lie in another of the (rows,) folds than some others of their group."""
    if groups is None:
        return folds.new_empty(0)
    one = torch.zeros(int(groups.max()) + 1, dtype=folds.dtype).scatter_(0, groups, folds)[groups]
    return (one != folds).nonzero()[:, 0]


def require_whole_groups(folds: Tensor, groups: Tensor | None) -> None:
    """Refuse (rows,) folds that divide a group."""
    if len(rows := divided_rows(folds, groups)):
        raise LogifoldError(
            f"The rows {listing(rows.tolist(), 3)} are in another fold than others of their group, so a "
            f"model would be judged on a group that it trained on. Split by group."
        )
