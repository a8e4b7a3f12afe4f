"""An export holds nothing of its author's machine, and by default no cascade that is out of date."""

import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from logifold import LogifoldError, LogifoldModule, Society
from logifold.cli import main
from logifold.deploy import compress, export
from logifold.deploy.choosing import default_committee
from logifold.deploy.runner import Committee
from tests.deploy.helpers import CLASSES, THIN, images, reader

INPUTS, LABELS = images(300, 1)
VAL = DataLoader(TensorDataset(INPUTS, LABELS), 300)


class Confidential(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = reader([0, 1], THIN)

    def forward(self, pixels):
        if not torch.compiler.is_exporting() and not pixels.any():
            raise ValueError("It cannot be traced on a blank picture.")
        # Autocast makes an inner graph, whose nodes have origins of their own.
        with torch.autocast("cpu", enabled=False):
            scores = 2 * self.inner(pixels.float() / 1)  # a private remark
        return scores + 1  # a private remark


def every_byte(folder):
    parts = [path.read_bytes() for path in folder.iterdir()]
    for path in filter(zipfile.is_zipfile, folder.iterdir()):
        with zipfile.ZipFile(path) as archive:
            parts += map(archive.read, archive.namelist())
    return b"".join(parts)


@pytest.mark.parametrize("format", ["torch", "onnx"])
def test_an_export_holds_no_path_no_source_and_no_data(tmp_path, format):
    if format == "onnx":
        pytest.importorskip("onnxscript")
    society = Society(tmp_path / "society", CLASSES)
    society.add("net", Confidential(), val=VAL)
    folder = export(society, INPUTS, tmp_path / "out", None, format=format, build={"net": Confidential})
    content = every_byte(folder)
    paths = [str(tmp_path), str(Path(__file__).parents[2]), sys.prefix, "site-packages", ", line "]
    source = [Path(__file__).stem, "Confidential", "private remark", "self.inner", "in forward"]
    assert [mark for mark in paths + source if mark.encode() in content] == []
    assert not any(row.numpy().tobytes()[:16] in content for row in INPUTS[:4])


class WithSpares(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.inner = reader([0, 1], THIN)
        self.spare = nn.Linear(1000, 1000)
        self.register_buffer("queue", torch.randn(1000, 1000))
        # Of two tied weights, a graph reads only one.
        self.up, self.down = nn.Linear(300, 1, bias=False), nn.Linear(300, 1, bias=False)
        self.down.weight = self.up.weight

    def forward(self, pixels):
        wide = pixels.flatten(1)[:, :1].expand(-1, 300)
        return self.inner(pixels) * (1 + (self.up(wide) + self.down(wide)).abs())


@pytest.mark.parametrize("format", ["torch", "onnx"])
def test_weights_that_no_answer_needs_are_not_shipped(tmp_path, format):
    if format == "onnx":
        pytest.importorskip("onnxscript")
    society, build = Society(tmp_path / "society", CLASSES), {"net": WithSpares}
    society.add("net", WithSpares(), val=VAL)
    folder = export(society, INPUTS, tmp_path / "out", None, format=format, build=build)
    assert sum(path.stat().st_size for path in folder.iterdir()) < 1_000_000
    expected = LogifoldModule(society, build=build)(INPUTS).confidence
    np.testing.assert_allclose(Committee(folder)(INPUTS)["confidence"], expected, atol=1e-4)


def test_integers_that_the_inputs_type_cannot_hold_are_refused(tmp_path):
    pixels = (INPUTS.clamp(0, 1) * 255).byte()
    society = Society(tmp_path / "society", CLASSES)
    society.add("net", Confidential(), val=DataLoader(TensorDataset(pixels, LABELS), 300))
    runner = Committee(export(society, pixels, tmp_path / "out", None, build={"net": Confidential}))
    wide = pixels.numpy().astype(np.int64)
    assert runner(wide)["names"] == runner(pixels)["names"]
    with pytest.raises(ValueError, match="uint8"):
        runner(wide * 256)


@pytest.fixture(params=["with its members recorded", "with only the story"])
def society(request, tmp_path):
    """Two members, and a cascade of the cheaper."""
    society = Society(tmp_path / "society", CLASSES)
    society.add("old", reader([0, 1, 2], THIN), val=VAL)
    society.add("slow", reader([0], THIN), val=VAL)
    compress(society, costs={"old": 1, "slow": 100}, budget=1.5)
    if request.param == "with only the story":
        with society.edit_note("committees") as note:
            del note["cascades"]["fast"]["active"]
    return society


def shipped(folder):
    return [stage["member"] for stage in json.loads((folder / "committee.json").read_text())["stages"]]


def add_better(society, name="new"):
    society.add(name, reader([0, 1, 2, 3], THIN), val=VAL)


def test_a_cascade_that_is_up_to_date_is_the_default(society, tmp_path):
    assert shipped(export(society, INPUTS, tmp_path / "out")) == ["old"]


def test_a_cascade_older_than_a_member_gives_way_to_a_new_choice(society, tmp_path):
    add_better(society)
    with society.edit_note("committees") as note:
        assert note["cascades"]["fast"]["aim"]["budget"] == 1.5
        note["cascades"]["fast"]["aim"]["budget"] = 1e-9
    with pytest.raises(LogifoldError, match="over the budget of 1e-09"):
        export(society, INPUTS, tmp_path / "out")
    assert default_committee(society, has_aim=False) is None


def test_a_cascade_whose_member_no_longer_votes_is_not_the_default(society):
    society.set_active(["old"], False)
    assert default_committee(society, has_aim=False) is None


@pytest.mark.parametrize("society", ["with its members recorded"], indirect=True)
def test_other_weights_under_an_old_name_are_a_new_member(society):
    society.remove(["slow"])
    add_better(society, "slow")
    assert default_committee(society, has_aim=False) is None


def test_compressing_again_brings_the_default_up_to_date(society, tmp_path):
    add_better(society)
    compress(society, costs={"old": 100, "slow": 100, "new": 1}, budget=1.5)
    assert shipped(export(society, INPUTS, tmp_path / "out")) == ["new"]


@pytest.mark.parametrize("society", ["with its members recorded"], indirect=True)
def test_the_command_ships_an_older_cascade_only_by_name(society, tmp_path):
    add_better(society)
    command = ["export", str(society.path), "shape=[1,4,6]", f"out={tmp_path / 'out'}"]
    assert main(command) == 0
    assert shipped(tmp_path / "out") == ["new"]
    assert main([*command, "committee=fast"]) == 0
    assert shipped(tmp_path / "out") == ["old"]


def test_a_url_is_no_folder(society, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LogifoldError, match="is a URL"):
        export(society, INPUTS, "memory://bucket/exported")
