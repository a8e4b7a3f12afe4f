"""A table, whatever it was read from, and the columns in it that identify the rows.

The id is the first that a table has of: the column that ``id`` names; one with a name such as ``id``,
``filename`` or ``path``; one whose text or integers nearly all differ; and an unnamed index that does more
than count. Columns of text, empty ones, and whole numbers under a name such as ``label`` or ``fold`` are no
outputs. Any other column of a few whole numbers among logits is refused, since it may be the labels.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from logifold.errors import listing
from logifold.pools.arrays import as_text
from logifold.pools.cells import (
    FOLD_NAMES,
    TRUTH_VALUES,
    counts_from,
    is_between_integers,
    is_fraction,
    is_id_name,
    is_missing,
    is_named,
    is_number,
    mostly,
)
from logifold.pools.files import File
from logifold.pools.rows import FileRows, identified_rows

if TYPE_CHECKING:
    from pandas import DataFrame

#: The rows that are looked at to tell what each column is.
HEAD_ROWS = 100
_INDEX_NAME = re.compile(r"|Unnamed: \d+(\.\d+)?")
#: Between these, a comma in a number is its decimal mark.
COMMA_SEPARATORS = (";", "\t")
DECIMAL_COMMAS = (
    "Decimal commas are read only between semicolons or tabs: save the numbers with decimal points."
)


@dataclass(frozen=True, kw_only=True)
class Table:
    """Columns, which are addressed by position.

    Attributes:
        file: The file.
        names: The header, if there is one.
        columns: Each shaped (rows,), of numbers or of objects.
        head: Per column, the first cells as text.
        lines: In a text file, each row's line number.
        separator: In a text file, the character between the cells.
        note: How the first line was read, if that was open to doubt.
    """

    file: File
    names: list[str] | None
    columns: list[np.ndarray]
    head: list[list[str]]
    lines: Sequence[int] = ()
    separator: str | None = None
    note: str = ""

    def text(self, column: int) -> list[str]:
        """One column as text, with a missing value as the empty string."""
        with self.file.reading():
            return _text(self.columns[column])

    def numbers(self, column: int) -> np.ndarray:
        """One column as (rows,) floats."""
        values = self.columns[column]
        try:
            return values if values.dtype.kind == "f" else values.astype(np.float64)
        except (TypeError, ValueError):
            return np.array([self._number(cell, row, column) for row, cell in enumerate(self.text(column))])

    def _number(self, cell: str, row: int, column: int) -> float:
        try:
            has_comma = self.separator in COMMA_SEPARATORS and is_number(cell)
            return float(TRUTH_VALUES.get(cell.lower(), cell.replace(",", ".") if has_comma else cell))
        except ValueError:
            if is_missing(cell):
                remedy = "A value is missing or NaN. Compute this row again."
            elif is_number(cell):
                remedy = "Save fractions, not percentages." if "%" in cell else DECIMAL_COMMAS
            else:
                settings = self.file.layout_settings if self.lines else self.file.setting("id")
                remedy = (
                    f"Keep only a header, an id and the numbers, with no title or notes; or set {settings}."
                )
        place = f"line {self.lines[row]}" if self.lines else f"row {row} of the column {self.name(column)!r}"
        raise self.file.refusal(f"{place} has {cell[:40]!r} where a number should be. {remedy}")

    def name(self, column: int) -> str | None:
        """The column's name, if there is a header."""
        return None if self.names is None else self.names[column]

    def has_fractions(self, column: int) -> bool:
        """Whether the column holds floats, and so is no id."""
        return mostly([is_fraction(cell) for cell in self.head[column]])

    def is_index(self, column: int) -> bool:
        """Whether the column is the unnamed index that pandas and R write."""
        name = self.name(column)
        return name is not None and bool(_INDEX_NAME.fullmatch(name)) and not self.has_fractions(column)

    def declared_id(self) -> int | None:
        """The column that the `id` setting names. ``True`` means the first."""
        file = self.file
        if file.id is None or file.id is False:
            return None
        if isinstance(file.id, str) and self.names and file.id in self.names:
            return self.names.index(file.id)
        column = 0 if file.id is True else file.id
        if isinstance(column, int) and 0 <= column < len(self.head):
            if any(is_between_integers(cell) for cell in self.head[column]):
                raise file.refusal(
                    f"{file.setting('id')} points at column {column}, which holds outputs such as "
                    f"{self.head[column][0]}. Correct it, or set {file.setting('id', 'false')} for this file."
                )
            return column
        found = "It has no header" if self.names is None else f"Its columns are {listing(self.names)}"
        raise file.refusal(
            f"there is no id column {file.id!r}. {found}. Set {file.setting('id')} to a name, a position "
            "from 0, or false."
        )

    def other_columns(self) -> list[int]:
        """The columns that are neither an index nor the declared id."""
        declared = self.declared_id()
        return [
            column for column in range(len(self.head)) if column != declared and not self.is_index(column)
        ]

    def named_as_ids(self, columns: list[int], classes: Collection[str]) -> list[int]:
        """Those of the columns that have a name such as ``id`` or ``filename``."""
        return [
            column
            for column in columns
            if (name := self.name(column))
            and name not in classes
            and is_id_name(name)
            and not is_named(name, FOLD_NAMES)
            and not any(map(is_between_integers, self.head[column]))
        ]

    def varied(self, columns: list[int]) -> list[int]:
        """Those of the columns whose cells nearly all differ, as ids do even when one is repeated."""
        return [
            column
            for column in columns
            if len(set(self.head[column])) >= 0.9 * len(self.head[column]) and not self.has_fractions(column)
        ]

    def rows(self, count: int, found: list[int]) -> FileRows:
        """The rows, identified by the declared id, else by the column ``found``, else by the index."""
        folds = [
            n
            for n, name in enumerate(self.names or ())
            if is_named(name, FOLD_NAMES) and not self.has_fractions(n)
        ]
        return replace(self._rows(count, found), has_folds=bool(folds), groups=self._groups())

    def _groups(self) -> list[str] | None:
        name = self.file.groups
        if name is None:
            return None
        if name not in (self.names or ()):
            raise self.file.refusal(
                f"there is no column {name!r} of `groups` among {listing(self.names or (), 20)}."
            )
        groups = self.text((self.names or []).index(name))
        if "" in groups:
            raise self.file.refusal(f"row {groups.index('')} has no group. Give each row one.")
        return groups

    def _rows(self, count: int, found: list[int]) -> FileRows:
        file = self.file
        declared = self.declared_id()
        if file.id is False:
            return FileRows(file, count, note=self.note)
        if declared is not None:
            return identified_rows(file, self.text(declared), self.note)
        # A patient's id repeats, and a row's does not.
        found = [column for column in found if file.groups is None or self.name(column) != file.groups]
        if len(found) > 1:
            found = [column for column in found if len(set(self.text(column))) == count] or found
        if len(found) > 1:
            names = listing(self.name(column) for column in found)
            raise file.refusal(
                f"any of the columns {names} could identify the rows. Name one with {file.setting('id')}."
            )
        if found and self.names is not None:
            return identified_rows(file, self.text(found[0]), self.note)
        indexes = found or [column for column in range(len(self.head)) if self.is_index(column)]
        if not indexes:
            return FileRows(file, count, note=self.note)
        # A table that was saved, read and saved again has two indexes, and the last is the original.
        index = self.text(indexes[-1])
        start = counts_from(index)
        # Batches joined by `pandas.concat` each count from 0 again.
        restarts = index.count("0") > 1 and all(cell.isdecimal() for cell in index)
        if start is not None or restarts:
            return FileRows(file, count, numbered_from=start, note=self.note)
        return identified_rows(file, index, self.note)


