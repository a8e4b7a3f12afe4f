"""Every tensor's way from another device, on a stand-in. tests/test_cuda.py needs the real one."""

import json
from dataclasses import replace

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from torch.overrides import _pop_mode_temporarily
from torch.utils.data import DataLoader, TensorDataset

from logifold import Chart, Glued, Harvest, LogifoldError, LogifoldModule, Refined, Society
from logifold.data.load import load_data
from logifold.data.settings import DataSettings
from logifold.deploy import compress, export
from logifold.deploy.runner import Committee
from logifold.models import build_network
from logifold.report.evaluation import Evaluation
from logifold.report.methods import Methods
from logifold.training.recipe import Recipe
from logifold.voting.order import Order
from tests.deploy.helpers import HALVES, THIN, all_outputs, images, pool, society_with_networks
from tests.devices import OtherDevice, on
from tests.helpers import CLASSES, blobs, chart, loader, network, only_epochs, trainer
from tests.training.plain_project import Small, loaders

CHARTS = {"one": (THIN, 2.0), "two": (THIN[::-1], 1.5), "filter": (HALVES, 2.0), "left": (THIN[:3], 2.5)}
INPUTS, LABELS = images(400, 1)
KINDS = pytest.mark.parametrize("kind", ["cuda", "mps"])
VOTERS = pytest.mark.parametrize(
    ("rule", "committee", "accuracy"),
    [("glued", None, 0.8), ("refined", None, None), ("glued", "fast", 0.8)],
)


@pytest.fixture(scope="module")
def society(tmp_path_factory):
    society = society_with_networks(tmp_path_factory.mktemp("society"))
    compress(society, loss=0.02, costs=dict.fromkeys(society.members, 1e-3))
    return society


def moved(tensors, device):
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def assert_same(vote, expected):
    vote = vote.to("cpu")
    assert torch.equal(vote.prediction, expected.prediction)
    assert torch.equal(vote.accepted, expected.accepted)
    assert torch.allclose(vote.probabilities, expected.probabilities, atol=1e-5)


def test_the_stand_in_refuses_what_a_gpu_would():
    with OtherDevice("mps") as device:
        here, there = torch.arange(3), torch.arange(3, device=device)
        assert (there[here] + here.sum()).device == there.new_ones(2).max(0).values.device == device
        assert (there.cpu() + here).is_cpu
        for wrong in (lambda: here + there, lambda: here[there], lambda: torch.cat([there[1:], here])):
            with pytest.raises(RuntimeError, match="one device"):
                wrong()
        for wrong in (there.numpy, there.double):
            with pytest.raises(TypeError, match="mps"):
                wrong()


@pytest.mark.parametrize("rule", [Glued, Refined, Order])
@pytest.mark.parametrize("accuracy", [None, 0.9])
def test_a_rule_and_its_report_are_as_on_the_cpu(rule, accuracy):
    evidence, test = pool(CHARTS, 1000, 0), pool(CHARTS, 400, 1)
    on_cpu = rule().fit(evidence, accuracy)
    expected, weights = on_cpu.vote(test.logits), on_cpu.reasons(test.logits).weight
    with OtherDevice() as device:
        rows = {"labels": evidence.labels.to(device), "calibration": evidence.calibration.to(device)}
        away, logits = (
            replace(evidence, logits=moved(evidence.logits, device), **rows),
            moved(test.logits, device),
        )
        for fitted in (on_cpu.to(device), rule().fit(away, accuracy)):
            assert fitted.vote(logits).prediction.device == device
            assert_same(fitted.vote(logits), expected)
            assert torch.allclose(fitted.reasons(logits).weight.cpu(), weights, atol=1e-5)
        methods = Methods(evidence, fitted)
        observed = methods.observe(logits)
        report = Evaluation(methods.to("cpu"), observed, test.labels).report()
    assert report["accuracy"][rule.name] == int((expected.prediction == test.labels).sum()) / 400


@KINDS
@VOTERS
def test_a_society_votes_on_outputs_from_the_device(society, kind, rule, committee, accuracy):
    outputs = all_outputs(society, INPUTS)
    expected = society.vote(outputs, rule, accuracy, committee)
    with OtherDevice(kind) as device:
        vote = society.vote(moved(outputs, device), rule, accuracy, committee)
        assert_same(vote, expected)
        assert vote.names == expected.names
        assert len(society.reasons(moved(outputs, device), rule, accuracy, committee).weight) == 400


@KINDS
@VOTERS
def test_a_trainer_tests_predicts_and_reports(society, kind, rule, committee, accuracy):
    module = LogifoldModule(society, rule, accuracy, committee)
    expected = module(INPUTS)
    with OtherDevice(kind) as device:
        trainer(**on(device)).test(module, DataLoader(TensorDataset(INPUTS, LABELS), 200), verbose=False)
        assert_same(module.evaluation.vote, expected)
        assert "<table" in module.evaluation.html()
        assert_same(module.gather(trainer(**on(device)).predict(module, DataLoader(INPUTS, 200))), expected)
        assert_same(module.to(device)(INPUTS.to(device)), expected)


