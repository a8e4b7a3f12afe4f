import io
import subprocess
import sys
from urllib.error import URLError

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torchvision import datasets

from logifold import LogifoldError
from logifold.data.load import load_data
from logifold.data.settings import DataSettings, Part
from logifold.data.source import stratified_order

LABELS = np.repeat([0, 1, 2], [60, 30, 10])
NAMES = np.array(["cat", "dog", "fox"])
PIXELS = np.random.default_rng(0).integers(256, size=(100, 6, 5, 3), dtype=np.uint8)


def write(path, **changes):
    arrays = {"x_train": PIXELS, "y_train": LABELS, "x_test": PIXELS[::5], "y_test": LABELS[::5]}
    np.savez(path, **{k: v for k, v in (arrays | {"classes": NAMES} | changes).items() if v is not None})
    return str(path)


def load(name="digits", **settings):
    return load_data(DataSettings(name=name, **settings))


def test_the_settings_need_no_torch_and_suit_omegaconf():
    code = "import sys, logifold.data.settings, logifold.training.recipe; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    merged = OmegaConf.merge(OmegaConf.structured(DataSettings), {"parts": [{"name": "mnist", "val": 100}]})
    assert OmegaConf.to_object(merged).parts == [Part("mnist", val=100)]


def test_splits_keep_ratios_and_never_overlap(tmp_path):
    name = write(tmp_path / "pets.npz")
    data = load(name)
    assert data.val.labels.bincount().tolist() == [12, 6, 2]
    assert len({*data.train.sample_ids, *data.val.sample_ids, *data.test.sample_ids}) == 120
    rows = [int(sample.split("/")[-1]) for sample in data.val.sample_ids]
    assert np.array_equal(data.val.images.permute(0, 2, 3, 1), PIXELS[rows])
    assert data.val.labels.tolist() == LABELS[rows].tolist()
    assert load(name, val=20).val.sample_ids == data.val.sample_ids != load(name, seed=1).val.sample_ids
    small = load(name, max_train=10, max_test=4)
    assert small.val.sample_ids == data.val.sample_ids and len(small.test) == 4
    assert small.train.labels.bincount().tolist() == [6, 3, 1]


def test_a_split_never_changes():
    assert stratified_order(torch.zeros(10, dtype=torch.int64), 0).tolist() == [2, 8, 4, 9, 1, 6, 7, 3, 0, 5]


@pytest.mark.parametrize("seed", range(5))
def test_every_leading_part_keeps_the_ratios(seed):
    labels = torch.from_numpy(np.random.default_rng(seed).choice(4, 300, p=[0.6, 0.25, 0.1, 0.05]))
    order = stratified_order(labels, seed)
    assert order.sort().values.tolist() == list(range(300))
    counts = torch.nn.functional.one_hot(labels[order]).cumsum(0)
    assert (counts - torch.arange(1, 301)[:, None] * labels.bincount() / 300).abs().max() < 2


def test_a_part_is_split_as_it_is_alone(tmp_path):
    pets, wild = write(tmp_path / "pets.npz"), write(tmp_path / "wild.npz")
    other = Part(wild, collapse="unclassified", val=5, max_train=7)
    union, alone = load(parts=[Part(pets), Part("digits"), other]), load(size=8, channels=3)
    assert union.shape == [3, 8, 8]
    assert union.classes == [*NAMES, *"0123456789", "unclassified"]
    assert union.val.sample_ids[:-5] == load(pets).val.sample_ids + alone.val.sample_ids
    assert torch.equal(union.val.images[20:-5], alone.val.images)
    assert torch.equal(union.val.labels[20:-5] - 3, alone.val.labels)
    assert [(split.labels == 13).sum() for split in (union.train, union.val)] == [7, 5]


def test_clashing_classes_stay_apart_unless_asked(tmp_path):
    names = [write(tmp_path / "a.npz"), write(tmp_path / "b.npz", classes=np.array(["fox", "elk", "cat"]))]
    assert load(parts=[Part(n) for n in names]).classes == [
        "a/cat",
        "a/dog",
        "a/fox",
        "b/fox",
        "b/elk",
        "b/cat",
    ]
    merged = load(parts=[Part(name, prefix="") for name in names])
    assert merged.classes == ["cat", "dog", "fox", "elk"]
    assert merged.test.labels.bincount().tolist() == [14, 6, 14, 6]
    with pytest.raises(LogifoldError, match="more than one part"):
        load(parts=[Part(names[0]), Part(names[0])])


