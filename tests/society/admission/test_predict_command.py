from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from logifold import LogifoldModule, Society
from logifold.members.probe import ROWS
from tests.helpers import CLASSES, loader, python
from tests.society.admission.helpers import (
    first_three,
    inverted_reader,
    pictures,
    predictions,
    reader,
    refused,
    run,
    save_pictures,
)

OURS = "tests.society.admission.helpers"
BUILD = f"build.a={OURS}:inverted_reader"
IMAGES, LABELS = pictures(7, 3)
NAMES = [CLASSES[label] for label in LABELS]


@pytest.fixture(autouse=True)
def _society(_in_own_folder):
    save_pictures()
    run("add", "s", "a", f"{OURS}:inverted_reader", "data=pictures.npz")
    Path("pictures.npz").unlink()
    Path("photos/deep").mkdir(parents=True)
    for row, image in enumerate(IMAGES):
        Image.fromarray(image).save(f"photos/{'deep/' * (row > 4)}{row}.png")
    np.save("x.npy", IMAGES)


def column(key):
    return [row[key] for row in predictions()]


def confidences(images):
    module = LogifoldModule("s", build={"a": inverted_reader()})
    return pytest.approx(module(torch.tensor(images).permute(0, 3, 1, 2) / 255).confidence.tolist(), abs=1e-5)


def test_each_input_is_named_in_its_row():
    Image.fromarray(IMAGES[1]).resize((40, 30)).save("=big,靴.jpg")
    Path("photos/notes.txt").write_text("no image")
    run("predict", "s", "photos", "=big,靴.jpg", "x.npy", BUILD, "batch_size=4")
    files = [f"photos/{'deep/' * (row > 4)}{row}.png" for row in range(7)]
    assert column("row") == [*files, "'=big,靴.jpg", *(f"x.npy:{row}" for row in range(7))]
    assert column("prediction") == [*NAMES, "dog", *NAMES]
    assert [*map(float, column("confidence")[:7])] == confidences(IMAGES)


