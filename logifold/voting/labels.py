"""Ground truth as users' data gives it, turned into class positions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logifold.errors import LogifoldError, listing
from logifold.voting.targets import ClassName


class LabelReader:
    """Reads labels by name.

    Integer labels are names where the classes are integers, and positions otherwise. Where the data set
    lists its ``own`` classes, they are positions in that list.

    >>> LabelReader(["cat", "dog"], own=["dog", "cat"])([0, 0, 1])
    tensor([1, 1, 0])
    >>> LabelReader([7, 3])([3, 7])
    tensor([1, 0])
    """

    def __init__(self, classes: Sequence[ClassName], own: Sequence[Any] | None = None) -> None:
        self.classes = classes
        self.place = {str(name): position for position, name in enumerate(classes)}
        self.own = [str(name) for name in own] if own is not None else None
        shared = {i: self.place[name] for i, name in enumerate(self.own or []) if name in self.place}
        by_name = bool(shared) and len(shared) == min(len(self.own or []), len(classes))
        if by_name or any(label != position for label, position in shared.items()):
            meaning = shared
        elif isinstance(classes[0], int):
            meaning, self.own = {int(name): position for position, name in enumerate(classes)}, None
        else:
            meaning, self.own = {position: position for position in range(len(classes))}, None
        self.integers, self.positions = torch.tensor(sorted(meaning.items())).T.contiguous()

    def order(self) -> list[ClassName]:
        """The classes as the data set orders them, if it lists only known ones; else as the society does."""
        if self.own is None or not all(name in self.place for name in self.own):
            return list(self.classes)
        return [self.classes[self.place[name]] for name in self.own]

    def __call__(self, labels: Any) -> Tensor:
        """Labels given as names, integers, one column or one-hot rows, as (rows,) positions."""
        if not isinstance(labels, Tensor):
            array = np.asarray(labels)
            array = np.asarray(array.tolist()) if array.dtype == object else array
            if array.dtype.kind in "USO":
                return self._named(array.astype(str).reshape(-1).tolist())
            labels = torch.tensor(array.tolist())
        if labels.ndim == 2 and labels.shape[1] > 1:
            labels = self._one_hot(labels)
        elif labels.ndim == 2:
            labels = labels[:, 0]
        if labels.ndim != 1:
            raise LogifoldError(f"Labels must give one class per row, but are shaped {tuple(labels.shape)}.")
        found = self._find(labels)
        if (unknown := self.integers[found] != labels).any():
            values = labels[unknown].unique().tolist()
            own = dict(enumerate(self.own or []))
            self._refuse([own.get(value, value) for value in values])
        return self.positions[found]

    def unchecked(self, labels: Tensor) -> Tensor:
        """The positions of (rows,) integer labels, without the check for which a GPU would be waited for."""
        found = self._find(labels)
        return self.positions[found]

    def _find(self, labels: Tensor) -> Tensor:
        if self.integers.device != labels.device:
            self.integers, self.positions = self.integers.to(labels.device), self.positions.to(labels.device)
        found = torch.searchsorted(self.integers, labels.long().contiguous())
        return found.clamp_(max=len(self.integers) - 1)

    def _one_hot(self, rows: Tensor) -> Tensor:
        width = len(self.own or self.classes)
        if rows.shape[1] != width or not (((rows == 1).sum(1) == 1) & ((rows != 0).sum(1) == 1)).all():
            raise LogifoldError(
                f"Labels shaped {tuple(rows.shape)} must be one-hot rows over {width} classes. "
                "Give one class per row."
            )
        column = rows.long().argmax(1)
        return column if self.own else self.integers[self.positions.argsort()].to(rows.device)[column]

    def _named(self, names: list[str]) -> Tensor:
        if unknown := sorted(set(names) - set(self.place)):
            self._refuse(unknown)
        return torch.tensor([self.place[name] for name in names], dtype=torch.long)

    def _refuse(self, labels: list[Any]) -> None:
        raise LogifoldError(
            f"The label {listing(labels)} stands for none of the classes {listing(self.classes)}. Labels are "
            "class names or, where the names are not integers, positions counted from 0."
        )
