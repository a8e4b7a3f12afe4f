"""The frame that logifold's networks share, and the checks on their options."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from logifold.errors import LogifoldError

MAX_PARAMETERS = 500_000_000


class Classifier(nn.Module):
    """A body that maps images in 0..1 to features, and one linear head that maps these to logits."""

    def __init__(self, body: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.body = body
        self.head = head
        self.mirror = False

    def forward(self, images: Tensor) -> Tensor:
        """Map (rows, channels, height, width) images to (rows, outputs) logits."""
        features = self.body(images)
        if self.mirror and not self.training:
            features = (features + self.body(images.flip(-1))) / 2
        return self.head(features)


class Rescale(nn.Module):
    """Subtracts a number and multiplies by another."""

    def __init__(self, centre: float = 0.5, factor: float = 4.0) -> None:
        super().__init__()
        self.centre = centre
        self.factor = factor

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs - self.centre) * self.factor


class Residual(nn.Module):
    """Adds a branch to its input, or to a projection of it."""

    def __init__(self, branch: Sequence[nn.Module], shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch = nn.Sequential(*branch)
        self.shortcut = nn.Identity() if shortcut is None else shortcut

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.add(self.branch(inputs), self.shortcut(inputs))


def check_count(option: str, value: Any, most: int, least: int = 1) -> None:
    """Refuse anything but a whole number in a range."""
    if type(value) is not int or not least <= value <= most:
        raise LogifoldError(
            f"The network's `{option}` takes whole numbers from {least} to {most:,}, not {value!r}."
        )


def check_counts(option: str, values: Any, most: int, lengths: range) -> None:
    """Refuse anything but a short list of positive whole numbers."""
    if not isinstance(values, list) or len(values) not in lengths:
        length = f"{lengths[0]} to {lengths[-1]}" if len(lengths) > 1 else lengths[0]
        raise LogifoldError(f"The network's `{option}` must be a list of {length} numbers, not {values!r}.")
    for value in values:
        check_count(option, value, most)


def check_flag(option: str, value: Any) -> None:
    """Refuse anything but a boolean."""
    if not isinstance(value, bool):
        raise LogifoldError(f"The network's `{option}` must be true or false, not {value!r}.")


def check_size(parameters: int) -> None:
    """Refuse a network before its weights are allocated."""
    if parameters > MAX_PARAMETERS:
        raise LogifoldError(
            f"This network would have about {parameters:,} parameters; the limit is {MAX_PARAMETERS:,}. "
            "Use smaller widths or smaller images."
        )
