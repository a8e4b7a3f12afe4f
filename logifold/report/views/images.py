"""Small PNG files for the page: inputs, and heat maps too large for a table."""

import io
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

#: As in page.css.
HUES = {"blue": (29, 92, 184), "amber": (224, 146, 22), "red": (200, 50, 50)}
THUMBNAIL = 96
OVERVIEW = (500, 1000)


def ink(strength: Any) -> Any:
    """The opacity of a heat map's cell, or of many. Even the weakest differs from an empty one."""
    return 0.1 + 0.9 * strength


def png(pixels: Tensor) -> bytes:
    """From (1 or 3, height, width) values in 0..1."""
    from PIL import Image

    array = (255 * pixels.expand(3, -1, -1)).round().byte().permute(1, 2, 0).contiguous().numpy()
    file = io.BytesIO()
    Image.fromarray(array).save(file, "PNG")
    return file.getvalue()


def _shrink(images: Tensor, height: int, width: int) -> Tensor:
    return functional.adaptive_avg_pool2d(
        images, (min(images.shape[-2], height), min(images.shape[-1], width))
    )


def thumbnails(inputs: Tensor | None) -> list[bytes] | None:
    """A PNG file for each input, if they are images with 1 or 3 channels, first or last."""
    if inputs is None or inputs.ndim != 4 or not {inputs.shape[1], inputs.shape[3]} & {1, 3}:
        return None
    images = (inputs if inputs.shape[1] in (1, 3) else inputs.permute(0, 3, 1, 2)).float().nan_to_num()
    if images.min() < 0 or images.max() > 1:
        images = (images - images.min()) / (images.max() - images.min()).clamp(min=1e-12)
    height, width = (max(THUMBNAIL * side // max(images.shape[2:]), 1) for side in images.shape[2:])
    return [png(image) for image in _shrink(images, height, width)]


def heat_png(strength: Tensor, amber: Tensor) -> bytes:
    """A pixel for each of (rows, columns) strengths: white for NaN, else blue or, under the mask, amber."""
    hues = torch.tensor([HUES["blue"], HUES["amber"]]) / 255
    shade = ink(strength).nan_to_num()
    channels = [
        _shrink((1 - shade * (1 - torch.where(amber, second, first)))[None], *OVERVIEW)
        for first, second in hues.T
    ]
    return png(torch.cat(channels))
