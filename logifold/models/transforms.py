"""A member's own preprocessing as plain data, so that a society stores it without storing code."""

import sys
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from logifold.errors import LogifoldError, listing

_RESIZE = ("size", "interpolation", "max_size", "antialias")
#: Each transform's arguments, which it also keeps as attributes.
_ARGUMENTS = {
    "CenterCrop": ("size",),
    "ConvertImageDtype": ("dtype",),
    "Grayscale": ("num_output_channels",),
    "Normalize": ("mean", "std"),
    "Resize": _RESIZE,
    "v2.CenterCrop": ("size",),
    "v2.ConvertImageDtype": ("dtype",),
    "v2.Grayscale": ("num_output_channels",),
    "v2.Normalize": ("mean", "std"),
    "v2.RGB": (),
    "v2.Resize": _RESIZE,
    "v2.ToDtype": ("dtype", "scale"),
    "ImageClassification": ("crop_size", "resize_size", "mean", "std", "interpolation", "antialias"),
}
_SIDES = ("size", "max_size", "crop_size", "resize_size")
_MAX_SIDE = 8192
_DTYPES = {name: getattr(torch, name) for name in ("uint8", "float16", "bfloat16", "float32", "float64")}


def describe_transform(transform: Any) -> list[dict[str, Any]] | None:
    """The steps of a deterministic torchvision transform, or ``None`` if any step is something else.

    >>> from torchvision.transforms import v2
    >>> describe_transform(v2.Compose([v2.RGB(), v2.CenterCrop(4)]))
    [{'name': 'v2.RGB'}, {'name': 'v2.CenterCrop', 'size': [4, 4]}]
    """
    kind = type(transform)
    if kind is nn.Identity:
        return []
    if kind is nn.Sequential:
        return _describe_all(transform)
    if "torchvision" not in sys.modules:
        return None
    from torchvision.transforms import Compose, v2

    if kind in (Compose, v2.Compose):
        return _describe_all(transform.transforms)
    name = next((name for name in _ARGUMENTS if _class(name) is kind), None)
    if name is None:
        return None
    step = {key: getattr(transform, key) for key in _ARGUMENTS[name]}
    if "dtype" in step and step["dtype"] not in list(_DTYPES.values()):
        return None
    if name == "ImageClassification":
        (step["crop_size"],), (step["resize_size"],) = step["crop_size"], step["resize_size"]
    return [{"name": name, **{key: _plain(value) for key, value in step.items()}}]


def build_transform(steps: Sequence[Mapping[str, Any]]) -> Callable[[Tensor], Tensor]:
    """Rebuild what `describe_transform` described, as a module on (rows, channels, height, width) batches."""
    return nn.Sequential(*map(_build_step, steps))


def _describe_all(transforms: Any) -> list[dict[str, Any]] | None:
    steps = []
    for transform in transforms:
        if (described := describe_transform(transform)) is None:
            return None
        steps += described
    return steps


def _build_step(step: Mapping[str, Any]) -> nn.Module:
    from torchvision.transforms import InterpolationMode

    name = step.get("name") if isinstance(step, Mapping) else None
    if not isinstance(name, str) or name not in _ARGUMENTS:
        raise LogifoldError(f"The transform {step!r} is unknown. Use {listing(_ARGUMENTS, len(_ARGUMENTS))}.")
    arguments = {key: value for key, value in step.items() if key != "name"}
    try:
        if any(torch.tensor(arguments.get(key) or 0).max() > _MAX_SIDE for key in _SIDES):
            raise ValueError(f"a side is over {_MAX_SIDE} pixels")
        if "dtype" in arguments:
            arguments["dtype"] = _DTYPES[arguments["dtype"]]
        if "interpolation" in arguments:
            arguments["interpolation"] = InterpolationMode(arguments["interpolation"])
        return _class(name)(**arguments)
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise LogifoldError(
            f"The transform {dict(step)!r} cannot be built ({error}). Check its {listing(_ARGUMENTS[name])}."
        ) from error


def _class(name: str) -> Any:
    from torchvision import transforms
    from torchvision.transforms import _presets, v2

    if name == "ImageClassification":
        return _presets.ImageClassification
    return getattr(v2 if name.startswith("v2.") else transforms, name.removeprefix("v2."))


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
