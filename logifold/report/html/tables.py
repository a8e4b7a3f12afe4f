"""Tables, heat maps and galleries as HTML. Every name is escaped here."""

import base64
from html import escape

from logifold.report.views.images import ink
from logifold.report.views.view import Cell, Column, Grid, Row, Table, count, percent, points

#: A longer name loses its middle in a heat map's margin, and is whole in the tooltip.
LONGEST = 28
DEEPEST = 6
#: A heat map with more columns fits neither half of a wide page nor a phone.
NARROW_GRID = 11


def _image(png: bytes, style: str, description: str) -> str:
    data = base64.b64encode(png).decode()
    return f'<img class="{style}" alt="{description}" src="data:image/png;base64,{data}">'


def _difference(row: Row, rows: list[Row]) -> str:
    """A dot with its interval, on a scale that all the rows share."""
    ends = [0.0, *(other[key] for other in rows for key in ("low", "high") if other[key] is not None)]
    span = max(ends) - min(ends) or 1

    def at(value: float) -> str:
        return f"{4 + 92 * (value - min(ends)) / span:.1f}%"

    shapes, text = f'<line class="guide" x1="{at(0)}" x2="{at(0)}" y1="0" y2="100%"/>', ""
    if row["difference"] is not None:
        tone, text = (
            "good" if row["low"] > 0 else "bad" if row["high"] < 0 else "noise",
            points(row["difference"]),
        )
        shapes += (
            f'<g class="{tone}"><title>{points(row["low"])} to {points(row["high"])}</title>'
            f'<line x1="{at(row["low"])}" x2="{at(row["high"])}" y1="50%" y2="50%"/>'
            f'<circle cx="{at(row["difference"])}" cy="50%" r="3.5"/></g>'
        )
    return f'<div class="measure"><span>{text}</span><svg height="24">{shapes}</svg></div>'


def _value(column: Column, row: Row, rows: list[Row]) -> str:
    value = row[column.key]
    match column.kind:
        case "difference":
            return _difference(row, rows)
        case "bar":
            width = 100 * value / (max(other[column.key] for other in rows) or 1)
            bar = '<rect class="track" width="100%" height="8" rx="2"/>'
            bar += f'<rect width="{width:.1f}%" height="8" rx="2"/>'
            return f'<div class="measure"><span>{percent(value, 1)}</span><svg height="8">{bar}</svg></div>'
        case "percent":
            return percent(value)
        case "share":
            return percent(value, 1)
        case "count":
            return f"{value:,}"
        case "signed":
            return f"{value:+,}".replace("-", "\N{MINUS SIGN}") if value else "0"
        case "level":
            return f"{value:.4f}"
    remark = row.get(column.remark or "")
    text = escape(value) + (f"<small>{escape(remark)}</small>" if remark else "")
    if depth := row.get("depth"):
        return f'<div class="branch" style="margin-left:{14 * (min(depth, DEEPEST) - 1)}px">{text}</div>'
    return text


def table_html(table: Table, rows: list[Row]) -> str:
    """The first rows, and the others behind a fold."""

    def lines(part: list[Row]) -> str:
        stressed = None if table.stress is None else rows[table.stress]
        return "".join(
            ('<tr class="stress">' if row is stressed else "<tr>")
            + "".join(
                f'<td class="{column.kind}">{_value(column, row, rows)}</td>' for column in table.columns
            )
            + "</tr>"
            for row in part
        )

    head = "".join(f'<th class="{column.kind}">{escape(column.heading)}</th>' for column in table.columns)
    start = f'<table class="rows"><thead><tr>{head}</tr></thead><tbody>'
    shown = len(rows) if len(rows) <= table.shown + 2 else table.shown
    html = f"{start}{lines(rows[:shown])}</tbody></table>"
    for name, accuracy in table.footer.items():
        html += f'<div class="under"><span>{escape(name)}</span><b>{percent(accuracy)}</b></div>'
    if rest := rows[shown:]:
        html += f"<details><summary>{count(len(rest), 'more row')}</summary>"
        html += f"{start}{lines(rest)}</tbody></table></details>"
    return html


def _margin(name: str) -> str:
    if len(name) <= LONGEST:
        return f"<span>{escape(name)}</span>"
    short = f"{name[: LONGEST // 2 - 1]}\N{HORIZONTAL ELLIPSIS}{name[-LONGEST // 2 :]}"
    return f'<span title="{escape(name)}">{escape(short)}</span>'


def _cell(cell: Cell | None) -> str:
    if cell is None:
        return "<td></td>"
    dark = " dark" if cell.strength > 0.76 and cell.hue != "amber" else ""
    return f'<td class="{cell.hue}{dark}" style="--ink:{ink(cell.strength):.2f}">{cell.text}</td>'


def _miniature(grid: Grid) -> str:
    """The whole of a wide heat map without its text, which only a narrow screen shows."""
    squares = "".join(
        f'<rect class="{cell.hue}" x="{x}" y="{y}" width="1" height="1" opacity="{ink(cell.strength):.2f}"/>'
        for y, cells in enumerate(grid.cells)
        for x, cell in enumerate(cells)
        if cell
    )
    return f'<svg viewBox="0 0 {len(grid.column_names)} {len(grid.row_names)}">{squares}</svg>'


def grid_html(grid: Grid) -> str:
    """A heat map that scrolls sideways under its row names where the screen is narrow."""
    upright = all(len(name) <= 3 for name in grid.column_names)
    head = "".join(f"<th>{_margin(name)}</th>" for name in grid.column_names)
    lines = "".join(
        f"<tr><th>{_margin(name)}</th>{''.join(map(_cell, cells))}</tr>"
        for name, cells in zip(grid.row_names, grid.cells, strict=True)
    )
    keys = "".join(f'<li><i class="key {hue}"></i>{meaning}</li>' for hue, meaning in grid.legend.items())
    above = _image(grid.overview, "overview", "Every chart against every class") if grid.overview else ""
    if len(grid.column_names) > NARROW_GRID:
        above += (
            f'<div class="miniature">{"" if above else _miniature(grid)}The table scrolls sideways.</div>'
        )
    return (
        above
        + f'<div class="scroll" tabindex="0"><table class="grid{"" if upright else " turned"}">'
        + f"<thead><tr><td>{grid.corner}</td>{head}</tr></thead><tbody>{lines}</tbody></table></div>"
        + (keys and f'<ul class="legend">{keys}</ul>')
    )


def gallery_html(rows: list[Row]) -> str:
    """A card for each input."""
    cards = []
    for row in rows:
        tag = "" if row["accepted"] else '<span class="tag">not accepted</span>'
        tone = "" if row["label"] is None else "good" if row["label"] == row["answer"] else "bad"
        label = "" if row["label"] is None else f"<div>labelled <b>{escape(row['label'])}</b></div>"
        named = "" if row["id"] is None else f", {escape(row['id'])}"
        reasons = "".join(f"<li>{escape(line)}</li>" for line in row["reasons"].splitlines())
        image = _image(row["image"], "input", "The input") if "image" in row else ""
        cards.append(
            f'<article><div class="case">{image}<div><small>row {row["row"]}{named} {tag}</small>'
            f'<div>said <b class="{tone}">{escape(row["answer"])}</b> at {percent(row["confidence"], 1)}'
            f"</div>{label}</div></div><ul>{reasons}</ul></article>"
        )
    return f'<div class="gallery">{"".join(cards)}</div>'
