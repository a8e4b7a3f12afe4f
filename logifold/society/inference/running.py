"""The one way in which a member's network is run, and the precision in which it is."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from logifold.models.calling.batches import copy_inputs, map_tensors
from logifold.models.calling.call import call_network
from logifold.models.calling.state import device_of
from logifold.society.member import Member
from logifold.society.rows.sampling import same_random_state

Transform = Callable[[Any], Any]

_DTYPES = {"16": torch.float16, "bf16": torch.bfloat16, "32": torch.float32, "64": torch.float64}


def run_member(member: Member, network: nn.Module, inputs: Any, transform: Transform | None = None) -> Tensor:
    """What a member's network gives on a batch of raw inputs, (rows, outputs). Gradients pass.

    The inputs and the outputs are both copies, since a user's code may change or reuse either in place.
    """
    device, tensors = device_of(network), chain(network.parameters(), network.buffers())
    dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)
    inputs = copy_inputs(inputs) if transform is None else transform(copy_inputs(inputs))
    inputs = map_tensors(inputs, lambda x: x.to(device or x.device, dtype if x.is_floating_point() else None))
    return call_network(network, inputs, member.place, (member.network or {}).get("hooks")).clone()


def probing(member: Member, network: nn.Module, transform: Transform | None) -> Callable[[Any], Tensor]:
    """`run_member` for made-up inputs: with no autocast, which would blur an edit, and leaving no trace."""
    device = device_of(network) or torch.device("cpu")

    def answer(inputs: Any) -> Tensor:
        with ExitStack() as stack:
            for context in (torch.no_grad(), same_random_state(), in_precision(member, device)):
                stack.enter_context(context)
            stack.enter_context(torch.autocast(device.type, enabled=False))
            # A compiled network would compile again for these few rows.
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            return run_member(member, network, inputs, transform)

    return answer


def hardware(device: torch.device) -> str:
    """The kind of device, and whether it computes in bfloat16 or only emulates that."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return device.type + ("+bf16" if native else "")


def precision_settings(precision: str, device: torch.device) -> dict[str, str]:
    """What a member's lineage records of a Trainer's precision, for `member_precision`."""
    return {"precision": precision, "hardware": hardware(device)}


def present_precision(network: nn.Module) -> dict[str, str]:
    """`precision_settings` of a network that is called here and now. Plain float32 needs none."""
    device, names = device_of(network) or torch.device("cpu"), {dtype: key for key, dtype in _DTYPES.items()}
    if torch.is_autocast_enabled(device.type):
        return precision_settings(f"{names[torch.get_autocast_dtype(device.type)]}-mixed", device)
    dtypes = {names.get(weight.dtype) for weight in network.parameters() if weight.is_floating_point()}
    return (
        precision_settings(f"{dtypes.pop()}-true", device)
        if len(dtypes) == 1 and dtypes - {"32", None}
        else {}
    )


def member_precision(member: Member, device: torch.device) -> tuple[torch.dtype | None, torch.dtype | None]:
    """The type of a member's weights and that of its autocast, where either is not float32's.

    They are those in which it gave its stored outputs. Hardware of another kind might only emulate half
    precision, many times slower, and computes in float32 instead.
    """
    settings = member.lineage.settings
    bits, _, manner = str(settings.get("precision")).partition("-")
    alike = "hardware" in settings and hardware(device).startswith(settings["hardware"])
    if bits == "32" or not (alike or (bits == "64" and device.type != "mps")):
        return None, None
    return (_DTYPES.get(bits), None) if manner == "true" else (None, _DTYPES.get(bits))


@contextmanager
def in_precision(member: Member, device: torch.device) -> Iterator[None]:
    """Compute as the member did, unless the caller has switched autocast on."""
    weights, mixed = member_precision(member, device)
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
