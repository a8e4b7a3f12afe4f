import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from logifold import Glued, LogifoldError, LogifoldModule, Society
from logifold.deploy import compress, export
from logifold.deploy.runner import Committee
from logifold.voting.rule import RULES
from tests.deploy.apart import run_apart
from tests.deploy.helpers import images, society_with_networks
from tests.helpers import ROOT
from tests.voting.toy_rule import Champion


class Sharpened(Glued):
    def forward(self, logits):
        return super().forward({name: 2 * logits[name] for name in self.voters})


class Sceptic(Glued):
    def vote(self, logits):
        vote = super().vote(logits)
        vote.accepted = vote.accepted & (vote.confidence > 0.9)
        return vote


INPUTS, _ = images(300, 1)
GOAL = {"metric": "balanced_accuracy", "strangers": 0.05}
#: Per kind: the committee, the rule and the accuracy.
KINDS = {
    "glued": (None, Glued(**GOAL), 0.9),
    "glued for each class": (None, Glued(costs={"a": {"b": 5}}, per_class=True), 0.88),
    "glued under a prior": (
        ["filter", "left", "right"],
        Glued(prior=[1, 2, 3, 4, 5, 6], metric="macro_f1"),
        None,
    ),
    "refined by history": (None, "refined", None),
    "refined at a level": (None, "refined", 0.9),
    "by order": (["general", "left"], "order", 0.93),
    "a subclass": (["general", "filter"], Sharpened(), 0.9),
    "a subclass that changes `vote`": (["general"], Sceptic(), 0.8),
    "a rule of one's own": (None, Champion(), None),
    "cascade": ("fast", Glued(**GOAL), 0.95),
}


@pytest.fixture(scope="module")
def society(tmp_path_factory):
    society = society_with_networks(tmp_path_factory.mktemp("society"))
    compress(society, costs={"filter": 1, "general": 1, "left": 3, "right": 3}, loss=0.02, rule=Glued(**GOAL))
    return society


def assert_same(answers, vote):
    assert list(answers["names"]) == vote.names
    tensors = {key: value for key, value in vars(vote).items() if isinstance(value, torch.Tensor)}
    assert set(answers) == {"names", *tensors}
    for key, value in tensors.items():
        assert np.allclose(answers[key], value, atol=1e-4), key


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_the_societys_answers(society, tmp_path, kind):
    committee, rule, accuracy = KINDS[kind]
    runner = Committee(export(society, INPUTS, tmp_path, committee, rule=rule, accuracy=accuracy))
    vote = LogifoldModule(society, rule, accuracy, committee)(INPUTS)
    assert accuracy is None or 0 < vote.accepted.sum() < 300
    assert_same(runner(INPUTS), vote)
    assert_same(runner(INPUTS[:0]), vote[:0])


@pytest.mark.parametrize("format", ["torch", pytest.param("onnx", marks=pytest.mark.long)])
@pytest.mark.parametrize(("name", "accuracy"), [("First", None), ("Mean", 0.9)])
def test_the_manuals_own_rules_are_exported(society, tmp_path, monkeypatch, name, accuracy, format):
    pytest.importorskip("onnxscript" if format == "onnx" else "torch")
    monkeypatch.chdir(tmp_path)
    section = (ROOT / "docs/rules.md").read_text("utf-8").partition("## Adding a rule")[2]
    defined = {"__name__": "manual"}
    with mock.patch.dict(RULES):
        for block in re.findall(r"```python\n(.*?)```", section.partition("\n## ")[0], re.DOTALL):
            exec(block, defined)
    rule = defined[name]()
    folder = export(society, INPUTS, "out", ["general"], format=format, rule=rule, accuracy=accuracy)
    assert_same(Committee(folder)(INPUTS), LogifoldModule(society, rule, accuracy, ["general"])(INPUTS))


