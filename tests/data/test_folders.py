import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from logifold import LogifoldError
from logifold.data.load import load_data
from logifold.data.pixels import find_images, natural_shape, read_images
from logifold.data.settings import DataSettings

GREY = np.random.default_rng(0).integers(256, size=(6, 4), dtype=np.uint8)


def fill(folder, *homes, rows=5):
    for home in homes:
        (folder / home).mkdir(parents=True)
        for row in range(rows):
            Image.new("RGB", (4, 6), (len(home.split("/")[-1]), row, 0)).save(folder / home / f"{row}.png")
    return folder


def load(folder, **settings):
    return load_data(DataSettings(name=str(folder), **settings))


def test_class_folders_are_split_alike_wherever_they_move(tmp_path):
    folder = fill(tmp_path / "a", "bus", "train", ".ipynb_checkpoints", "__MACOSX")
    for stray in ("README.txt", "bus/Thumbs.db", "bus/._0.png"):
        (folder / stray).write_text("not an image")
    data, moved = load(folder), load(folder.rename(tmp_path / "b"))
    assert data.classes == ["bus", "train"] and data.shape == [3, 6, 4]
    assert [len(split) for split in (data.train, data.val, data.test)] == [6, 2, 2]
    assert data.train.images[:, 0, 0, 0].tolist() == [len(data.classes[i]) for i in data.train.labels]
    assert data.val.sample_ids == moved.val.sample_ids


def test_given_splits_are_kept_and_aligned_by_name(tmp_path):
    data = load(fill(tmp_path, "Train/cat", "Train/wolf", "valid/wolf", "test/cat", "test/wolf"))
    assert data.val.labels.tolist() == [1] * 5 and data.val.sample_ids[0] == "valid/wolf/0.png"
    assert len(data.train) == len(data.test) == 10


def test_mixed_sizes_become_one(tmp_path):
    Image.fromarray(GREY.T).save(fill(tmp_path, "cat", "wolf") / "cat" / "odd.JPG")
    assert load(tmp_path).shape == [3, 64, 64]
    assert load(tmp_path, size=10, channels=1).shape == [1, 10, 10]


def test_links_are_followed_but_not_in_circles(tmp_path):
    folder = fill(tmp_path / "a", "cat")
    (folder / "wolf").symlink_to(fill(tmp_path / "b", "wolf") / "wolf")
    (folder / "cat" / "again").symlink_to(folder)
    assert len(find_images(folder)) == 10


@pytest.mark.parametrize(
    ("homes", "message"),
    [
        ((), "no images"),
        (("train/cat", "test/Cat"), "'Cat'"),
        (("test/cat",), "one `train` folder"),
        (("train", "test"), "subfolder"),
        (("train", "train/cat"), "has no class"),
    ],
)
def test_bad_layouts_are_refused(tmp_path, homes, message):
    with pytest.raises(LogifoldError, match=message):
        load(fill(tmp_path, *homes))


@pytest.mark.parametrize("kept", [0, 10, 50])
def test_a_damaged_image_is_named(tmp_path, kept):
    path = fill(tmp_path, "cat", "wolf") / "cat" / "3.png"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(LogifoldError, match=r"cat.3\.png"):
        load(tmp_path)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("suffix", "image"),
    [
        *(("png", Image.fromarray(GREY).convert(mode)) for mode in ("L", "LA", "P", "RGB", "RGBA")),
        *((suffix, Image.fromarray(GREY.astype(np.uint16) * 257)) for suffix in ("png", "tif", "pgm")),
        ("tif", Image.fromarray(GREY).convert("CMYK")),
        ("tif", Image.fromarray((GREY / 255).astype(np.float32))),
        ("png", Image.fromarray(np.dstack([0 * GREY] * 3 + [255 - GREY]))),
    ],
)
def test_every_mode_gives_the_same_pixels(tmp_path, suffix, image, channels):
    image.save(path := tmp_path / f"a.{suffix}")
    assert torch.equal(read_images([path], [channels, 6, 4]), torch.tensor(GREY).expand(1, channels, 6, 4))


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_photographs_are_turned_upright(tmp_path, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(GREY)).convert("RGB").save(
        path := tmp_path / f"a.{suffix}", exif=exif, lossless=True
    )
    assert natural_shape([path]) == [3, 6, 4]
    assert np.array_equal(read_images([path], [1, 6, 4])[0, 0], GREY)
