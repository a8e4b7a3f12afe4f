"""A view is one table of plain values, and a description of how to draw it."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from logifold.report.html.page import render

Row = dict[str, Any]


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
    template = "table.jinja"
    wide = False

    def longest_bars(self, rows: list[Row]) -> dict[str, float]:
        """The largest value in each column of bars, by its key."""
        return {bar.key: max(row[bar.key] for row in rows) for bar in self.columns if bar.kind == "bar"}


@dataclass(frozen=True)
class Mark:
    """A point on a `Plot`, or a level line if it has no ``x``."""

    label: str
    x: float | None
    y: float


@dataclass(frozen=True)
class Scale:
    """One axis with its round ticks. Calling it gives a value's place, in percent of the frame."""

    low: float
    high: float
    ticks: list[float]

    @staticmethod
    def around(low: float, high: float, least_step: float, ceiling: float = math.inf) -> "Scale":
        """The tightest axis of round ticks that holds both ends.

        >>> Scale.around(0.84, 0.997, 0.001, ceiling=1).ticks
        [0.8, 0.85, 0.9, 0.95, 1.0]
        """
        rough = max((high - low) / 5, least_step)
        unit = 10 ** math.floor(math.log10(rough))
        step = next(unit * times for times in (1, 2, 5, 10) if unit * times >= rough * (1 - 1e-9))
        first = math.floor(low / step + 1e-9)
        last = math.ceil(high / step - 1e-9)
        if first == last:
            first, last = (first - 1, last) if high >= ceiling else (first, last + 1)
        return Scale(first * step, last * step, [round(place * step, 9) for place in range(first, last + 1)])

    def __call__(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)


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
    template = "plot.jinja"
    wide = False

    def scales(self, rows: list[Row]) -> tuple[Scale, Scale]:
        """The axes across and up."""
        xs = [row[self.x] for row in rows]
        ys = [row[self.y] for row in rows] + [mark.y for mark in self.marks]
        if self.kind == "map":
            margins = [(values, 0.04 * (max(values) - min(values)) or 1) for values in (xs, ys)]
            x, y = (Scale(min(values) - margin, max(values) + margin, []) for values, margin in margins)
            return x, y
        if self.kind == "reliability":
            return Scale.around(0, 1, 0.2), Scale.around(0, 1, 0.2)
        x = Scale.around(0, 1, 0.2)
        if self.kind == "steps":
            x = Scale(0, max(xs), [tick for tick in Scale.around(0, max(xs), 1).ticks if tick <= max(xs)])
        return x, Scale.around(min(ys), max(ys), 0.001, ceiling=1)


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
    template = "grid.jinja"

    @property
    def scrolls(self) -> bool:
        """Whether it has too many columns for half of a wide page, or for a phone."""
        return len(self.column_names) > 11

    @property
    def wide(self) -> bool:
        """Whether it takes the page's whole width. A tall one would leave its neighbour mostly empty."""
        return self.scrolls or len(self.row_names) > 20


@dataclass(frozen=True)
class Gallery:
    """A card for each row, with its ``image`` if it has one."""

    template = "gallery.jinja"
    wide = True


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
        return render("view", view=self)
