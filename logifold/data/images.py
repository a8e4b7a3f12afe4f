"""Labelled images in memory as uint8, and the data module that serves them a batch at a time."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from logifold.data.augment import augment
from logifold.data.settings import check_least
from logifold.errors import LogifoldError

#: Training images up to this size stay on an accelerator for the whole fit.
RESIDENT_BYTES = 2**31


class Images(Dataset[tuple[Tensor, Tensor]]):
    """uint8 (rows, channels, height, width) ``images``, with (rows,) ``labels``: positions in ``classes``.

    An item is a float image in 0..1 and its label.
    """

    def __init__(
        self, images: Tensor, labels: Tensor, classes: Sequence[str], sample_ids: Sequence[str]
    ) -> None:
        if images.dtype != torch.uint8 or images.ndim != 4:
            raise LogifoldError(
                "Images must be uint8 and shaped (rows, channels, height, width), "
                f"not {images.dtype} and {tuple(images.shape)}."
            )
        if labels.shape != (len(images),) or len(sample_ids) != len(images):
            raise LogifoldError(
                f"{len(images)} images need one label and one sample id each, "
                f"not labels shaped {tuple(labels.shape)} and {len(sample_ids)} ids."
            )
        self.images = images.contiguous(memory_format=torch.channels_last)
        self.labels = labels.long()
        self.classes = list(classes)
        self.sample_ids = list(sample_ids)
        self._resident: Tensor | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        return self.images[row] / 255, self.labels[row]

    def __getitems__(self, rows: Sequence[int]) -> "_Batch":
        positions = torch.as_tensor(rows, dtype=torch.int64)
        images = self.images if self._resident is None else self._resident
        return _Batch(_take(images, positions).float().div_(255), self.labels[positions])

    def select(self, rows: Tensor | Sequence[int]) -> "Images":
        """The images at some positions, which may repeat, or under a (rows,) mask."""
        positions = torch.as_tensor(rows).cpu()
        positions = torch.arange(len(self))[positions if positions.dtype == torch.bool else positions.long()]
        ids = [self.sample_ids[row] for row in positions.tolist()]
        return Images(_take(self.images, positions), self.labels[positions], self.classes, ids)

    def _served_from(self, device: torch.device) -> "Images":
        """The same rows, whose batches are gathered on the device if there is room."""
        if device.type == "cpu" or self.images.nbytes > RESIDENT_BYTES:
            return self
        (twin := copy(self))._resident = self.images.to(device)
        return twin


def _take(images: Tensor, positions: Tensor) -> Tensor:
    # Seen in the order of memory, each image is one block to copy.
    positions = positions.to(images.device, non_blocking=True)
    return images.permute(0, 2, 3, 1).index_select(0, positions).permute(0, 3, 1, 2)


class _Batch(Sequence[Any]):
    """Items that are already stacked. To any collate function but ours, it is a list of them."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.images = images
        self.labels = labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: Any) -> Any:
        return self.images[row], self.labels[row]


def _collate(items: Any) -> Any:
    return (items.images, items.labels) if isinstance(items, _Batch) else default_collate(items)


class ImageData(LightningDataModule):
    """Three splits whose loaders yield (images, labels). Prediction is on the test split."""

    def __init__(
        self,
        train: Images,
        val: Images,
        test: Images,
        batch_size: int = 128,
        shift: int = 0,
        flip: bool = False,
        cutout: int = 0,
    ) -> None:
        super().__init__()
        check_least("batch_size", batch_size, 1)
        check_least("shift", shift, 0)
        check_least("cutout", cutout, 0)
        self.train = train
        self.val = val
        self.test = test
        self.batch_size = batch_size
        self.shift = shift
        self.flip = flip
        self.cutout = cutout

    @property
    def classes(self) -> list[str]:
        return self.train.classes

    @property
    def shape(self) -> list[int]:
        """[channels, height, width], as a network's settings take it."""
        return list(self.train.images.shape[1:])

    def replace(self, **changes: Any) -> "ImageData":
        """A data module with some arguments changed. It shares the images that stay."""
        keys = ("train", "val", "test", "batch_size", "shift", "flip", "cutout")
        return ImageData(**{key: getattr(self, key) for key in keys} | changes)

    def pooled(self) -> Images:
        """The training rows and then the validation rows, as folds take them."""
        parts = self.train, self.val
        images = torch.cat([part.images for part in parts])
        labels = torch.cat([part.labels for part in parts])
        return Images(images, labels, self.classes, [*self.train.sample_ids, *self.val.sample_ids])

    def train_dataloader(self) -> DataLoader[Any]:
        """Full batches only: a last batch of a few rows would upset BatchNorm just before validation."""
        if not len(self.train):
            raise LogifoldError("There is no image to train on. Select at least one row.")
        ranks = 1 if self.trainer is None else self.trainer.world_size
        rows = min(self.batch_size, -(-len(self.train) // ranks))
        train = self.train
        if self.trainer is not None and self.trainer.training:
            train = train._served_from(self.trainer.strategy.root_device)
        return DataLoader(train, batch_size=rows, shuffle=True, drop_last=True, collate_fn=_collate)

    def val_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.val, batch_size=self.batch_size, collate_fn=_collate)

    def test_dataloader(self) -> DataLoader[Any]:
        # By keyword: `Trainer.predict` remakes the loader, and fails on a positional batch size.
        return DataLoader(self.test, batch_size=self.batch_size, collate_fn=_collate)

    def predict_dataloader(self) -> DataLoader[Any]:
        return self.test_dataloader()

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if self.trainer is None or not self.trainer.training:
            return batch
        images, labels = batch
        epoch = self.trainer.current_epoch
        return augment(images, shift=self.shift, flip=self.flip, cutout=self.cutout, epoch=epoch), labels
