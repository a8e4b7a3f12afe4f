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

        arguments_read: dict[str, list[Any]] = {" last": [self.last, 0]} | (
            {" padding": self.padding} if self.padding else {}
        )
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


@dataclass(frozen=True, eq=False)
class _Call:
    """One call of a layer: the tensors that it was given, and the shape of the first that it returned."""

    path: str
    layer: Any
    given: dict[Any, Tensor]
    shape: tuple[int, ...]


def _calls(network: nn.Module, run: Callable[[], Tensor]) -> tuple[list[_Call], Tensor]:
    """The layers' calls in the order in which they end, and the (rows, outputs)."""
    calls = []

    def hear(path: str, layer: nn.Module, arguments: Any, keywords: dict[str, Any], result: Any) -> None:
        given = {}
        for key, value in (*enumerate(arguments), *keywords.items()):
            if isinstance(value, Tensor) and not value.is_nested:
                # Only masks are read, and holding every activation would fill the memory.
                given[key] = value if value.ndim == 2 else value.to("meta")
        for first in tensors_in(result)[:1]:
            shape = (first.size(0), 1, first.size(2)) if first.is_nested else tuple(first.shape)
            calls.append(_Call(path, layer, given, shape))

    paths = {layer: path for path, layer in reversed(plain_layers(network).items())}
    with ExitStack() as stack:
        for layer, path in paths.items():
            if hasattr(layer, "forward") and not isinstance(layer, torch.jit.ScriptModule):
                stack.enter_context(listening(layer, partial(hear, path, layer)))
        return calls, run()


def find_embedding(network: nn.Module, run: Callable[[], Tensor]) -> Embedding | None:
    """Watch one ``run``, which gives (rows, outputs). There is none unless a layer of weights makes those."""
    calls, outputs = _calls(network, run)
    counts = Counter(call.path for call in calls)
    single = [call for call in calls if counts[call.path] == 1 and call.shape[:1] == (len(outputs),)]
    places = [place for place, call in enumerate(single) if _gives_scores(call, outputs[0].numel())]
    if not places:
        return None
    *earlier, last = single[: places[-1] + 1]
    widths = [last.given[0].shape[1]]
    if widths[0] > 2 * WIDEST or not any(map(_size, calls[: calls.index(last)])):
        return None
    blocks = []
    for call in _blocks(earlier):
        axis = _feature_axis(call.layer, call.shape)
        if axis is not None and call.shape[axis] <= WIDEST:
            blocks.append([call.path, axis])
            widths.append(call.shape[axis])
    return Embedding(last.path, blocks, widths, _padding(calls, len(outputs)))


def _gives_scores(call: _Call, width: int) -> bool:
    if not isinstance(call.layer, _LAST_LAYERS) or 0 not in call.given or len(call.layer.weight) != width:
        return False
    return call.given[0].ndim == 2 or not isinstance(call.layer, nn.Linear)


def _size(call: _Call) -> int:
    return sum(weight.numel() for weight in call.layer.parameters())


def _blocks(calls: list[_Call]) -> list[_Call]:
    """Some of the siblings of one class that hold most of the weights, such as a transformer's layers."""
    families: dict[tuple[str, type], list[_Call]] = defaultdict(list)
    for call in calls:
        if not isinstance(call.layer, nn.Embedding):
            families[call.path.rpartition(".")[0], type(call.layer)].append(call)
    # Many blocks tell more of the depths than one or two that hold them.
    family = max(families.values(), key=lambda each: min(len(each), 4) * sum(map(_size, each)), default=[])
    places = {max(round(depth * len(family)), 1) - 1 for depth in DEPTHS}
    return [call for place, call in enumerate(family) if place in places]


def _feature_axis(block: nn.Module, shape: tuple[int, ...]) -> int | None:
    """The axis that is as wide as the block's last weights, the channels if it ends in a convolution."""
    weights = [each for each in block.parameters() if each.ndim]
    matrices = [each for each in weights if each.ndim > 1]
    axes = (1, len(shape) - 1) if matrices and matrices[-1].ndim > 2 else (len(shape) - 1, 1)
    sizes = [len(each) for each in weights[-2:]] + [each.shape[-1] for each in matrices[-1:]]
    return next((axis for axis in axes if 0 < axis < len(shape) and shape[axis] in sizes), None)


def _padding(calls: list[_Call], n_rows: int) -> list[Any] | None:
    """A (rows, tokens) mask that a layer is given by name, or else the ids of an embedding with padding."""
    tables = [
        (call, key, value)
        for call in calls
        for key, value in call.given.items()
        if value.ndim == 2 and len(value) == n_rows
    ]
    # The outermost come last. Those are the user's own, which inner layers may turn into other forms.
    for call, key, value in reversed(tables):
        if "mask" in str(key) and bool(((value == 0) | (value == 1)).all()):
            return [call.path, key, int("padding" in key)]
    for call, key, _ in tables:
        if isinstance(call.layer, nn.Embedding) and call.layer.padding_idx is not None:
            return [call.path, key, call.layer.padding_idx]
    return None
