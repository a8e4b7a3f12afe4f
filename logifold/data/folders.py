"""A folder of images with one subfolder for each class, perhaps under train, val and test.

A row's id is its path within the folder, so the folder may move.
"""

import unicodedata
from pathlib import Path

import torch

from logifold.data.pixels import find_images, is_hidden
from logifold.data.source import ImageRows, Source
from logifold.errors import LogifoldError, listing

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def read_folder(folder: Path) -> Source:
    """List the images. A sample id is a file's path within the folder, and its class is its subfolder."""
    files = {split: _files(folder, home) for split, home in _homes(folder).items()}
    classes = sorted({name for found in files.values() for _, name, _ in found})
    if untrained := sorted(set(classes) - {name for _, name, _ in files["train"]}):
        raise LogifoldError(
            f"The classes {listing(untrained)} of {folder} have no training image. Check that each split "
            "spells its class folders in the same way."
        )
    position = {name: index for index, name in enumerate(classes)}
    splits = {}
    for split, found in files.items():
        ids, names, paths = zip(*found, strict=True)
        splits[split] = ImageRows(list(paths), torch.tensor([position[name] for name in names]), list(ids))
    return Source(folder.resolve().name, classes, splits)


def _homes(folder: Path) -> dict[str, Path]:
    inside = sorted(path for path in folder.iterdir() if path.is_dir() and not is_hidden(path.name))
    named = [path for path in inside if path.name.lower() in _SPLITS]
    # "train" may be a class, beside "bus" and "car". A split holds folders, where a class holds images.
    if not any(len(file.relative_to(path).parts) > 1 for path in named for file in find_images(path)):
        if len(named) > 1 and len(named) == len(inside):
            raise LogifoldError(f"The splits of {folder} need one subfolder of images for each class.")
        return {"train": folder}
    homes = {_SPLITS[path.name.lower()]: path for path in named}
    if "train" not in homes or len(homes) < len(named):
        raise LogifoldError(
            f"{folder} has the splits {listing(path.name for path in named)}. It needs one `train` folder, "
            "and at most one each of `val` and `test`."
        )
    return homes


def _files(folder: Path, home: Path) -> list[tuple[str, str, Path]]:
    """Each image's sample id, class and path, in an order that is the same on every system."""
    found = []
    for path in find_images(home):
        if path.parent == home:
            raise LogifoldError(f"The image {path} has no class. Move it into a subfolder named after one.")
        name = path.relative_to(home).parts[0]
        found.append((_composed(path.relative_to(folder).as_posix()), _composed(name), path))
    if not found:
        raise LogifoldError(f"{home} holds no images. Put them in one subfolder for each class.")
    return sorted(found)


def _composed(text: str) -> str:
    # macOS stores an accent apart from its letter.
    return unicodedata.normalize("NFC", text)
