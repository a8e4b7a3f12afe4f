"""A data set as it is found, before it is split."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from logifold.data.pixels import conform, natural_shape, read_images


@dataclass
class ImageRows:
    """uint8 (rows, channels, height, width) images or their files, with (rows,) positions in the classes."""

    images: Tensor | list[Path]
    labels: Tensor
    sample_ids: list[str]

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Tensor) -> "ImageRows":
        """The rows at some positions, in their original order."""
        rows = rows.sort().values
        chosen = rows.tolist()
        images = self.images[rows] if isinstance(self.images, Tensor) else [self.images[i] for i in chosen]
        return ImageRows(images, self.labels[rows], [self.sample_ids[i] for i in chosen])

    def pixels(self, shape: list[int]) -> Tensor:
        """The images at a [channels, height, width] shape. Files are read only now."""
        return (
            conform(self.images, shape)
            if isinstance(self.images, Tensor)
            else read_images(self.images, shape)
        )


@dataclass
class Source:
    """The splits that a data set comes with: ``train``, and perhaps ``val`` and ``test``."""

    name: str
    classes: list[str]
    splits: dict[str, ImageRows]

    def shape(self) -> list[int]:
        """The [channels, height, width] of the training images."""
        images = self.splits["train"].images
        return list(images.shape[1:]) if isinstance(images, Tensor) else natural_shape(images)


def stratified_order(labels: Tensor, seed: int) -> Tensor:
    """A seeded order of the (rows,) labels in which every leading part keeps the class ratios.

    >>> labels = torch.tensor([0, 0, 0, 0, 1, 1])
    >>> labels[stratified_order(labels, seed=0)].tolist()
    [0, 1, 0, 0, 1, 0]
    """
    # NumPy freezes RandomState's stream, and stored societies rely on a split never changing.
    shuffled = torch.from_numpy(np.random.RandomState(seed % 2**32).permutation(len(labels)))
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    counts = labels.bincount()
    ranks = torch.empty_like(labels)
    ranks[by_class] = torch.arange(len(labels)) - (counts.cumsum(0) - counts)[labels[by_class]]
    places = (ranks.double() + 0.5) / counts[labels]
    return shuffled[places[shuffled].argsort(stable=True)]
