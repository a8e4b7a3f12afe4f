"""A network's weights and its mode, and one module in which several sets of weights take turns."""

import ctypes
import platform
import random
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from logifold.errors import LogifoldError, listing
from logifold.models.extra_state import is_extra, pack, unpack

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


def drop_caches(network: nn.Module) -> None:
    """Let layers forget what they cached in an earlier evaluation. Lightning never tells them to train."""
    modes = {layer: layer.training for layer in network.modules()}
    for layer, mode in modes.items():
        if _hears_its_mode(layer):
            layer.train()
            layer.train(mode)
    for layer, mode in modes.items():
        layer.training = mode


def _hears_its_mode(layer: nn.Module) -> bool:
    return type(layer).train is not nn.Module.train


def plain_key(key: str) -> str:
    """A state dict's key without the segments that ``torch.compile`` adds.

    >>> plain_key("net._orig_mod.head.weight")
    'net.head.weight'
    """
    return re.sub(r"(^|(?<=\.))_orig_mod\.", "", key)


def plain_layers(network: nn.Module) -> dict[str, nn.Module]:
    """The network and its submodules by their paths, as they are without ``torch.compile``."""
    layers = network.named_modules(remove_duplicate=False)
    return {plain_key(f"{path}.").rstrip("."): layer for path, layer in layers}


def device_of(network: nn.Module) -> torch.device | None:
    """Where the network's first tensor is, if it has any."""
    return next((tensor.device for tensor in chain(network.parameters(), network.buffers())), None)


def dtype_of(network: nn.Module) -> torch.dtype:
    """The type of its real numbers, which its inputs are given too."""
    tensors = chain(network.parameters(), network.buffers())
    return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)


def placement(network: nn.Module) -> tuple[torch.device | None, torch.dtype]:
    """`device_of` and `dtype_of`, which the first parameter nearly always settles."""
    first = next(network.parameters(), None)
    if first is not None and first.is_floating_point():
        return first.device, first.dtype
    return device_of(network), dtype_of(network)


@contextmanager
def same_random_state() -> Iterator[None]:
    """Leave the generators of Python, NumPy and torch as they were."""
    python = random.getstate()
    numpy = np.random.get_state()
    # Asking a GPU that nothing has used for its state would start it.
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=devices):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def return_memory() -> None:
    """Give what has been freed back to the system. glibc keeps tensors of a few megabytes for reuse."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def as_weights(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """A state dict under plain keys, with its extra state packed and its pruning masks applied."""
    return unpruned({plain_key(key): pack(key, x) if is_extra(key, x) else x for key, x in state.items()})


def unpruned(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some weights with the masks of ``torch.nn.utils.prune`` applied, so that a plain module takes them."""
    for key in [key.removesuffix("_orig") for key in weights if key.endswith("_orig")]:
        if f"{key}_mask" in weights:
            weights[key] = weights.pop(f"{key}_orig") * weights.pop(f"{key}_mask")
    return weights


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
        self._find_slots()
        self._extra_state: dict[str, Tensor] = {}
        # torch's own layers cache nothing.
        foreign = (layer for layer in layers if not type(layer).__module__.startswith("torch.nn."))
        self._at_first = {layer: attributes_of(layer) for layer in foreign}

    def _find_slots(self) -> None:
        state = self.module.state_dict()
        self.slots = {plain_key(key): x for key, x in state.items() if not is_extra(key, x)}
        self.extras = {plain_key(key) for key, x in state.items() if is_extra(key, x)}

    def require_keys(self, keys: Iterable[str]) -> None:
        """Refuse the keys of another network. Extra state may be missing, and then stays as it was made."""
        differing = (set(keys) - self.extras) ^ self.slots.keys()
        # A buffer may be `None` until training fills it.
        differing = {key for key in differing if key in self.slots or not self._is_buffer(key)}
        if differing:
            raise MisfitError(f"only one of them has {listing(sorted(differing), 4)}")

    def _is_buffer(self, key: str) -> bool:
        layer, name, _ = self._place(key)
        return name in getattr(layer, "_buffers", ())

    def _place(self, key: str) -> tuple[nn.Module | None, str, Any]:
        """The layer that a key lies in, its name there, and what the layer has under it."""
        path, _, name = key.rpartition(".")
        layer = plain_layers(self.module).get(path)
        return layer, name, getattr(layer, name, None)

    def may_resize(self, key: str, tensor: Tensor) -> bool:
        """Whether a tensor of another size can take the place of a key, as it can a buffer's."""
        return self._is_buffer(key) and tensor.is_floating_point() == self.slots[key].is_floating_point()

    def make_room(self, weights: Mapping[str, Tensor]) -> None:
        """Give lazy layers and buffers the sizes of these weights. Any other size is fixed."""
        resized = {
            key: tensor
            for key, tensor in weights.items()
            if key not in self.extras
            and (key not in self.slots or is_lazy(self.slots[key]) or self.slots[key].shape != tensor.shape)
        }
        # A misfit must leave the module as it was, since other members go on using it.
        for key in sorted(resized):
            slot: Any = self._place(key)[2]
            if slot is not None and not is_lazy(slot) and not self._is_buffer(key):
                raise MisfitError(f"{key} is stored as {tuple(resized[key].shape)}, not {tuple(slot.shape)}")
        for key, tensor in resized.items():
            layer, name, slot = self._place(key)
            with torch.inference_mode(False):
                if is_lazy(slot):
                    slot.materialize(tensor.shape)
                elif self._is_buffer(key):
                    like = tensor if slot is None else slot
                    setattr(
                        layer,
                        name,
                        torch.empty(tensor.shape, dtype=like.dtype, device=device_of(self.module)),
                    )
        if resized:
            self._find_slots()
            for layer, attributes in self._at_first.items():
                attributes["_buffers"] = dict(layer._buffers)

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Take some of the weights, and drop whatever the layers have computed from the earlier ones."""
        for layer, attributes in self._at_first.items():
            for name in attributes_of(layer).keys() - attributes.keys():
                del vars(layer)[name]
            vars(layer).update(_with_new_containers(attributes))
        self.make_room(weights)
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


def attributes_of(layer: object) -> dict[str, Any]:
    """A layer's own attributes, with copies of the containers that it might fill."""
    names = (
        name for name in vars(layer) if name not in _TORCH_ATTRIBUTES and not name.startswith("_logifold")
    )
    return _with_new_containers({name: vars(layer)[name] for name in names})


def _with_new_containers(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: copy(value) if isinstance(value, dict | list | set) else value
        for name, value in attributes.items()
    }
