"""Reading a table from a CSV or Parquet file."""

import csv
import re
import sys
from array import array
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from logifold.pools.cells import is_between_integers, is_fraction, is_number, mostly
from logifold.pools.files import File
from logifold.pools.tables import COMMA_SEPARATORS, DECIMAL_COMMAS, HEAD_ROWS, Table, frame_table
from logifold.pools.totals import without_totals

SEPARATORS = "\t;, "
#: The separator of a file whose lines must not be split.
_UNSPLIT = "\x1f"
_SAMPLE_CHARACTERS = 2**14
_TITLE_LINES = 5


#: Whether the first row is a header, given that row and some later ones.
HeaderTest = Callable[[list[str], list[list[str]]], bool]


class _Row(NamedTuple):
    line: int
    #: How many cells were written, with the empty last ones that ``cells`` leaves out.
    width: int
    cells: list[str]


def read_table(file: File, classes: Collection[str], is_header: HeaderTest) -> Table:
    """The file's table. Unless `header` is set, ``is_header`` decides if it has one."""
    with file.reading():
        if file.format == "Parquet":
            import pandas as pd

            table = frame_table(pd.read_parquet(file.path) if file.frame is None else file.frame, file)
        else:
            table = _text_table(file, classes, is_header)
        return without_totals(table, classes)


def _text_table(file: File, classes: Collection[str], is_header: HeaderTest) -> Table:
    separator = file.separator or _sniff(file, classes)
    rows = _rows(file, separator, classes)
    start = [(line, [cell.strip() for cell in cells]) for line, cells in islice(rows, HEAD_ROWS)]
    first, *later = (cells for _, cells in start)
    has_header = is_header(first, later) if file.header is None else file.header
    if has_header and not later:
        raise file.refusal("there are no rows below the header. Save one row per input.")
    head = [list(cells) for cells in zip(*(later if has_header else [first, *later]), strict=True)]
    numeric = [name != file.id and _are_outputs(cells) for name, cells in zip(first, head, strict=True)]
    lines, columns = _columns(chain(start[has_header:], rows), numeric, separator in COMMA_SEPARATORS)
    read_as = "a header" if has_header else "data"
    note = (
        f" The first line of {file.path.name}, starting {first[0][:40]!r}, was read as {read_as}; "
        f"if it is not, set {file.setting('header', 'false' if has_header else 'true')}."
    )
    names = first if has_header else None
    return Table(
        file=file, names=names, columns=columns, head=head, lines=lines, separator=separator, note=note
    )


def _are_outputs(cells: list[str]) -> bool:
    return mostly([is_fraction(cell) for cell in cells]) and any(map(is_between_integers, cells))


def _rows(file: File, separator: str, classes: Collection[str]) -> Iterator[tuple[int, list[str]]]:
    """Line numbers and rows of one width, without the empty rows and last columns that spreadsheets leave."""
    # The standard library splits the cells, since pandas and pyarrow both read `"1"5` as 15. pandas also pads
    # a short row, and pyarrow refuses columns lined up with spaces, and rows that differ in empty last cells.
    with file.path.open(encoding="utf-8-sig", newline="") as text:
        reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
        written = (_Row(reader.line_num, len(cells), _trimmed(cells)) for cells in reader)
        rows = (row for row in written if row.cells)
        top = list(islice(rows, _TITLE_LINES + 2))
        if not top:
            raise file.refusal("the file is empty. Save one row per input.")
        del top[: _title_lines([row.cells for row in top], classes)]
        first = top[0].cells
        # `numpy.savetxt` writes its header as a comment.
        if first[0] == "#" and separator == " " and len(first) > 1:
            del first[0]
        elif first[0].strip() not in classes:
            first[0] = first[0].removeprefix("# ")
        # R's `write.table` gives its row names no cell in the header.
        is_one_short = len(top) > 1 and len(top[1].cells) - 1 == len(first) > 1
        if is_one_short and not any(is_fraction(cell.strip()) for cell in first):
            first.insert(0, "")
        for line, width, cells in chain(top, rows):
            # Its last cells were there, and empty, as a column of notes mostly is.
            if len(cells) < len(first) <= width:
                cells += [""] * (len(first) - len(cells))
            if len(cells) != len(first):
                commas = separator == "," and len(cells) > len(first) and not any(map(is_fraction, cells))
                raise file.refusal(
                    f"split at {separator!r}, line {top[0].line} has {len(first)} cells but line {line} has "
                    f"{len(cells)}. Fill in any missing value. Remove any notes, and any title unless a "
                    f"header follows it, or set {file.setting('separator')}." + f" {DECIMAL_COMMAS}" * commas
                )
            yield line, cells


def _title_lines(top: list[list[str]], classes: Collection[str]) -> int:
    """How many of the first rows are ``sep=;`` or a title: narrower than a header below them, and no data."""

    def is_words(cells: list[str]) -> bool:
        return not any(is_fraction(cell.strip()) for cell in cells) and not is_number(cells[0].strip())

    skipped = int(len(top) > 1 and bool(re.fullmatch("sep=.?", top[0][0].strip())) and len(top[0]) == 1)
    for number in range(skipped + 1, len(top) - 1):
        *titles, header, below = top[skipped : number + 2]
        is_header = is_words(header) and (any(map(is_fraction, below)) or not set(classes) & set(header[1:]))
        if is_header and all(
            is_words(cells) and len(cells) < min(len(header), len(below)) for cells in titles
        ):
            return number
    return skipped


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _columns(
    rows: Iterator[tuple[int, list[str]]], numeric: list[bool], commas: bool
) -> tuple[array, list[np.ndarray]]:
    """The rows' line numbers, and their (rows,) columns. The ``numeric`` are floats, to save memory."""
    lines = array("q")
    columns: list[Any] = [array("d") if flag else [] for flag in numeric]
    while batch := list(islice(rows, HEAD_ROWS)):
        lines.extend(line for line, _ in batch)
        for n, cells in enumerate(zip(*(cells for _, cells in batch), strict=True)):
            if isinstance(columns[n], array):
                try:
                    columns[n].fromlist(
                        [*map(float, (cell.replace(",", ".") for cell in cells) if commas else cells)]
                    )
                    continue
                except ValueError:
                    columns[n] = list(columns[n])
            columns[n] += map(sys.intern, map(str.strip, cells))
    return lines, [np.asarray(cells, float if isinstance(cells, array) else object) for cells in columns]


def _sniff(file: File, classes: Collection[str]) -> str:
    with file.path.open(encoding="utf-8-sig") as text:
        sample = text.read(_SAMPLE_CHARACTERS).removeprefix("# ")
    if declared := re.match(r'"?sep=(.)"?\1*$', sample, re.MULTILINE):
        return declared[1]
    lines = [
        line for line in re.findall(r"^(.*)\n", sample, re.MULTILINE) or [sample] if line.strip(SEPARATORS)
    ]
    # A class name may hold a separator, as "sea lion" does.
    if len(lines) > 1 and all(line.strip() in classes for line in lines[1:]):
        return _UNSPLIT
    sniffer = csv.Sniffer()
    sniffer.preferred = list(SEPARATORS)
    # A title would throw the sniffer off, so the lines that may hold one are first left out.
    for skipped in (min(_TITLE_LINES, len(lines) // 3), 0):
        with suppress(csv.Error):
            found = sniffer.sniff("\n".join(lines[skipped:]), SEPARATORS).delimiter
            if not skipped or all(found in line for line in lines[skipped - 1 : skipped + 1]) or found != " ":
                return found
    # There is nothing to find in a file of one column.
    return ","
