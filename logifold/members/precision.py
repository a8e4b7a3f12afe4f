"""The precision in which a member gave its stored outputs, and in which it is run again.

On another kind of hardware, and in an export, it runs in float32.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from logifold.models.state import device_of

_DTYPES = {"16": torch.float16, "bf16": torch.bfloat16, "32": torch.float32, "64": torch.float64}
_BITS = {dtype: bits for bits, dtype in _DTYPES.items()}


def hardware(device: torch.device) -> str:
    """The kind of device, and whether it computes in bfloat16 or only emulates that."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return device.type + ("+bf16" if native else "")


@dataclass(frozen=True)
class Precision:
    """A precision by a Trainer's name for it, and the `hardware` that computed in it."""

    name: str = "32-true"
    hardware: str | None = None

    @classmethod
    def on(cls, device: torch.device, name: str) -> "Precision":
        """Float32 is the same on any hardware."""
        return cls() if name == "32-true" else cls(name, hardware(device))

    @classmethod
    def of(cls, network: nn.Module) -> "Precision":
        """That of a network that is called here and now."""
        device = device_of(network) or torch.device("cpu")
        if torch.is_autocast_enabled(device.type):
            return cls.on(device, f"{_BITS[torch.get_autocast_dtype(device.type)]}-mixed")
        dtypes = {weight.dtype for weight in network.parameters() if weight.is_floating_point()}
        bits = _BITS.get(dtypes.pop(), "32") if len(dtypes) == 1 else "32"
        return cls.on(device, f"{bits}-true")

    @property
    def is_half(self) -> bool:
        """Whether it rounds to 16 bits anywhere."""
        return "16" in self.name

    def dtypes(self, device: torch.device) -> tuple[torch.dtype | None, torch.dtype | None]:
        """The type of the weights and that of autocast on a device, where either is not float32's.

        Hardware of another kind might only emulate half precision, many times slower, and takes float32.
        """
        bits, _, manner = self.name.partition("-")
        if bits == "64" and device.type != "mps":
            return torch.float64, None
        if bits == "32" or self.hardware is None or not hardware(device).startswith(self.hardware):
            return None, None
        return (_DTYPES.get(bits), None) if manner == "true" else (None, _DTYPES.get(bits))

    def applied(self, device: torch.device) -> AbstractContextManager[None]:
        """Compute in it, unless the caller has switched autocast on."""
        is_plain = self.name == "32-true" and torch.get_default_dtype().itemsize > 2
        return nullcontext() if is_plain and not torch.is_autocast_enabled(device.type) else self._set(device)

    @contextmanager
    def _set(self, device: torch.device) -> Iterator[None]:
        weights, mixed = self.dtypes(device)
        if torch.is_autocast_enabled(device.type):
            mixed = torch.get_autocast_dtype(device.type)
        default = torch.get_default_dtype()
        wanted = weights or (default if default.itemsize > 2 else torch.float32)
        # The default is the whole process's, so it is left alone wherever that is possible.
        if wanted != default:
            torch.set_default_dtype(wanted)
        try:
            # Members take turns in one module, and autocast's cache would keep the first one's weights.
            with torch.autocast(device.type, mixed, enabled=mixed is not None, cache_enabled=False):
                yield
        finally:
            if wanted != default:
                torch.set_default_dtype(default)