def frame_table(frame: "DataFrame", file: File) -> Table:
    """A pandas data frame. Its index comes first, as in the CSV file that pandas would write."""
    import pandas as pd

    if frame.empty:
        raise file.refusal("the file is empty. Save one row per input.")
    index = frame.index
    levels = [("" if name is None else name, index.get_level_values(n)) for n, name in enumerate(index.names)]
    # The default index is not a column of the file, so it must not shift the position in `id`.
    if index.names == [None] and index.equals(pd.RangeIndex(len(frame))):
        levels = []
    named: list[tuple[object, np.ndarray]] = []
    for name, column in (*levels, *frame.items()):
        values = column.to_numpy()
        if column.dtype.kind not in "iuf":
            values = np.where(column.isna(), "", column.astype(object))
        # A column of lists holds a whole row of outputs in each cell.
        named += (
            enumerate(np.stack(list(values)).T) if isinstance(values[0], np.ndarray) else [(name, values)]
        )
    names = [str(name).strip() for name, _ in named]
    columns = [values for _, values in named]
    return Table(file=file, names=names, columns=columns, head=[_text(c[:HEAD_ROWS]) for c in columns])


def _text(values: np.ndarray) -> list[str]:
    return as_text(
        np.where(np.isnan(values), "", values.astype(object)) if values.dtype.kind == "f" else values
    )
