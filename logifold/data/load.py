"""From settings to a data module: find each data set, split it, and join the parts."""

from collections import Counter
from pathlib import Path

import torch

from logifold.data import arrays
from logifold.data.folders import read_folder
from logifold.data.images import ImageData, Images
from logifold.data.pixels import check_memory
from logifold.data.settings import DataSettings, Part
from logifold.data.source import ImageRows, Source, stratified_order
from logifold.errors import LogifoldError, listing
from logifold.files import local_path

_SPLITS = ("train", "val", "test")


def load_data(settings: DataSettings) -> ImageData:
    """Load the images. A data set is split in the same way alone and as a part of a union.

    >>> data = load_data(DataSettings(name="digits"))
    >>> data.shape, len(data.train), len(data.val), len(data.test)
    ([1, 8, 8], 1150, 288, 359)
    """
    parts = settings.parts or [Part(settings.name)]
    sources = [_find(str(part.name), local_path(settings.root, "`data.root`")) for part in parts]
    if repeated := [name for name, count in Counter(source.name for source in sources).items() if count > 1]:
        raise LogifoldError(
            f"The union has more than one part named {listing(repeated)}. Keep or rename one."
        )
    splits = [_split(source, part, settings) for source, part in zip(sources, parts, strict=True)]
    shape = _shape(sources, settings)
    check_memory(sum(len(rows) for split in splits for rows in split.values()), shape)
    names = _class_names(sources, parts)
    classes = list(dict.fromkeys(name for part_names in names for name in part_names))
    position = {name: index for index, name in enumerate(classes)}

    def join(key: str) -> Images:
        images = []
        labels = []
        ids = []
        for source, split, part_names in zip(sources, splits, names, strict=True):
            rows = split[key]
            images.append(rows.pixels(shape).permute(0, 2, 3, 1))
            labels.append(torch.tensor([position[name] for name in part_names])[rows.labels])
            # A file's id does not name its folder, and two folders may hold the same paths.
            prefix = f"{source.name}/" if len(parts) > 1 and isinstance(rows.images, list) else ""
            ids += [prefix + sample for sample in rows.sample_ids]
        return Images(torch.cat(images).permute(0, 3, 1, 2), torch.cat(labels), classes, ids)

    train, val, test = map(join, _SPLITS)
    return ImageData(train, val, test, settings.batch_size, settings.shift, settings.flip, settings.cutout)


def _find(name: str, root: Path) -> Source:
    if name == "digits":
        return arrays.digits()
    path = Path(name).expanduser()
    stored = root / f"{name}.npz"
    if name in arrays.DOWNLOADS:
        return arrays.read_npz(stored) if stored.is_file() else arrays.download(name, root)
    if name and path.is_dir():
        return read_folder(path)
    if path.is_file() or stored.is_file():
        return arrays.read_npz(path if path.is_file() else stored)
    raise LogifoldError(
        f"There is no data set, file or folder {name!r}. Name {listing(['digits', *arrays.DOWNLOADS])}, "
        "a .npz file or a folder of images."
    )


def _split(source: Source, part: Part, settings: DataSettings) -> dict[str, ImageRows]:
    splits = dict(source.splits)
    for key, size in (("test", settings.test), ("val", part.val or settings.val)):
        if key not in splits:
            rows = splits["train"]
            count = max(1, round(size * len(rows))) if size < 1 else int(size)
            if count >= len(rows):
                raise LogifoldError(
                    f"Holding out {count:,} of the {len(rows):,} training images of {source.name} leaves "
                    f"none to train on. Lower `data.{key}`, or add images."
                )
            order = stratified_order(rows.labels, settings.seed)
            splits[key] = rows.take(order[:count])
            splits["train"] = rows.take(order[count:])
    for key, rows in splits.items():
        most = getattr(part, f"max_{key}") or getattr(settings, f"max_{key}")
        if most is not None and most < len(rows):
            splits[key] = rows.take(stratified_order(rows.labels, settings.seed)[:most])
    return splits


def _shape(sources: list[Source], settings: DataSettings) -> list[int]:
    channels, height, width = map(max, zip(*(source.shape() for source in sources), strict=True))
    return [settings.channels or channels, settings.size or height, settings.size or width]


def _class_names(sources: list[Source], parts: list[Part]) -> list[list[str]]:
    """For each part, the union's name for each of its classes."""
    pairs = list(zip(sources, parts, strict=True))
    uses = Counter(
        name for source, part in pairs if not (part.collapse or part.prefix) for name in source.classes
    )
    names = []
    for source, part in pairs:
        clashes = any(uses[name] > 1 for name in source.classes)
        prefix = part.prefix if part.prefix is not None else f"{source.name}/" if clashes else ""
        names.append([part.collapse or prefix + name for name in source.classes])
    return names
