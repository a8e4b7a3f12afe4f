"""Pictures of a graph's arrows, and of its chambers in the plane."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

from logifold.errors import LogifoldError
from logifold.logic.geometry.cells import MAX_CHAMBERS, Cell
from logifold.logic.graph import STAR, Graph, Value
from logifold.logic.inputs import as_box

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _axes(ax: "Axes | None") -> "Axes":
    import matplotlib.pyplot as plt

    return plt.subplots()[1] if ax is None else ax


def _colour(graph: Graph, value: Value) -> str:
    """An integer keeps its colour from one picture to the next."""
    return (
        "0.85" if value == STAR else f"C{value % 10 if isinstance(value, int) else graph.values.index(value)}"
    )


def _name(value: Value) -> str:
    return "*" if value == STAR else str(value)


def _clip(polygon: np.ndarray, cell: Cell) -> np.ndarray:
    """The corners of the part of a convex polygon that lies in the cell's closure."""
    for weight, bias in zip(cell.weight.numpy(), cell.bias.numpy(), strict=True):
        heights = polygon @ weight + bias
        kept = []
        for start, end, a, b in zip(
            polygon, np.roll(polygon, -1, 0), heights, np.roll(heights, -1), strict=True
        ):
            if a >= 0:
                kept.append(start)
            if (a >= 0) != (b >= 0):
                kept.append(start + (end - start) * a / (a - b))
        polygon = np.array(kept).reshape(-1, 2)
    return polygon


def draw_chambers(
    graph: Graph, low: Any, high: Any, ax: "Axes | None" = None, limit: int = MAX_CHAMBERS
) -> "Axes":
    """Fill each path's cell inside a rectangle with the colour of its value."""
    from matplotlib.collections import PolyCollection
    from matplotlib.patches import Patch

    if graph.dimension != 2:
        raise LogifoldError(f"Chambers are drawn in the plane, but the graph is on R^{graph.dimension}.")
    paths = graph.paths((low, high), limit)
    ax = _axes(ax)
    (left, bottom), (right, top) = (corner.tolist() for corner in as_box(low, high))
    frame = np.array([[left, bottom], [right, bottom], [right, top], [left, top]])
    polygons = [_clip(frame, p.cell) for p in paths]
    colours = [_colour(graph, p.value) for p in paths]
    ax.add_collection(PolyCollection(polygons, facecolors=colours, edgecolors="white", linewidths=0.5))
    shown = sorted({path.value for path in paths})
    ax.legend(handles=[Patch(color=_colour(graph, v), label=_name(v)) for v in shown], loc="upper right")
    ax.set(xlim=(left, right), ylim=(bottom, top))
    return ax


def draw_graph(graph: Graph, ax: "Axes | None" = None, limit: int = 100) -> "Axes":
    """Draw the arrows that some point takes, from the source on the left to the sinks on the right."""
    paths = graph.paths(limit=limit)
    ax = _axes(ax)
    arrows: dict[tuple[Graph, Graph | Value], dict[str, None]] = defaultdict(dict)
    depth: dict[Graph | Value, int] = {}
    for path in paths:
        heads = (*path.vertices[1:], path.value)
        for steps, (tail, pattern, head) in enumerate(zip(path.vertices, path.patterns, heads, strict=True)):
            arrows[tail, head][pattern] = None
            depth[tail] = max(depth.get(tail, 0), steps)
    depth |= dict.fromkeys(sorted({path.value for path in paths}), max(depth.values()) + 1)
    place: dict[Graph | Value, np.ndarray] = {}
    for x in set(depth.values()):
        column = [vertex for vertex in depth if depth[vertex] == x]
        # Odd columns are shifted, so that an arrow which skips one misses its vertices.
        place |= {
            v: np.array([x, -(row + 0.5 + 0.4 * (x % 2)) / len(column)]) for row, v in enumerate(column)
        }
    for (tail, head), patterns in arrows.items():
        style = {"arrowstyle": "->", "color": "0.5", "shrinkA": 6, "shrinkB": 12}
        ax.annotate("", tuple(place[head]), tuple(place[tail]), arrowprops=style)
        x, y = 0.6 * place[tail] + 0.4 * place[head]
        box = {"color": "white", "pad": 1}
        ax.text(x, y, "\n".join(patterns), ha="center", va="center", family="monospace", size=8, bbox=box)
    for vertex, (x, y) in place.items():
        if isinstance(vertex, Graph):
            ax.plot(x, y, "o", color="0.2")
        else:
            circle = {"boxstyle": "round", "color": _colour(graph, vertex)}
            ax.text(x, y, _name(vertex), ha="center", va="center", bbox=circle)
    ax.set(xlim=(-0.2, max(depth.values()) + 0.2), ylim=(-1, 0))
    ax.set_axis_off()
    return ax
