"""The files that `logifold predict` answers on."""

import os
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from logifold.cli.named_models import imported, running
from logifold.data.arrays import _layout
from logifold.data.pixels import _opened, conform, find_images, natural_shape, read_images
from logifold.errors import LogifoldError
from logifold.pools.arrays import read_array
from logifold.pools.files import File


class Inputs:
    """A data set of all the inputs, each read only when it is asked for."""

    def __init__(
        self, paths: list[str], shape: list[int] | None, prepare: str | None, key: str | None
    ) -> None:
        self.shape = shape
        self.prepare = imported(prepare) if prepare else None
        #: Each part's name, its image file or its (rows, ...) array, and what turns that into 0..255.
        self.parts: list[tuple[str, Any, int]] = []
        for text in paths:
            self._find(Path(text).expanduser(), key)
        self.starts = [
            0,
            *accumulate(1 if isinstance(part, Path) else len(part) for _, part, _ in self.parts),
        ]

    def _find(self, path: Path, key: str | None) -> None:
        if not path.exists():
            hint = " `logifold predict --help` lists the settings." if "=" in str(path) else ""
            raise LogifoldError(f"There is no file or folder {path}. Correct the path.{hint}")
        if path.is_file() and (file := File(path, "Inputs", key=key)).format is not None:
            self.parts.append((str(path), *self._array(file)))
            return
        if not (files := find_images(path) if path.is_dir() else [path]):
            raise LogifoldError(f"{path} holds no images. Name image files, a folder of them, or an array.")
        if self.shape is None and self.prepare is None:
            raise LogifoldError(
                "The society does not know how its images were prepared. Give shape=[channels,height,width] "
                "if its networks take images in 0..1, or prepare=module:name for your own transform."
            )
        self.parts += [(str(image), image, 1) for image in files]

    def _array(self, file: Any) -> tuple[Any, int]:
        if file.is_table:
            raise file.refusal("a table is no input. Save it with numpy.save, or vote on outputs as a pool.")
        array, _ = read_array(file)
        if array.dtype.kind in "SU" or not np.isfinite([least := array.min(), most := array.max()]).all():
            raise file.refusal("the array holds text, NaN or infinity. Save finite numbers.")
        if self.shape is None and self.prepare is None:
            return array, 1
        if self.shape is not None and self.shape[0] == 3 and array.ndim == 3 and 3 in array.shape[::2]:
            sides = array.shape[1:] if array.shape[0] == 3 else array.shape[:2]
            if array.shape[2] == 3 or list(sides) == self.shape[1:]:
                raise file.refusal(
                    f"an array shaped {array.shape} could be one colour image or several grey ones. Save it "
                    "with an axis for the rows and one for the channels."
                )
        # Decided for the whole file, since one dark image of 0..255 looks like an image of 0..1.
        factor = 255 if array.dtype.kind in "bf" and most <= 1 else 1
        whole = factor == 255 or array.dtype.kind != "f" or not any((row % 1).any() for row in array)
        if least < 0 or most > 255 or not whole:
            raise file.refusal(
                f"its values run from {least} to {most}. Save the images unnormalized: as whole numbers in "
                "0..255, or as floats in 0..1."
            )
        return _layout(array, str(file)), factor

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, row: int) -> Tensor:
        number = bisect_right(self.starts, row) - 1
        _, part, factor = self.parts[number]
        if isinstance(part, Path):
            if self.prepare is None:
                return read_images([part], self.shape or [])[0] / 255
            with _opened(part) as file:
                image = file.convert("RGB")
        else:
            values = np.array(part[row - self.starts[number]], dtype=part.dtype.type)
            if self.shape is None and self.prepare is None:
                return torch.from_numpy(values)
            pixels = torch.from_numpy((values.astype(np.float32) * factor).round().astype(np.uint8))
            if self.prepare is None:
                return conform(pixels[None], self.shape or [])[0] / 255
            image = to_pil_image(pixels).convert("RGB")
        with running("`prepare`", "It must turn one PIL image into a tensor."):
            return self.prepare(image)

    def require_readable(self) -> None:
        """Open every image now: a rank that met a bad one alone would leave the others waiting."""
        natural_shape([part for _, part, _ in self.parts if isinstance(part, Path)])

    def names(self) -> list[object]:
        """A file's path, or an array's row: counted from 0, after its path unless it is the only input."""
        names: list[object] = []
        for name, part, _ in self.parts:
            name = os.fsencode(name).decode(errors="backslashreplace")
            if isinstance(part, Path):
                names.append(name)
            else:
                names += (
                    range(len(part))
                    if len(self.parts) == 1
                    else (f"{name}:{row}" for row in range(len(part)))
                )
        return names
