"""Reading a table from a CSV or Parquet file."""

import csv
import re
import sys
from array import array
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from logifold.pools.files import File
from logifold.pools.formats.cells import is_between_integers, is_fraction, mostly
from logifold.pools.formats.tables import DECIMAL_COMMAS, HEAD_ROWS, Table, frame_table

SEPARATORS = "\t;, "
#: The separator of a file whose lines must not be split.
_UNSPLIT = "\x1f"
_SAMPLE_CHARACTERS = 2**14


def read_table(
    file: File,
    classes: Collection[str],
    *,
    is_header: Callable[[list[str], list[list[str]]], bool],
    floats: bool,
) -> Table:
    """The file's table. Unless `header` is set, ``is_header(first row, later rows)`` decides if it has one.

    With ``floats``, a CSV file's columns of outputs become numbers as they are read, to save memory.
    """
    with file.reading():
        if file.format == "Parquet":
            import pandas as pd

            return frame_table(pd.read_parquet(file.path), file)
        separator = file.separator or _sniff(file, classes)
        rows = _rows(file, separator, classes)
        start = [(line, [cell.strip() for cell in cells]) for line, cells in islice(rows, HEAD_ROWS)]
        first, *later = (cells for _, cells in start)
        header = is_header(first, later) if file.header is None else file.header
        if header and not later:
            raise file.refusal("there are no rows below the header. Save one row per input.")
        head = [list(cells) for cells in zip(*(later if header else [first, *later]), strict=True)]
        numeric = [
            floats
            and name != file.id
            and mostly([*map(is_fraction, cells)])
            and any(map(is_between_integers, cells))
            for name, cells in zip(first, head, strict=True)
        ]
        lines, columns = _columns(chain(start[header:], rows), numeric)
    read_as, setting = ("a header", "false") if header else ("data", "true")
    note = (
        f" The first line of {file.path.name}, starting {first[0][:40]!r}, was read as {read_as}; "
        f"if it is not, set `header: {setting}`."
    )
    names = first if header else None
    return Table(
        file=file, names=names, columns=columns, head=head, lines=lines, separator=separator, note=note
    )


def _rows(file: File, separator: str, classes: Collection[str]) -> Iterator[tuple[int, list[str]]]:
    """Line numbers and rows of one width, without the empty rows and last columns that spreadsheets leave."""
    # Not `pandas.read_csv`, which silently pads a short row and joins what a stray quote divides.
    with file.path.open(encoding="utf-8-sig", newline="") as text:
        reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
        rows = ((reader.line_num, cells) for cells in reader if _trim(cells))
        if not (top := list(islice(rows, 2))):
            raise file.refusal("the file is empty. Save one row per input.")
        first_line, first = top[0]
        # `numpy.savetxt` writes its header as a comment.
        if first[0] == "#" and separator == " " and len(first) > 1:
            del first[0]
        elif first[0].strip() not in classes:
            first[0] = first[0].removeprefix("# ")
        # R's `write.table` gives its row names no cell in the header.
        if len(top[-1][1]) - 1 == len(first) > 1 and not any(is_fraction(cell.strip()) for cell in first):
            first.insert(0, "")
        for line, cells in chain(top, rows):
            if len(cells) != len(first):
                commas = separator == "," and len(cells) > len(first) and not any(map(is_fraction, cells))
                raise file.refusal(
                    f"split at {separator!r}, line {first_line} has {len(first)} cells but line {line} has "
                    f"{len(cells)}. Fill in any missing value. Remove any title above the header and any "
                    "notes or totals, or set `separator`." + f" {DECIMAL_COMMAS}" * commas
                )
            yield line, cells


def _trim(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _columns(rows: Iterator[tuple[int, list[str]]], numeric: list[bool]) -> tuple[array, list[np.ndarray]]:
    """The rows' line numbers, and their (rows,) columns, of floats or else of objects."""
    lines = array("q")
    columns: list[Any] = [array("d") if flag else [] for flag in numeric]
    while batch := list(islice(rows, HEAD_ROWS)):
        lines.extend(line for line, _ in batch)
        for n, cells in enumerate(zip(*(cells for _, cells in batch), strict=True)):
            if isinstance(columns[n], array):
                try:
                    columns[n].fromlist([*map(float, cells)])
                    continue
                except ValueError:
                    columns[n] = list(columns[n])
            columns[n] += map(sys.intern, map(str.strip, cells))
    return lines, [np.asarray(cells, float if isinstance(cells, array) else object) for cells in columns]


def _sniff(file: File, classes: Collection[str]) -> str:
    with file.path.open(encoding="utf-8-sig") as text:
        sample = text.read(_SAMPLE_CHARACTERS).removeprefix("# ")
    lines = [
        line for line in re.findall(r"^(.*)\n", sample, re.MULTILINE) or [sample] if line.strip(SEPARATORS)
    ]
    # A class name may hold a separator, as "sea lion" does.
    if len(lines) > 1 and all(line.strip() in classes for line in lines[1:]):
        return _UNSPLIT
    sniffer = csv.Sniffer()
    sniffer.preferred = list(SEPARATORS)
    try:
        return sniffer.sniff("\n".join(lines), SEPARATORS).delimiter
    except csv.Error:
        # There is nothing to find in a file of one column.
        return ","
