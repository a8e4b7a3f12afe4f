"""The models of k folds as one network."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from logifold.limits import MAX_FOLDS
from logifold.models.calling.batches import copy_inputs
from logifold.models.calling.call import call_network
from logifold.models.composite import read_logits
from logifold.models.reference.classifier import check_count


class Folded(nn.Module):
    """The mean of the folds' logits, which keeps one fold's scale where probabilities would flatten."""

    def __init__(self, folds: Sequence[nn.Module], place: str | None, kind: str) -> None:
        super().__init__()
        self.folds, self.place, self.kind = nn.ModuleList(folds), place, kind

    def forward(self, batch_of_inputs: Any) -> Tensor:
        outputs = (call_network(fold, copy_inputs(batch_of_inputs), self.place) for fold in self.folds)
        return torch.stack([read_logits(each, self.kind, None) for each in outputs]).mean(0)


def folded(
    make: Callable[[Any], nn.Module], *, parent: Mapping[str, Any], k: int, place: str | None, kind: str
) -> nn.Module:
    """Fold ``i``'s tensors have keys that start with ``folds.i.``."""
    check_count("k", k, MAX_FOLDS, least=2)
    return Folded([make(parent) for _ in range(k)], place, kind)
