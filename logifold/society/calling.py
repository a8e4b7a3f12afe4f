"""Calling a user's network on a user's batch."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from logifold.errors import LogifoldError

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


def find_outputs(result: Any, place: str | None = None) -> Tensor | None:
    """The entry of a dict or an output object named ``place``, by default ``logits``."""
    key = place or "logits"
    found = result.get(key) if isinstance(result, Mapping) else getattr(result, key, None)
    return found if isinstance(found, Tensor) else None


def call_network(network: nn.Module, inputs: Any, place: str | None = None) -> Tensor:
    """The network's outputs on a batch. ``place`` names an entry of its result, or one of its submodules."""
    caught: list[Tensor] = []
    submodule = dict(network.named_modules()).get(place) if place else None
    hook = submodule.register_forward_hook(lambda *call: caught.append(call[2])) if submodule else None
    try:
        result = network(**inputs) if _takes_keywords(network, inputs) else network(inputs)
    finally:
        if hook is not None:
            hook.remove()
    for found in (find_outputs(result, place), caught[0] if len(caught) == 1 else None, result):
        if isinstance(found, Tensor):
            return found
    raise LogifoldError(
        f"{type(network).__name__} returns a {type(result).__name__} in which its outputs cannot be found. "
        f"Make it return a tensor, or a dict with the key {place or 'logits'!r}."
    )


def _takes_keywords(network: nn.Module, inputs: Any) -> bool:
    if not isinstance(inputs, Mapping):
        return False
    try:
        inspect.signature(getattr(network, "_orig_mod", network).forward).bind(**inputs)
    except TypeError:
        return False
    return True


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
