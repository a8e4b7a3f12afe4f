"""Classes, and the targets that a chart's outputs stand for."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from logifold.errors import LogifoldError, listing
from logifold.limits import MAX_CHARTS, MAX_CLASSES

#: The class of the inputs that are out of scope. That answer is never accepted.
UNCLASSIFIED = "unclassified"

ClassName = str | int
#: As users write them: per output, a class or a list of classes.
NamedTargets = Sequence[ClassName | Sequence[ClassName]]
#: Per output, the sorted positions of its classes.
Targets = tuple[tuple[int, ...], ...]


def _plain(name: Any) -> ClassName:
    """A class name as a built-in value, since NumPy's and torch's scalars do not go into JSON."""
    name = name.item() if hasattr(name, "item") else name
    if isinstance(name, bool) or not isinstance(name, str | Integral):
        raise LogifoldError(f"A class name must be a string or an integer, not {name!r}.")
    return str(name) if isinstance(name, str) else int(name)


def _is_group(target: Any) -> bool:
    return isinstance(target, Iterable) and not isinstance(target, str) and getattr(target, "ndim", 1) > 0


def check_classes(classes: Iterable[Any]) -> tuple[ClassName, ...]:
    """Return the classes as built-in values, or say what is wrong with them."""
    if not _is_group(classes) or isinstance(classes, set | frozenset):
        raise LogifoldError(f"`classes` must be an ordered list of names, not {classes!r}.")
    names = tuple(_plain(name) for name in classes)
    if not 2 <= len(names) <= MAX_CLASSES:
        raise LogifoldError(f"There must be from 2 to {MAX_CLASSES:,} classes, but there are {len(names):,}.")
    if len({type(name) for name in names}) > 1:
        raise LogifoldError(f"Classes must be all strings or all integers, but they are {listing(names)}.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise LogifoldError(f"The class {listing(repeated)} is listed twice. List each class once.")
    return names


def resolve_targets(classes: Sequence[ClassName], targets: NamedTargets | None, chart: str) -> Targets:
    """Turn targets given by class name into class positions. ``None`` means one target per class.

    >>> resolve_targets(["cat", "dog", "fox"], [["fox", "dog"], "cat"], "coarse")
    ((1, 2), (0,))
    """
    if targets is None:
        return tuple((position,) for position in range(len(classes)))
    if not _is_group(targets) or isinstance(targets, set | frozenset):
        raise LogifoldError(f"Chart {chart!r}: `targets` must be a list with one entry per output.")
    groups: list[Any] = [target if _is_group(target) else [target] for target in targets]
    groups = [[_plain(name) for name in group] for group in groups]
    names = [name for group in groups for name in group]
    place = {name: position for position, name in enumerate(classes)}
    if unknown := [name for name in names if name not in place]:
        raise LogifoldError(
            f"Chart {chart!r} names the unknown class {listing(unknown)}. Choose from {listing(classes)}."
        )
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise LogifoldError(
            f"Chart {chart!r} has overlapping targets: {listing(repeated)} appears twice. "
            "Put each class in one target at most."
        )
    if len(groups) < 2 or not all(groups):
        raise LogifoldError(f"Chart {chart!r} needs two targets or more, each with at least one class.")
    return tuple(tuple(sorted(place[name] for name in group)) for group in groups)


def name_targets(classes: Sequence[ClassName], targets: Targets) -> list[list[ClassName]]:
    """The inverse of `resolve_targets`."""
    return [[classes[position] for position in target] for target in targets]


def flat_target(targets: Targets) -> frozenset[int]:
    """Every class that the chart knows."""
    return frozenset(position for target in targets for position in target)


def is_fine(targets: Targets) -> bool:
    """Whether every target is a single class."""
    return all(len(target) == 1 for target in targets)


def owners(targets: Targets, n_classes: int) -> Tensor:
    """For each class, the output that stands for it, or -1. Shape (classes,).

    >>> owners(((2,), (0, 3)), 4)
    tensor([ 1, -1,  0,  1])
    """
    owner = [-1] * n_classes
    for output, target in enumerate(targets):
        for position in target:
            owner[position] = output
    return torch.tensor(owner)


def groups_of(targets: Targets, n_classes: int) -> Tensor:
    """The `owners`, with one more output for the classes that the chart lacks. Shape (classes,).

    >>> groups_of(((2,), (0, 3)), 4)
    tensor([1, 2, 0, 1])
    """
    return owners(targets, n_classes) % (len(targets) + 1)


def spread(values: Tensor, targets: Targets, n_classes: int) -> Tensor:
    """Split each target's value evenly over its classes: (..., targets) to (..., classes).

    >>> spread(torch.tensor([0.25, 0.75]), ((2,), (0, 3)), 4)
    tensor([0.3750, 0.0000, 0.2500, 0.3750])
    """
    owner = owners(targets, n_classes).to(values.device)
    sizes = torch.tensor([len(target) for target in targets], device=values.device)
    return (values / sizes)[..., owner.clamp(min=0)] * (owner >= 0)


@dataclass(frozen=True)
class Atlas:
    """The classes, and the targets of each chart by its name."""

    classes: tuple[ClassName, ...]
    charts: Mapping[str, Targets]

    def __post_init__(self) -> None:
        if len(self.charts) > MAX_CHARTS:
            raise LogifoldError(f"There are {len(self.charts):,} charts; the limit is {MAX_CHARTS:,}.")

    @property
    def unclassified(self) -> int | None:
        """The position of the class `UNCLASSIFIED`, if there is one."""
        return self.classes.index(UNCLASSIFIED) if UNCLASSIFIED in self.classes else None

    @property
    def in_scope(self) -> list[int]:
        """The positions of the other classes."""
        return [position for position, name in enumerate(self.classes) if name != UNCLASSIFIED]

    def is_in_scope(self, labels: Tensor) -> Tensor:
        """The (rows,) mask of the (rows,) class positions that are among those."""
        return labels != (-1 if self.unclassified is None else self.unclassified)

    def is_full(self, chart: str) -> bool:
        """Whether the chart knows every class."""
        return sum(map(len, self.charts[chart])) == len(self.classes)

    def is_complete(self, chart: str) -> bool:
        """Whether the chart is both full and fine."""
        return len(self.charts[chart]) == len(self.classes)

    def require_cover(self) -> None:
        """Refuse to vote while some class is known to no chart. `UNCLASSIFIED` needs none."""
        if not self.charts:
            raise LogifoldError("There is no chart to vote. Harvest or add one first.")
        known = frozenset().union(*map(flat_target, set(self.charts.values())))
        if unknown := [self.classes[position] for position in self.in_scope if position not in known]:
            raise LogifoldError(f"No chart knows the class {listing(unknown)}. Add a chart that does.")
