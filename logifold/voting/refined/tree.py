"""The target tree: flat targets ordered by inclusion, with their charts cut into pages."""

from collections.abc import Sequence
from dataclasses import dataclass

from logifold.errors import LogifoldError
from logifold.limits import MAX_TREE_NODES
from logifold.voting.targets import Atlas, flat_target

FIRST_PAGE = 50


@dataclass(frozen=True)
class Node:
    """One flat target at one place in the tree.

    Attributes:
        classes: Sorted class positions.
        pages: The names of its charts, best first, in pages of 50, 50, 100, 200, ...
        depth: 0 for the root. A node's parent is the nearest earlier node of smaller depth.
    """

    classes: tuple[int, ...]
    pages: tuple[tuple[str, ...], ...]
    depth: int


def target_tree(atlas: Atlas, ranked: Sequence[str]) -> list[Node]:
    """The nodes in walk order, for charts ranked best first. The root has no page if no chart is full."""
    root = frozenset(range(len(atlas.classes)))
    charts: dict[frozenset[int], list[str]] = {root: []}
    for name in ranked:
        charts.setdefault(flat_target(atlas.charts[name]), []).append(name)
    children = _count_and_link(list(charts))
    nodes = []
    stack = [(root, 0)]
    while stack:
        classes, depth = stack.pop()
        nodes.append(Node(tuple(sorted(classes)), _pages(charts[classes]), depth))
        stack += [(child, depth + 1) for child in reversed(children[classes])]
    return nodes


def _count_and_link(flats: list[frozenset[int]]) -> dict[frozenset[int], list[frozenset[int]]]:
    """Each flat target's children, in the order given.

    A flat target appears under each of its parents, so the tree can be exponentially larger than this graph.
    """
    rank = {flat: position for position, flat in enumerate(flats)}
    by_size = sorted(flats, key=len)
    children = {}
    size = dict[frozenset[int], int]()
    smaller = 0
    for flat in by_size:
        while len(by_size[smaller]) < len(flat):
            smaller += 1
        maximal: list[frozenset[int]] = []
        for inner in reversed(by_size[:smaller]):
            if inner < flat and not any(map(inner.__lt__, maximal)):
                maximal.append(inner)
        children[flat] = sorted(maximal, key=rank.__getitem__)
        size[flat] = 1 + sum(size[child] for child in maximal)
        if size[flat] > MAX_TREE_NODES:
            raise LogifoldError(
                f"The target tree would have more than the limit of {MAX_TREE_NODES:,} nodes, because many "
                "flat targets overlap. Use the glued rule, which needs no tree, or a smaller committee."
            )
    return children


def _pages(names: list[str]) -> tuple[tuple[str, ...], ...]:
    pages = []
    start = 0
    stop = FIRST_PAGE
    while start < len(names):
        pages.append(tuple(names[start:stop]))
        start = stop
        stop = 2 * stop
    return tuple(pages)
