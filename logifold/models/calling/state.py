"""A network's weights and its mode, and one module in which several sets of weights take turns."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from logifold.errors import LogifoldError, listing
from logifold.models.calling.extra_state import is_extra, pack, unpack

#: What every module has, apart from the buffers, among which a layer may keep a cache.
_TORCH_ATTRIBUTES = vars(nn.Module()).keys() - {"_buffers"}


class MisfitError(LogifoldError):
    """Some weights have other names or shapes than a module's."""


@contextmanager
def evaluating(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Put these modules in evaluation mode, then give each its own mode back."""
    modes = {module: module.training for module in modules}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        # A layer may fill a cache while it is evaluated, and empty it only when it is told to train.
        for module, mode in modes.items():
            if mode and _hears_its_mode(module):
                module.train()
        for module, mode in modes.items():
            module.training = mode


def _hears_its_mode(layer: nn.Module) -> bool:
    return type(layer).train is not nn.Module.train


def plain_key(key: str) -> str:
    """A state dict's key without the segments that ``torch.compile`` adds.

    >>> plain_key("net._orig_mod.head.weight")
    'net.head.weight'
    """
    return re.sub(r"(^|(?<=\.))_orig_mod\.", "", key)


def device_of(network: nn.Module) -> torch.device | None:
    """Where the network's first tensor is, if it has any."""
    return next((tensor.device for tensor in chain(network.parameters(), network.buffers())), None)


def as_weights(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """A state dict under plain keys, with its extra state packed."""
    return {plain_key(key): pack(key, x) if is_extra(key, x) else x for key, x in state.items()}


def weights_of(network: nn.Module) -> dict[str, Tensor]:
    """The live tensors of a network's state dict, and a packed copy of its extra state."""
    return as_weights(network.state_dict())


class Shell:
    """A module that takes one set of weights after another, and keeps nothing of those before.

    Attributes:
        module: It is put in evaluation mode.
        slots: Its live tensors, by their plain keys.
        extras: The plain keys of its extra state.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        layers = list(module.modules())
        self._hears_mode = any(map(_hears_its_mode, layers))
        self._hears_loading = any(layer._load_state_dict_post_hooks for layer in layers)
        module.train().eval()
        state = module.state_dict()
        self.slots = {plain_key(key): x for key, x in state.items() if not is_extra(key, x)}
        self.extras = {plain_key(key) for key, x in state.items() if is_extra(key, x)}
        self._extra_state: dict[str, Tensor] = {}
        # torch's own layers cache nothing.
        foreign = (layer for layer in layers if not type(layer).__module__.startswith("torch.nn."))
        self._at_first = {layer: _attributes(vars(layer)) for layer in foreign}

    def require_keys(self, keys: Iterable[str]) -> None:
        """Refuse the keys of another network. Extra state may be missing, and then stays as it was made."""
        keys = set(keys)
        if differing := sorted((keys - self.extras) ^ self.slots.keys()):
            raise MisfitError(f"only one of them has {listing(differing, 4)}")

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Take some of the weights, and drop whatever the layers have computed from the earlier ones."""
        for key in weights.keys() - self.extras:
            if weights[key].shape != self.slots[key].shape:
                stored, wanted = tuple(weights[key].shape), tuple(self.slots[key].shape)
                raise MisfitError(f"{key} is stored as {stored}, not {wanted}")
        for layer, attributes in self._at_first.items():
            for name in _attributes(vars(layer)).keys() - attributes.keys():
                del vars(layer)[name]
            vars(layer).update(_attributes(attributes))
        for key, tensor in weights.items():
            if key in self.extras:
                self._extra_state[key] = tensor
            else:
                self.slots[key].copy_(tensor, non_blocking=self.slots[key].is_cuda)
        if self._extra_state or self._hears_loading:
            self._restore_extra_state()
        if self._hears_mode:
            self.module.train().eval()

    def _restore_extra_state(self) -> None:
        state = self.module.state_dict()
        for key in state:
            if plain_key(key) in self._extra_state:
                state[key] = unpack(self._extra_state[plain_key(key)], device_of(self.module))
        self.module.load_state_dict(state)


def _attributes(state: Mapping[str, Any]) -> dict[str, Any]:
    """A layer's own attributes, with copies of the containers that it might fill."""
    return {
        name: copy(value) if isinstance(value, dict | list | set) else value
        for name, value in state.items()
        if name not in _TORCH_ATTRIBUTES and not name.startswith("_logifold")
    }
