"""A user's batch as a tree: dicts, lists, tuples and objects, with tensors and columns as its leaves."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

Key = str | int
#: The keys that lead from a batch to one of its parts.
Path = Sequence[Key]


class Record(dict[Any, Any]):
    """Stands in for a batch of the user's own class, which a society cannot name."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def to(self, *_: Any, **__: Any) -> "Record":
        """Its tensors are on the network's device already."""
        return self


def is_column(part: Any) -> bool:
    """Whether it is a list of strings or numbers, one for each row."""
    is_list = isinstance(part, list | tuple) and len(part) > 0
    return is_list and all(isinstance(item, str | int | float | np.generic) for item in part)


def items_of(batch: Any) -> dict[Any, Any]:
    """A batch's parts by key, position or attribute. A leaf has none."""
    if isinstance(batch, Mapping):
        return dict(batch)
    if isinstance(batch, Tensor | PackedSequence) or is_column(batch):
        return {}
    if isinstance(batch, list | tuple):
        return dict(enumerate(batch))
    # A graph of PyTorch Geometric keeps its attributes out of `vars`.
    is_graph = hasattr(batch, "to_dict") and hasattr(batch, "to")
    attributes = batch.to_dict() if is_graph else getattr(batch, "__dict__", {})
    return dict(attributes) if any(isinstance(part, Tensor) for part in attributes.values()) else {}


def with_items(batch: Any, items: Mapping[Any, Any]) -> Any:
    """A batch of the same type with these parts. An object keeps the attributes that are not named."""
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", type(batch))(items.values())
    if type(batch) is dict or (isinstance(batch, Mapping) and not isinstance(batch, MutableMapping)):
        return dict(items)
    twin = copy(batch)
    if isinstance(batch, Mapping):
        twin.clear()
        twin.update(items)
    elif hasattr(batch, "__dataclass_fields__"):
        # It may be frozen.
        vars(twin).update(items)
    else:
        for name, part in items.items():
            setattr(twin, name, part)
    return twin


def parts_of(batch: Any, path: tuple[Key, ...] = ()) -> Iterator[tuple[tuple[Key, ...], Any]]:
    """The batch and all its parts, at any depth, each with its path."""
    yield path, batch
    for key, part in items_of(batch).items():
        yield from parts_of(part, (*path, key))


def part_at(batch: Any, path: Path) -> Any:
    """The part at a path, or ``None`` if there is none."""
    for key in path:
        batch = items_of(batch).get(key)
    return batch


def with_part(batch: Any, path: Path, part: Any) -> Any:
    """A batch that has another part at a path."""
    if not path:
        return part
    items = items_of(batch)
    items[path[0]] = with_part(items.get(path[0]), path[1:], part)
    return with_items(batch, items)


def map_leaves(batch: Any, change: Callable[[Any], Any]) -> Any:
    """The batch with a function applied to each leaf."""
    items = items_of(batch)
    if not items:
        return change(batch)
    return with_items(batch, {key: map_leaves(part, change) for key, part in items.items()})


def map_tensors(batch: Any, change: Callable[[Tensor], Any]) -> Any:
    """The batch with a function applied to each tensor."""
    return map_leaves(batch, lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf)


def tensors_in(batch: Any) -> list[Tensor]:
    """The tensors that `map_tensors` visits."""
    return [part for _, part in parts_of(batch) if isinstance(part, Tensor)]


def to_device(batch: Any, device: torch.device | None, dtype: torch.dtype | None = None) -> Any:
    """The batch on a device, with its real numbers in a type."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device or leaf.device, dtype if leaf.is_floating_point() else None)
        return leaf.to(device) if device is not None and hasattr(leaf, "to") else leaf

    return map_leaves(batch, move)


def _lengths(inputs: Any) -> list[int]:
    """Those of the leaves that have rows, the tensors' first."""
    leaves = [part for _, part in parts_of(inputs) if is_column(part) or bool(getattr(part, "ndim", 0))]
    return [len(leaf) for leaf in sorted(leaves, key=is_column)]


def count_inputs(inputs: Any) -> int:
    """The number of rows in a batch of inputs whose leaves all have one entry for each."""
    lengths = _lengths(inputs)
    return lengths[0] if lengths else len(inputs)


def has_rows(inputs: Any) -> bool:
    """Whether all the leaves are equally long, as they are not in a batch of graphs."""
    return len(set(_lengths(inputs))) == 1


def take_inputs(inputs: Any, rows: Tensor) -> Any:
    """Some rows of a batch of inputs, by their (rows,) positions."""
    if isinstance(inputs, list | tuple) and not tensors_in(inputs) and not all(map(is_column, inputs)):
        return [inputs[row] for row in rows.tolist()]

    def take(leaf: Any) -> Any:
        if is_column(leaf):
            return [leaf[row] for row in rows.tolist()]
        if not getattr(leaf, "ndim", 0):
            return leaf
        return leaf[rows.to(leaf.device)] if isinstance(leaf, Tensor) else leaf.take(rows.tolist(), axis=0)

    return map_leaves(inputs, take)


def copy_inputs(inputs: Any) -> Any:
    """The same batch in memory of its own, for when a loader or a network writes to it again."""

    def fresh(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.clone()
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return map_leaves(inputs, fresh)


def same_tensors(first: Any, second: Any) -> bool:
    """Whether two batches hold equal tensors, of equal types, wherever they are."""
    ours = tensors_in(first)
    theirs = tensors_in(second)
    return len(ours) == len(theirs) and all(map(_same, ours, theirs))


def _same(first: Tensor, second: Tensor) -> bool:
    if first.dtype != second.dtype or first.shape != second.shape:
        return False
    if first.layout is not torch.strided:
        return same_tensors(
            first.to_sparse_coo().coalesce().values(), second.to_sparse_coo().coalesce().values()
        )
    return torch.allclose(first.cpu(), second.cpu(), rtol=0, atol=0, equal_nan=True)
