import csv
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from logifold import LogifoldError, LogifoldModule, Society
from logifold.cli import main
from logifold.deploy import compress, export
from logifold.deploy.runner import Committee
from tests.deploy.apart import INPUTS, LABELS, run_apart
from tests.deploy.helpers import CLASSES, society_with_networks


@pytest.fixture(scope="module")
def society(tmp_path_factory):
    society = society_with_networks(tmp_path_factory.mktemp("society"))
    compress(society, costs={"filter": 1, "general": 1, "left": 3, "right": 3}, loss=0.02)
    return society


def assert_same(answers, vote):
    assert list(answers["names"]) == vote.names
    assert answers["accepted"].tolist() == vote.accepted.tolist()
    assert np.allclose(answers["probabilities"], vote.probabilities, atol=1e-4)
    assert np.allclose(answers["confidence"], vote.confidence, atol=1e-4)


def test_the_export_gives_the_committees_answers_without_lightning(society, tmp_path):
    folder = export(society, INPUTS, tmp_path, accuracy=0.95)
    vote = LogifoldModule(society, accuracy=0.95, committee="fast")(INPUTS)
    assert 0 < vote.accepted.sum() < 300
    assert_same(run_apart(sys.executable, folder, "logifold", "lightning", "torchvision"), vote)
    assert len(list(folder.glob("network-*.pt2"))) == 2 < len(society.committees["fast"])
    committee = Committee(folder)
    for rows in (0, 1):
        assert_same(committee(INPUTS[:rows].numpy()), vote[:rows])
    for wrong in (INPUTS.byte(), INPUTS[0], INPUTS * torch.nan):
        with pytest.raises(ValueError, match="inputs"):
            committee(wrong)


@pytest.mark.long
def test_onnx_runs_in_an_environment_with_nothing_but_onnxruntime(society, tmp_path):
    pytest.importorskip("onnxscript")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    python = tmp_path / "venv" / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", "numpy", "onnxruntime"], check=True)
    folder = export(society, INPUTS, tmp_path / "out", format="onnx", accuracy=0.95)
    assert_same(run_apart(python, folder), LogifoldModule(society, accuracy=0.95, committee="fast")(INPUTS))


class Probabilities(nn.Module):
    def forward(self, pixels, weights):
        return (pixels.sum((1, 2)) * weights).softmax(1)


def test_onnx_with_dict_inputs_preprocessing_and_probabilities(tmp_path):
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")

    def prepare(inputs):
        return {**inputs, "pixels": 4 * inputs["pixels"]}

    society, inputs = (
        Society(tmp_path / "society", CLASSES),
        {"pixels": INPUTS, "weights": torch.ones(300, 6)},
    )
    society.add("own", Probabilities(), kind="probs", val=[inputs | {"labels": LABELS}], transform=prepare)
    build = {"own": Probabilities}
    compress(society, inputs, build=build, loss=0.1)
    committee = Committee(export(society, inputs, tmp_path / "out", format="onnx", build=build))
    assert_same(committee(inputs), LogifoldModule(society, committee="fast", build=build)(inputs))
    with pytest.raises(ValueError, match="'pixels'"):
        committee(INPUTS)


class Branching(nn.Module):
    def forward(self, inputs):
        return inputs.sum((1, 2)) if inputs.mean() > 0 else inputs[:, 0, 0]


def test_what_cannot_be_exported_is_named_and_nothing_is_written(society, tmp_path):
    own, out = Society(tmp_path / "society", CLASSES), tmp_path / "out"
    own.add("branching", Branching(), val=[(INPUTS, LABELS)])
    with pytest.raises(LogifoldError, match="no committee 'fast'"):
        export(own, INPUTS, out, "fast")
    compress(own, costs={"branching": 1}, loss=0.1)
    with pytest.raises(LogifoldError, match="'branching' cannot be exported"):
        export(own, INPUTS, out, build={"branching": Branching})
    with pytest.raises(LogifoldError, match="'torch', 'onnx'"):
        export(society, INPUTS, out, format="tflite")
    with pytest.raises(LogifoldError, match="a tensor, or a dict"):
        export(society, ["one text", "another"], out)
    assert not out.exists()


def test_the_commands_from_compress_to_export(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    society = society_with_networks("society")
    pixels = (INPUTS.clamp(0, 1) * 255).byte()
    arrays = {"x": pixels[:, 0].numpy(), "y": np.array(CLASSES)[LABELS]}
    np.savez("signs.npz", **{f"{key}_{split}": arrays[key] for key in arrays for split in ("train", "test")})
    assert main(["compress", "society"]) == 2
    assert "shape=" in capsys.readouterr().err
    assert main(["compress", "society", "shape=[3,2]"]) == 2
    assert (
        main(["compress", "society", "data=signs.npz", "name=quick", "loss=0.02", "accuracy=0.95", "out=."])
        == 0
    )
    printed, table = capsys.readouterr().out, json.loads((tmp_path / "compression.json").read_text())
    assert "chosen" in printed
    assert "at least 95%" in printed
    assert list(table["chosen"]["members"]) == society.committees["quick"]
    assert 0 < table["chosen"]["milliseconds"] <= table["milliseconds"]

    vote = LogifoldModule(society, committee="quick")(pixels / 255)
    assert main(["evaluate", "society", "data=signs.npz", "committee=quick", "trainer.precision=32"]) == 0
    with (tmp_path / "results" / "predictions.csv").open() as file:
        assert [row["prediction"] for row in csv.DictReader(file)] == vote.names
    assert main(["export", "society", "shape=[1,4,6]", "committee=fast"]) == 2
    assert "It has 'quick'" in capsys.readouterr().err
    assert main(["export", "society", "shape=[1,4,6]", "committee=quick"]) == 0
    assert_same(Committee("exported")(pixels / 255), vote)
