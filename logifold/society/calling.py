"""Calling a user's network on a user's batch."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from logifold.errors import LogifoldError
from logifold.models.answering import call_network as call_network
from logifold.models.answering import find_outputs as find_outputs

Unpack = Callable[[Any], tuple[Any, Any]]


def split_batch(batch: Any) -> tuple[Any, Any]:
    """The inputs and labels of a pair, or of a dict with ``labels``. The labels are ``None`` if absent."""
    if isinstance(batch, Mapping):
        return {key: value for key, value in batch.items() if key != "labels"}, batch.get("labels")
    if not isinstance(batch, tuple | list):
        return batch, None
    if len(batch) > 2:
        raise LogifoldError(
            f"A batch holds {len(batch)} items, so its inputs and labels cannot be told apart. "
            "Pass unpack=lambda batch: (inputs, labels)."
        )
    return batch[0], batch[1] if len(batch) == 2 else None


def labelled(batch: Any, unpack: Unpack | None) -> tuple[Any, Any]:
    """The inputs and labels of a batch that must have both."""
    inputs, labels = (unpack or split_batch)(batch)
    if labels is None:
        raise LogifoldError(
            "A batch has no labels. Yield (inputs, labels) pairs or dicts with the key 'labels', "
            "or pass unpack=lambda batch: (inputs, labels)."
        )
    return inputs, labels


def map_tensors(inputs: Any, change: Callable[[Tensor], Any]) -> Any:
    """Apply a function to a tensor, or to each tensor in nested dicts, lists and tuples."""
    if isinstance(inputs, Tensor):
        return change(inputs)
    if isinstance(inputs, Mapping):
        return {key: map_tensors(value, change) for key, value in inputs.items()}
    if isinstance(inputs, list | tuple):
        return type(inputs)(map_tensors(value, change) for value in inputs)
    return inputs


def tensors_in(inputs: Any) -> list[Tensor]:
    """The tensors that `map_tensors` visits."""
    found: list[Tensor] = []
    map_tensors(inputs, found.append)
    return found


def count_inputs(inputs: Any) -> int:
    """The number of rows in a batch of inputs."""
    tensors = tensors_in(inputs)
    return len(
        tensors[0] if tensors else next(iter(inputs.values())) if isinstance(inputs, Mapping) else inputs
    )


def take_inputs(inputs: Any, rows: Tensor) -> Any:
    """Some rows of a batch of inputs, by their (rows,) positions."""
    if isinstance(inputs, Tensor):
        return inputs[rows.to(inputs.device)]
    if isinstance(inputs, Mapping):
        return {key: take_inputs(value, rows) for key, value in inputs.items()}
    if tensors_in(inputs):
        return type(inputs)(take_inputs(value, rows) for value in inputs)
    return [inputs[row] for row in rows.tolist()] if isinstance(inputs, list | tuple) else inputs


@contextmanager
def evaluating(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Put these modules in evaluation mode, then give each its own mode back."""
    modes = {module: module.training for module in modules}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def bare_network(module: nn.Module) -> nn.Module:
    """The network inside a compiled or data-parallel wrapper, or inside a `Chart`."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return bare_network(module.module)
    inner = getattr(module, "_orig_mod", None) or getattr(module, "_charted_network", None)
    return module if inner is None else bare_network(inner)


def plain_key(key: str) -> str:
    """A state dict's key without the segments that ``torch.compile`` adds.

    >>> plain_key("net._orig_mod.head.weight")
    'net.head.weight'
    """
    return re.sub(r"(^|(?<=\.))_orig_mod\.", "", key)


def weights_of(network: nn.Module) -> dict[str, Tensor]:
    """The live tensors of a network's state dict, under plain keys."""
    return {plain_key(key): value for key, value in network.state_dict().items() if isinstance(value, Tensor)}


def device_of(network: nn.Module) -> torch.device:
    """Where the network's first tensor is."""
    return next(network.parameters(), next(network.buffers(), torch.empty(0))).device
