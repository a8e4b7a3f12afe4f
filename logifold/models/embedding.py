"""A network's embeddings: what its last layer reads, and the pooled outputs of a few blocks before that."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from logifold.models.batches import tensors_in
from logifold.models.calling import listening
from logifold.models.state import plain_layers

#: How far through the blocks those lie whose outputs are taken.
DEPTHS = (0.5, 0.75, 1.0)
#: Wider outputs are left out, since a head's memory grows with the square of the whole width.
WIDEST = 2048
_LAST_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True)
class Embedding:
    """Where they are, as plain data.

    Attributes:
        last: The layer that gives the scores.
        blocks: Per block, its path and the axis of its outputs that holds their features.
        widths: Of the last layer's input, and of each block.
        padding: The layer and the argument that show which tokens are padding, and the value that says so.
    """

    last: str
    blocks: list[list[Any]] = field(default_factory=list)
    widths: list[int] = field(default_factory=list)
    padding: list[Any] | None = None

    def of(self, network: nn.Module, run: Callable[[], Tensor]) -> Tensor:
        """The float32 (rows, features) of one ``run`` of a network. Its outputs are the last columns."""
        heard: dict[str, Tensor] = {}

        def hear(path: str, _: Any, __: Any, result: Any) -> None:
            heard.setdefault(path, tensors_in(result)[0])

        def read(key: str, argument: Any, _: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
            heard.setdefault(key, arguments[argument] if isinstance(argument, int) else keywords[argument])

        arguments_read = {" last": [self.last, 0]} | ({" padding": self.padding} if self.padding else {})
        with ExitStack() as stack:
            for path, _ in self.blocks:
                stack.enter_context(listening(network.get_submodule(path), partial(hear, path)))
            for key, (path, argument, *_) in arguments_read.items():
                layer = network.get_submodule(path)
                stack.enter_context(
                    layer.register_forward_pre_hook(partial(read, key, argument), with_kwargs=True)
                )
            outputs = run()
        is_token = None if self.padding is None else heard[" padding"] != self.padding[2]
        parts = [
            _pooled(heard[" last"], 1, None),
            *(_pooled(heard[path], axis, is_token) for path, axis in self.blocks),
        ]
        return torch.cat([*parts, outputs.float().reshape(outputs.shape[0], -1)], dim=1)


def _pooled(values: Tensor, axis: int, is_token: Tensor | None) -> Tensor:
    """(rows, features), as the mean over all other axes. ``is_token`` is a (rows, tokens) mask."""
    if values.is_nested and is_token is not None:
        values = values.to_padded_tensor(0, (*is_token.shape, values.size(2)))
    if values.ndim == 2:
        return values.float()
    values = values.float().movedim(axis, -1).flatten(1, -2)
    if is_token is None or is_token.shape[1] != values.shape[1]:
        return values.mean(1)
    return values.where(is_token[..., None], 0).sum(1) / is_token.sum(1, keepdim=True).clamp(min=1)


def find_embedding(network: nn.Module, run: Callable[[], Tensor]) -> Embedding | None:
    """Watch one ``run``, which gives (rows, outputs). There is none unless a layer of weights makes those."""
    layers = {layer: path for path, layer in reversed(plain_layers(network).items())}
    calls: list[tuple[str, dict[Any, Any], torch.Size | None]] = []

    def hear(path: str, arguments: Any, keywords: dict[str, Any], result: Any) -> None:
        first = next(iter(tensors_in(result)), None)
        shape = (
            None
            if first is None
            else torch.Size([first.size(0), 1, first.size(2)])
            if first.is_nested
            else first.shape
        )
        given = dict(enumerate(arguments)) | keywords
        # Only masks and the last layer's input are needed, and holding the others would fill the memory.
        small = {key: each for key, each in given.items() if isinstance(each, Tensor) and not each.is_nested}
        calls.append(
            (path, {key: each if each.ndim == 2 else each.to("meta") for key, each in small.items()}, shape)
        )

    with ExitStack() as stack:
        for layer, path in layers.items():
            if hasattr(layer, "forward") and not isinstance(layer, torch.jit.ScriptModule):
                stack.enter_context(listening(layer, partial(hear, path)))
        outputs = run()
    n_rows = len(outputs)
    counts = Counter(path for path, *_ in calls)
    single = {
        path: (given, shape)
        for path, given, shape in calls
        if counts[path] == 1 and shape and shape[0] == n_rows
    }
    by_path = {path: layer for layer, path in layers.items()}
    lasts = [
        path
        for path, (given, _) in single.items()
        if isinstance(by_path[path], _LAST_LAYERS)
        and 0 in given
        and len(by_path[path].weight) == outputs[0].numel()
        and (given[0].ndim == 2 or not isinstance(by_path[path], nn.Linear))
    ]
    if not lasts or (width := single[lasts[-1]][0][0].shape[1]) > 2 * WIDEST:
        return None
    earlier = list(single)[: list(single).index(lasts[-1])]
    if not any(next(by_path[path].parameters(), None) is not None for path in earlier):
        return None
    blocks = {path: _feature_axis(by_path[path], single[path][1]) for path in _blocks(earlier, by_path)}
    blocks = {path: axis for path, axis in blocks.items() if axis and single[path][1][axis] <= WIDEST}
    widths = [width, *(single[path][1][axis] for path, axis in blocks.items())]
    return Embedding(
        lasts[-1], [list(pair) for pair in blocks.items()], widths, _padding(calls, by_path, n_rows)
    )


def _blocks(paths: list[str], layers: dict[str, nn.Module]) -> list[str]:
    """Some of the siblings of one class that hold most of the weights, such as a transformer's layers."""
    families: dict[tuple[str, type], list[str]] = defaultdict(list)
    for path in paths:
        if not isinstance(layers[path], nn.Embedding):
            families[path.rpartition(".")[0], type(layers[path])].append(path)

    def weight(family: list[str]) -> int:
        return min(len(family), 4) * sum(
            each.numel() for path in family for each in layers[path].parameters()
        )

    family = max(families.values(), key=weight, default=[])
    return list(dict.fromkeys(family[max(round(depth * len(family)), 1) - 1] for depth in DEPTHS if family))


def _feature_axis(block: nn.Module, shape: Any) -> int | None:
    """The axis that is as wide as the block's last weights, the channels if it ends in a convolution."""
    weights = [each for each in block.parameters() if each.ndim]
    matrices = [each for each in weights if each.ndim > 1]
    axes = (1, len(shape) - 1) if matrices and matrices[-1].ndim > 2 else (len(shape) - 1, 1)
    sizes = [len(each) for each in weights[-2:]] + [each.shape[-1] for each in matrices[-1:]]
    return next((axis for axis in axes if 0 < axis < len(shape) and shape[axis] in sizes), None)


def _padding(calls: list[Any], layers: dict[str, nn.Module], n_rows: int) -> list[Any] | None:
    """A (rows, tokens) mask that a layer is given by name, or else the ids of an embedding with padding."""
    tables = [
        (path, key, value) for path, given, _ in calls for key, value in given.items() if value.ndim == 2
    ]
    tables = [(path, key, value) for path, key, value in tables if len(value) == n_rows]
    # The outermost come last. Those are the user's own, which inner layers may turn into other forms.
    for path, key, value in reversed(tables):
        if "mask" in str(key) and bool(((value == 0) | (value == 1)).all()) and path:
            return [path, key, int("padding" in key)]
    for path, key, _ in tables:
        if isinstance(layer := layers[path], nn.Embedding) and layer.padding_idx is not None:
            return [path, key, layer.padding_idx]
    return None