@KINDS
@pytest.mark.parametrize("declared", ["probs", "log-probs"])
def test_probabilities_from_the_device_vote(tmp_path, kind, declared):
    evidence, society = pool({"one": (THIN, 2.0)}, 200, 0), Society(tmp_path, range(6))
    outputs = getattr(evidence.logits["one"], "softmax" if declared == "probs" else "log_softmax")(1)
    with OtherDevice(kind) as device:
        society.add("one", outputs.to(device), kind=declared, val=evidence.labels.to(device))
        assert_same(society.vote({"one": outputs.to(device)}), society.vote({"one": outputs}))


@KINDS
def test_a_harvest_on_the_device_runs_on_the_cpu(tmp_path, kind):
    society = Society(tmp_path, CLASSES)
    with OtherDevice(kind) as device:
        fitting = trainer(
            only_epochs(society, "run", keep=2), logger=CSVLogger(tmp_path / "logs"), **on(device)
        )
        fitting.fit(chart(), loader(32, 0), loader(121, 1))
    outputs = all_outputs(society, blobs(121, 1).tensors[0], {"run": network})
    assert len(outputs) == 2
    torch.testing.assert_close(outputs, dict(society.evidence().logits))


@pytest.mark.long
@KINDS
def test_a_cascade_is_made_on_the_device(society, kind, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: None)
    with OtherDevice(kind) as device:
        compress(society, INPUTS.to(device), "timed", loss=0.02)
    assert society.committees["timed"]


def test_export_and_the_runner_take_inputs_from_the_device(society, tmp_path, monkeypatch):
    # The tracer has stand-ins of its own, which do not go with this one.
    monkeypatch.setattr(torch.export, "export", _pop_mode_temporarily()(torch.export.export))
    with OtherDevice() as device:
        folder = export(society, INPUTS.to(device), tmp_path / "out")
    assert json.loads((folder / "committee.json").read_text())["device"] == "cuda:0"
    committee = Committee(folder, device="cpu")
    with OtherDevice() as device:
        answers = committee(INPUTS.to(device).requires_grad_())
    assert answers["names"] == LogifoldModule(society, committee="fast")(INPUTS).names


def test_training_gathers_its_batches_on_the_device_and_never_waits_for_it(tmp_path):
    data, waits = load_data(DataSettings(name="digits", batch_size=128, shift=1, flip=True, cutout=2)), []
    net = build_network({"name": "fast", "widths": [8], "outputs": 10, "shape": data.shape})
    society, module = Society(tmp_path, data.classes), Chart(net, data.classes, recipe=Recipe("muon"))
    counter = LambdaCallback(on_train_batch_start=lambda *_: waits.append(mode.waits))
    with (mode := OtherDevice("mps")) as device:
        fitting = trainer(only_epochs(society, "run", views=["shift"]), counter, max_epochs=1, **on(device))
        fitting.fit(module, datamodule=data)
        assert next(iter(fitting.train_dataloader))[0].device == device
        assert data.train.images.is_cpu and next(iter(data.train_dataloader()))[0].is_cpu
    assert waits[0] < waits[1] == waits[-1] and len(waits) == 8
    torch.testing.assert_close(all_outputs(society, data.val.images / 255), dict(society.evidence().logits))


@pytest.mark.parametrize("limits", [{}, {"max_steps": 4}, {"val_check_interval": 4}])
def test_a_wrong_label_on_the_device_is_refused_before_anything_joins(tmp_path, limits):
    (inputs, labels), society = blobs(96, 0).tensors, Society(tmp_path, CLASSES)
    train = DataLoader(TensorDataset(inputs, labels.index_fill(0, torch.tensor(40), 77)), 16)
    with OtherDevice("mps") as device, pytest.raises(LogifoldError, match="label 77"):
        trainer(only_epochs(society, "run"), **on(device), **limits).fit(chart(), train, loader(121, 1))
    assert not society.members


@KINDS
def test_means_heads_probes_and_pruning_on_the_device(tmp_path, kind, recwarn):
    society = Society(tmp_path, range(3))
    with OtherDevice(kind) as device:
        trainer(Harvest(society, "run", views=["mirror"]), **on(device)).fit(Small(), *loaders())
        inputs = loaders()[1].dataset.tensors[0]
        vote = LogifoldModule(society, build={"run": Small}).to(device)(inputs.to(device))
        members = society.members
        stored = dict(society.evidence().logits)
        outputs = all_outputs(society, inputs, {"run": Small})
        society.prune()
        assert_same(
            LogifoldModule(society, build={"run": Small}).to(device)(inputs.to(device)), vote.to("cpu")
        )
    assert [str(each.message) for each in recwarn if "skips" in str(each.message)] == []
    assert {member.role for member in members.values()} == {"epoch", "mean", "view", "head"}
    assert all(member.body.probe for member in members.values())
    torch.testing.assert_close(outputs, stored, atol=1e-4, rtol=1e-4)
