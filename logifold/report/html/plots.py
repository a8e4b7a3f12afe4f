"""Plots as inline SVG.

Positions are percentages of the frame, so a plot fills any width while its text keeps its size. Names appear
only in the legend, where they can wrap.
"""

import math
from dataclasses import dataclass
from html import escape

from logifold.report.views.view import Plot, Row

#: The number of colours in page.css.
COLOURS = 8


@dataclass(frozen=True)
class Scale:
    """One axis, with its round ticks."""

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
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        if first == last:
            first, last = (first - 1, last) if high >= ceiling else (first, last + 1)
        return Scale(first * step, last * step, [round(place * step, 9) for place in range(first, last + 1)])

    def __call__(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)


def _scales(plot: Plot, rows: list[Row]) -> tuple[Scale, Scale]:
    xs, ys = [row[plot.x] for row in rows], [row[plot.y] for row in rows] + [mark.y for mark in plot.marks]
    if plot.kind == "map":
        margins = [(values, 0.04 * (max(values) - min(values)) or 1) for values in (xs, ys)]
        x, y = (Scale(min(values) - margin, max(values) + margin, []) for values, margin in margins)
        return x, y
    if plot.kind == "reliability":
        return Scale.around(0, 1, 0.2), Scale.around(0, 1, 0.2)
    x = Scale.around(0, 1, 0.2)
    if plot.kind == "steps":
        x = Scale(0, max(xs), [tick for tick in Scale.around(0, max(xs), 1).ticks if tick <= max(xs)])
    return x, Scale.around(min(ys), max(ys), 0.001, ceiling=1)


def _line(style: str, x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line class="{style}" x1="{x1}%" y1="{100 - y1:.2f}%" x2="{x2}%" y2="{100 - y2:.2f}%"/>'


def _dot(style: str, x: float, y: float, radius: float, tip: str = "") -> str:
    tip = tip and f"<title>{escape(tip)}</title>"
    return f'<circle class="{style}" cx="{x}%" cy="{100 - y:.2f}%" r="{radius}">{tip}</circle>'


def _axes(plot: Plot, x: Scale, y: Scale) -> list[str]:
    parts = []
    for tick in y.ticks:
        parts.append(_line("rule", 0, y(tick), 100, y(tick)))
        parts.append(
            f'<text x="-8" y="{100 - y(tick):.2f}%" dy="4" text-anchor="end">{100 * tick:.4g}%</text>'
        )
    for tick in x.ticks:
        text = f"{tick:,.0f}" if plot.kind == "steps" else f"{tick:.0%}"
        parts.append(f'<text x="{x(tick)}%" y="100%" dy="20" text-anchor="middle">{text}</text>')
    if plot.kind == "reliability":
        parts.append(_line("guide", 0, 0, 100, 100))
    return parts


def _series(plot: Plot, rows: list[Row], x: Scale, y: Scale) -> list[str]:
    places, parts = [(x(row[plot.x]), y(row[plot.y])) for row in rows], []
    if plot.kind != "map":
        path = " ".join(f"{across},{100 - up:.2f}" for across, up in places)
        parts.append(
            f'<svg viewBox="0 0 100 100" preserveAspectRatio="none"><polyline points="{path}"/></svg>'
        )
    for row, (across, up) in zip(rows, places, strict=True):
        if plot.kind == "map" and row["wrong"]:
            parts.append(f'<svg x="{across}%" y="{100 - up:.2f}%"><path d="M-3.5-3.5l7 7m0-7l-7 7"/></svg>')
        elif plot.kind == "map":
            parts.append(_dot("faint", across, up, 3.3, row["answer"]))
        elif plot.kind != "curve" or len(rows) == 1:
            if "low" in row:
                parts.append(_line("whisker", across, y(row["low"]), across, y(row["high"])))
            parts.append(_dot("solid", across, up, 3.5, f"{row[plot.y]:.2%} {row.get('newest', '')}"))
    return parts


def plot_html(plot: Plot, rows: list[Row], title: str) -> str:
    """The plot, with its axes' names and its legend."""
    x, y = _scales(plot, rows)
    series: dict[str, list[Row]] = {}
    for row in rows:
        series.setdefault(row[plot.by], []).append(row)
    layers, keys = [], []
    for place, (name, own) in enumerate(series.items()):
        layers.append(f'<g class="c{place % COLOURS}">{"".join(_series(plot, own, x, y))}</g>')
        keys.append(f'<li><i class="key c{place % COLOURS}"></i>{escape(name)}</li>')
    # The vote goes on top of the lines, and the rarest chart on top of the map.
    parts = _axes(plot, x, y) + (layers if plot.kind == "map" else layers[::-1])
    for mark in plot.marks:
        level = y(mark.y)
        parts.append(
            _line("guide", 0, level, 100, level) if mark.x is None else _dot("ring", x(mark.x), level, 6)
        )
        keys.append(
            f'<li><i class="key {"dashes" if mark.x is None else "ring"}"></i>{escape(mark.label)}</li>'
        )
    return (
        f'<div class="plot {plot.kind}"><div class="axis">{plot.y_label}</div><div class="frame">'
        f'<svg width="100%" height="100%" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
        f'</div><div class="axis across">{plot.x_label}</div></div><ul class="legend">{"".join(keys)}</ul>'
    )
