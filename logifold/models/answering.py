"""Finding a network's outputs in whatever it returns."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from logifold.errors import LogifoldError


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
