"""Harvesting, both rules, a cascade and NCCL on a GPU. docs/limits.md says whether these have been run."""

import sys
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from logifold import Chart, Glued, LogifoldError, LogifoldModule, Refined, Society
from logifold.data.load import load_data
from logifold.data.settings import DataSettings
from logifold.deploy import compress
from logifold.members.chunk import Chunk
from logifold.members.runner import Runner
from logifold.models import build_network
from logifold.training.recipe import Recipe
from tests.deploy.helpers import HALVES, THIN, images, pool, society_with_networks
from tests.helpers import CLASSES, blobs, chart, loader, network, only_epochs, python, trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

DEVICE = "cuda"
CHARTS = {"one": (THIN, 2.0), "two": (THIN, 1.5), "filter": (HALVES, 2.0), "left": (THIN[:3], 2.5)}
INPUTS, _ = images(300, 1)


def assert_close(vote, expected):
    """Another device rounds differently, which may move a row that lies on a threshold."""
    vote = vote.to("cpu")
    assert len(vote) == len(expected)
    assert (vote.prediction == expected.prediction).float().mean() > 0.98
    assert (vote.accepted == expected.accepted).float().mean() > 0.98
    assert (vote.probabilities - expected.probabilities).abs().mean() < 2e-3


def assert_harvested(society, tolerance):
    evidence, (inputs, labels) = society.evidence(), blobs(121, 1).tensors
    assert list(society.members) == ["run/epoch-000", "run/epoch-001"]
    assert torch.equal(evidence.labels, labels)
    for name, member in society.members.items():
        on_cpu = Runner(society, {"run": network}).logits(member, [inputs])
        assert torch.allclose(evidence.logits[name].float(), on_cpu, atol=tolerance)


@pytest.fixture(scope="module")
def society(tmp_path_factory):
    return society_with_networks(tmp_path_factory.mktemp("society"))


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-3), ("16-mixed", 0.1)])
def test_a_harvest_on_the_gpu_runs_on_the_cpu(tmp_path, precision, tolerance):
    society = Society(tmp_path, CLASSES)
    fitting = trainer(only_epochs(society, "run"), accelerator=DEVICE, precision=precision, max_epochs=2)
    fitting.fit(chart(), loader(192, 0), loader(121, 1))
    assert_harvested(society, tolerance)


@pytest.mark.parametrize("kind", [Glued, Refined])
@pytest.mark.parametrize("accuracy", [None, 0.9])
def test_a_rule_fits_and_votes_as_on_the_cpu(kind, accuracy):
    evidence, test = pool(CHARTS, 2000, 0), pool(CHARTS, 1000, 1).logits
    moved = replace(
        evidence,
        logits={name: logits.to(DEVICE) for name, logits in evidence.logits.items()},
        labels=evidence.labels.to(DEVICE),
        calibration=evidence.calibration.to(DEVICE),
    )
    on_cpu = kind().fit(evidence, accuracy)
    expected = on_cpu.vote(test)
    for rule in (kind().fit(moved, accuracy), on_cpu.to(DEVICE)):
        vote = rule.vote({name: logits.to(DEVICE) for name, logits in test.items()})
        assert vote.prediction.device.type == DEVICE
        assert_close(vote, expected)


@pytest.mark.parametrize(("rule", "committee"), [("glued", None), ("refined", None), ("glued", "fast")])
def test_the_module_answers_as_on_the_cpu(society, rule, committee):
    if committee:
        compress(society, INPUTS, loss=0.02, device=DEVICE)
    module = LogifoldModule(society, rule, committee=committee)
    expected = module(INPUTS)
    assert_close(module.gather(trainer(accelerator=DEVICE).predict(module, DataLoader(INPUTS, 64))), expected)
    assert_close(module.to(DEVICE)(INPUTS.to(DEVICE)), expected)
    with pytest.raises(LogifoldError, match="NaN"):
        module(INPUTS.to(DEVICE) * torch.nan)


def test_the_host_does_not_wait_for_each_member(society):
    networks, inputs = Runner(society), INPUTS.to(DEVICE)
    networks.to(inputs.device)
    chunk = Chunk(networks, society.members, {}, [inputs], keep=True)
    chunk.logits(inputs.device)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            chunk.logits(inputs.device)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(warning.message) for warning in caught) == 1


def test_the_host_does_not_wait_in_a_training_step():
    def guard(trainer, module, batch, number):
        torch.cuda.set_sync_debug_mode("error" if 2 <= number < 6 else "default")

    data = load_data(DataSettings(name="digits", batch_size=128, shift=1, flip=True, cutout=2))
    net = build_network({"name": "fast", "widths": [8], "outputs": 10, "shape": data.shape})
    fitting = trainer(LambdaCallback(on_train_batch_start=guard), accelerator=DEVICE, max_epochs=1)
    try:
        fitting.fit(Chart(net, data.classes, recipe=Recipe("muon")), datamodule=data)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert fitting.global_step == 8


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_row_counts_once_over_nccl(tmp_path, ranks):
    if not torch.distributed.is_nccl_available() or torch.cuda.device_count() < ranks:
        pytest.skip(f"it needs NCCL and {ranks} CUDA devices")
    python(__file__, tmp_path, ranks, cwd=tmp_path)
    assert_harvested(society := Society(tmp_path / "society"), 1e-3)
    for rank in range(ranks):
        backend, votes = torch.load(tmp_path / f"rank{rank}.pt", weights_only=False)
        assert backend == "nccl"
        for rule, vote in votes:
            assert_close(
                vote, LogifoldModule(society, rule, build={"run": network})(blobs(101, 2).tensors[0])
            )


def on_each_rank(folder, ranks):
    options, votes = {"accelerator": DEVICE, "devices": ranks, "strategy": "ddp"}, []
    society = Society(folder / "society", CLASSES)
    fitting = trainer(only_epochs(society, "run"), max_epochs=2, **options)
    fitting.fit(chart(), loader(192, 0), loader(121, 1))
    for rule in ("glued", "refined"):
        module = LogifoldModule(society, rule, build={"run": network})
        trainer(**options).test(module, loader(101, 2), verbose=False)
        predicted = module.gather(trainer(**options).predict(module, loader(101, 2)))
        votes += [(rule, module.evaluation.vote), (rule, predicted)]
    torch.save((str(torch.distributed.get_backend()), votes), folder / f"rank{fitting.global_rank}.pt")


if __name__ == "__main__":
    on_each_rank(Path(sys.argv[1]), int(sys.argv[2]))