def test_members_on_one_body_cost_one_pass_of_it(society, tmp_path):
    runner = Committee(export(society, INPUTS, tmp_path, ["left", "right"]))
    (body,) = (file for file in runner._graphs if file.startswith("network"))
    run = runner._graphs[body]
    rows = []
    runner._graphs[body] = lambda arrays: rows.append(len(arrays[0])) or run(arrays)
    runner(INPUTS)
    assert rows == [128, 128, 44]


@pytest.mark.long
@pytest.mark.parametrize("format", ["torch", "onnx"])
def test_each_kind_runs_in_a_fresh_environment(society, tmp_path, format):
    pytest.importorskip("onnxscript")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    python, runtime = (
        tmp_path / "venv/bin/python",
        "onnxruntime" if format == "onnx" else f"torch=={version('torch')}",
    )
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", "numpy", runtime], check=True)
    for number, (committee, rule, accuracy) in enumerate(KINDS.values()):
        folder = export(
            society, INPUTS, tmp_path / str(number), committee, format=format, rule=rule, accuracy=accuracy
        )
        assert_same(run_apart(python, folder), LogifoldModule(society, rule, accuracy, committee)(INPUTS))
    shutil.rmtree(tmp_path / "venv")


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(3 * torch.eye(3))

    def forward(self, input_ids, attention_mask):
        return (self.table(input_ids) * attention_mask[..., None]).sum(1) / attention_mask.sum(
            1, keepdim=True
        )


@pytest.mark.parametrize("format", ["torch", "onnx"])
def test_text_takes_any_number_of_tokens(tmp_path, format):
    pytest.importorskip("onnxscript" if format == "onnx" else "torch")

    def texts(width):
        tokens = labels[:, None].where(torch.rand(90, width) < 0.5, torch.randint(3, (90, width)))
        return {"input_ids": tokens, "attention_mask": torch.ones(90, width)}

    labels, society, build = torch.arange(90) % 3, Society(tmp_path / "s", range(3)), {"words": Words}
    society.add("words", Words(), val=[texts(9) | {"labels": labels}])
    runner = Committee(export(society, texts(9), tmp_path / "out", None, format=format, build=build))
    for batch in map(texts, (1, 4, 30)):
        assert np.allclose(
            runner(batch)["probabilities"],
            LogifoldModule(society, build=build)(batch).probabilities,
            atol=1e-4,
        )


def test_a_failed_export_leaves_the_earlier_one_whole(society, tmp_path):
    class Moody(nn.Module):
        def forward(self, pixels):
            return pixels.sum((1, 2)) * (-1 if torch.compiler.is_exporting() else 1)

    class Wavering(Champion):
        def forward(self, logits):
            sign = 1 if logits["general"].sum() > 0 else -1
            return super().forward({"general": sign * logits["general"]})

    class TwoFaced(Champion):
        def forward(self, logits):
            return super().forward(
                {"general": logits["general"] * (2 if torch.compiler.is_exporting() else 1)}
            )

    folder, other = export(society, INPUTS, tmp_path / "out"), Society(tmp_path / "other", range(6))
    before = {path: path.read_bytes() for path in folder.iterdir()}
    other.add("moody", Moody(), val=DataLoader(TensorDataset(*images(120, 0)), 60))
    for arguments, message in [
        ((other, {"committee": None, "build": {"moody": Moody}}), "does not give that member's outputs"),
        ((society, {"rule": Wavering()}), "Wavering cannot be exported .*must not branch"),
        ((society, {"rule": TwoFaced()}), "does not give the society's probabilities"),
        ((society, {"rule": Glued(prior="adapt")}), "cannot adapt"),
        ((society, {"device": "cuda:63"}), "no device 'cuda:63'"),
    ]:
        with pytest.raises(LogifoldError, match=message):
            export(arguments[0], INPUTS, folder, **arguments[1])
        assert {path: path.read_bytes() for path in folder.iterdir()} == before
    export(society, INPUTS, folder, ["general"])
    assert len(list(folder.glob("network-*.pt2"))) == 1
    with pytest.raises(ValueError, match="no device 'cuda:63'"):
        Committee(folder, device="cuda:63")
