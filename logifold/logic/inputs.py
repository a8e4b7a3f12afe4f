"""Users' numbers, checked and turned into float64 tensors on the CPU."""

from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logifold.errors import LogifoldError


def as_numbers(values: Any, what: str, dtype: torch.dtype = torch.float64) -> Tensor:
    """A copy of any array of finite numbers."""
    try:
        # Through NumPy, since torch would round a list of Python's floats to float32.
        tensor = values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise LogifoldError(f"{what} must be an array of numbers ({error}).") from error
    if tensor.is_complex() and not dtype.is_complex:
        raise LogifoldError(f"{what} must be real, not complex.")
    tensor = tensor.to("cpu", dtype, copy=True)
    if not tensor.isfinite().all():
        raise LogifoldError(f"{what} must be finite. Remove NaN and infinity.")
    return tensor


def as_points(values: Any, dimension: int | None = None) -> Tensor:
    """A batch shaped (rows, dimension). Further axes, such as an image's, are flattened."""
    points = as_numbers(values, "Points")
    if points.ndim < 2 or dimension not in (None, points.shape[1:].numel()):
        shape = f"(rows, {'dimension' if dimension is None else dimension})"
        raise LogifoldError(f"Points must be shaped {shape}, not {tuple(points.shape)}.")
    return points.flatten(1)


def as_box(low: Any, high: Any) -> tuple[Tensor, Tensor]:
    """Two opposite corners of a box, each (dimension,)."""
    low, high = as_numbers(low, "A box's corners"), as_numbers(high, "A box's corners")
    if low.ndim != 1 or not len(low) or low.shape != high.shape or (low > high).any():
        raise LogifoldError(
            "A box needs corners `low` and `high` with one number per coordinate and low <= high, "
            f"not {low.tolist()} and {high.tolist()}."
        )
    return low, high


def as_count(value: Any, what: str, least: int = 1) -> int:
    """A whole number no smaller than ``least``."""
    if not isinstance(value, Integral) or int(value) < least:
        raise LogifoldError(f"{what} must be a whole number from {least} up, not {value!r}.")
    return int(value)
