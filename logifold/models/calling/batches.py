"""A user's batch: its inputs and labels, and the tensors in them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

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


def items_of(batch: Any) -> dict[Any, Any]:
    """A batch's items by key or position. One that is no dict, list or tuple has none."""
    if isinstance(batch, Mapping):
        return dict(batch)
    return dict(enumerate(batch)) if isinstance(batch, list | tuple) else {}


def map_tensors(inputs: Any, change: Callable[[Tensor], Any]) -> Any:
    """Apply a function to a tensor, or to each tensor in nested dicts, lists and tuples."""
    if isinstance(inputs, Tensor):
        return change(inputs)
    if isinstance(inputs, Mapping):
        return {key: map_tensors(value, change) for key, value in inputs.items()}
    if isinstance(inputs, list | tuple):
        return _like(inputs, [map_tensors(value, change) for value in inputs])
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
        return _like(inputs, [take_inputs(value, rows) for value in inputs])
    return [inputs[row] for row in rows.tolist()] if isinstance(inputs, list | tuple) else inputs


def copy_inputs(inputs: Any) -> Any:
    """The same batch in memory of its own, for when a loader or a network writes to it again."""
    return inputs.copy() if isinstance(inputs, np.ndarray) else map_tensors(inputs, Tensor.clone)


def same_tensors(first: Any, second: Any) -> bool:
    """Whether two batches hold equal tensors, of equal types, wherever they are."""
    ours, theirs = tensors_in(first), tensors_in(second)
    return len(ours) == len(theirs) and all(
        a.dtype == b.dtype and a.shape == b.shape and bool(torch.isclose(a.cpu(), b.cpu(), 0, 0, True).all())
        for a, b in zip(ours, theirs, strict=True)
    )


def _like(sequence: Any, items: list[Any]) -> Any:
    return getattr(sequence, "_make", type(sequence))(items)
