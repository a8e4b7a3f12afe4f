"""The modules in which members take turns, and those that keep one member's weights while memory allows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from logifold.files import fingerprint
from logifold.members.member import Body, References, Weights
from logifold.models.building import Build, build_network
from logifold.models.copying import copy_network
from logifold.models.hooks import overrides, replaying
from logifold.models.state import Shell, plain_key, unpruned


def _set_up(network: nn.Module) -> None:
    """Let a module that lacks layers make them in Lightning's ``setup``, which may also load its data."""
    for module in [module for module in network.modules() if overrides(module, "setup")]:
        # The user's own code runs here. If it fails, the missing layers are named.
        with suppress(Exception), replaying(module):
            module.setup("fit")  # type: ignore[operator]
    network.eval()


class Networks:
    """One module for each architecture, on one device.

    Args:
        read: Gives stored tensors by their references, a few at a time.
        build: The networks that cannot be rebuilt from settings.
        memory: Bytes of weights that may stay loaded, for those who ask to ``keep`` them.
    """

    def __init__(
        self, read: Callable[[References], Iterable[Weights]], build: Build, memory: int, device: torch.device
    ) -> None:
        self.read = read
        self.build = build
        self.memory = memory
        self.device = device
        self.release()

    def release(self, residents: bool = True) -> None:
        """Let go of the modules, or of those alone in which members take turns."""
        self._shells: dict[str, Shell] = {}
        #: Per shell, the digest of each tensor that it holds.
        self._loaded: dict[Shell, dict[str, str]] = {}
        if residents:
            #: The modules with weights of their own, by what they compute.
            self._residents: dict[str, nn.Module] = {}
            #: The same by the identity of a body that asked, which is far quicker to find.
            self._known: dict[tuple[Any, ...], tuple[Body, nn.Module]] = {}
            #: Their tensors by digest. Equal ones share their memory.
            self._kept: dict[str, Tensor] = {}

    def make(self, body: Body) -> nn.Module:
        """A new network, with whatever weights its settings give it."""
        # Making a network draws random weights, which must not shift the caller's seeded stream.
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            network = build_network(body.network, self.build).eval()
            if body.weights and not body.weights.keys() <= set(map(plain_key, network.state_dict())):
                _set_up(network)
        body.call.require_fit(network)
        return network

    def _architecture(self, body: Body) -> str:
        return fingerprint([body.network, str(body.precision.dtypes(self.device)[0])])

    def shell(self, body: Body) -> Shell:
        """Where the body takes its turns. It may hold another's weights."""
        key = self._architecture(body)
        if key not in self._shells:
            with torch.inference_mode(False), body.precision.applied(self.device):
                dtype = body.precision.dtypes(self.device)[0]
                self._shells[key] = Shell(self.make(body).to(self.device, dtype))
        return self._shells[key]

    def put(self, body: Body, weights: Weights, is_whole: bool = True) -> nn.Module:
        """The body's module with weights that are not stored, or with some of them."""
        shell = self.shell(body)
        if is_whole:
            shell.require_keys(weights)
        self._loaded.pop(shell, None)
        shell.load(weights)
        return shell.module

    def load(self, body: Body, keep: bool = False, layers: Sequence[str] = ()) -> nn.Module:
        """The body's module with its weights, or the chain of some of its ``layers``.

        With ``keep``, that becomes the body's own if the memory allows, and is never loaded again.
        """
        asker = id(body), *layers
        if asker in self._known:
            return self._known[asker][1]
        starts = tuple(f"{path}." for path in layers) or ("",)
        digests = {key: ref.rpartition("/")[2] for key, ref in body.weights.items() if key.startswith(starts)}
        key = fingerprint([self._architecture(body), layers, digests])
        if key not in self._residents:
            shell = self._in_turn(body, digests)
            module = nn.Sequential(*map(shell.module.get_submodule, layers)) if layers else shell.module
            if not keep or not self._has_room(shell, digests):
                return module
            if layers:
                with torch.inference_mode(False):
                    module = copy_network(module)
            else:
                del self._shells[self._architecture(body)]
                self._loaded.pop(shell, None)
            self._residents[key] = module
            self._share_memory(module, layers, digests)
        self._known[asker] = body, self._residents[key]
        return self._residents[key]

    def _in_turn(self, body: Body, digests: Mapping[str, str]) -> Shell:
        """Only the tensors that differ are copied in, so a frozen body is read once for all its epochs."""
        shell = self.shell(body)
        if body.weights.keys() != shell.slots.keys() and any(key.endswith("_orig") for key in body.weights):
            self.put(body, self._unpruned(body))
            return shell
        shell.require_keys(body.weights)
        loaded = self._loaded.setdefault(shell, {})
        changed = {key: digest for key, digest in digests.items() if loaded.get(key) != digest}
        # If loading fails midway, it is not known what those slots hold.
        loaded |= dict.fromkeys(changed, "")
        for part in self.read({key: body.weights[key] for key in changed}):
            shell.load(part)
        loaded |= changed
        return shell

    def _has_room(self, shell: Shell, digests: Mapping[str, str]) -> bool:
        # First come, first kept: members run in a cycle, where evicting the oldest would miss every time.
        tensors = {digests.get(key): slot for key, slot in shell.slots.items() if key in digests} | self._kept
        return sum(tensor.numel() * tensor.itemsize for tensor in tensors.values()) <= self.memory

    def _share_memory(self, module: nn.Module, layers: Sequence[str], digests: Mapping[str, str]) -> None:
        places = {f"{path}.": module.get_submodule(str(place)) for place, path in enumerate(layers)}
        for start, layer in (places or {"": module}).items():
            for key, tensor in chain(layer.named_parameters(), layer.named_buffers()):
                if (digest := digests.get(plain_key(start + key))) is None:
                    continue
                twin = self._kept.setdefault(digest, tensor)
                is_dense = tensor.layout is torch.strided
                is_alike = is_dense and twin.dtype == tensor.dtype and twin.stride() == tensor.stride()
                # A layer may have changed its weights as it was loaded, as by merging an adapter.
                if twin is not tensor and is_alike and twin.equal(tensor):
                    tensor.data = twin.data

    def _unpruned(self, body: Body) -> Weights:
        return unpruned({key: tensor for part in self.read(body.weights) for key, tensor in part.items()})

    def copy(self, body: Body) -> nn.Module:
        """A network of its own with the body's weights, on the CPU and in evaluation mode."""
        shell = Shell(self.make(body).cpu())
        weights = self._unpruned(body)
        shell.require_keys(weights)
        shell.load(weights)
        return shell.module
