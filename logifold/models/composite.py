"""Networks made from other networks. Their settings nest their parents', so they rebuild as those do."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from logifold.errors import LogifoldError
from logifold.limits import MAX_CLASSES, MAX_FOLDS
from logifold.models.batches import copy_inputs
from logifold.models.calling import Call, call_network
from logifold.models.reference.classifier import check_count, check_size
from logifold.voting.outputs import mean_of_folds, read_logits

#: The layers that can be a network's last.
HEADS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
MAX_PARENTS = 64

Make = Callable[[Mapping[str, Any]], nn.Module]


def head_of(network: nn.Module, path: str) -> Any:
    """The layer at a dotted path, which must be one of `HEADS`."""
    layer = dict(network.named_modules()).get(path)
    if not isinstance(layer, HEADS):
        raise LogifoldError(
            f"{type(network).__name__} has no linear or convolutional layer named {path!r}. "
            "Give `head` as `named_modules()` names the last layer."
        )
    return layer


def replace_layer(network: nn.Module, path: str, layer: nn.Module) -> nn.Module:
    """Put a layer in place of the one at a path. The empty path is the network itself."""
    if not path:
        return layer
    network.set_submodule(path, layer)
    return network


def new_head(old: Any, outputs: int) -> nn.Module:
    """A fresh layer like ``old`` with another number of outputs, and always with a bias."""
    dtype = old.weight.dtype
    if isinstance(old, nn.Linear):
        return nn.Linear(old.in_features, outputs, dtype=dtype)
    kind: Any = next(kind for kind in HEADS if isinstance(old, kind))
    return kind(old.in_channels, outputs, old.kernel_size, old.stride, old.padding, old.dilation, dtype=dtype)


class MoreUnits(nn.Module):
    """Maps (rows, features) to (rows, features + units): the features, then new ReLU units of them."""

    def __init__(self, features: int, units: int) -> None:
        super().__init__()
        self.units = nn.Linear(features, units)

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([features, self.units(features).relu()], dim=-1)


class Parents(nn.Module):
    """Several networks on the same inputs. Each is read by its ``call``, its ``kind`` and its ``merge``."""

    def __init__(self, readings: Sequence[Mapping[str, Any]]) -> None:
        super().__init__()
        self.readings = [(Call.read(each["call"]), each["kind"], each["merge"]) for each in readings]

    def logits(self, networks: nn.ModuleList, inputs: Any) -> list[Tensor]:
        """Each network's (rows, targets) logits."""
        return [
            read_logits(call_network(network, call.pick(copy_inputs(inputs)), call), kind, merge)
            for network, (call, kind, merge) in zip(networks, self.readings, strict=True)
        ]


class Married(Parents):
    """Several parents' logits side by side, under one linear layer without bias."""

    def __init__(
        self, parents: Sequence[nn.Module], readings: Sequence[Mapping[str, Any]], head: nn.Linear
    ) -> None:
        super().__init__(readings)
        self.parents = nn.ModuleList(parents)
        self.head = head

    def forward(self, batch_of_inputs: Any) -> Tensor:
        return self.head(torch.cat(self.logits(self.parents, batch_of_inputs), dim=1))


class Folded(Parents):
    """The models of some folds as one network, which a child trains further."""

    def __init__(self, folds: Sequence[nn.Module], reading: Mapping[str, Any]) -> None:
        super().__init__([reading] * len(folds))
        self.folds = nn.ModuleList(folds)
        self.kind = reading["kind"]

    def forward(self, batch_of_inputs: Any) -> Tensor:
        return mean_of_folds(self.logits(self.folds, batch_of_inputs), self.kind)


def folded(make: Make, *, parent: Mapping[str, Any], k: int, call: Mapping[str, Any], kind: str) -> nn.Module:
    """Fold ``i``'s tensors have keys that start with ``folds.i.``."""
    check_count("k", k, MAX_FOLDS, least=2)
    return Folded([make(parent) for _ in range(k)], {"call": call, "kind": kind, "merge": None})


def headed(make: Make, *, parent: Mapping[str, Any], head: str, outputs: int) -> nn.Module:
    """The parent with a new last layer. Every other tensor keeps its key."""
    check_count("outputs", outputs, MAX_CLASSES)
    network = make(parent)
    return replace_layer(network, head, new_head(head_of(network, head), outputs))


def widened(make: Make, *, parent: Mapping[str, Any], head: str, units: int) -> nn.Module:
    """The parent with more units among the features that its last layer reads."""
    check_count("units", units, 65_536)
    network = make(parent)
    old = head_of(network, head)
    if not isinstance(old, nn.Linear):
        raise LogifoldError(f"The last layer {head!r} is not linear, so this network cannot be widened.")
    wider = nn.Linear(old.in_features + units, old.out_features, bias=old.bias is not None)
    layers = nn.Sequential(MoreUnits(old.in_features, units), wider).to(old.weight.dtype)
    return replace_layer(network, head, layers)


def married(make: Make, *, parents: list[dict[str, Any]], outputs: int) -> nn.Module:
    """Each parent is its ``network``, its number of ``targets``, and how `Parents` reads it."""
    check_count("outputs", outputs, MAX_CLASSES)
    check_count("parents", len(parents), MAX_PARENTS, least=2)
    width = sum(parent["targets"] for parent in parents)
    check_size(width * outputs)
    networks = [make(parent["network"]) for parent in parents]
    return Married(networks, parents, nn.Linear(width, outputs, bias=False))
