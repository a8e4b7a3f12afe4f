"""Calling a network on whatever it takes, and finding its outputs in whatever it returns."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from logifold.errors import LogifoldError
from logifold.models.calling.hooks import hooked_inputs
from logifold.models.calling.state import device_of

#: The attribute under which a network that was built from settings keeps the layout for its batch hooks.
HOOK_LAYOUT = "_logifold_hooks"
_SPREADS = "_logifold_spreads"


def find_outputs(result: Any, place: str | None = None) -> Tensor | None:
    """The entry of a dict or an output object named ``place``, by default ``logits``."""
    key = place or "logits"
    found = result.get(key) if isinstance(result, Mapping) else getattr(result, key, None)
    return found if isinstance(found, Tensor) else None


def call_network(
    network: nn.Module, inputs: Any, place: str | None = None, hooks: Mapping[str, Any] | None = None
) -> Tensor:
    """The network's outputs on a batch. ``place`` names an entry of its result, or one of its submodules.

    ``hooks`` is the layout for its batch hooks, unless it was built from settings that hold one.
    """
    if (hooks := vars(network).get(HOOK_LAYOUT, hooks)) is not None:
        inputs = hooked_inputs(network, hooks, inputs, device_of(network) or torch.device("cpu"))
    caught: list[Tensor] = []
    submodule = dict(network.named_modules()).get(place) if place else None
    hook = submodule.register_forward_hook(lambda *call: caught.append(call[2])) if submodule else None
    try:
        result = _call(network, inputs)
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


def _call(network: nn.Module, inputs: Any) -> Any:
    """A dict or a tuple is spread over the arguments of a ``forward`` that takes several."""
    if isinstance(inputs, Mapping) and _takes(network, **inputs):
        return network(**inputs)
    if not (isinstance(inputs, list | tuple) and _takes(network, *inputs)):
        return network(inputs)
    # forward(pair, scale=1) and forward(left, right=None) look alike until one is tried. The outcome is
    # kept, since a call that fails cannot be traced.
    if _takes(network, inputs) and _SPREADS not in vars(network):
        with suppress(AttributeError, TypeError):
            return network(inputs)
    result, vars(network)[_SPREADS] = network(*inputs), True
    return result


def _takes(network: nn.Module, /, *arguments: Any, **keywords: Any) -> bool:
    try:
        inspect.signature(getattr(network, "_orig_mod", network).forward).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True
