"""Made-up outputs of complete charts that are right about four times in five, and err partly alike."""

import math

import torch
from torch import Tensor

from logifold import Evidence
from logifold.voting.evidence import mark_calibration
from logifold.voting.targets import Atlas


class Charts:
    """Draws (rows,) ``labels``, and any number of charts' logits on them."""

    def __init__(self, n_rows: int, n_classes: int, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.labels = torch.randint(n_classes, (n_rows,), generator=self.generator)
        self._common = 2 * torch.randn(n_rows, n_classes, generator=self.generator)
        self._common[torch.arange(n_rows), self.labels] += 2.5 * (0.5 + math.sqrt(2 * math.log(n_classes)))
        self._noise = torch.randn(n_rows, n_classes, generator=self.generator)

    def logits(self, number: int) -> Tensor:
        """One chart's (rows, classes). Shuffling one table of noise is far faster than drawing another."""
        noise = self._noise[torch.randperm(len(self._noise), generator=self.generator)]
        return noise.mul_(1 + number % 5 / 4).add_(self._common)


def evidence(n_charts: int, n_rows: int, n_classes: int, seed: int) -> Evidence:
    """Such charts as a rule learns from them."""
    charts, thin = Charts(n_rows, n_classes, seed), tuple((position,) for position in range(n_classes))
    logits = {f"chart{number}": charts.logits(number) for number in range(n_charts)}
    atlas = Atlas(tuple(range(n_classes)), dict.fromkeys(logits, thin))
    return Evidence(atlas, logits, charts.labels, mark_calibration(n_rows))
