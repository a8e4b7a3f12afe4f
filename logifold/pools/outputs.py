"""A chart's saved outputs, in any format, as logits."""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
from torch import Tensor

from logifold.errors import listing
from logifold.pools.arrays import read_array
from logifold.pools.cells import (
    counts_from,
    is_fraction,
    is_id_name,
    is_number,
    is_text,
    is_whole,
    mostly,
)
from logifold.pools.choosing import bystanders, class_columns, keyed_columns, refuse_labels_as_logits
from logifold.pools.columns import TextTargets, match_columns, stands_for_first
from logifold.pools.files import File
from logifold.pools.rows import FileRows
from logifold.pools.table_files import read_table
from logifold.pools.tables import DECIMAL_COMMAS, Table
from logifold.voting.outputs import to_logits
from logifold.voting.targets import ClassName


def file_logits(
    file: File, targets: Sequence[Sequence[ClassName]], *, kind: str, classes: Sequence[ClassName]
) -> tuple[Tensor, FileRows]:
    """A table or an array as (rows, targets) logits."""
    if file.is_table:
        return table_logits(file, targets, kind=kind, classes=classes)
    array, rows = read_array(file)
    return array_logits(array, file, kind=kind, n_targets=len(targets)), rows


def array_logits(array: np.ndarray, file: File, *, kind: str, n_targets: int, first_row: int = 0) -> Tensor:
    """Check some rows of a file's array, and copy them out as (rows, targets) logits."""
    return to_logits(array, kind, n_targets, str(file), first_row).contiguous()


def table_logits(
    file: File, targets: Sequence[Sequence[ClassName]], *, kind: str, classes: Sequence[ClassName]
) -> tuple[Tensor, FileRows]:
    """Read a CSV or Parquet file as (rows, targets) logits, with the columns in the order of the targets."""
    named = [[str(name).strip() for name in target] for target in targets]
    known = {str(name).strip() for name in classes}.union(*named)
    table = read_table(file, known, partial(_is_header, file, known))
    columns = table.other_columns()
    keyed = keyed_columns(table)
    chosen = keyed or class_columns(table, columns, named, known)
    if chosen:
        others = [column for column in columns if column not in chosen]
        beside = bystanders(table, others, known)
        others = [column for column in others if column not in beside]
        columns = chosen
        ids = table.named_as_ids(others, known) or table.varied(others)
    else:
        # A table of nothing but predicted classes is refused for its cells.
        beside = bystanders(table, columns, known)
        columns = [column for column in columns if column not in beside] or columns
        ids = table.named_as_ids(columns, known)
        remarks = _remarks(table, columns, named, known)
        columns = [column for column in columns if column not in ids and column not in remarks]
        ids = ids or table.varied(remarks) or _numeric_id(table, columns, len(targets), known)
        columns = [column for column in columns if column not in ids]
    if not columns:
        raise file.refusal(
            f"there is no column of outputs. Save one per target, or set {file.setting('separator')}."
        )
    values = [table.numbers(column) for column in columns]
    _refuse_split_decimals(table)
    _require_width(table, columns, named, known)
    if kind == "logits" and not keyed:
        refuse_labels_as_logits(table, columns, known)
    flip = False
    if table.names is not None:
        names = [table.names[column] for column in columns]
        if len(names) == 1:
            flip = stands_for_first(names[0], named, known, file)
        else:
            values = [values[column] for column in match_columns(names, named, known, file)]
    array = np.stack(values, axis=1)
    rows = table.rows(len(array), ids)
    # The table's own copy of the outputs goes before the logits are made.
    del table, values
    logits = array_logits(array, file, kind=kind, n_targets=len(targets))
    return logits.flip(1) if flip else logits, rows


