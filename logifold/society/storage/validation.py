"""A society's one validation set."""

from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.files import fingerprint, tensor_digest
from logifold.members.member import Member
from logifold.voting.copies import find_originals
from logifold.voting.evidence import mark_calibration
from logifold.voting.targets import resolve_targets


def first_marks(header: dict[str, Any], member: Member, logits: Tensor, labels: Tensor) -> Tensor:
    """A new society's (rows,) calibration mask. Copies, as its first member shows them, share one mark."""
    classes = header["classes"]
    chart = logits, resolve_targets(classes, member.targets, member.name)
    marks = mark_calibration(len(labels), header["calibration"], header["seed"])
    return marks[find_originals([chart], labels, len(classes))]


@dataclass(frozen=True)
class Validation:
    """The rows that every member answers.

    Attributes:
        labels: (rows,) class positions.
        calibration: (rows,) mask of the rows that choose nothing.
        sample_ids: One per row, where the data has them.
        groups: (rows,) a number shared by the rows that belong together.
        folds: (rows,) the fold whose model answered each row, or -1 where the mean of all did.
        key: What members file their logits under. By default a digest of the labels and the marks.
    """

    labels: Tensor
    calibration: Tensor
    sample_ids: list[str] | None
    groups: Tensor | None = None
    folds: Tensor | None = None
    key: str = ""

    def __post_init__(self) -> None:
        if not self.key:
            digests = [tensor_digest(self.labels), tensor_digest(self.calibration)]
            object.__setattr__(self, "key", fingerprint(digests))

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Those that it has, by name."""
        return {key: value for key, value in vars(self).items() if isinstance(value, Tensor)}

    def followed_by(self, other: "Validation") -> "Validation":
        """These rows and then some others, which are in no fold and in no group of these."""
        parts = (self, other)
        groups = None
        folds = None
        if self.groups is not None or other.groups is not None:
            own = [torch.arange(len(part.labels)) if part.groups is None else part.groups for part in parts]
            groups = torch.cat([own[0], own[1] + own[0].max() + 1])
        if self.folds is not None:
            folds = torch.cat([self.folds, self.folds.new_full(other.labels.shape, -1)])
        ids = [*self.sample_ids, *other.sample_ids] if self.sample_ids and other.sample_ids else None
        labels = torch.cat([self.labels, other.labels])
        marks = torch.cat([self.calibration, other.calibration])
        return Validation(labels, marks, ids, groups, folds)

    def rows(self, mask: Tensor) -> "Validation":
        """The rows in a (rows,) mask, as a set of their own."""
        ids = self.sample_ids and list(compress(self.sample_ids, mask.tolist()))
        tensors: dict[str, Any] = {name: tensor[mask] for name, tensor in self.tensors.items()}
        return Validation(sample_ids=ids, **tensors)

    def require_same(self, labels: Tensor, sample_ids: list[str] | None, chart: str) -> None:
        """Refuse a chart that was validated on other rows, or in another order."""
        if len(labels) != len(self.labels):
            fault = f"it has {len(labels):,} rows and the society's has {len(self.labels):,}"
        elif (differing := (labels != self.labels).nonzero()).numel():
            fault = f"their labels differ, first at row {int(differing[0])}"
        elif sample_ids is not None and self.sample_ids is not None and sample_ids != self.sample_ids:
            theirs, ours = next(
                pair for pair in zip(sample_ids, self.sample_ids, strict=True) if len(set(pair)) > 1
            )
            fault = f"it has the sample {theirs!r} where the society's has {ours!r}"
        else:
            return
        raise LogifoldError(
            f"The validation set of chart {chart!r} does not line up with the society's: {fault}. "
            "Every member must answer the same rows in the same order, those of classes it does not know "
            "too. To move the society to new rows, call `revalidate` first."
        )
