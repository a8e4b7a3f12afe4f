"""Saved labels, in any format, as class positions."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from logifold.errors import listing
from logifold.pools.arrays import as_text, read_array
from logifold.pools.cells import LABEL_NAMES, TRUTH_VALUES, counts_from, is_named, is_number, mostly
from logifold.pools.choosing import is_measured
from logifold.pools.columns import match_columns
from logifold.pools.files import File
from logifold.pools.rows import FileRows
from logifold.pools.table_files import read_table
from logifold.pools.tables import Table
from logifold.voting.labels import LabelReader, is_one_hot
from logifold.voting.targets import ClassName, check_classes

# A leading zero marks a name, such as 010, and never a position.
_INTEGER = re.compile(r"-?(0|[1-9]\d{0,30})")
_FLOAT = re.compile(r"-?(0|[1-9]\d*)(\.\d*)?(e[-+]?\d+)?", re.IGNORECASE)


def read_labels(
    path: str | Path,
    classes: Sequence[ClassName],
    *,
    header: bool | None = None,
    id: str | int | None = None,
    separator: str | None = None,
    key: str | None = None,
    typed_prefix: str | None = None,
) -> tuple[Tensor, list[str] | None]:
    """Read one file of labels: names, positions or one-hot rows.

    Returns (rows,) positions in ``classes``, and the rows' ids if the file has any. The keywords are those of
    `File`.
    """
    file = File(
        Path(path), "Labels", header=header, id=id, separator=separator, key=key, typed_prefix=typed_prefix
    )
    file.require()
    labels, rows = label_positions(file, classes)
    return labels, rows.ids


def label_positions(file: File, classes: Sequence[ClassName]) -> tuple[Tensor, FileRows]:
    """The file's labels as (rows,) positions in ``classes``."""
    if file.is_table:
        return _table_labels(file, classes)
    array, rows = read_array(file)
    if array.ndim == 1 or array.shape[1:] == (1,):
        with file.reading():
            cells = as_text(array.reshape(-1))
        return _positions(cells, classes, file, may_be_names=array.dtype.kind in "SUb"), rows
    if array.shape[1:] != (len(classes),) or array.dtype.kind in "SU":
        raise file.refusal(
            f"the labels are shaped {array.shape}. Save one label per row, or one-hot rows shaped "
            f"(rows, {len(classes)})."
        )
    return _hot_columns(array, file), rows


def listed_classes(files: Sequence[File]) -> tuple[ClassName, ...]:
    """The classes in some tables' column of labels, sorted as scikit-learn sorts them."""
    found: set[str] = set()
    for file in files:
        if not file.is_table:
            raise file.refusal("the classes cannot be told from an array. List them with `classes`.")
        table = read_table(file, (), is_header=lambda *_: True)
        chosen = named_label_columns(table, table.other_columns(), ())
        if len(chosen) != 1:
            raise file.refusal(
                f"it is not clear which of the columns {listing(table.names or (), 20)} holds the labels. "
                "Name it with `label`, or give a file of them as `labels`."
            )
        found |= set(table.text(chosen[0])) - {""}
    integers = [_integer(cell.replace(",", ".")) for cell in found if cell.lower() not in TRUTH_VALUES]
    if len(integers) == len(found) and None not in integers:
        return check_classes(sorted({number or 0 for number in integers}))
    return check_classes(sorted(found))


def _plain(name: str) -> str:
    """A name apart from what cannot be seen, such as the separate accents of macOS's folder names."""
    return unicodedata.normalize("NFC", name).replace("\xa0", " ").strip()


def _integer(cell: str) -> int | None:
    """The integer that a cell stands for, however it was written: 1, 1.0, 1.000e+00 or True."""
    if _INTEGER.fullmatch(cell):
        return int(cell)
    if _FLOAT.fullmatch(cell) and float(cell).is_integer():
        return int(float(cell))
    return TRUTH_VALUES.get(cell.lower())


def _positions(
    cells: list[str],
    classes: Sequence[ClassName],
    file: File,
    may_be_names: bool,
    lines: Sequence[int] | None = None,
) -> Tensor:
    """The (rows,) positions of labels that were saved as text."""
    reader = LabelReader(classes)
    readings = [
        {cell: reader.position(label) for cell, label in labels.items()}
        for labels in _spellings(dict.fromkeys(cells), classes, may_be_names)
    ]
    best = min(readings, key=lambda reading: list(reading.values()).count(None))
    unknown = [cell for cell, position in best.items() if position is None]
    if not unknown:
        return torch.tensor([best[cell] for cell in cells])
    row = cells.index(unknown[0])
    place = f"line {lines[row]}" if lines else f"row {row}"
    message = f"{place} has an unknown class: {listing(cell[:40] for cell in unknown)}. {reader.remedy}"
    if file.format == "CSV":
        message += (
            f" Remove any title or notes, or set {file.setting('header')} or {file.setting('separator')}."
        )
    raise file.refusal(message)


def _spellings(
    cells: Collection[str], classes: Sequence[ClassName], may_be_names: bool
) -> Iterator[Mapping[str, ClassName | None]]:
    """The label that each cell spells, in each way that a whole column can be read, the plainest first."""
    names = [str(name) for name in classes]
    if may_be_names:
        exact = set(names)
        by_looks = {_plain(name): name for name in names}
        yield {cell: cell if cell in exact else by_looks.get(_plain(cell)) for cell in cells}
    # Where the classes are called true and false, a truth value is its name and not a position.
    by_lower = {name.lower(): name for name in names}
    if TRUTH_VALUES.keys() <= by_lower.keys() and all(cell.lower() in TRUTH_VALUES for cell in cells):
        yield {cell: by_lower[cell.lower()] for cell in cells}
    yield {cell: _integer(cell) for cell in cells}


