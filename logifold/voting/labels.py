"""Ground truth as users' data gives it, turned into class positions."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from logifold.errors import LogifoldError, listing
from logifold.voting.targets import ClassName

#: The position of a label whose class has been retired.
RETIRED = -1

Array = TypeVar("Array", Tensor, np.ndarray)


@dataclass(frozen=True)
class ClassHistory:
    """What labels meant before the classes were changed, so that an unchanged loader keeps its meaning.

    Attributes:
        former: Pairs of a name that is gone and the class that it became, or ``None`` if it was retired.
        numbering: The name that each integer label stands for, if they were positions.
        before_split: The same as it was before a class was split, after which labels count anew.
    """

    former: list[list[Any]] = field(default_factory=list)
    numbering: list[ClassName] = field(default_factory=list)
    before_split: list[ClassName] = field(default_factory=list)

    def listed(self, classes: Sequence[ClassName]) -> list[ClassName]:
        """The `numbering`, and then the classes that have come since. Without one, every known name."""
        former = () if self.numbering or self.before_split else (name for name, _ in self.former)
        return list(dict.fromkeys([*self.numbering, *classes, *former]))

    def after(self, heirs: Mapping[ClassName, list[ClassName]]) -> "ClassHistory":
        """The history once each class has become its ``heirs``.

        >>> ClassHistory().after({"ant": [], "bee": ["bug"], "fly": ["bug"]}).numbering
        ['ant', 'bug', 'fly']
        """
        classes = {heir for successors in heirs.values() for heir in successors}
        fates = {name: heirs.get(later, []) for name, later in self.former} | dict(heirs)
        former = {name: next(iter(fate), None) for name, fate in fates.items() if len(fate) < 2}
        were_positions = self.numbering or (isinstance(next(iter(heirs)), str) and not self._had_integers)
        numbering: dict[ClassName, None] = {}
        for name in dict.fromkeys([*self.numbering, *heirs]) if were_positions else ():
            heir = next(iter(fates.get(name, [])), None)
            if heir is None or heir in numbering:
                name = f"{name} (former)" if name in classes else name
                former[name] = heir
                heir = name
            numbering[heir] = None
        pairs = [[name, heir] for name, heir in former.items() if name not in classes]
        if any(len(successors) > 1 for successors in heirs.values()):
            return ClassHistory(pairs, [], list(numbering))
        return ClassHistory(pairs, list(numbering))

    @property
    def _had_integers(self) -> bool:
        return any(isinstance(name, int) for name, _ in self.former)


def as_column(labels: Any) -> list[Any]:
    """A batch of labels as plain values, which can be joined with those of other batches."""
    return labels.tolist() if isinstance(labels, Tensor) else np.atleast_1d(np.asarray(labels)).tolist()


def is_one_hot(rows: Array) -> Array:
    """The (rows,) mask of the (rows, classes) rows that hold a single 1 among zeros."""
    return ((rows == 1).sum(1) == 1) & ((rows != 0).sum(1) == 1)


class LabelReader:
    """Reads labels by name.

    Integer labels are names where the classes are integers, and positions otherwise. Where the data set has
    ``listed`` its classes, they are positions in that list.

    >>> LabelReader(["cat", "dog"], listed=["dog", "cat"])([0, 0, 1])
    tensor([1, 1, 0])
    >>> LabelReader([7, 3])([3, 7])
    tensor([1, 0])
    """

    def __init__(
        self,
        classes: Sequence[ClassName],
        listed: Sequence[Any] | None = None,
        history: ClassHistory | None = None,
    ) -> None:
        history = history or ClassHistory()
        current = {str(name): position for position, name in enumerate(classes)}
        former = {str(name): RETIRED if heir is None else current[str(heir)] for name, heir in history.former}
        self.classes = classes
        self.place = former | current
        #: The names of the integer labels, if the data set lists them.
        self.listed = [str(name) for name in listed or ()]
        #: Another meaning that the integers may have, since the classes have changed.
        self._other: dict[int, int] = {}
        shared = {i: self.place[name] for i, name in enumerate(self.listed) if name in self.place}
        by_name = bool(shared) and len(shared) >= min(len(self.listed), len(classes))
        if by_name or any(label != position for label, position in shared.items()):
            self._mean(shared)
            return
        meaning = {i: i for i, name in enumerate(classes) if not isinstance(name, int)}
        meaning |= {name: i for i, name in enumerate(classes) if isinstance(name, int)}
        if history.numbering:
            self._other = meaning
            meaning = self._counting(history.listed(classes))
        elif history.before_split:
            self._other = self._counting(history.before_split)
        else:
            integers = {name: self.place[str(name)] for name, _ in history.former if isinstance(name, int)}
            meaning = integers | meaning if isinstance(classes[0], int) else integers or meaning
        self.listed = []
        self._mean(meaning)

    def _counting(self, names: Sequence[ClassName]) -> dict[int, int]:
        return {label: self.place[str(name)] for label, name in enumerate(names)}

    def _mean(self, meaning: dict[int, int]) -> None:
        self._meaning = meaning
        self.integers, self.positions = torch.tensor(sorted(meaning.items())).T.contiguous()

    def order(self) -> list[ClassName]:
        """The classes as the data set orders them, if it lists only known ones; else as the society does."""
        positions = [self.place.get(name, RETIRED) for name in self.listed]
        if not positions or RETIRED in positions or len(set(positions)) < len(positions):
            return list(self.classes)
        return [self.classes[position] for position in positions]

    def __call__(self, labels: Any) -> Tensor:
        """Labels given as names, integers, one column or one-hot rows, as (rows,) positions."""
        positions = self._read(labels)
        if RETIRED in self.place.values() and (positions == RETIRED).any():
            raise LogifoldError(
                f"The label {as_column(labels)[int(positions.argmin())]!r} stands for a class that was "
                "retired, since labels keep the meaning that they had. Leave its rows out, or give the data "
                "set a `classes` attribute that lists what its labels mean."
            )
        return positions

    def position(self, label: ClassName | None) -> int | None:
        """The position of one name or integer, or ``None`` if it stands for no class."""
        if isinstance(label, str):
            return self.place.get(label)
        return None if label is None else self._meaning.get(label)

    def known(self, labels: list[Any], expected: Tensor | None) -> Tensor:
        """The (rows,) positions of all the validation rows' labels, which are ``expected`` if any are stored.

        Those show whether the integers count the classes as they were or as they are, and that holds for
        whatever this reads afterwards.
        """
        if self._other and expected is not None:
            usual = self._meaning
            self._mean(self._other)
            with suppress(LogifoldError):
                if (positions := self(labels)).equal(expected):
                    return positions
            self._mean(usual)
        return self(labels)

    def count_as(self, reader: "LabelReader") -> None:
        """Take what another reader of the same society has found out in `known`."""
        if self._other and reader._meaning == self._other:
            self._mean(self._other)

    def fresh(self, labels: list[Any]) -> Tensor:
        """The (rows,) positions of a whole new set's labels, with `RETIRED` among them."""
        seen = set(np.ravel(labels).tolist())
        if seen == self._other.keys() and any(self._meaning.get(i) != self._other[i] for i in seen):
            raise LogifoldError(
                f"The labels run from 0 to {len(seen) - 1}, and could count the classes as they were before "
                "they changed or as they are now. Give names, or give the data set a `classes` attribute "
                "that lists what its labels mean."
            )
        return self._read(labels)

    def _read(self, labels: Any) -> Tensor:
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
        unknown = self.integers[found] != labels
        if unknown.any():
            names = dict(enumerate(self.listed))
            self._refuse([names.get(value, value) for value in labels[unknown].unique().tolist()])
        return self.positions[found]

    def unchecked(self, labels: Tensor) -> Tensor:
        """The positions of (rows,) integer labels, without the check for which a GPU would be waited for."""
        found = self._find(labels)
        return self.positions[found]

    def _find(self, labels: Tensor) -> Tensor:
        if self.integers.device != labels.device:
            self.integers = self.integers.to(labels.device)
            self.positions = self.positions.to(labels.device)
        found = torch.searchsorted(self.integers, labels.long().contiguous())
        return found.clamp_(max=len(self.integers) - 1)

    def _one_hot(self, rows: Tensor) -> Tensor:
        """The (rows,) integer labels of (rows, classes) one-hot ones."""
        integers = list(range(len(self.listed))) or list(self._meaning)
        if rows.shape[1] != len(integers) or not is_one_hot(rows).all():
            raise LogifoldError(
                f"Labels shaped {tuple(rows.shape)} must be one-hot rows over {len(integers)} classes. "
                "Give one class per row."
            )
        return torch.tensor(integers, device=rows.device)[rows.long().argmax(1)]

    def _named(self, names: list[str]) -> Tensor:
        if unknown := sorted(set(names) - set(self.place)):
            self._refuse(unknown)
        return torch.tensor([self.place[name] for name in names], dtype=torch.long)

    def _refuse(self, labels: Sequence[ClassName]) -> None:
        raise LogifoldError(f"The label {listing(labels)} stands for none of the classes. {self.remedy}")

    @property
    def remedy(self) -> str:
        """What labels may be, for a message."""
        if isinstance(self.classes[0], int):
            advice = "Use the classes themselves, since they are integers."
        else:
            advice = f"Use names throughout, or positions from 0 to {len(self.classes) - 1}."
        return f"The classes are {listing(self.classes)}. {advice}"
