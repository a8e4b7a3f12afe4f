"""Augmentation of a whole batch at once, on the device that holds it."""

import torch
from torch import Tensor


def augment(images: Tensor, *, shift: int = 0, flip: bool = False, cutout: int = 0, epoch: int = 0) -> Tensor:
    """Shift, mirror and blank each of (rows, channels, height, width) images in 0..1 in its own way.

    An image is mirrored in every second epoch, which teaches more in a short run than tossing a coin does.
    """
    rows, channels, height, width = images.shape
    device = images.device
    if shift or flip:
        down = _shifted(rows, height, shift, device)
        across = _shifted(rows, width, shift, device)
        pixels = images.permute(0, 2, 3, 1)
        if flip:
            # A batch does not say which rows it holds, so an image's own pixels choose its epochs.
            checksum = (pixels * 255).round().flatten(1).sum(dim=1, dtype=torch.int32)
            across = torch.where(((checksum + epoch) % 2 == 1)[:, None], across.flip(1), across)
        lines = torch.arange(rows, device=device)[:, None] * height + down
        sources = lines[:, :, None] * width + across[:, None, :]
        moved = pixels.reshape(-1, channels).index_select(0, sources.flatten())
        images = moved.view(rows, height, width, channels).permute(0, 3, 1, 2)
    if cutout:
        square = _band(rows, height, cutout, device)[:, :, None] & _band(rows, width, cutout, device)[:, None]
        images = torch.where(square[..., None], 0.5, images.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
    return images


def _shifted(rows: int, side: int, shift: int, device: torch.device) -> Tensor:
    """The (rows, side) positions to read along one axis, reflected at the edges."""
    shift = min(shift, side - 1)
    positions = torch.arange(side, device=device) + torch.randint(-shift, shift + 1, (rows, 1), device=device)
    return side - 1 - (side - 1 - positions.abs()).abs()


def _band(rows: int, side: int, length: int, device: torch.device) -> Tensor:
    """A (rows, side) mask of ``length`` neighbouring positions."""
    start = torch.randint(max(side - length, 0) + 1, (rows, 1), device=device)
    offsets = torch.arange(side, device=device) - start
    return (offsets >= 0) & (offsets < length)
