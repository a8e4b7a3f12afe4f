"""What a state dict holds besides weights, such as that of ``get_extra_state``, as one tensor of bytes.

In that form it is stored, compared and shared as any weight is, and needs no pickle.
"""

import json
from collections import Counter, OrderedDict
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from logifold.errors import LogifoldError

_MARK = b"logifold extra state"
_SEQUENCES: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, type] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}


def is_extra(key: str, value: Any) -> bool:
    """Whether an entry of a state dict is restored by its module's own code, and not by copying into it."""
    is_dense = isinstance(value, Tensor) and value.layout is torch.strided
    return not is_dense or key.rpartition(".")[2] == "_extra_state"


def pack(key: str, state: Any) -> Tensor:
    """The entry ``key`` as (bytes,), or an error if only pickle could hold it.

    >>> unpack(pack("scaler._extra_state", {"mean": torch.ones(2), 7: ("a", None)}))
    {'mean': tensor([1., 1.]), 7: ('a', None)}
    """
    tensors: dict[str, Tensor] = {}

    def stored(tensor: Tensor) -> str:
        name = str(len(tensors))
        tensors[name] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        return name

    def describe(value: Any) -> list[Any]:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return ["plain", value]
        if kind is bytes:
            return ["bytes", value.hex()]
        if kind in _SEQUENCES.values():
            items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            return [kind.__name__, [describe(item) for item in items]]
        if kind in _MAPPINGS.values():
            return [kind.__name__, [describe(item) for item in value.items()]]
        if isinstance(value, Tensor) and value.layout is torch.strided and not value.is_quantized:
            return ["tensor", stored(value)]
        if isinstance(value, Tensor) and value.layout in (torch.sparse_coo, torch.sparse_csr):
            entries = value.to_sparse_coo().coalesce()
            return [
                "sparse",
                [stored(entries.indices()), stored(entries.values()), value.shape, value.is_sparse],
            ]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
            return ["array", [value.dtype.str, value.shape, value.tobytes().hex()]]
        raise LogifoldError(
            f"The module's state holds a {kind.__name__} under {key!r}, which cannot be stored without "
            "pickle. Keep to tensors, arrays, numbers, text, lists and dicts, or store only the outputs."
        )

    layout = json.dumps(describe(state)).encode()
    return _as_tensor(_MARK + save({**tensors, "layout": _as_tensor(layout)}))


def unpack(packed: Tensor, device: torch.device | None = None) -> Any:
    """The inverse of `pack`. Any other tensor is returned as it is."""
    is_bytes = packed.dtype == torch.uint8 and packed.ndim == 1
    if not is_bytes or bytes(packed[: len(_MARK)].tolist()) != _MARK:
        return packed.to(device, copy=True)
    tensors = load(packed[len(_MARK) :].cpu().numpy().tobytes())

    def rebuild(kind: str, content: Any) -> Any:
        if kind in _SEQUENCES:
            return _SEQUENCES[kind]([rebuild(*item) for item in content])
        if kind in _MAPPINGS:
            return _MAPPINGS[kind](dict(rebuild(*item) for item in content))
        if kind == "tensor":
            return tensors[content].to(device)
        if kind == "sparse":
            indices, values, shape, is_coo = content
            entries = torch.sparse_coo_tensor(tensors[indices], tensors[values], shape, check_invariants=True)
            return (entries.coalesce() if is_coo else entries.to_sparse_csr()).to(device)
        if kind == "array":
            dtype, shape, digits = content
            return np.frombuffer(bytes.fromhex(digits), dtype).reshape(shape).copy()[()]
        return bytes.fromhex(content) if kind == "bytes" else content

    return rebuild(*json.loads(tensors["layout"].numpy().tobytes()))


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