@pytest.mark.parametrize(
    "changes",
    [
        {"x_train": PIXELS.transpose(0, 3, 1, 2)},
        {"x_train": np.asfortranarray(PIXELS)},
        {"x_train": PIXELS / 255},
        {"x_train": (PIXELS / 255).astype(np.float16)},
        {"x_train": PIXELS.astype(np.float32)},
        {"x_train": PIXELS.astype(">i4")},
        {"x_train": None, "X_train": PIXELS},
        {"y_train": LABELS[:, None].astype(np.uint8)},
        {"y_train": LABELS.astype(float)},
        {"y_train": np.eye(3)[LABELS]},
        {"y_train": NAMES[LABELS], "y_test": NAMES[LABELS[::5]]},
        {"y_train": NAMES[LABELS], "y_test": NAMES[LABELS[::5]], "classes": None},
        {"classes": NAMES.astype("S")},
    ],
)
def test_arrays_as_users_save_them(tmp_path, changes):
    clean, data = load(write(tmp_path / "a.npz")), load(write(tmp_path / "b.npz", **changes))
    assert data.classes == clean.classes
    assert torch.equal(data.train.images, clean.train.images)
    assert torch.equal(data.train.labels, clean.train.labels)


def test_integer_labels_without_classes_are_names(tmp_path):
    data = load(write(tmp_path / "a.npz", y_train=LABELS * 9 + 1, y_test=LABELS[::5] * 9 + 1, classes=None))
    assert data.classes == ["1", "10", "19"] and data.test.labels.tolist() == LABELS[::5].tolist()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": None}, "needs the arrays 'y_test'"),
        ({"x_valid": PIXELS}, "train, val and test"),
        ({"x_train": PIXELS / 128 - 1}, "unnormalized"),
        ({"x_train": PIXELS * np.nan}, "unnormalized"),
        ({"x_train": PIXELS.reshape(100, -1)}, "is shaped"),
        ({"x_train": PIXELS[:99]}, "99 images"),
        ({"y_train": LABELS + 1}, "label 3 stands for none"),
        ({"y_train": LABELS - 1}, "label -1 stands for none"),
        ({"y_train": LABELS / 2}, "whole number or name"),
        ({"y_train": NAMES[LABELS]}, "one kind"),
        ({"classes": NAMES[[0, 0, 1]]}, "distinct"),
        ({"classes": NAMES.astype(object)}, "cannot be read"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, changes, message):
    with pytest.raises(LogifoldError, match=message):
        load(write(tmp_path / "a.npz", **changes))


def test_files_that_are_not_npz_are_refused(tmp_path):
    path, single = tmp_path / "a.npz", io.BytesIO()
    np.save(single, PIXELS)
    write(path)
    for content in (b"", b"hello", path.read_bytes()[:500], single.getvalue()):
        path.write_bytes(content)
        with pytest.raises(LogifoldError, match="cannot be read"):
            load(str(path))


@pytest.mark.parametrize(
    "settings",
    [
        {"val": 0},
        {"val": 1.5},
        {"val": 5000},
        {"batch_size": 0},
        {"channels": 2},
        {"size": 10**5},
        {"name": "x"},
    ],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(LogifoldError):
        load(**settings)


def test_a_named_set_comes_from_its_npz_or_from_torchvision(tmp_path, monkeypatch):
    def offline(self):
        if not self._check_exists():
            raise URLError("no route")

    monkeypatch.setattr(datasets.MNIST, "download", offline)
    with pytest.raises(LogifoldError, match=r"could not be downloaded.*mnist\.npz"):
        load("mnist", root=str(tmp_path))

    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for split in ("train", "t10k"):
        for stem, array in (("images-idx3", PIXELS[..., 0]), ("labels-idx1", LABELS.astype(np.uint8))):
            header = np.array([0x800 + array.ndim, *array.shape], ">i4").tobytes()
            (raw / f"{split}-{stem}-ubyte").write_bytes(header + array.tobytes())
    data = load("mnist", root=str(tmp_path))
    assert data.classes == list("0123456789") and np.array_equal(data.test.images[:, 0], PIXELS[..., 0])

    write(tmp_path / "mnist.npz")
    assert load("mnist", root=str(tmp_path)).classes == list(NAMES)
