"""Lining up the rows of a split's files, by position or by id.

Files with ids must hold the same ids, each once. When those come in several orders, a file without ids is
taken to follow the labels, with a warning. If it fits them better in another file's order, or the labels have
no ids either, the pool is refused.
"""

import sys
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from logifold.errors import LogifoldError, listing
from logifold.pools.files import File


@dataclass(frozen=True)
class FileRows:
    """What is known of a file's rows.

    Attributes:
        file: The file.
        count: How many rows it has.
        ids: Their ids, all different.
        numbered_from: The first number of an index that merely counts the rows.
        note: How the first line was read, which explains a count that is off by one.
        has_folds: Whether the rows are seen to be answered out of fold.
        groups: Each row's group.
    """

    file: File
    count: int
    ids: list[str] | None = None
    numbered_from: int | None = None
    note: str = ""
    has_folds: bool = False
    groups: list[str] | None = None


def identified_rows(file: File, ids: list[str], note: str = "") -> FileRows:
    """Rows that each have an id of their own."""
    remedy = (
        f"Give each row its own id, name another column with {file.setting('id')}, or set "
        f"{file.setting('id', 'false')}."
    )
    # One missing value is enough for pandas to turn a column of integers into floats.
    if all(name.endswith(".0") for name in ids):
        ids = [name.removesuffix(".0") for name in ids]
    if "" in ids:
        raise file.refusal(f"row {ids.index('')} has no id. {remedy}")
    if len(set(ids)) < len(ids):
        repeated = [name for name, count in Counter(ids).items() if count > 1]
        raise file.refusal(f"the id {listing(repeated, 3)} is on several rows. {remedy}")
    # Every chart repeats the same ids, so they are stored once.
    return FileRows(file, len(ids), [sys.intern(name) for name in ids], note=note)


def stacked(parts: Sequence[FileRows]) -> FileRows:
    """The rows of several folds' files, end to end."""
    first = parts[0]
    place: dict[str, File] = {}
    if len({part.ids is None for part in parts}) > 1:
        raise first.file.refusal(
            "only some of the folds' files have ids. Give them all ids, or set `id: false`."
        )
    for part in parts:
        if twice := [name for name in part.ids or () if name in place]:
            raise part.file.refusal(
                f"the id {listing(twice, 3)} is in {place[twice[0]].path.name} too. Each row belongs to one "
                f"fold."
            )
        place |= dict.fromkeys(part.ids or (), part.file)
    groups = first.groups and [group for part in parts for group in part.groups or ()]
    return FileRows(
        first.file,
        sum(part.count for part in parts),
        first.ids and list(place),
        has_folds=True,
        groups=groups,
    )


def order_by_id(ids: Sequence[str], wanted: Sequence[str], source: str, other: str) -> Tensor:
    """The (rows,) positions that put rows with ``ids`` in the order of ``wanted``.

    ``source`` and ``other`` name the owners of the two lists in a refusal.

    >>> order_by_id(["b", "c", "a"], ["a", "b", "c"], "Chart 'x'", "the labels")
    tensor([2, 0, 1])
    """
    place = {name: position for position, name in enumerate(ids)}
    faults = []
    if missing := [name for name in wanted if name not in place]:
        faults.append(f"lacks the id {listing(missing, 3)}")
    if extra := sorted(place.keys() - set(wanted)):
        faults.append(f"has the extra id {listing(extra, 3)}")
    if faults:
        raise LogifoldError(
            f"{source} {' and '.join(faults)}, compared with {other}. Save the same rows in both, or set "
            "`id` to false if they are in the same order and only named differently."
        )
    return torch.tensor([place[name] for name in wanted])


def align(files: Sequence[FileRows], labelled: bool) -> tuple[list[str] | None, list[Tensor | None]]:
    """The split's ids, and for each file the (rows,) positions that put it in their order, if it is not.

    If ``labelled``, the first file is the labels. The first file with ids sets the order.
    """
    identified = [rows for rows in files if rows.ids is not None]
    anonymous = [rows for rows in files if rows.ids is None]
    first = (identified or anonymous)[0]
    orders = [
        None
        if rows.ids is None or first.ids is None or rows.ids == first.ids
        else order_by_id(rows.ids, first.ids, str(rows.file), str(first.file))
        for rows in files
    ]
    for rows in files:
        _require_count(rows, files[0])
        _require_plain_index(rows, first)
    moved = next((rows for rows, order in zip(files, orders, strict=True) if order is not None), None)
    # Labels that have ids can show whether such a file follows them: see `require_order_of_labels`.
    if moved is not None and anonymous and not (labelled and first is files[0]):
        raise LogifoldError(
            f"{anonymous[0].file} has no ids, while {first.file} and {moved.file} order theirs differently. "
            "Give it an id column, or save every file in one order."
        )
    return first.ids, orders


def require_order_of_labels(file: File, said: Tensor, truth: Tensor, orders: Mapping[str, Tensor]) -> None:
    """Refuse a file without ids whose answers fit the labels better in the order of another file.

    ``said`` and ``truth`` are the (rows,) targets that it names and that hold the labels. ``orders`` has, for
    each file that is not in the labels' order, the (rows,) positions that put it there.
    """
    n_right = int((said == truth).sum())
    for other, order in orders.items():
        if int((said[order] == truth).sum()) > n_right:
            raise LogifoldError(
                f"{file} has no ids, and its rows seem to be in the order of {other}, which is not that of "
                "the labels. Give it an id column, or save every file in one order."
            )
    warnings.warn(
        f"{file} has no ids, and the other files order theirs differently. Its rows are taken to be in the "
        "order of the labels, which no other file's order fits better.",
        stacklevel=2,
    )


def _require_count(rows: FileRows, other: FileRows) -> None:
    if rows.count != other.count:
        notes = f"{rows.note}{other.note}" if abs(rows.count - other.count) == 1 else ""
        raise LogifoldError(
            f"{rows.file} has {rows.count:,} rows, but {other.file} has {other.count:,}. "
            f"Save one row per input in every file, in the same order.{notes}"
        )


def _require_plain_index(rows: FileRows, first: FileRows) -> None:
    """Refuse a counting index when the ids elsewhere are the same numbers in another order."""
    if rows.numbered_from is None or first.ids is None:
        return
    numbers = [str(number + rows.numbered_from) for number in range(rows.count)]
    if numbers != first.ids and set(numbers) == set(first.ids):
        raise rows.file.refusal(
            f"its index counts the rows, and {first.file} has the same numbers in another order. "
            "Set `id: 0` to match the rows by that index, or `id: false` to match them by position."
        )
