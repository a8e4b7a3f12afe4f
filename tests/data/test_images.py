import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from logifold import LogifoldError
from logifold.data.augment import augment
from logifold.data.images import ImageData, Images


def numbered(rows=9):
    pixels = torch.randint(
        256, (rows, 3, 6, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    return Images(pixels, torch.arange(rows), [f"c{i}" for i in range(rows)], [f"s{i}" for i in range(rows)])


def test_our_loader_and_a_plain_one_give_the_same_batches():
    images = numbered()
    ours = list(ImageData(images, images, images, batch_size=4).predict_dataloader())
    assert ours[0][0].is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(torch.cat([batch for batch, _ in ours]), images.images / 255)
    for one, other in zip(ours, DataLoader(images, 4), strict=True):
        torch.testing.assert_close(one, tuple(other))
    torch.testing.assert_close(images[8], (ours[2][0][0], ours[2][1][0]))


def test_select_repeats_and_masks():
    images = numbered()
    chosen = images.select([2, 2, 0])
    assert chosen.sample_ids == ["s2", "s2", "s0"] and torch.equal(chosen.images, images.images[[2, 2, 0]])
    assert images.select(images.labels > 6).labels.tolist() == [7, 8]
    with pytest.raises(LogifoldError, match="no image"):
        ImageData(images.select([]), images, images).train_dataloader()


def test_replace_leaves_the_original():
    data = ImageData(numbered(), numbered(), numbered(), batch_size=4, shift=1)
    other = data.replace(train=data.train.select([0, 1, 2]), flip=True)
    assert (other.shift, other.flip, data.flip, len(data.train)) == (1, True, False, 9)
    assert [len(labels) for _, labels in other.train_dataloader()] == [3]


def test_a_trainer_gets_full_batches_and_only_training_is_augmented():
    images, changed = numbered(), {"train": [], "val": []}

    class Watcher(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(144)

        def training_step(self, batch):
            changed["train"].append(not torch.equal(batch[0], images.images[batch[1]] / 255))
            return self.norm(batch[0].flatten(1)).sum()

        def validation_step(self, batch):
            changed["val"].append(not torch.equal(batch[0], images.images[batch[1]] / 255))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    data = ImageData(images, images, images, batch_size=4, shift=1, flip=True, cutout=2)
    L.Trainer(max_epochs=2, accelerator="cpu", barebones=True).fit(Watcher(), data)
    assert changed == {"train": [True] * 4, "val": [False] * 6}


def test_a_trainer_predicts_on_the_test_split():
    class Labels(L.LightningModule):
        def predict_step(self, batch):
            return batch[1]

    data = ImageData(numbered(4), numbered(4), numbered(10), batch_size=4)
    batches = L.Trainer(accelerator="cpu", barebones=True).predict(Labels(), datamodule=data)
    assert torch.equal(torch.cat(batches), data.test.labels)


def test_shifts_are_all_the_crops_of_a_reflected_image():
    torch.manual_seed(0)
    image = torch.rand(1, 3, 6, 8)
    padded = nn.functional.pad(image, (1, 1, 1, 1), "reflect")
    crops = torch.cat([padded[..., top : top + 6, left : left + 8] for top in range(3) for left in range(3)])
    assert torch.equal(augment(image.expand(200, -1, -1, -1), shift=1).unique(dim=0), crops.unique(dim=0))


def test_each_image_is_mirrored_in_every_second_epoch():
    images = numbered(100).images / 255
    even, odd = (augment(images, flip=True, epoch=epoch) for epoch in (0, 1))
    assert torch.equal(even, odd.flip(-1))
    assert 30 < (even == images).flatten(1).all(dim=1).sum() < 70


def test_cutout_blanks_one_square_of_a_copy():
    images = torch.zeros(20, 3, 6, 8)
    assert (augment(images, cutout=3) == 0.5).sum(dim=(2, 3)).unique().tolist() == [9]
    assert not images.any()
