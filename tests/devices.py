"""A stand-in for a GPU, which computes on the CPU and refuses what the real one would.

It follows tensors through Python calls. It says nothing of kernels, rounding, speed or NCCL.
"""

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
INDEXING = ("__getitem__", "__setitem__", "index_put", "index_put_")
#: These take tensors from two devices.
CROSSING = ("copy_", "_has_compatible_shallow_copy_type", "__set__", "view_as", "expand_as", "reshape_as")
#: For these the host waits until the device has finished.
WAITING = ("item", "tolist", "nonzero", "equal", "unique", "cpu", "__bool__", "__float__", "__int__")


def is_away(tensor):
    # The mark is on the storage, so views share it.
    return getattr(tensor.untyped_storage(), "away", False)


class OtherDevice(TorchFunctionMode):
    """Inside ``with OtherDevice() as device``, tensors can go to ``device``. ``mps`` has no float64."""

    def __init__(self, kind="cuda"):
        super().__init__()
        self.device, self.waits = torch.device(kind, 0), 0

    def __enter__(self):
        super().__enter__()
        return self.device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        away = any(map(is_away, tensors))
        self.waits += away and name in WAITING
        if name == "__get__" and away:
            facts = {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}
            if function.__self__.__name__ in facts:
                return facts[function.__self__.__name__]
        if name == "_parse_to" or name in CROSSING:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *args, **kwargs)
        if name in ("numpy", "__array__") and away:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        if kwargs.get("device") is not None:
            away, kwargs["device"] = torch.device(kwargs["device"]) != CPU, CPU
            result = function(*args, **kwargs)
            copied = any(result is tensor and is_away(tensor) != away for tensor in tensors)
            return self._placed(result.clone() if copied else result, away, name, kwargs)
        if away:
            # A single number may stay on the CPU, and so may the indices into a tensor that is away.
            exempt = tree_leaves(args[1]) if name in INDEXING and is_away(args[0]) else []
            written = [args[0]] if name.endswith("_") and not name.endswith("__") else []
            for tensor in tensors:
                counts = tensor.ndim or any(tensor is other for other in written)
                if counts and not is_away(tensor) and not any(tensor is index for index in exempt):
                    raise RuntimeError(
                        f"{name} expected all tensors on one device, not {self.device} and cpu"
                    )
        return self._placed(function(*args, **kwargs), away, name, kwargs)

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        other = args[0] if args and isinstance(args[0], Tensor) else None
        if other is not None:
            away, dtype = is_away(other), other.dtype
        elif name == "to":
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            away = is_away(tensor) if device is None else device != CPU
        else:
            away, dtype = name == "cuda", None
        moved = tensor.to(dtype or tensor.dtype, copy=copy or away != is_away(tensor))
        return self._placed(moved, away, name, {})

    def _placed(self, result, away, name, kwargs):
        if away and kwargs.get("generator") is not None:
            raise RuntimeError(f"{name} expected a generator on {self.device}")
        for tensor in tree_leaves(tuple(result) if isinstance(result, tuple) else result) if away else ():
            if isinstance(tensor, Tensor):
                if self.device.type == "mps" and tensor.dtype == torch.float64:
                    raise TypeError(f"{name} gave float64, which mps does not support")
                tensor.untyped_storage().away = True
        return result


def on(device):
    """The arguments that put a Trainer on the stand-in."""

    class Accelerator(CPUAccelerator):
        def setup_device(self, device):
            pass

    return {"accelerator": "auto", "strategy": SingleDeviceStrategy(device, Accelerator())}
