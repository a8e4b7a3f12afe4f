"""Validation rows whose label is likely to be wrong."""

from dataclasses import dataclass

import torch
from torch import Tensor

from logifold.voting.cross_fitting import cross_fitted
from logifold.voting.evidence import Evidence
from logifold.voting.glued.rule import plain_glued
from logifold.voting.targets import ClassName

#: The rows that each fit takes at most.
FITTED_ROWS = 4000


@dataclass(frozen=True)
class Suspects:
    """Every validation row, the likeliest to be wrongly labelled first. All tensors are (rows,).

    Attributes:
        rows: Positions in the validation set.
        label: The class that each was given, as a position.
        likelier: The likeliest other class.
        label_probability: By a vote that was not fitted on the row.
        likelier_probability: Likewise.
    """

    rows: Tensor
    label: Tensor
    likelier: Tensor
    label_probability: Tensor
    likelier_probability: Tensor

    @classmethod
    def of(cls, evidence: Evidence) -> "Suspects":
        """Rank by the label's probability."""
        probabilities = cross_fitted(plain_glued, evidence.sound(), most=FITTED_ROWS)
        labels = evidence.labels.cpu()
        own = probabilities.gather(1, labels[:, None])[:, 0]
        other, likelier = probabilities.scatter_(1, labels[:, None], -1).max(1)
        rows = own.argsort(stable=True)
        return cls(rows, labels[rows], likelier[rows], own[rows], other[rows])

    def table(
        self, classes: tuple[ClassName, ...], ids: list[str] | None, most: int | None = None
    ) -> list[dict[str, object]]:
        """The first rows as plain data. ``id`` is the row's number where the data has no ids."""
        columns = torch.stack([column.double() for column in vars(self).values()], dim=1)[:most].tolist()
        return [
            {"row": int(row), "id": ids[int(row)] if ids else int(row)}
            | {"label": classes[int(label)], "likelier": classes[int(likelier)]}
            | {"label_probability": own, "likelier_probability": other}
            for row, label, likelier, own, other in columns
        ]
