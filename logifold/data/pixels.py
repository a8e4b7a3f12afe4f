"""Bringing images, from memory or from files, to one shape."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor
from torch.nn import functional

from logifold.errors import LogifoldError

MAX_BYTES = 16 * 2**30
#: The side to which a folder's images are resized when their sizes differ.
COMMON_SIDE = 64

# The last two need a plugin of Pillow's. They are listed so that they are refused rather than skipped.
_SUFFIXES = ".avif .bmp .gif .jfif .jpeg .jpg .pbm .pgm .png .ppm .tif .tiff .webp .heic .heif".split()  # noqa: SIM905


def conform(images: Tensor, shape: Sequence[int]) -> Tensor:
    """Convert uint8 (rows, channels, height, width) images to a [channels, height, width] shape."""
    channels, *size = shape
    if list(images.shape[1:]) == list(shape):
        return images
    check_memory(len(images), shape)
    if images.shape[1] == 3 and channels == 1:
        luma = torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)
        images = torch.cat([(part * luma).sum(1, keepdim=True).round().byte() for part in images.split(1024)])
    if list(images.shape[2:]) != size:
        images = functional.interpolate(images, size, mode="bilinear", antialias=True)
    return images.expand(-1, channels, -1, -1)


def check_memory(rows: int, shape: Sequence[int]) -> None:
    """Refuse more pixels than are sensibly held in memory."""
    if (needed := rows * prod(shape)) > MAX_BYTES:
        raise LogifoldError(
            f"{rows:,} images shaped {list(shape)} take {needed / 2**30:,.0f} GiB; the limit is "
            f"{MAX_BYTES // 2**30} GiB. Set a smaller `data.size`, or use a loader of your own."
        )


def is_hidden(name: str) -> bool:
    """Whether a file or folder is the operating system's rather than the user's."""
    return name.startswith(".") or name == "__MACOSX"


def find_images(folder: str | Path) -> list[Path]:
    """The image files at any depth of a folder, sorted. Hidden files and other files are left out."""
    found = []
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        real = Path(parent).resolve()
        folders[:] = [] if real in seen else sorted(name for name in folders if not is_hidden(name))
        if real not in seen:
            found += [Path(parent, name) for name in files if not is_hidden(name)]
        seen.add(real)
    return sorted((path for path in found if path.suffix.lower() in _SUFFIXES), key=Path.as_posix)


def natural_shape(paths: Sequence[Path]) -> list[int]:
    """One channel if every file is grey, else three; and their size, if they all have the same."""
    sizes = set()
    grey = True
    for path in paths:
        with _opened(path) as image:
            turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            sizes.add(image.size if turned and image.format != "TIFF" else image.size[::-1])
            grey = grey and _is_grey(image)
    return [1 if grey else 3, *(sizes.pop() if len(sizes) == 1 else (COMMON_SIDE, COMMON_SIDE))]


def read_images(paths: Sequence[str | Path], shape: Sequence[int]) -> Tensor:
    """Read files as uint8 (rows, channels, height, width), upright, and on white where transparent."""
    check_memory(len(paths), shape)
    channels, height, width = shape
    batch = torch.empty(len(paths), height, width, channels, dtype=torch.uint8).permute(0, 3, 1, 2)
    for row, path in enumerate(paths):
        with _opened(path) as image:
            pixels = torch.from_numpy(np.atleast_3d(np.array(_eight_bits(ImageOps.exif_transpose(image)))))
        batch[row] = conform(pixels[None].permute(0, 3, 1, 2), shape)[0]
    return batch


def _is_grey(image: Image.Image) -> bool:
    return Image.getmodebase(image.mode) == "L"


def _eight_bits(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips at 255, where it should scale.
        values = np.asarray(image)
        most = 1 if image.mode == "F" else 65_535
        if not (values.min() >= 0 and values.max() <= most):
            raise ValueError(f"its values are not all within 0..{most}")
        return Image.fromarray((values * (255 / most)).round().astype(np.uint8))
    mode = "L" if _is_grey(image) else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise LogifoldError(
            f"The image {path} cannot be read ({error}). Remove it, or save it again as PNG or JPEG."
        ) from error
