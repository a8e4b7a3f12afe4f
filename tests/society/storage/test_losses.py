"""Lost files are noticed, readers outlast pruning, and no old damage ends a run."""

import errno
import os
import pickle
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from logifold import Society
from logifold.cli import main
from logifold.members.runner import Runner
from logifold.society.storage import store as store_module
from logifold.society.storage.tensors import TensorStore
from tests.helpers import CLASSES, blobs, chart, loader, network, only_epochs, trainer
from tests.society.storage.helpers import FIXTURE, flip_a_bit

INPUTS, LABELS = blobs(120, 1).tensors
pytestmark = pytest.mark.filterwarnings("ignore:.*chance", "ignore:.*exists and is not empty")


@pytest.fixture
def society(tmp_path):
    return Society(tmp_path / "society", CLASSES)


def add(society, name, seed):
    noise = torch.randn(120, 3, generator=torch.Generator().manual_seed(seed))
    return society.add(name, INPUTS[:, :3] + noise, kind="logits", val=LABELS)


def fit(society, *callbacks, keep=None, weights=True, data=0, resume=None, **options):
    harvest = only_epochs(society, "run", keep=keep, weights=weights)
    trainer(harvest, *callbacks, **options).fit(chart(), loader(32, data), loader(120, 1), ckpt_path=resume)


def pack(society, references):
    return society.path / "tensors" / f"{next(iter(references.values())).split('/')[0]}.safetensors"


def ours(caught):
    return [str(warning.message) for warning in caught if "logifold" in Path(warning.filename).parts]


@pytest.mark.parametrize("old", [False, True])
def test_check_names_any_lost_file(society, tmp_path, old):
    if old:
        society = Society(shutil.copytree(FIXTURE / "society", tmp_path / "old"))
    else:
        fit(society)
    society.save_committee("one", list(society.members)[:1])
    paths = [path for path in society.path.glob("*/*") if path.parent.name != "rules"]
    assert sum(path.parent.name == "notes" for path in paths) >= 4
    for path in paths:
        aside = path.rename(tmp_path / "aside")
        assert any(f"{path} is missing" in problem for problem in society.check()), path
        aside.rename(path)
    assert society.check() == []


def test_a_lost_note_is_said_until_it_is_written_again(society):
    add(society, "a", 0), add(society, "b", 1)
    society.set_active(["b"], False)
    shutil.rmtree(society.path / "notes")
    add(society, "c", 2)
    assert len(society.check()) == 1
    with pytest.warns(UserWarning, match="committees.*missing"):
        assert society.active == ["a", "b", "c"]
    with pytest.warns(UserWarning, match="committees.*missing"):
        society.set_active(["b"], False)
    assert (society.check(), society.active) == ([], ["a", "c"])


def test_removing_on_a_full_disk_makes_room_for_the_roster(society, monkeypatch):
    add(society, "a", 0)
    path = pack(society, add(society, "b", 1).outputs)

    def fsync(descriptor):
        if path.exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    society.remove(["b"])
    assert (society.check(), society._store.roster()) == ([], {"a"})


def test_a_writer_sees_what_another_did_between_its_own_changes(society):
    other = Society(society.path)
    add(society, "a", 0), add(society, "b", 1)
    other.remove(["a"]), add(other, "a", 2)
    society.remove(["b"]), add(other, "c", 3), add(society, "d", 4)
    assert [member.number for member in society.members.values()] == [3, 4, 5]
    assert society.check() == []


def test_a_join_reads_no_earlier_record(society, monkeypatch):
    looked, epochs, stamp = [], [], store_module.stamp
    monkeypatch.setattr(store_module, "stamp", lambda path: looked.append(path) or stamp(path))
    watch = LambdaCallback(
        on_train_epoch_start=lambda *_: looked.clear(),
        on_train_epoch_end=lambda *_: epochs.append({p for p in looked if p.parent.name == "members"}),
    )
    fit(society, watch, max_epochs=5)
    assert epochs[1:] == [{society._store.member_path(f"run/epoch-00{epoch}")} for epoch in range(1, 5)]