def _hot_columns(values: np.ndarray, file: File) -> Tensor:
    """The (rows,) columns that hold the ones of (rows, columns) one-hot rows."""
    wrong = ~is_one_hot(values)
    if wrong.any():
        other = f", or name the one column of labels with {file.setting('key')}" if file.is_table else ""
        raise file.refusal(
            f"row {wrong.argmax()} is not one-hot. Give each row a single 1 among zeros{other}."
        )
    return torch.tensor(values.argmax(1))


def _is_flag(cell: str) -> bool:
    return _integer(cell) in (0, 1)


def _is_header(classes: Collection[str], first: list[str], later: list[list[str]]) -> bool:
    """Whether the first row differs in kind from the others. A wrong answer shows in the count of rows."""

    def is_label(cell: str) -> bool:
        return cell in classes or is_number(cell) or _is_flag(cell)

    columns = list(zip(first, zip(*later, strict=True), strict=False))
    above_flags = [above for above, below in columns if all(map(_is_flag, below))]
    if (
        first[0] == ""
        or (len(first) > 1 and is_named(first[0], {"id", "index", "file", "filename"}))
        or (len(above_flags) > 1 and not all(map(_is_flag, above_flags)))
    ):
        return True
    return any(
        (not is_label(above) and mostly([is_label(cell) for cell in below]))
        or (above not in classes and any(cell in classes and not is_number(cell) for cell in below))
        for above, below in columns
    )


def _table_labels(file: File, classes: Sequence[ClassName]) -> tuple[Tensor, FileRows]:
    names = [str(name).strip() for name in classes]
    known = set(names)
    table = read_table(file, known, partial(_is_header, known))
    columns = [
        column for column in table.other_columns() if file.groups is None or table.name(column) != file.groups
    ]
    chosen = named_label_columns(table, columns, known)
    if len(chosen) == 1:
        others = [column for column in columns if column not in chosen]
        ids = table.named_as_ids(others, known) or table.varied(others)
    else:
        chosen = _label_columns(table, columns, known)
        ids = [column for column in columns if column not in chosen]
    if len(chosen) == 1:
        name = table.name(chosen[0])
        is_flags = all(map(_is_flag, table.head[chosen[0]]))
        # One column of flags under the second of two classes is a whole set of labels.
        is_class = name in known and not is_number(name or "") and names[1:] != [name]
        if is_class and (is_flags or len(table.head) == 1):
            raise file.refusal(
                f"the only column is named after the class {name!r}, like a part of one-hot rows. "
                f"Save a column for every class, or call this one `label`, or set "
                f"{file.setting('header', 'false')}."
            )
        is_text = table.columns[chosen[0]].dtype.kind not in "iuf"
        labels = _positions(table.text(chosen[0]), classes, file, may_be_names=is_text, lines=table.lines)
    else:
        order = _one_hot_classes(table, chosen, names)
        labels = order[_hot_columns(np.stack([table.numbers(column) for column in chosen], axis=1), file)]
    return labels, table.rows(len(labels), ids)


def named_label_columns(table: Table, columns: list[int], classes: Collection[str]) -> list[int]:
    """The column that `key` names, else any called ``label``, else any with a name such as ``target``."""
    if table.file.key is not None and table.file.key in (table.names or ()):
        return [column for column in columns if table.name(column) == table.file.key]
    # A class may be called that too, and then its column holds flags or outputs.
    free = [
        column
        for column in columns
        if not is_measured(table, column)
        and (table.name(column) not in classes or set(table.head[column]) <= set(classes))
    ]
    exact = [column for column in free if table.name(column) in ("label", "labels")]
    return exact or [column for column in free if is_named(table.name(column), LABEL_NAMES)]


def _label_columns(table: Table, columns: list[int], classes: Collection[str]) -> list[int]:
    """The column of labels, or the columns of one-hot rows. Any other column is an id."""
    if len(columns) == 1:
        return columns
    named = table.named_as_ids(columns, classes)
    flags = [column for column in columns if column not in named and all(map(_is_flag, table.head[column]))]
    if len(flags) > 1 and len(set(columns) - set(flags) - set(named)) <= (0 if named else 1):
        return flags
    unnamed = [column for column in columns if column not in named]
    if len(unnamed) == 1 and len(set(table.head[named[0]])) >= len(set(table.head[unnamed[0]])):
        return unnamed
    if len(columns) == 2 and table.declared_id() is None:
        for other, column in (columns, columns[::-1]):
            cells = table.text(other)
            if len(set(cells)) == len(cells) and not table.has_fractions(other):
                return [column]
    if table.names is None:
        raise table.file.refusal(
            f"there are {len(columns)} columns. Save one column of labels or one-hot rows, with at most one "
            f"column of ids that all differ; or set {table.file.layout_settings}."
        )
    raise table.file.refusal(
        f"it is not clear which of the columns {listing(table.names, 20)} holds the labels. Name it with "
        f"{table.file.setting('key')}, or save one-hot rows of zeros and ones."
    )


def _one_hot_classes(table: Table, columns: list[int], classes: list[str]) -> Tensor:
    """The (columns,) class positions that one-hot columns stand for."""
    names = [] if table.names is None else [table.names[column] for column in columns]
    if len(columns) == len(classes):
        if not names:
            return torch.arange(len(classes))
        return torch.tensor(match_columns(names, [[name] for name in classes], classes, table.file)).argsort()
    # `pandas.get_dummies` writes no column for a class that never occurs.
    if len(set(names) & set(classes)) == len(columns) and counts_from(names) != 0:
        return torch.tensor([classes.index(name) for name in names])
    raise table.file.refusal(
        f"the one-hot rows have {len(columns)} columns, but there are {len(classes)} classes. "
        "Save one column per class, or one column of class names."
    )
