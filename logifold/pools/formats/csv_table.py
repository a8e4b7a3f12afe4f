"""CSV files, streamed through the standard library's reader so that a large one is never held as text."""

import csv
import re
from collections.abc import Callable, Collection, Iterator
from itertools import islice

import numpy as np

from logifold.errors import LogifoldError
from logifold.pools.files import File
from logifold.pools.formats.cells import is_fraction, is_missing, is_number
from logifold.pools.formats.tables import HEAD_ROWS, Table

SEPARATORS = "\t;, "
#: The separator of a file whose lines must not be split.
_UNSPLIT = "\x1f"
_SAMPLE_CHARACTERS = 2**14
_TRUTH = {"true": "1", "false": "0"}
_TIDY = "Remove any title above the header and any notes or totals, or set `separator`."
DECIMAL_COMMAS = "Decimal commas are not read: save the numbers with decimal points."


class CsvTable(Table):
    """A CSV file. Unless `header` is set, ``is_header(first row, later rows)`` decides if it has one."""

    def __init__(
        self, file: File, classes: Collection[str], is_header: Callable[[list[str], list[list[str]]], bool]
    ) -> None:
        self.file = file
        self.separator = file.separator or _sniff(file, classes)
        lines = [(line, [cell.strip() for cell in cells]) for line, cells in islice(self._lines(), HEAD_ROWS)]
        if not lines:
            raise file.refusal("the file is empty. Save one row per input.")
        first, later = lines[0][1], [cells for _, cells in lines[1:]]
        # `numpy.savetxt` writes its header as a comment.
        if first[0] == "#" and self.separator == " " and len(first) > 1:
            first = first[1:]
        elif first[0] not in classes:
            first[0] = first[0].removeprefix("# ")
        # R's `write.table` gives its row names no cell in the header.
        if later and len(later[0]) - 1 == len(first) > 1 and not any(map(is_fraction, first)):
            first = ["", *first]
        self.width, self.first_line = len(first), lines[0][0]
        for line, cells in lines[1:]:
            self._require_width(line, cells)

        header = is_header(first, later) if file.header is None else file.header
        if header and not later:
            raise file.refusal("there are no rows below the header. Save one row per input.")
        self.names = first if header else None
        self.head = [list(column) for column in zip(*(later if header else [first, *later]), strict=True)]
        read_as, setting = ("a header", "false") if header else ("data", "true")
        self.note = (
            f" The first line of {file.path.name}, starting {first[0][:40]!r}, was read as {read_as}; "
            f"if it is not, set `header: {setting}`."
        )

    def text(self, column: int) -> list[str]:
        return [cells[column].strip() for _, cells in self._body()]

    def numbers(self, columns: list[int]) -> np.ndarray:
        def parse(line: int, cells: list[str]) -> list[float]:
            try:
                return [float(cells[column]) for column in columns]
            except ValueError:
                return [self._number(line, cells[column].strip()) for column in columns]

        return np.fromiter((parse(*row) for row in self._body()), np.dtype((np.float64, (len(columns),))))

    def _number(self, line: int, cell: str) -> float:
        try:
            return float(_TRUTH.get(cell.lower(), cell))
        except ValueError:
            raise self._not_a_number(line, cell) from None

    def _not_a_number(self, line: int, cell: str) -> LogifoldError:
        if is_missing(cell):
            remedy = "A value is missing or NaN. Compute this row again."
        elif is_number(cell):
            remedy = DECIMAL_COMMAS if "," in cell else "Save fractions, not percentages."
        else:
            remedy = "Keep only a header, an id and the numbers, with no title or notes; or set `header`, "
            remedy += "`id` or `separator`."
        return self.file.refusal(f"line {line} has {cell[:40]!r} where a number should be. {remedy}")

    def _lines(self) -> Iterator[tuple[int, list[str]]]:
        """Line numbers and cells, without the empty rows and last columns that spreadsheets leave."""
        with self.file.reading(), self.file.path.open(encoding="utf-8-sig", newline="") as text:
            reader = csv.reader(text, delimiter=self.separator, skipinitialspace=True, strict=True)
            for cells in reader:
                while cells and not cells[-1].strip():
                    cells.pop()
                if cells:
                    yield reader.line_num, cells

    def _body(self) -> Iterator[tuple[int, list[str]]]:
        for line, cells in islice(self._lines(), int(self.names is not None), None):
            self._require_width(line, cells)
            yield line, cells

    def _require_width(self, line: int, cells: list[str]) -> None:
        if len(cells) != self.width:
            commas = self.separator == "," and len(cells) > self.width and not any(map(is_fraction, cells))
            raise self.file.refusal(
                f"split at {self.separator!r}, line {self.first_line} has {self.width} cells but line {line} "
                f"has {len(cells)}. Fill in any missing value. {_TIDY}" + f" {DECIMAL_COMMAS}" * commas
            )


def _sniff(file: File, classes: Collection[str]) -> str:
    with file.reading(), file.path.open(encoding="utf-8-sig") as text:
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
