"""What must be equal for two modules to compute the same function from the same weights."""

from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

# These change how a module trains, or go stale when its head is replaced, and never change its answers.
_IGNORED = {"training", "momentum", "inplace", "num_classes", "process_group", "mirror"}


def structure(module: nn.Module) -> list[Any]:
    """List each layer's name, type, plain attributes and tensor shapes."""
    layers = []
    for name, layer in module.named_modules():
        # Trainer(sync_batchnorm=True) swaps the class, and evaluation is the same under either.
        kind = nn.BatchNorm2d if type(layer) is nn.SyncBatchNorm else type(layer)
        attributes = {
            key: value
            for key, value in vars(layer).items()
            if not key.startswith("_") and key not in _IGNORED and _is_plain(value)
        }
        tensors = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
        shapes = {key: None if is_lazy(tensor) else tuple(tensor.shape) for key, tensor in tensors}
        layers.append((name, kind.__module__, kind.__name__, attributes, shapes, "forward" in vars(layer)))
    return layers


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)
