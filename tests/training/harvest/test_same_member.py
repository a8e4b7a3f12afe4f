"""The member that votes is the member that trained."""

import json
import random
import threading
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from logifold import Chart, LogifoldError, LogifoldModule, Society
from logifold.cli import main
from logifold.deploy import compress, export
from logifold.deploy.runner import Committee
from logifold.evolution import Training, fine_tune, marry, specialize
from tests.helpers import CLASSES, blobs, loader, network, only_epochs, python, trainer
from tests.training import projects
from tests.training.projects import Normalising, Plain, TwoInputs, batches, harvest, largest_gap

pytestmark = pytest.mark.filterwarnings("error:Harvest")

KINDS = [Plain, Normalising, projects.InPlace, projects.Reshaping, TwoInputs, projects.Closure]
PRECISIONS = ["32-true", "bf16-mixed", "bf16-true", "64-true"]
COMPILING = [None, "whole", "part", "method", "in place"]


def combinations(count):
    """Every value of each choice, against the others in a seeded order."""
    draw = random.Random(0)
    columns = [(values * count)[:count] for values in (KINDS, PRECISIONS, COMPILING, [None, "ema", "swa"])]
    return list(zip(*(draw.sample(column, count) for column in columns), strict=True))


@pytest.mark.parametrize(
    ("kind", "precision", "how", "averaging"),
    [*combinations(12), *(pytest.param(*case, marks=pytest.mark.long) for case in combinations(60))],
)
def test_running_a_member_gives_its_stored_outputs(tmp_path, kind, precision, how, averaging):
    torch.compiler.reset()
    society, module = harvest(tmp_path, kind, precision, how, averaging)
    assert len(society) >= 2
    for given in (module, kind):
        assert largest_gap(society, kind, given) < 1e-5
    assert society.check(batches(kind, 41, 1), {"run": module}, kind.unpack) == []


@pytest.mark.parametrize(
    "strategies", [["ddp_notebook", "ddp"], pytest.param(["ddp_spawn"], marks=pytest.mark.long)]
)
def test_the_same_holds_on_two_ranks_that_end_or_share_no_disk(tmp_path, strategies):
    python(Path(__file__).with_name("ranks_script.py"), tmp_path, *strategies, cwd=tmp_path)
    assert json.loads((tmp_path / "passed.json").read_text()) == strategies


@pytest.fixture(scope="module")
def normalised(tmp_path_factory):
    return harvest(tmp_path_factory.mktemp("society"), Normalising)


def test_every_way_in_honours_the_hooks(normalised, tmp_path):
    harvested, module = normalised
    val, build = batches(Normalising, 41, 1), dict.fromkeys(["run", "added", "loaded"], Normalising)
    society = Society(tmp_path / "society", CLASSES)
    society.add("added", module, val=val)
    society.add("loaded", module.state_dict(), network=Normalising, val=val)
    for name in society.members:
        torch.testing.assert_close(
            society.evidence().logits[name], harvested.evidence().logits["run/epoch-001"]
        )

    training = Training(batches(Normalising, 64, 0), val, epochs=0, build=build)
    copy = fine_tune(society, training, "added")
    torch.testing.assert_close(society.evidence().logits[copy.name], society.evidence().logits["added"])
    training = Training(batches(Normalising, 64, 0), val, epochs=1, build=build)
    specialize(society, training, ["cat", "dog"], "added")
    marry(society, training, ["added", "loaded"])
    assert society.check(val, build) == []

    inputs = 4 * blobs(30, 2).tensors[0] + 8
    society.extend(["owl"], DataLoader([(row, 3) for row in inputs], 8), build)
    expected = module.eval()((inputs - 8) / 4).detach()
    torch.testing.assert_close(society.evidence().logits["added"][41:], expected)


@pytest.mark.parametrize("kind", [Normalising, TwoInputs])
def test_an_export_holds_the_hooks(tmp_path, kind):
    society, _ = harvest(tmp_path / "society", kind)
    inputs, build = kind.inputs(next(iter(batches(kind, 50, 2, batch_size=50)))), {"run": kind}
    compress(society, inputs, build=build, loss=0.1)
    answers = Committee(export(society, inputs, tmp_path / "out", build=build))(inputs)
    vote = LogifoldModule(society, committee="fast", build=build)(inputs)
    torch.testing.assert_close(
        torch.from_numpy(answers["probabilities"]), vote.probabilities, atol=1e-4, rtol=0
    )


def test_a_charts_own_hooks_and_a_build_without_them(tmp_path, normalised):
    class Shifted(Chart):
        def on_after_batch_transfer(self, batch, _):
            return (batch[0] - 8) / 4, batch[1]

    society, chart = Society(tmp_path, CLASSES), Shifted(network(), CLASSES)
    trainer(only_epochs(society, "run")).fit(chart, batches(Normalising, 64, 0), batches(Normalising, 41, 1))
    assert largest_gap(society, Normalising, chart) < 1e-5
    bare = Plain()
    bare.register_buffer("centre", torch.tensor(0.0))
    fault, *_ = normalised[0].check(batches(Normalising, 41, 1), {"run": bare})
    assert "'on_after_batch_transfer', which that module lacks" in fault


