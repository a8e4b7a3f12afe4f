"""What a rule learns from: every chart's answers on the one validation set."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.voting.copies import find_originals, first_alike
from logifold.voting.outputs import Logits, take_charts, take_rows
from logifold.voting.targets import Atlas, Targets, flat_target, owners

#: By default, how many of so many validation rows are calibration rows. It is linear between these, and half
#: beyond them. The vote fits about as well on 250 rows as on 500, while a promise needs every row it can get.
DEFAULT_MARKS = {0: 0, 500: 250, 1000: 750, 4000: 2000}


def own_order(n_rows: int, seed: int = 0) -> Tensor:
    """A seeded permutation that has nothing in common with a user's shuffle of the same seed."""
    salted = zlib.crc32(f"logifold rows {seed}".encode())
    return torch.randperm(n_rows, generator=torch.Generator().manual_seed(salted))


def count_marks(n_rows: int, share: float | None = None) -> int:
    """How many of so many validation rows are calibration rows.

    >>> [count_marks(n_rows) for n_rows in (400, 1000, 2500, 9000)], count_marks(1000, 0.5)
    ([200, 750, 1375, 4500], 500)
    """
    if share is None:
        return int(np.interp(n_rows, list(DEFAULT_MARKS), list(DEFAULT_MARKS.values()), right=n_rows / 2))
    if not 0 <= share < 1:
        raise LogifoldError(f"The calibration share must be at least 0 and below 1, not {share}.")
    return int(share * n_rows)


def rows_for_marks(n_marks: float, share: float | None = None) -> float:
    """The inverse of `count_marks`, for a share above 0."""
    if share is None:
        return float(np.interp(n_marks, list(DEFAULT_MARKS.values()), list(DEFAULT_MARKS), right=2 * n_marks))
    return n_marks / share


def mark_calibration(n_rows: int, share: float | None = None, seed: int = 0) -> Tensor:
    """Draw the rows that choose nothing, as a (rows,) mask.

    The draw ignores the labels, so the marked rows are as independent as the validation set itself.
    """
    return own_order(n_rows, seed) < count_marks(n_rows, share)


def mark_groups(groups: Tensor, share: float | None = None, seed: int = 0) -> Tensor:
    """`mark_calibration` by whole groups, for their (rows,) numbers from 0."""
    return mark_calibration(int(groups.max()) + 1, share, seed)[groups]


def representatives(groups: Tensor) -> Tensor:
    """For each row, the position of the one row that is drawn from its group: (rows,), on the CPU."""
    order = own_order(len(groups), 1)
    return order[first_alike(groups.cpu()[order])][order.argsort()]


def chart_accuracy(logits: Tensor, targets: Targets, labels: Tensor, n_classes: int) -> float:
    """A chart's accuracy on the rows whose label lies in its flat target; 0 if there are none.

    ``logits`` is (rows, targets) and ``labels`` (rows,) class positions.
    """
    truth = owners(targets, n_classes).to(labels.device)[labels]
    return int((logits.argmax(1) == truth).sum()) / max(int((truth >= 0).sum()), 1)


@dataclass(frozen=True)
class Evidence:
    """The validation set as the charts saw it.

    Attributes:
        atlas: The classes, and each chart's targets.
        logits: Per chart, (rows, targets). A chart may be read from disk each time it is asked for.
        labels: (rows,) class positions.
        calibration: (rows,) mask of the rows that must choose nothing if a promise is to hold.
        trained: The charts that are known to have been trained on these rows.
        groups: (rows,) a number shared by the rows that belong together, as one patient's do.
        out_of_fold: Whether each row was answered by one fold's model, and new rows are answered by others.
        weights: (rows,) on the CPU, how much each row counts in the glued vote's fit. They are positive.
        runs: Per chart, the training run that it came from. One that is not listed is a run of its own.
        heads: The charts that are heads on another's embeddings.
        distances: Those of them whose largest logit tells how near a row lies to their training rows.
        share: That of the rows which were drawn for calibration, unless it is the default for their number.
    """

    atlas: Atlas
    logits: Logits
    labels: Tensor
    calibration: Tensor
    trained: frozenset[str] = frozenset()
    groups: Tensor | None = None
    out_of_fold: bool = False
    weights: Tensor | None = None
    runs: Mapping[str, str] = field(default_factory=dict)
    heads: frozenset[str] = frozenset()
    distances: frozenset[str] = frozenset()
    share: float | None = None

    def rows(self, mask: Tensor) -> "Evidence":
        """The evidence of the rows in a (rows,) mask."""
        kept = mask.nonzero().squeeze(1)
        logits = take_rows(self.logits, kept)
        groups = None if self.groups is None else self.groups[kept]
        labels = self.labels[kept]
        calibration = self.calibration[kept]
        weights = None if self.weights is None else self.weights[kept.cpu()]
        return replace(
            self, logits=logits, labels=labels, calibration=calibration, groups=groups, weights=weights
        )

    def at_most(self, n_rows: int) -> "Evidence":
        """The evidence of a seeded sample of the rows, if there are more than so many."""
        if len(self.labels) <= n_rows:
            return self
        order = torch.randperm(len(self.labels), generator=torch.Generator().manual_seed(1))
        return self.rows((order < n_rows).to(self.labels.device))

    def independent(self) -> Tensor:
        """The (rows,) mask of one row from each group, drawn at random. Without groups it is every row."""
        if self.groups is None:
            return torch.ones_like(self.calibration)
        return (representatives(self.groups) == torch.arange(len(self.labels))).to(self.labels.device)

    def originals(self) -> Tensor:
        """For each row, the position of its first copy: (rows,), on the CPU."""
        charts = ((self.logits[name], targets) for name, targets in self.atlas.charts.items())
        return find_originals(charts, self.labels, len(self.atlas.classes))

    def units(self) -> Tensor:
        """(rows,) numbers from 0, on the CPU, shared by the rows that stay together: a group, or copies."""
        first = self.originals() if self.groups is None else self.groups.cpu()
        return first.unique(return_inverse=True)[1]

    def distinct(self) -> "Evidence":
        """The evidence with one row of each set of copies."""
        first = self.originals() == torch.arange(len(self.labels))
        return self if first.all() else self.rows(first.to(self.labels.device))

    def for_choosing(self) -> "Evidence":
        """The rows that may train, keep or remove members: all but the calibration rows."""
        return self.rows(~self.calibration)

    def charts(self, names: Iterable[str]) -> "Evidence":
        """The evidence of some of the charts."""
        atlas = Atlas(self.atlas.classes, {name: self.atlas.charts[name] for name in names})
        logits = take_charts(self.logits, atlas.charts, len(self.labels))
        return replace(self, atlas=atlas, logits=logits, trained=self.trained.intersection(atlas.charts))

    def sound(self) -> "Evidence":
        """Without the charts that were trained on these rows, as far as the others know their classes."""
        if not self.trained:
            return self
        known = {name: flat_target(targets) for name, targets in self.atlas.charts.items()}
        covered = frozenset[int]().union(*(known[name] for name in known if name not in self.trained))
        return self.charts(name for name in known if name not in self.trained or known[name] - covered)

    def accuracy(self, chart: str) -> float:
        """The chart's accuracy inside its flat target."""
        targets = self.atlas.charts[chart]
        return chart_accuracy(self.logits[chart], targets, self.labels, len(self.atlas.classes))