#: The first image is so dark that, read alone, its bytes would pass for floats in 0..1.
DARK = np.concatenate([IMAGES[:1] // 150, IMAGES])


@pytest.mark.parametrize(
    ("name", "array"),
    [
        ("y.npy", DARK / 255),
        ("y.npy", DARK.astype(">f4")),
        ("y.npy", np.asfortranarray(DARK.astype(np.int64))),
        ("y.npz", DARK.transpose(0, 3, 1, 2)),
        ("y.pt", torch.tensor(DARK).permute(0, 3, 1, 2) / 255),
    ],
)
def test_arrays_in_any_layout_give_the_same_answers(name, array):
    save = {"y.npy": np.save, "y.npz": np.savez, "y.pt": lambda name, array: torch.save(array, name)}
    save[name](name, array)
    run("predict", "s", name, BUILD, "batch_size=1")
    assert column("row") == [str(row) for row in range(8)]
    assert [*map(float, column("confidence"))] == confidences(DARK)


@pytest.mark.parametrize("command", [("predict", "t", "x.npy"), ("evaluate", "t")])
@pytest.mark.parametrize(
    ("validated_in_bf16", "settings", "dtype"),
    [
        (False, (), torch.float32),
        (True, (), torch.bfloat16),
        (False, ("trainer.precision=bf16-mixed",), torch.bfloat16),
    ],
)
def test_a_member_keeps_its_precision_on_a_cpu_with_bf16(
    monkeypatch, command, validated_in_bf16, settings, dtype
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    save_pictures()
    with torch.autocast("cpu", enabled=validated_in_bf16):
        run("add", "t", "a", f"{OURS}:reader", "data=pictures.npz")
    seen = set()

    def note(layer, inputs, outputs):
        # A probe's rows are run with no autocast.
        if isinstance(layer, torch.nn.Linear) and len(outputs) != ROWS:
            seen.add(outputs.dtype)

    with torch.nn.modules.module.register_module_forward_hook(note):
        run(*command, f"build.a={OURS}:reader", "trainer.accelerator=cpu", *settings)
    assert seen == {dtype}


def test_a_society_made_in_python_is_told_how_to_prepare_images(capsys):
    Society("plain", CLASSES).add("a", reader(), val=save_pictures())
    arguments = ("predict", "plain", "photos", f"build.a={OURS}:reader")
    assert "Give shape=" in refused(capsys, *arguments)
    run(*arguments, "shape=[3,8,8]")
    assert column("prediction") == NAMES
    run(*arguments, "x.npy", "prepare=torchvision.transforms.functional:to_tensor")
    assert column("prediction") == NAMES * 2
    assert "`prepare` failed" in refused(capsys, *arguments, f"prepare={OURS}:reader")


def test_other_arrays_reach_the_networks_as_they_are(capsys):
    society, inputs = Society("table", CLASSES), loader(9, 2).dataset.tensors[0]
    society.add("my net", first_three(), val=loader(60, 1))
    np.save("rows.npy", inputs.double())
    assert "my net" in refused(capsys, "predict", "table", "rows.npy")
    build = f"build={{'my net': '{OURS}:first_three'}}"
    run("predict", "table", "rows.npy", build)
    vote = society.vote({"my net": inputs[:, :3]})
    assert [*map(float, column("confidence"))] == pytest.approx(vote.confidence.tolist(), abs=1e-5)
    assert "A network failed" in refused(capsys, "predict", "table", "x.npy", build)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("photos",), "build.a=module:function"),
        (("photos", BUILD, "build.b=x:y"), "`build` names 'b'"),
        (("photos", f"build.a={OURS}:reader"), "preprocessing"),
        (("absent.png", BUILD), "no file or folder absent.png"),
        (("photos", "acuracy=0.9", BUILD), "lists the settings"),
        (("empty", BUILD), "holds no images"),
        (("photos", "cut.png", BUILD), "cut.png cannot be read"),
        (("normalized.npy", BUILD), "unnormalized"),
        (("nan.npy", BUILD), "NaN"),
        (("one.npy", BUILD), "one colour image or several grey"),
        (("flat.npy", BUILD), "is shaped (7, 192)"),
        (("two.npz", BUILD), "Set `key`"),
        (("table.csv", BUILD), "a table is no input"),
        (("photos", BUILD, "shape=[8,8]"), "`shape` must be"),
        (("photos", BUILD, "batch_size=0"), "`batch_size`"),
    ],
)
def test_a_refusal_writes_nothing(capsys, arguments, message):
    Path("empty").mkdir()
    Path("cut.png").write_bytes(Path("photos/0.png").read_bytes()[:99])
    Path("table.csv").write_text("1,2")
    np.savez("two.npz", x=IMAGES, y=LABELS)
    arrays = {
        "normalized": IMAGES / 99 - 1,
        "nan": IMAGES * np.nan,
        "one": IMAGES[0],
        "flat": IMAGES.reshape(7, -1),
    }
    for name, array in arrays.items():
        np.save(name, array)
    assert message in refused(capsys, "predict", "s", *arguments)
    assert not Path("results").exists()


def test_a_society_of_outputs_alone_cannot_predict(capsys):
    Society("outputs", CLASSES).add("a", np.eye(3), kind="probs", val=CLASSES)
    assert "has weights" in refused(capsys, "predict", "outputs", "photos")


@pytest.mark.long
def test_two_ranks_write_what_one_does():
    run("predict", "s", "photos", BUILD, "out=one")
    python("-m", "logifold", "predict", "s", "photos", BUILD, "trainer.devices=2", "trainer.accelerator=cpu")
    assert [(row["row"], row["prediction"]) for row in predictions("one")] == [
        *zip(column("row"), column("prediction"), strict=True)
    ]
    assert [*map(float, column("confidence"))] == confidences(IMAGES)


def test_fewer_inputs_than_ranks_run_on_one():
    run("predict", "s", "photos/1.png", BUILD, "trainer.devices=2", "trainer.accelerator=cpu")
    assert column("prediction") == ["dog"]