READERS = {
    "fit": lambda society: len(society.fit("refined").atlas.charts) > 0,
    "vote": lambda society: len(society.vote({"stays": INPUTS[:, :3]}, committee=["stays"])) == 120,
    "evidence": lambda society: len(dict(society.evidence().logits)) == 2,
    "check": lambda society: society.check() == [],
    "show": lambda society: main(["show", str(society.path)]) == 0,
    "notebook": lambda society: "damaged" not in society._repr_html_(),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("step", [(store_module, "stamp"), (TensorStore, "_path")])
def test_a_member_may_be_replaced_at_any_step_of_a_reader(society, monkeypatch, reader, step):
    add(society, "stays", 0), add(society, "1", 1)
    original, countdown = getattr(*step), 0

    def interfering(*arguments):
        nonlocal countdown
        if (countdown := countdown - 1) == 0:
            add(society, str(moment + 1), moment + 1)
            society._store.remove([str(moment)])
        return original(*arguments)

    monkeypatch.setattr(*step, interfering)
    for moment in range(1, 25):
        opened, countdown = Society(society.path), moment
        with warnings.catch_warnings(action="error"):
            assert READERS[reader](opened)
        if countdown > 0:
            break
    assert moment > 2


def test_evidence_and_held_weights_outlast_their_members(society):
    member = society.add("net", network(), val=loader(120, 1))
    evidence = society.evidence()
    with society._store.snapshot(weights=True) as hold:
        Society(society.path).remove(["net"])
        assert list(society.members) == ["net"]
    assert not society.members
    assert not pack(society, member.weights).exists()
    again = Runner(society, {"net": network}).logits(member, [INPUTS])
    assert torch.allclose(again, evidence.logits["net"], atol=1e-5)
    assert not pickle.loads(pickle.dumps((society, hold)))[1]


def test_a_held_tensor_is_not_mistaken_for_a_stored_one(society):
    wide = torch.nn.Sequential(torch.nn.Linear(6, 99), torch.nn.Linear(99, 3))
    society.add("first", wide, val=loader(120, 1))
    with society._store.snapshot(weights=True) as hold:
        pass
    society.remove(["first"])
    society.add("second", wide, val=loader(120, 1))
    assert hold
    assert society.check() == []


@pytest.mark.parametrize("harm", [Path.unlink, flip_a_bit])
@pytest.mark.parametrize("part", ["outputs", "weights", "record", "committees", "runs", "roster"])
def test_old_damage_ends_no_run(society, tmp_path, part, harm):
    add(society, "other", 0)
    society.save_committee("one", ["other"])

    def damage(trainer, module):
        if trainer.current_epoch == 1:
            first, store = society.members["run/epoch-000"], society._store
            paths = {key: pack(society, getattr(first, key)) for key in ("outputs", "weights")}
            harm({**paths, "record": store.member_path(first.name)}.get(part, store._named("notes", part)))

    with warnings.catch_warnings(record=True, action="always") as caught:
        fit(society, LambdaCallback(on_train_epoch_start=damage), keep=1, logger=CSVLogger(tmp_path))
        fit(society, max_epochs=1)
        sound = [m.name for m in society.members.values() if society._store.tensors.intact(m.references())]
    assert "run.2/epoch-000" in sound
    # Without the committees, no epoch is known to be free to go.
    kept = [name for name in sound if name.startswith("run/")]
    assert kept[:2] == ["run/epoch-000", "run/epoch-001"] if part == "committees" else len(kept) == 1
    assert part == "roster" or any("Restore it" in message for message in ours(caught))


@pytest.mark.parametrize("weights", [True, False])
def test_a_repeated_epoch_joins_once_if_it_differs(society, tmp_path, weights):
    fit(society, ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), weights=weights)
    for data, suffix in ((0, None), (5, ".2"), (5, None), (6, ".3"), (5, None)):
        before = society.members
        with warnings.catch_warnings(record=True, action="always") as caught:
            fit(society, weights=weights, data=data, resume=tmp_path / "epoch=0.ckpt")
        new = [f"run/epoch-00{epoch}{suffix}" for epoch in (1, 2) if suffix]
        assert list(society.members) == [*before, *new]
        assert {name: society.members[name] for name in before} == before
        assert len(ours(caught)) == bool(new)


@pytest.mark.filterwarnings("ignore:.*again, with another result")
def test_repeated_epochs_compete_for_the_kept_places(society, tmp_path):
    whole = Society(tmp_path / "whole", CLASSES)
    for each, keep in ((whole, None), (society, 3)):
        fit(each, ModelCheckpoint(tmp_path / str(keep), "{epoch}", save_top_k=-1), keep=keep)
        fit(each, keep=keep, data=5, resume=tmp_path / str(keep) / "epoch=0.ckpt")
    scores = [sorted(map(s.evidence().for_choosing().accuracy, s.members)) for s in (whole, society)]
    assert (len(scores[0]), scores[1]) == (5, scores[0][-3:])
