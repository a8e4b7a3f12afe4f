"""Approximation by boxes (3.6), and the repeated cover that makes a logifold (3.7, 3.10)."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.logic.graph import STAR, Graph
from logifold.logic.guards import Affine
from logifold.logic.inputs import as_box, as_count, as_numbers, as_points
from logifold.logic.logifolds import LocalChart, Logifold

#: The most points that one round draws.
MAX_SAMPLE = 2**20
#: The most boxes in one graph.
MAX_BOXES = 20_000
#: The most cuts on the way to a box.
MAX_DEPTH = 200
#: The chance, over the seed, that the error is not below epsilon after all.
RISK = 1e-6

Function = Callable[[Tensor], Any]


def _as_labels(labels: Any, rows: int) -> Tensor:
    labels = as_numbers(labels, "Labels")
    if labels.shape != (rows,) or (labels < 0).any() or labels.frac().any():
        raise LogifoldError(f"Labels must be {rows:,} class positions, one whole number from 0 up per point.")
    return labels.long()


def _as_sample(points: Any, labels: Any, depth: int) -> tuple[Tensor, Tensor]:
    points = as_points(points)
    if not points.numel() or as_count(depth, "`depth`") > MAX_DEPTH:
        raise LogifoldError(f"A sample needs at least one point, and a `depth` of at most {MAX_DEPTH}.")
    return points, _as_labels(labels, len(points))


def _boxes(points: Tensor, labels: Tensor, low: Tensor, high: Tensor, depth: int) -> Graph:
    """Halve the box until each part holds one label; a part that still holds several gets `STAR`."""
    axes = torch.eye(len(low))
    size = (high - low).where(high > low, 1)
    boxes = itertools.count(2)

    def grow(points: Tensor, labels: Tensor, depth: int) -> Graph | int:
        if (labels == labels[0]).all():
            return int(labels[0])
        least, most = points.aminmax(dim=0)
        if depth == 0 or torch.equal(least, most):
            return STAR
        if next(boxes) > MAX_BOXES:
            raise LogifoldError(
                f"This takes more than {MAX_BOXES:,} boxes. Choose a larger `epsilon` or a smaller `depth`."
            )
        axis = ((most - least) / size).argmax()
        # Between neighbouring floats the middle may round down, which would leave one part empty.
        cut = torch.maximum(least[axis] / 2 + most[axis] / 2, least[axis].nextafter(most[axis]))
        above = points[:, axis] >= cut
        parts = {
            sign: grow(points[rows], labels[rows], depth - 1) for sign, rows in (("+", above), ("-", ~above))
        }
        return Graph(Affine(axes[axis], -cut), parts)

    inside = grow(points, labels, depth)
    values = inside.values if isinstance(inside, Graph) else (inside,)
    walls = Affine(torch.cat([axes, -axes]), torch.cat([-low, high]))
    return Graph._lazy(walls, lambda pattern: STAR if "-" in pattern else inside, (STAR, *values))


def approximate_sample(points: Any, labels: Any, depth: int = MAX_DEPTH) -> Graph:
    """A graph of boxes that gives each point of the sample its label or `STAR`, never another label.

    `STAR` stands outside the sample's bounding box, and where labels still mix after ``depth`` cuts.

    >>> approximate_sample([[0], [1], [1], [4]], [0, 0, 1, 1])([[0], [1], [3], [9]])
    tensor([ 0, -1,  1, -1])
    """
    points, labels = _as_sample(points, labels, depth)
    return _boxes(points, labels, points.amin(0), points.amax(0), depth)


def cover_sample(points: Any, labels: Any, depth: int = 4) -> Logifold:
    """A logifold in which each chart, ``depth`` cuts finer than the last, takes what is still `STAR`."""
    points, labels = _as_sample(points, labels, depth)
    low = points.amin(0)
    high = points.amax(0)
    n_classes = int(labels.max()) + 1
    graphs: list[Graph] = []
    for cuts in range(depth, MAX_DEPTH + depth, depth):
        graph = _boxes(points, labels, low, high, min(cuts, MAX_DEPTH))
        left = graph(points) == STAR
        if not left.all():
            graphs.append(graph)
            points, labels = points[left], labels[left]
        if (points == points[:1]).all():
            break
    return _glue(graphs or [graph], lambda answers, _: answers != STAR, n_classes)


def _first_to_hold(graphs: list[Graph], holds: Callable[[Tensor, Tensor], Tensor], points: Any) -> Tensor:
    """For each point, the position of the first graph whose answer holds there, or ``len(graphs)``."""
    points = as_points(points)
    first = torch.full((len(points),), len(graphs))
    rows = torch.arange(len(points))
    for position, graph in enumerate(graphs):
        if len(rows):
            held = holds(graph(points[rows]), points[rows])
            first[rows[held]] = position
            rows = rows[~held]
    return first


def _glue(graphs: list[Graph], holds: Callable[[Tensor, Tensor], Tensor], n_classes: int) -> Logifold:
    def domain(position: int, points: Tensor) -> Tensor:
        return _first_to_hold(graphs[: position + 1], holds, points) == position

    return Logifold([LocalChart(graph, partial(domain, i)) for i, graph in enumerate(graphs)], n_classes)


def _rounds(
    function: Function, low: Tensor, high: Tensor, epsilon: float, seed: int
) -> Iterator[tuple[Tensor, Tensor, Callable[[Tensor], bool]]]:
    """Ever larger fresh samples, each with a test of whether a masked part of it measures below epsilon."""
    from scipy.stats import binom

    volume = float((high - low).prod())
    if not (isinstance(epsilon, Real) and float(epsilon) > 0 and 0 < volume < torch.inf):
        raise LogifoldError(f"`epsilon` and the box's volume must be positive, not {epsilon!r} and {volume}.")
    share = min(float(epsilon) / volume, 1)
    sizes = [2**k for k in range(8, MAX_SAMPLE.bit_length())]

    def small(count: int, size: int) -> bool:
        return bool(binom.cdf(count, size, share) <= RISK / len(sizes))

    generator = torch.Generator().manual_seed(as_count(seed, "`seed`", 0))
    if small(0, MAX_SAMPLE):
        for size in sizes:
            points = low + (high - low) * torch.rand(size, len(low), generator=generator, dtype=torch.float64)
            yield (
                points,
                _as_labels(function(points.clone()), size),
                lambda mask: small(int(mask.sum()), len(mask)),
            )
    raise LogifoldError(
        f"{MAX_SAMPLE:,} points do not show an error below {epsilon:g} in a box of volume {volume:g}. "
        "Choose a larger `epsilon` or a smaller box."
    )


def approximate(function: Function, low: Any, high: Any, epsilon: float, seed: int = 0) -> Graph:
    """A graph of boxes that equals the function on a box, outside a set of volume below ``epsilon``.

    The function maps (rows, dimension) float64 points to class positions. The volume is bounded on fresh
    points by a binomial test, which is wrong with probability at most `RISK`.
    """
    low, high = as_box(low, high)
    graph = None
    rounds = _rounds(function, low, high, epsilon, seed)
    while True:
        points, labels, is_small = next(rounds)
        if graph is not None and is_small(graph(points) != labels):
            return graph
        graph = _boxes(points, labels, low, high, MAX_DEPTH)


def cover(function: Function, low: Any, high: Any, epsilon: float, seed: int = 0) -> Logifold:
    """A logifold on the function's graph that leaves out a volume below ``epsilon``, as in `approximate`.

    Each chart is fitted to what the earlier ones left. As in the theorem, its domain is the part of that on
    which it equals the function, so asking for the domain calls the function.
    """
    low, high = as_box(low, high)

    def agrees(answers: Tensor, points: Tensor) -> Tensor:
        answered = answers != STAR
        if answered.any():
            right = answers[answered] == _as_labels(function(points[answered]), int(answered.sum()))
            answered[answered.clone()] = right
        return answered

    graphs: list[Graph] = []
    n_classes = 1
    for points, labels, is_small in _rounds(function, low, high, epsilon, seed):
        n_classes = max(n_classes, int(labels.max()) + 1)
        left = _first_to_hold(graphs, agrees, points) == len(graphs)
        if graphs and is_small(left):
            break
        if left.any():
            graphs.append(_boxes(points[left], labels[left], low, high, MAX_DEPTH))
    return _glue(graphs, agrees, n_classes)
