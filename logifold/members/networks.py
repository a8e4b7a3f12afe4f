"""The modules in which members take turns, and the weights that stay loaded within a bounded memory."""

from collections.abc import Callable, Mapping
from contextlib import suppress

import torch
from torch import Tensor, nn

from logifold.files import fingerprint
from logifold.members.member import Body, References, Weights
from logifold.models.building import Build, build_network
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
        read: Gives stored tensors by their references.
        build: The networks that cannot be rebuilt from settings.
        memory: Bytes of weights that may stay loaded, for those who ask to ``keep`` them.
    """

    def __init__(
        self, read: Callable[[References], dict[str, Tensor]], build: Build, memory: int, device: torch.device
    ) -> None:
        self.read = read
        self.build = build
        self.memory = memory
        self.device = device
        self._shells: dict[str, Shell] = {}
        #: Per shell, the digest of each tensor that it holds.
        self._loaded: dict[Shell, dict[str, str]] = {}
        #: The body that was loaded last, whether it was kept, and its module. A lone voter stays in place.
        self._last: tuple[Body, bool, nn.Module] | None = None
        self._kept: dict[str, Tensor] = {}
        self._kept_bytes = 0

    def make(self, body: Body) -> nn.Module:
        """A new network, with whatever weights its settings give it."""
        # Making a network draws random weights, which must not shift the caller's seeded stream.
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            network = build_network(body.network, self.build).eval()
            if body.weights and not body.weights.keys() <= set(map(plain_key, network.state_dict())):
                _set_up(network)
        body.call.require_fit(network)
        return network

    def shell(self, body: Body) -> Shell:
        """Where the body takes its turns. It may hold another's weights."""
        dtype = body.precision.dtypes(self.device)[0]
        key = fingerprint([body.network, str(dtype)])
        if key not in self._shells:
            with torch.inference_mode(False), body.precision.applied(self.device):
                self._shells[key] = Shell(self.make(body).to(self.device, dtype))
        return self._shells[key]

    def put(self, body: Body, weights: Weights) -> nn.Module:
        """The body's module with weights that are not stored."""
        shell = self.shell(body)
        shell.require_keys(weights)
        self.forget(body)
        shell.load(weights)
        return shell.module

    def forget(self, body: Body) -> None:
        """Have the next `load` copy every tensor."""
        self._loaded.pop(self.shell(body), None)
        self._last = None

    def load(self, body: Body, keep: bool = False, layers: list[str] | None = None) -> nn.Module:
        """The body's module with its weights, or with those of some ``layers``.

        Only the tensors that differ are copied in, so a frozen body is read once for all its epochs.
        """
        if self._last is not None and self._last[0] is body and self._last[1] >= keep:
            return self._last[2]
        self._last = None
        shell = self.shell(body)
        if body.weights.keys() != shell.slots.keys() and any(key.endswith("_orig") for key in body.weights):
            return self.put(body, unpruned(self.read(body.weights)))
        shell.require_keys(body.weights)
        starts = ("",) if layers is None else tuple(f"{path}." for path in layers)
        wanted = {key: ref.rpartition("/")[2] for key, ref in body.weights.items() if key.startswith(starts)}
        loaded = self._loaded.setdefault(shell, {})
        changed = {key: digest for key, digest in wanted.items() if loaded.get(key) != digest}
        if changed:
            # If loading fails midway, it is not known what those slots hold.
            loaded |= dict.fromkeys(changed, "")
            kept = {key: self._kept[digest] for key, digest in changed.items() if digest in self._kept}
            shell.load(self.read({key: body.weights[key] for key in changed.keys() - kept.keys()}) | kept)
            loaded |= changed
        if keep:
            self._keep(shell, wanted)
        if layers is None:
            self._last = body, keep, shell.module
        return shell.module

    def _keep(self, shell: Shell, digests: Mapping[str, str]) -> None:
        for key, slot in shell.slots.items():
            is_new = key in digests and digests[key] not in self._kept
            # First come, first kept: members run in a cycle, where evicting the oldest would miss every time.
            if is_new and self._kept_bytes + slot.nbytes <= self.memory:
                self._kept[digests[key]] = slot.clone()
                self._kept_bytes += slot.nbytes

    def copy(self, body: Body) -> nn.Module:
        """A network of its own with the body's weights, on the CPU and in evaluation mode."""
        shell = Shell(self.make(body).cpu())
        weights = unpruned(self.read(body.weights))
        shell.require_keys(weights)
        shell.load(weights)
        return shell.module
