"""Logifolds over R^n x {classes} (3.9, 3.11): charts with domains and weights."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.logic.fuzzy import FuzzyGraph
from logifold.logic.graph import STAR, Graph
from logifold.logic.inputs import as_count, as_numbers
from logifold.logic.semilinear import SemilinearSet
from logifold.logic.states import SLACK


@dataclass(frozen=True, eq=False)
class LocalChart:
    """A local model, where it applies, and how much it counts there.

    Attributes:
        model: A `Graph` whose values are class positions or `STAR`, a `FuzzyGraph` whose outcomes are the
            classes, or a function from points to (rows, classes) probabilities.
        domain: A `SemilinearSet`, or a function from points to a (rows,) mask. By default, everywhere.
        weight: A number, or a function from points to (rows,) numbers.
    """

    model: Graph | FuzzyGraph | Callable[[Tensor], Any]
    domain: SemilinearSet | Callable[[Tensor], Any] | None = None
    weight: float | Callable[[Tensor], Any] = 1.0

    def _weights(self, points: Tensor) -> Tensor:
        weights = torch.zeros(len(points), dtype=torch.float64)
        inside = torch.ones(len(points), dtype=torch.bool)
        if self.domain is not None:
            mask = (
                self.domain.contains(points)
                if isinstance(self.domain, SemilinearSet)
                else self.domain(points)
            )
            inside = _shaped(mask, "A domain's answer", len(points)) != 0
        if count := int(inside.sum()):
            weight = self.weight(points[inside]) if callable(self.weight) else [self.weight] * count
            weights[inside] = _shaped(weight, "A weight", count)
        return weights

    def _probabilities(self, points: Tensor, n_classes: int) -> Tensor:
        if isinstance(self.model, Graph):
            if not set(self.model.values) <= {STAR, *range(n_classes)}:
                raise LogifoldError(f"A chart's values must be STAR or class positions below {n_classes}.")
            return (self.model(points)[:, None] == torch.arange(n_classes)).double()
        given = self.model.probabilities(points) if isinstance(self.model, FuzzyGraph) else self.model(points)
        return _shares(
            _shaped(given, "A chart's probabilities", len(points), n_classes), "A chart's probabilities"
        )


def _shaped(values: Any, what: str, *shape: int) -> Tensor:
    values = as_numbers(values, what)
    if values.shape != shape:
        raise LogifoldError(f"{what} must be shaped {shape}, not {tuple(values.shape)}.")
    return values


def _shares(values: Tensor, what: str) -> Tensor:
    if (wrong := (values < 0).any(1) | (values.sum(1) > 1 + SLACK)).any():
        raise LogifoldError(
            f"{what} must be at least 0 and add up to at most 1 at each point, "
            f"not {values[wrong][0].tolist()}. Scale them."
        )
    return values


class Logifold:
    """Charts glued by their weights. They need not agree where they overlap.

    >>> from logifold.logic.guards import Affine
    >>> charts = [LocalChart(Graph(Affine([1], -cut), {"+": 1, "-": 0}), weight=0.5) for cut in (0, 2)]
    >>> Logifold(charts, n_classes=2).membership([[1], [3]]).tolist()
    [[0.5, 0.5], [0.0, 1.0]]
    """

    def __init__(self, charts: Iterable[LocalChart], n_classes: int) -> None:
        self.charts = tuple(charts)
        self.n_classes = as_count(n_classes, "`n_classes`")
        if not self.charts or not all(isinstance(chart, LocalChart) for chart in self.charts):
            raise LogifoldError(
                "A logifold needs at least one chart, each a `LocalChart(model, domain, weight)`."
            )

    def weights(self, points: Any) -> Tensor:
        """Each chart's weight, which is 0 outside its domain. Shape (rows, charts)."""
        points = as_batch(points)
        return _shares(
            torch.stack([chart._weights(points) for chart in self.charts], dim=1), "The charts' weights"
        )

    def membership(self, points: Any) -> Tensor:
        """How far each (point, class) belongs to the space (equation 3.2). Shape (rows, classes)."""
        points = as_batch(points)
        total = torch.zeros(len(points), self.n_classes, dtype=torch.float64)
        for chart, weight in zip(self.charts, self.weights(points).T, strict=True):
            if (rows := weight > 0).any():
                total[rows] += weight[rows, None] * chart._probabilities(points[rows], self.n_classes)
        return total

    def __call__(self, points: Any) -> Tensor:
        """The first class of largest membership, or `STAR` where all are 0. Shape (rows,)."""
        membership = self.membership(points)
        return membership.argmax(1).where(membership.any(1), STAR)


def as_batch(points: Any) -> Tensor:
    """Tensors stay as they are, since a chart may be a network with a type and a device of its own."""
    return points if isinstance(points, Tensor) else as_numbers(points, "Points")