def _is_header(file: File, classes: Collection[str], first: list[str], later: list[list[str]]) -> bool:
    numbers = [cell for cell in first if is_number(cell)]
    second = later[0] if later else first
    if any(is_fraction(cell) and cell not in classes for cell in numbers):
        return False
    if not numbers or any(
        not is_number(above) and (is_number(below) or above in ("", file.id) or is_id_name(above))
        for above, below in zip(first, second, strict=True)
    ):
        return True
    if len(set(numbers)) == len(numbers) and (
        counts_from(numbers) is not None or set(numbers) <= set(classes) or any(map(is_fraction, second))
    ):
        raise file.refusal(
            f"the first line, {listing(first)}, could be a header or a row of outputs. "
            f"Set {file.setting('header', 'true')} or {file.setting('header', 'false')}."
        )
    return False


def _remarks(table: Table, columns: list[int], targets: TextTargets, classes: Collection[str]) -> list[int]:
    """The columns that cannot be outputs, such as ids and predicted classes."""
    free = [column for column in columns if table.name(column) not in classes]
    if set(table.names or ()) >= {name for target in targets for name in target}:
        return [column for column in free if not any(map(is_fraction, table.head[column]))]
    text = [column for column in free if mostly([is_text(cell) for cell in table.head[column]])]
    # If every column is text, a refusal that quotes the first cell says most.
    return text if len(text) < len(columns) else []


def _numeric_id(table: Table, columns: list[int], n_targets: int, classes: Collection[str]) -> list[int]:
    """The first column, if it is one too many and its cells show it to be an id."""
    if len(columns) < 2 or table.declared_id() is not None or table.name(columns[0]) in classes:
        return []
    file = table.file
    cells = table.head[columns[0]]
    if len(set(cells)) < min(len(cells), 3) or not all(map(is_whole, cells)):
        return []
    if counts_from(cells) is None and not any(
        is_fraction(c) for other in columns[1:] for c in table.head[other]
    ):
        return []
    if len(columns) == n_targets and len(cells) > 2 and file.id is None:
        raise file.refusal(
            f"the first column, {listing(cells, 3)}, could be an id or an output. Set "
            f"{file.setting('id', '0')} if it is an id, or {file.setting('id', 'false')} if it is an output."
        )
    return columns[:1] if len(columns) == n_targets + 1 else []


def _refuse_split_decimals(table: Table) -> None:
    """One column of numbers such as ``-1,25`` is also two columns of whole numbers."""
    if table.file.separator or table.separator != "," or len(table.columns) != 2:
        return
    units, decimals = table.head
    if all(map(is_whole, units)) and all(map(str.isdecimal, decimals)) and not set(decimals) <= {"0", "1"}:
        setting = table.file.setting("separator", '","')
        raise table.file.refusal(
            f"'{units[0]},{decimals[0]}' could be one number or two. {DECIMAL_COMMAS} "
            f"If these are two columns, set {setting}."
        )


def _require_width(table: Table, columns: list[int], targets: TextTargets, classes: Collection[str]) -> None:
    if len(columns) == len(targets) or (len(columns), len(targets)) == (1, 2):
        return
    names = [] if table.names is None else [table.names[column] for column in columns]
    if names and set(names) <= set(classes) and counts_from(names) != 0:
        remedy = f"List the header's classes, {listing(names)}, as the chart's `targets`."
    elif len(columns) > len(targets):
        extra = [name for name in names if name not in classes]
        among = f" (among {listing(extra, 20)})" if extra else ""
        remedy = (
            f"Remove the columns that are not outputs{among}, pick the outputs with "
            f"{table.file.setting('key')}, name an id column with {table.file.setting('id')}, or declare "
            "one target per output."
        )
    else:
        # Where the classes are read from the labels, one mistyped label makes a class too many.
        remedy = (
            f"They are {listing(['+'.join(target) for target in targets], 20)}. Correct any label that is "
            "mistyped, or declare one target per output with `targets`."
        )
    raise table.file.refusal(
        f"there are {len(columns)} columns of outputs but {len(targets)} targets. {remedy}"
    )
