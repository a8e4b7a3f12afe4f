"""The ranges of the operations' numbers, so that a config can be checked before anything trains."""

import math
from numbers import Real
from typing import Any

from logifold.errors import LogifoldError

_RANGES = {
    "accuracy": (lambda value: 0 <= value <= 1, "a fraction from 0 to 1, such as 0.99"),
    "adversarial": (lambda value: value >= 0, "a step of 0 or more, such as 0.01"),
    "epochs": (lambda value: type(value) is int and value >= 0, "a whole number, 0 or more"),
    "evolve.epochs": (lambda value: value >= 1, "1 or more"),
    "minutes": (lambda value: value > 0, "positive"),
    "scale.factor": (lambda value: value > 0, "positive"),
    "times": (lambda value: type(value) is int and value >= 1, "a whole number, 1 or more"),
    "widen.factor": (lambda value: 1 < value <= 64, "above 1 and at most 64"),
}


def check_numbers(operation: str, **options: Any) -> None:
    """Refuse a number outside its range. Options that have no range pass."""
    for key, value in options.items():
        sound, wanted = _RANGES.get(f"{operation}.{key}", _RANGES.get(key, (None, "")))
        if sound and not (isinstance(value, Real) and math.isfinite(value) and sound(value)):
            raise LogifoldError(f"{operation}: `{key}` must be {wanted}, not {value!r}.")


def check_budget(minutes: float | None, epochs: float | None) -> None:
    """Refuse anything but one positive budget."""
    if (minutes is None) == (epochs is None):
        raise LogifoldError("evolve needs one budget: give either `minutes` or `epochs`.")
    check_numbers("evolve", **({"epochs": epochs} if minutes is None else {"minutes": minutes}))
