"""Merging a model's finer labels into targets, and leaving its other labels out.

An output is given as a position, a range such as ``"151-268"`` with both ends, or the model's own label.
Where all of those are numbers, a number is a label and never a position.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from torch import Tensor

from logifold.errors import LogifoldError, listing, suggestion
from logifold.members.member import Member

#: From a class, or a tuple of classes, to the model's outputs that stand for it, by position or by name.
LabelMapping = Mapping[Any, Any]
#: Per output, what the model calls it: its full name, then any synonyms.
LabelNames = Sequence[Sequence[Any]]


def with_mapping(
    member: Member, mapping: LabelMapping | None, outputs: Tensor, names: LabelNames | None = None
) -> Member:
    """The member with its `merge`, for a model whose (rows, width) ``outputs`` have these ``names``.

    >>> import torch
    >>> member, names = Member("m", "m", [["cat"], ["dog"]]), [["pug"], ["car"], ["tabby"], ["collie"]]
    >>> with_mapping(member, {"cat": "tabby", "dog": ["pug", 3]}, torch.zeros(1, 4), names).head.merge
    {'width': 4, 'columns': [[2], [0, 3]]}
    """
    if mapping is None:
        return member
    who = f"Chart {member.name!r}"
    if outputs.ndim != 2 or outputs.shape[1] < 2:
        raise LogifoldError(
            f"{who} has outputs shaped {tuple(outputs.shape)}, and a mapping needs a column for each label. "
            "Give `targets` as a list."
        )
    labels = _Labels(who, outputs.shape[1], names or [])
    columns = [sorted(labels.positions(entry)) for entry in mapping.values()]
    if empty := [target for target, found in zip(mapping, columns, strict=True) if not found]:
        raise LogifoldError(f"{who} maps no output to {listing(empty)}. Give it some, or leave it out.")
    counts = Counter(position for found in columns for position in found)
    if repeated := [position for position, count in counts.items() if count > 1]:
        shown = listing(names[position][0] if names else position for position in repeated)
        raise LogifoldError(
            f"{who} has overlapping targets: the output {shown} is mapped twice. "
            "Map each output to one target at most."
        )
    return replace(member, head=replace(member.head, merge={"width": labels.width, "columns": columns}))


class _Labels:
    """Finds a model's outputs by their names, positions, or spans of positions such as ``151-268``."""

    def __init__(self, who: str, width: int, names: LabelNames) -> None:
        self.who = who
        self.width = width
        full = defaultdict(set)
        synonyms = defaultdict(set)
        for position, (name, *others) in enumerate(names):
            full[str(name)].add(position)
            for other in others:
                synonyms[str(other)].add(position)
        self.named = {**synonyms, **full}
        # Where the labels are themselves numbers, such as stars from 1 to 5, a number is never a position.
        self.numbered = bool(full) and all(re.fullmatch(r"-?\d+(\.0)?", name) for name in full)

    def positions(self, entry: Any) -> set[int]:
        """The outputs that one entry of a mapping stands for."""
        entry = entry.tolist() if hasattr(entry, "tolist") else entry
        if isinstance(entry, Iterable) and not isinstance(entry, str):
            return {position for item in entry for position in self.positions(item)}
        if str(entry) in self.named and (self.numbered or not isinstance(entry, Integral)):
            if len(found := self.named[str(entry)]) > 1:
                raise LogifoldError(
                    f"{self.who}: the label {entry!r} names the outputs {listing(sorted(found))}. "
                    "Give the position of the one that you mean."
                )
            return found
        span = None if self.numbered else re.fullmatch(r"(-?\d{1,9})(?:-(\d{1,9}))?", str(entry))
        if span is None:
            remedy = suggestion(str(entry), self.named) if self.named else "Give its outputs by position."
            raise LogifoldError(f"{self.who}: the model has no label named {entry!r}. {remedy}")
        first, last = int(span[1]), int(span[2] or span[1])
        if not 0 <= first <= last < self.width:
            raise LogifoldError(
                f"{self.who}: the model has no output {entry!r}. Give positions from 0 to {self.width - 1}."
            )
        return set(range(first, last + 1))
