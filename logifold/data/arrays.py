"""Data sets held as arrays: ``.npz`` files, scikit-learn's digits and torchvision's downloads."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from logifold.data.source import ImageRows, Source
from logifold.errors import LogifoldError, listing
from logifold.limits import MAX_CLASSES
from logifold.voting.labels import LabelReader, is_one_hot

DOWNLOADS = {"mnist": "MNIST", "fashion_mnist": "FashionMNIST", "cifar10": "CIFAR10", "cifar100": "CIFAR100"}
# torchvision's own names hold slashes and spaces: "T-shirt/top", "0 - zero".
_CLASSES = {
    "mnist": [str(digit) for digit in range(10)],
    "fashion_mnist": "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle-boot".split(),  # noqa: SIM905
}


def digits() -> Source:
    """The 1,797 handwritten digits of Alpaydin and Kaynak, 8x8, that come with scikit-learn."""
    from sklearn.datasets import load_digits

    bunch = load_digits()
    return _source("digits", "digits", {"x_train": bunch.images / 16, "y_train": bunch.target})


def download(name: str, root: Path) -> Source:
    """One of `DOWNLOADS`, which torchvision fetches into ``root`` unless it is there."""
    from filelock import FileLock
    from torchvision import datasets

    arrays: dict[str, np.ndarray] = {}
    try:
        root.mkdir(parents=True, exist_ok=True)
        # Every rank of a distributed run comes here.
        with FileLock(root / f".{name}.lock"):
            for split in ("train", "test"):
                found = getattr(datasets, DOWNLOADS[name])(root, train=split == "train", download=True)
                arrays |= {f"x_{split}": np.asarray(found.data), f"y_{split}": np.asarray(found.targets)}
    except (OSError, RuntimeError) as error:
        raise LogifoldError(
            f"{name} is not in {root}, and could not be downloaded ({' '.join(str(error).split())}). Connect "
            f"to the internet, or set `data.root` to a folder that holds {name}.npz or torchvision's files."
        ) from error
    return _source(name, name, arrays | {"classes": np.array(_CLASSES.get(name, found.classes))})


def read_npz(path: Path) -> Source:
    """``x_train`` and ``y_train``, and if present the same for ``val`` and ``test``, and ``classes``."""
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            arrays = {key.lower(): np.asarray(file[key]) for key in file}
    except (OSError, ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise LogifoldError(
            f"{path} cannot be read ({error}). Write it with numpy.savez, from arrays of numbers or strings."
        ) from error
    return _source(path.stem, str(path), arrays)


def _source(name: str, where: str, arrays: Mapping[str, np.ndarray]) -> Source:
    splits = [s for s in ("train", "val", "test") if s == "train" or f"x_{s}" in arrays or f"y_{s}" in arrays]
    keys = [f"{axis}_{split}" for split in splits for axis in "xy"]
    if missing := [key for key in keys if key not in arrays]:
        raise LogifoldError(
            f"{where} needs the arrays {listing(missing)}. It has {listing(arrays) or 'none'}."
        )
    if stray := [key for key in arrays if key.startswith(("x_", "y_")) and key not in keys]:
        raise LogifoldError(f"{where} has {listing(stray)}. Name its splits train, val and test.")
    labels = {split: _labels(arrays[f"y_{split}"], f"y_{split} of {where}") for split in splits}
    classes, positions = _classes(labels, arrays.get("classes"), where)
    images = {split: _layout(arrays[f"x_{split}"], f"x_{split} of {where}") for split in splits}
    for split in splits:
        if len(images[split]) != len(labels[split]):
            raise LogifoldError(
                f"{where} has {len(images[split])} images in x_{split} but {len(labels[split])} labels in "
                f"y_{split}. Give one label for each image."
            )
    rows = {
        split: ImageRows(pixels, positions[split], [f"{name}/{split}/{row}" for row in range(len(pixels))])
        for split, pixels in ((s, _bytes(images[s], f"x_{s} of {where}")) for s in splits)
    }
    return Source(name, classes, rows)


def _layout(images: np.ndarray, where: str) -> np.ndarray:
    """Order the axes as (rows, channels, height, width)."""
    if images.ndim == 3 and images.size:
        return images[:, None]
    if images.ndim == 4 and images.size and (images.shape[1] in (1, 3)) != (images.shape[3] in (1, 3)):
        return images if images.shape[1] in (1, 3) else images.transpose(0, 3, 1, 2)
    raise LogifoldError(
        f"{where} is shaped {images.shape}. Give one or more images as (rows, height, width), or with an "
        "axis of 1 or 3 channels after the rows or last."
    )


def _bytes(images: np.ndarray, where: str) -> Tensor:
    if images.dtype.kind not in "buif":
        raise LogifoldError(f"{where} holds {images.dtype}, not numbers. Save the images as uint8.")
    if images.dtype != np.uint8:
        least = images.min()
        most = images.max()
        if images.dtype.kind in "bf" and least >= 0 and most <= 1:
            images = (images.astype(np.float32) * 255).round()
        elif not (least >= 0 and most <= 255 and (images % 1 == 0).all()):
            raise LogifoldError(
                f"{where} runs from {least} to {most}. Save the images unnormalized: as whole numbers in "
                "0..255, or as floats in 0..1."
            )
    return torch.from_numpy(images.astype(np.uint8, copy=False))


def _labels(labels: np.ndarray, where: str) -> np.ndarray:
    """One string or integer for each row, from a vector, a column or one-hot rows."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 1 and labels.dtype.kind in "US":
        return _text(labels)
    if labels.dtype.kind in "buif" and np.isfinite(labels).all() and (labels.astype(float) % 1 == 0).all():
        if labels.ndim == 1:
            return labels.astype(np.int64)
        if labels.ndim == 2 and labels.size and is_one_hot(labels).all():
            return labels.argmax(axis=1)
    raise LogifoldError(
        f"{where} holds {labels.dtype} shaped {labels.shape}. Give one whole number or name for each image."
    )


def _text(values: np.ndarray) -> np.ndarray:
    return np.char.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values.astype(str)


def _classes(
    labels: Mapping[str, np.ndarray], declared: np.ndarray | None, where: str
) -> tuple[list[str], dict[str, Tensor]]:
    """The class names, and each split's labels as positions among them."""
    if len({values.dtype.kind for values in labels.values()}) > 1:
        raise LogifoldError(f"{where} has names as labels in one split and numbers in another. Use one kind.")
    names = np.unique(np.concatenate(list(labels.values()))) if declared is None else declared.ravel()
    classes = _text(names).tolist()
    if not 0 < len(set(classes)) == len(classes) <= MAX_CLASSES:
        raise LogifoldError(f"The classes of {where} must be distinct, and from 1 to {MAX_CLASSES:,}.")
    reader = LabelReader(_labels(names, f"`classes` of {where}").tolist())
    try:
        return classes, {split: reader(values) for split, values in labels.items()}
    except LogifoldError as error:
        raise LogifoldError(f"{where}: {error}") from error
