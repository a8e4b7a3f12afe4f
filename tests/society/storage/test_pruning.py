"""Pruning frees what nothing uses, and changes no vote."""

import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from logifold import Folds, Glued, LogifoldError, LogifoldModule, Society
from logifold.cli import main
from logifold.deploy import compress
from logifold.evolution import Training, average
from logifold.files import tensor_digest
from tests.helpers import CLASSES, ROOT, blobs, loader, trainer
from tests.society.storage.helpers import flip_a_bit
from tests.society.storage.stored_calls import BUILD as STORED_BUILD
from tests.society.storage.stored_calls import INPUTS as STORED_INPUTS

pytestmark = pytest.mark.filterwarnings("error:.*left out", "ignore:.*chance")

INPUTS = blobs(25, 7).tensors[0]
VAL = loader(400, 1, batch_size=400)


class Net(nn.Module):
    """A linear chart with 4 kB of frozen weights, and 400 kB that change with each epoch."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 3)
        self.frozen = nn.Parameter(torch.ones(1000), requires_grad=False)
        self.ballast = nn.Parameter(torch.zeros(100_000))

    def forward(self, inputs):
        return self.linear(inputs)

    @torch.no_grad()
    def learn(self, noise):
        self.linear.weight.copy_((2 - noise) * torch.eye(3, 6) + 0.3 * torch.randn(3, 6))
        self.ballast.normal_()


BUILD = {"run": Net}


def train(society, noises, name="run", val=VAL, **options):
    model = Net()
    with society.run(name, model, val=val, average=False, **options) as run:
        for epoch, noise in enumerate(noises):
            model.learn(noise)
            run.offer(epoch)


def size(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def votes(society):
    """Every way to vote, each as its probabilities and what it accepts."""
    found = []
    for accuracy, committee in itertools.product((None, 0.85), (None, "pair")):
        module = LogifoldModule(society, accuracy=accuracy, committee=committee, build=BUILD)
        outputs = {}
        for name in society.select(committee):
            model = Net()
            model.load_state_dict(society.state_dict(name))
            outputs[name] = model(INPUTS).detach()
        for vote in (module(INPUTS), society.vote(outputs, Glued(), accuracy, committee)):
            found.append((vote.probabilities.tolist(), vote.accepted.tolist()))
    return found


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    torch.manual_seed(0)
    society = Society(tmp_path_factory.mktemp("original"), CLASSES)
    train(society, [3] * 10 + [1, 0.5, 0, 0])
    society.save_committee("pair", ["run/epoch-001", "run/epoch-013"])
    society.set_active(["run/epoch-000"], False)
    return society.path, votes(society)


@pytest.fixture
def society(original, tmp_path):
    return Society(shutil.copytree(original[0], tmp_path / "society"))


def test_the_votes_stay_and_the_folder_holds_little_but_their_weights(society, original):
    logits = dict(society.evidence().logits)
    before = size(society.path)
    contents = {path: path.read_bytes() for path in society.path.rglob("*.*")}
    planned = society.prune(dry_run=True)
    assert {path: path.read_bytes() for path in society.path.rglob("*.*")} == contents

    done = society.prune()
    assert done.members == planned.members
    assert len(done.members) >= 4
    assert "run/epoch-000" in done.members
    assert done.freed == pytest.approx(before - size(society.path), rel=0.001)
    assert planned.freed == pytest.approx(done.freed, rel=0.02)
    weights = [tensor for name in society.active for tensor in society.state_dict(name).values()]
    distinct = sum({tensor_digest(tensor): tensor.nbytes for tensor in weights}.values())
    assert size(society.path) <= 1.1 * distinct + sum(each.nbytes for each in logits.values())
    assert society.prune().members == []
    assert votes(Society(society.path)) == original[1]
    torch.testing.assert_close(dict(society.evidence(list(logits)).logits), logits)
    assert society.check(VAL, BUILD) == []


def test_the_commands_say_what_goes_and_what_went(society, capsys):
    assert main(["prune", str(society.path), "dry_run=true"]) == 0
    assert "would free" in capsys.readouterr().out
    assert len(society.active) == 13
    assert main(["prune", str(society.path)]) == 0
    assert "MB: the weights of 'run/epoch-000'" in capsys.readouterr().out
    assert main(["show", str(society.path)]) == 0
    rows = {
        line.split()[0]: line.split()[1:]
        for line in capsys.readouterr().out.split("Committees")[0].split("\n")
        if line
    }
    assert (rows["run/epoch-000"][:2], rows["run/epoch-000"][-1]) == (["epoch", "no"], "pruned")
    assert rows["run/epoch-013"][-2:] == ["404.1", "kB"]
    with pytest.raises(LogifoldError, match="were pruned"):
        society.set_active(["run/epoch-000"], True)
    with pytest.raises(LogifoldError, match="were pruned"):
        LogifoldModule(society, committee=["run/epoch-000"], build=BUILD)(INPUTS)
    society.remove(["run"])
    assert not society.members


def test_a_pruned_society_goes_on_changing(society, original):
    society.prune()
    society.revalidate(loader(200, 2, batch_size=200), BUILD)
    assert list(society.fit(accuracy=0.5).atlas.charts) == society.active
    assert (society.check(), main(["show", str(society.path)])) == ([], 0)
    society.correct_labels({0: "cat", 1: "cat", 2: "cat", 3: "cat"})
    society.restore_validation()
    society.restore_validation()
    society.change_classes({"cat": "kitten"})
    assert votes(society) == original[1]
    society.extend(["owl"], DataLoader([(row, "owl") for row in INPUTS], 25), BUILD)
    assert society.check() == []


def test_no_calibration_label_chooses_who_takes_part_in_a_promise(society, tmp_path):
    other = Society(shutil.copytree(society.path, tmp_path / "other"))
    said = other.evidence().logits["run/epoch-002"].argmax(1)
    rows = other.validation.calibration.nonzero()[:, 0].tolist()
    other.correct_labels({row: CLASSES[said[row]] for row in rows})
    for each in (society, other):
        each.prune()
        each.revalidate(loader(50, 3, batch_size=50), BUILD, join=True)
    assert other.active != society.active
    assert list(other.fit(accuracy=0.5).atlas.charts) == list(society.fit(accuracy=0.5).atlas.charts)


def test_those_whom_calibration_rows_spared_stay_out_when_their_rows_come_back(society):
    said = society.evidence().logits["run/epoch-002"].argmax(1)
    rows = society.validation.calibration.nonzero()[:, 0].tolist()
    society.correct_labels({row: CLASSES[said[row]] for row in rows})
    society.prune()
    spared = set(society.active) - set(society.candidates())
    fresh = loader(400, 5, batch_size=400)
    society.revalidate(fresh, BUILD)
    assert spared and spared <= set(society.candidates())
    society.save_committee("spared", sorted(spared))
    train(society, [1.9] * 3, val=fresh)
    assert society.prune().members
    assert spared <= set(society.candidates())
    society.restore_validation()
    assert spared <= set(society.active) - set(society.candidates())


def prune_until(path, last=None):
    """Prune, and kill this process at the ``last`` step. Returns the count of steps on files."""
    steps = itertools.count()

    def counted(function):
        def call(*arguments, **keywords):
            if next(steps) == last:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("fsync", "replace", "unlink"):
            patch.setattr(os, name, counted(getattr(os, name)))
        Society(path).prune()
    return next(steps)


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.long)])
def test_a_kill_loses_nothing_that_votes(society, original, context, tmp_path, kills):
    n_steps = prune_until(society.path)
    for step in (n_steps * number // (kills + 1) for number in range(1, kills + 1)):
        killed = Society(shutil.copytree(original[0], tmp_path / str(step)))
        worker = context.Process(target=prune_until, args=(killed.path, step))
        worker.start()
        worker.join()
        assert worker.exitcode == -signal.SIGKILL
        assert killed.check() == []
        assert votes(killed) == original[1]
        killed.prune()
        assert killed.active == society.active
        assert size(killed.path / "tensors") == size(society.path / "tensors")


def test_a_reader_keeps_what_it_saw(society):
    first = society.members["run/epoch-000"]
    expected = society.weights(first)
    with society.snapshot(weights=True):
        Society(society.path).prune()
        torch.testing.assert_close(society.weights(first), expected)
        assert not society.is_whole(first)


def test_nothing_is_pruned_while_a_voter_is_damaged(society):
    pack = society.members["run/epoch-013"].outputs[society.validation.key].split("/")[0]
    flip_a_bit(society.path / "tensors" / f"{pack}.safetensors")
    with pytest.raises(LogifoldError, match="damaged"):
        society.prune()
    assert len(society.active) == 13


def test_a_removed_epoch_does_not_stay_for_the_layer_that_it_shares(tmp_path):
    removed = Society(tmp_path / "removed", CLASSES)
    train(removed, [3, 2, 0])
    removed.remove(["run/epoch-000", "run/epoch-001"])
    kept = Society(tmp_path / "kept", CLASSES)
    train(kept, [3, 2, 0], keep=1)
    for society in (removed, kept):
        assert 404_000 < size(society.path) < 440_000
        assert society.check(VAL, BUILD) == []


def test_unfinished_folds_go_unless_one_is_training(tmp_path):
    society = Society(tmp_path, CLASSES)
    folds = Folds(society, blobs(200, 0), k=2)
    loaders = [DataLoader(fold.val, 100) for fold in folds]
    for name in ("run", "given-up", "dropped"):
        train(society, [0.1], name, loaders[0], fold=folds[0])
    society.remove(["dropped"])
    (mine := tmp_path / "folds" / "mine.txt").write_text("Not logifold's.")
    with society.run("run", Net(), val=loaders[1], fold=folds[1]) as run:
        run.offer(0)
        with pytest.raises(LogifoldError, match="training now"):
            society.remove(["run"])
        assert society.prune().runs == ["given-up"]
        assert 800_000 < size(tmp_path / "folds") < 900_000
    assert (society.members["run/epoch-000"].n_folds, society.waiting) == (2, [])
    assert society.prune().freed > 800_000
    assert list((tmp_path / "folds").iterdir()) == [mine]
    assert society.size_of(society.members.values()) == 2 * 4 * (100_000 + 21) + 4000
    assert society.check(DataLoader(blobs(200, 0), 100), BUILD) == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fixture", ["format-1/society", "format-2/society", "format-2/calls/held-out"])
def test_earlier_formats_are_pruned(fixture, tmp_path):
    society = Society(shutil.copytree(ROOT / "tests" / "fixtures" / fixture, tmp_path / "society"))
    unused = next(name for name in society.active if society.members[name].bodies)
    society.set_active([unused], False)
    for committee in society.committees:
        society.save_committee(committee, society.active[-1:])
    logits = dict(society.evidence().logits)
    expected = society.fit().vote(logits).probabilities
    is_runnable = fixture.endswith("held-out")
    before = is_runnable and LogifoldModule(society, build=STORED_BUILD)(STORED_INPUTS).probabilities
    assert unused in society.prune().members
    assert society.check() == []
    assert society.fit().vote(logits).probabilities.equal(expected)
    if is_runnable:
        assert LogifoldModule(society, build=STORED_BUILD)(STORED_INPUTS).probabilities.equal(before)


def test_a_cascade_a_report_and_an_operation_outlast_pruning(society):
    compress(society, INPUTS, build=BUILD)
    before = LogifoldModule(society, committee="fast", build=BUILD)(INPUTS)
    pruned = society.prune().members
    after = LogifoldModule(society, committee="fast", build=BUILD)(INPUTS)
    assert after.probabilities.equal(before.probabilities)
    (scores,) = trainer().test(
        LogifoldModule(society, accuracy=0.7, build=BUILD), loader(90, 5), verbose=False
    )
    assert scores["test/accuracy"] > 0.7
    means = average(society, Training(VAL, VAL, build=BUILD))
    assert set(pruned).isdisjoint(means[0].lineage.parents)