def test_a_data_modules_hooks_belong_to_the_data(tmp_path):
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return batches(Normalising, 64, 0)

        def val_dataloader(self):
            return batches(Normalising, 41, 1)

        def on_after_batch_transfer(self, batch, _):
            return (batch[0] - 8) / 4, batch[1]

    society, build = Society(tmp_path, CLASSES), {"run": Normalising}
    trainer(only_epochs(society, "run")).fit(Normalising(), datamodule=Data())
    assert society.check(Data(), build) == []
    assert society.check(Data().val_dataloader(), build)
    with pytest.raises(LogifoldError, match="Give the Trainer `datamodule`"):
        trainer().test(LogifoldModule(society, build=build), batches(Normalising, 41, 2), verbose=False)


class Dropping(Plain):
    def forward(self, inputs):
        return self.body(functional.dropout(inputs, 0.5))


@pytest.mark.filterwarnings("default:Harvest")
def test_a_module_that_is_random_is_named_once_and_does_not_vote(tmp_path):
    with pytest.warns(UserWarning, match="random or keeps state") as said:
        society, _ = harvest(tmp_path, Dropping, max_epochs=3)
    assert sum("Harvest" in str(warning.message) for warning in said) == 1
    with pytest.raises(LogifoldError, match="No member can be run"):
        LogifoldModule(society, build={"run": Dropping})(blobs(5, 2).tensors[0])


@pytest.mark.filterwarnings("default:Harvest")
def test_random_validation_data_is_named(tmp_path):
    def jitter(rows):
        inputs, labels = torch.utils.data.default_collate(rows)
        return inputs + torch.randn_like(inputs), labels

    society, val = Society(tmp_path, CLASSES), loader(41, 1, collate_fn=jitter)
    with pytest.warns(UserWarning, match="changes each time that it is read"):
        trainer(only_epochs(society, "run"), max_epochs=1).fit(Plain(), loader(64, 0), val)
    assert "changes each time that it is read" in society.check(val, {"run": Plain})[0]


def test_a_module_that_cannot_be_copied_whole_shares_that_part(tmp_path):
    class Locked(Plain):
        def __init__(self):
            super().__init__()
            self.lock = threading.Lock()

    society, module = harvest(tmp_path, Locked)
    assert largest_gap(society, Locked, Locked) < 1e-5
    assert largest_gap(society, Locked, module) < 1e-5


def test_the_check_command_runs_the_members(normalised, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("mine_checked.py").write_text(
        "from tests.training.projects import *\n"
        "right, other = (lambda: batches(Normalising, 41, 1)), (lambda: batches(Plain, 41, 1))\n"
    )
    command = ["check", str(normalised[0].path)]
    assert main(command) == 0
    assert "No member was run" in capsys.readouterr().out
    assert main([*command, "val=mine_checked:right", "build.run=mine_checked:Normalising"]) == 0
    assert "5 were run, and gave the outputs" in capsys.readouterr().out
    assert main([*command, "val=mine_checked:other", "build.run=mine_checked:Normalising"]) == 2
    assert "not the rows and transforms" in " ".join(capsys.readouterr().err.split())


def test_the_callers_autocast_runs_each_members_own_weights(normalised):
    society, inputs = normalised[0], 4 * blobs(50, 2).tensors[0] + 8
    module = LogifoldModule(society, build={"run": Normalising})
    exact = module.reasons(inputs).certainty
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        rounded, vote = module.reasons(inputs).certainty, module(inputs)
    assert (exact[:, 0] - exact[:, 1]).abs().max() > 0.1
    torch.testing.assert_close(rounded.float(), exact.float(), atol=0.02, rtol=0)
    assert vote.probabilities.dtype == torch.float32


def test_memory_that_a_loader_or_a_network_reuses_is_copied(tmp_path):
    class Greedy(nn.Module):
        """It changes its inputs in place, and always answers in the same tensor."""

        def __init__(self):
            super().__init__()
            self.out = torch.empty(16, 3)

        def forward(self, inputs):
            return self.out[: len(inputs)].copy_(inputs.neg_()[:, :3]).neg_()

    buffer = torch.empty(16, 6)

    def reuse(rows):
        inputs, labels = torch.utils.data.default_collate(rows)
        return buffer[: len(rows)].copy_(inputs), labels

    society, build = Society(tmp_path, CLASSES), {"a": Greedy, "b": Greedy}
    for name in build:
        society.add(name, Greedy(), val=loader(41, 1, collate_fn=reuse))
    assert torch.equal(society.evidence().logits["b"], blobs(41, 1).tensors[0][:, :3])
    module, logits = LogifoldModule(society, build=build), blobs(70, 2).tensors[0][:, :3]
    vote = module.gather(trainer().predict(module, loader(70, 2, collate_fn=reuse)))
    torch.testing.assert_close(vote.probabilities, society.vote({"a": logits, "b": logits}).probabilities)


def test_a_child_trained_under_averaging_stores_the_weights_that_were_validated(normalised, tmp_path):
    society, val, build = Society(tmp_path, CLASSES), batches(Normalising, 41, 1), {"run": Normalising}
    society.add("run", normalised[1], val=val)
    options = {"callbacks": [EMAWeightAveraging(decay=0.9)], "precision": "bf16-mixed"}
    training = Training(
        batches(Normalising, 64, 0), val, epochs=2, recipe={"lr": 0.1}, build=build, trainer=options
    )
    fine_tune(society, training, "run")
    assert largest_gap(society, Normalising, Normalising) < 1e-5
