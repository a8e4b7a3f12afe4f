"""The rows of totals or means that a spreadsheet's user puts under a table.

They are dropped if they add up, and refused if they have such a name and do not.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from logifold.pools.cells import is_named
from logifold.pools.tables import Table

_WORDS = {"total", "totals", "grandtotal", "sum", "mean", "average", "avg"}
#: The most such rows, and the fewest samples above them.
_MOST, _FEWEST = 3, 3


def without_totals(table: Table, classes: Collection[str]) -> Table:
    """Drop the last rows if they are called totals or means and add up, or unnamed and exact sums."""
    n_rows = len(table.columns[0])
    texts = [column for column in table.columns if column.dtype.kind == "O"]
    numbers = (
        [
            column
            for column in table.columns
            if column.dtype.kind == "f" and len(set(column[:100].tolist())) > 1
        ]
        if n_rows > _FEWEST
        else []
    )
    end = n_rows

    def name(row: int) -> str | None:
        first = next((str(column[row]) for column in texts if str(column[row])), "")
        return first if is_named(first, _WORDS) and first not in classes else None

    while end > max(n_rows - _MOST, _FEWEST) and name(end - 1):
        end -= 1

    def adds_up(row: int, above: int, slack: float) -> bool:
        return any(
            all(
                np.isnan(column[row]) or np.isclose(column[row], total(column[:above]), 1e-4, slack)
                for column in numbers
            )
            for total in (np.sum, np.mean)
        )

    for row in range(end, n_rows):
        # Each number above may have been rounded when it was saved.
        if not adds_up(row, end, 0.005 * (1 + end**0.5)):
            raise table.file.refusal(
                f"its last rows hold one called {name(row)!r}, which could be totals or a sample, and does "
                f"not add up. Remove it, or rename the sample."
            )
    if end == n_rows and len(numbers) > 0 and np.isfinite([column[-1] for column in numbers]).all():
        is_unnamed = not any(str(column[-1]) for column in texts)
        end -= is_unnamed and all(np.isclose(column[-1], column[:-1].sum(), 1e-4, 1e-6) for column in numbers)
    if end == n_rows:
        return table
    columns = [column[:end] for column in table.columns]
    head = [cells[:end] for cells in table.head]
    return replace(table, columns=columns, head=head)
