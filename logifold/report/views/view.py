"""A view is one table of plain values, and a description of how to draw it."""

from dataclasses import dataclass, field
from typing import Any, Literal

Row = dict[str, Any]

METHODS = {
    "glued": "glued vote",
    "refined": "refined vote",
    "best_chart": "best chart",
    "average": "average of all charts",
    "complete_average": "average of complete charts",
    "majority": "majority of complete charts",
}


def percent(fraction: float | None, places: int = 2) -> str:
    """A fraction for a table."""
    return "-" if fraction is None else f"{100 * fraction:.{places}f}%"


def points(difference: float) -> str:
    """A difference of two fractions, in percentage points with its sign.

    >>> points(0.0123), points(-0.00001)
    ('+1.23', '0.00')
    """
    return f"{100 * difference:+.2f}".replace("-", "\N{MINUS SIGN}") if abs(difference) >= 5e-5 else "0.00"


def count(number: int, noun: str) -> str:
    """A number of things.

    >>> count(1, "class"), count(1000, "class"), count(2, "chart")
    ('1 class', '1,000 classes', '2 charts')
    """
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")


def some(names: list[Any], most: int = 6) -> str:
    """A list in words, cut short if it is long.

    >>> some(["a", "b", "c", "d"], 2)
    'a, b and 2 more'
    """
    if len(names) <= most + 1:
        return ", ".join(map(str, names))
    return f"{', '.join(map(str, names[:most]))} and {len(names) - most:,} more"


@dataclass(frozen=True)
class Column:
    """One column of a `Table`.

    Attributes:
        key: Its key in the rows. A ``difference`` also reads ``low`` and ``high``.
        remark: The key of a smaller line under the value.
    """

    key: str
    heading: str
    kind: Literal["name", "level", "count", "signed", "percent", "share", "bar", "difference"] = "name"
    remark: str | None = None


@dataclass(frozen=True)
class Table:
    """The rows as they are, indented by their ``depth`` if they have one.

    Attributes:
        shown: How many rows stand open. The others are folded away.
        stress: The position of a row to set in bold.
        footer: Accuracies by name, which stand under the rows for comparison.
    """

    columns: list[Column]
    shown: int = 12
    stress: int | None = None
    footer: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Mark:
    """A point on a `Plot`, or a level line if it has no ``x``."""

    label: str
    x: float | None
    y: float


@dataclass(frozen=True)
class Plot:
    """The rows' ``y`` against their ``x``, in one colour for each value of ``by``.

    Attributes:
        kind: ``curve`` and ``reliability`` join fractions; the second adds the diagonal, and the rows'
            ``low`` and ``high``. ``steps`` has counts for ``x``. A ``map`` has dots and no scale, and crosses
            the rows that are ``wrong``.
    """

    kind: Literal["curve", "reliability", "steps", "map"]
    x: str
    y: str
    by: str
    x_label: str = ""
    y_label: str = ""
    marks: list[Mark] = field(default_factory=list)


@dataclass(frozen=True)
class Cell:
    """One cell of a `Grid`. ``strength`` runs from 0 to 1."""

    text: str
    strength: float
    hue: Literal["blue", "amber", "red"] = "blue"


@dataclass(frozen=True)
class Grid:
    """A heat map.

    Attributes:
        cells: Per row, a cell or ``None`` for each column.
        legend: What each hue means.
        overview: A PNG file of the whole, where the grid is only a part.
    """

    corner: str
    row_names: list[str]
    column_names: list[str]
    cells: list[list[Cell | None]]
    legend: dict[str, str]
    overview: bytes | None = None


@dataclass(frozen=True)
class Gallery:
    """A card for each row, with its ``image`` if it has one."""


@dataclass(frozen=True)
class View:
    """One thing to see. A notebook draws it, and ``pandas.DataFrame(view.rows)`` gives its numbers.

    Attributes:
        note: How to read it.
        rows: Dicts of plain values, all with the same keys. An ``image`` is a PNG file's bytes.
    """

    title: str
    note: str
    rows: list[Row] = field(repr=False)
    picture: Table | Plot | Grid | Gallery = field(repr=False)

    def _repr_html_(self) -> str:
        from logifold.report.html.page import card, styled

        return styled(card(self))
