"""What a rule returns: the answers, and the reasons for them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from logifold.voting.targets import Atlas, ClassName, name_targets


@dataclass(eq=False)
class Vote:
    """A society's answers.

    Attributes:
        prediction: (rows,) positions in ``classes``; `names` gives the classes themselves.
        confidence: (rows,) how likely each prediction is to be right.
        accepted: (rows,) whether the answer meets the wanted accuracy. All true if none was asked for.
        probabilities: (rows, classes).
        classes: The class names.
        class_set: (rows, classes) mask of a conformal set for each row, where the rule offers one.
        safe_target: (rows, classes) mask of the smallest declared thick target that is safe to name,
            empty in a row that has none, where the rule offers it.
        strangeness: (rows,) higher for inputs less like the validation rows, where the rule offers it.
        disagreement: (rows,) 0 where the complete charts that vote all agree, where the rule offers it.
        prior: Each class's share, if the probabilities are for another mix than the validation set's.
    """

    prediction: Tensor
    confidence: Tensor
    accepted: Tensor
    probabilities: Tensor
    classes: tuple[ClassName, ...] = ()
    class_set: Tensor | None = None
    safe_target: Tensor | None = None
    strangeness: Tensor | None = None
    disagreement: Tensor | None = None
    prior: dict[ClassName, float] | None = None

    @property
    def names(self) -> list[ClassName]:
        """The predicted class of each row, by name."""
        return [self.classes[position] for position in self.prediction.tolist()]

    def __len__(self) -> int:
        return len(self.prediction)

    def __getitem__(self, rows: slice | Tensor) -> "Vote":
        return self._map(lambda _, tensor: tensor[rows])

    def to(self, device: torch.device | str) -> "Vote":
        """The same answers on another device."""
        return self._map(lambda _, tensor: tensor.to(device))

    @staticmethod
    def concatenate(votes: Sequence["Vote"]) -> "Vote":
        """Join votes end to end."""
        if len(votes) == 1:
            return votes[0]
        return votes[0]._map(lambda field, _: torch.cat([getattr(vote, field) for vote in votes]))

    def _map(self, change: Callable[[str, Tensor], Tensor]) -> "Vote":
        tensors: dict[str, Any] = {
            field: change(field, value) for field, value in vars(self).items() if isinstance(value, Tensor)
        }
        return replace(self, **tensors)


@dataclass(eq=False)
class Reasons:
    """Which charts spoke on each input, what they said, and how much each counted.

    Attributes:
        atlas: Its charts, in order, are the columns of the tensors.
        said: (rows, charts) the output that each chart predicted.
        certainty: (rows, charts) each chart's largest probability.
        weight: (rows, charts) each chart's share of the answer; 0 where it had no say. Rows add up to 1.
    """

    atlas: Atlas
    said: Tensor
    certainty: Tensor
    weight: Tensor

    def describe(self, row: int) -> list[dict[str, Any]]:
        """The charts that spoke on one input, weightiest first."""
        charts = list(self.atlas.charts.items())
        spoken = []
        for column in self.weight[row].argsort(descending=True, stable=True).tolist():
            if self.weight[row, column] > 0:
                name, targets = charts[column]
                (said,) = name_targets(self.atlas.classes, (targets[int(self.said[row, column])],))
                certainty = float(self.certainty[row, column])
                weight = float(self.weight[row, column])
                spoken.append({"chart": name, "said": said, "certainty": certainty, "weight": weight})
        return spoken
