"""A society survives damage, full disks, kills, rivals and moves."""

import errno
import json
import os
import random
import shutil
import tempfile
import time
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from logifold import LogifoldError, LogifoldModule, Society
from logifold.cli import main
from logifold.members.member import Body, Member
from logifold.society.admitting import Answers, admit
from tests.helpers import CLASSES, blobs, loader, network
from tests.society.harvesting import harvest
from tests.society.storage.helpers import FIXTURE, flip_a_bit

INPUTS, LABELS = blobs(120, 1).tensors


@pytest.fixture
def society(tmp_path):
    society = Society(tmp_path / "society", CLASSES)
    for seed in range(3):
        society.add(f"net{seed}", network(seed=seed), val=loader(120, 1))
    return society


BUILD = {f"net{seed}": network for seed in range(3)}
pytestmark = pytest.mark.filterwarnings("ignore:.*chance")


@pytest.mark.parametrize("part", ["record", "outputs", "weights"])
@pytest.mark.parametrize(
    "harm", [flip_a_bit, lambda path: path.write_bytes(path.read_bytes()[:40]), Path.unlink]
)
def test_one_damaged_member_does_not_take_the_rest(society, part, harm, capsys):
    if part == "record":
        path = society._store.member_path("net1")
    else:
        pack = next(iter(getattr(society.members["net1"], part).values())).split("/")[0]
        path = society.path / "tensors" / f"{pack}.safetensors"
    harm(path)
    module = LogifoldModule(Society(society.path), "refined", build=BUILD)
    with pytest.warns(UserWarning, match=path.name):
        assert list(module.reasons(INPUTS).atlas.charts) == ["net0", "net2"]
    assert main(["check", str(society.path)]) == 2
    complaint = capsys.readouterr().err
    assert "net1" in complaint
    assert "net0" not in complaint
    society.add("net1", network(seed=1), val=loader(120, 1))
    assert main(["check", str(society.path)]) == 0


@pytest.mark.filterwarnings("ignore:A member is left out")
@pytest.mark.parametrize("harm", [flip_a_bit, Path.unlink])
def test_a_member_with_a_damaged_record_can_be_removed(society, harm):
    harm(society._store.member_path("net1"))
    assert main(["grow", str(society.path), "remove", "members=[net1,net2]"]) == 0
    assert (list(society.members), society.check()) == (["net0"], [])


def test_a_newer_format_and_a_damaged_header_are_named(society):
    header = society.path / "society.json"
    content = json.loads(header.read_text())
    for change, message in (({"format": 4}, "newer format 4"), ({"classes": CLASSES[::-1]}, "damaged")):
        header.write_text(json.dumps(content | change))
        with pytest.raises(LogifoldError, match=message):
            Society(society.path)
    header.unlink()
    for classes in (None, CLASSES):
        with pytest.raises(LogifoldError, match=r"society\.json is missing"):
            Society(society.path, classes)


@pytest.mark.parametrize("room", range(7))
def test_a_full_disk_leaves_the_society_as_it_was(tmp_path, monkeypatch, room):
    """The first member writes seven files; the disk fills at each in turn."""
    society, syncs = Society(tmp_path, CLASSES), iter(range(99))

    def fsync(descriptor):
        if next(syncs) >= room:
            raise OSError(errno.ENOSPC, "No space left on device")

    def everything():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = everything()
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(LogifoldError, match="No space left"):
        society.add("net", network(), val=loader(120, 1))
    assert everything() == before


def test_a_moved_and_read_only_society_votes(society, tmp_path, monkeypatch):
    expected = LogifoldModule(society, build=BUILD)(INPUTS)
    shutil.rmtree(society.path / "rules")
    moved = society.path.rename(tmp_path / "elsewhere")
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in moved.rglob("*.json"))

    # Permissions do not stop root, so the refusal comes from where a read-only disk would raise it.
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(os, "open", refuse)
    opened = Society(moved, CLASSES)
    assert torch.equal(LogifoldModule(opened, build=BUILD)(INPUTS).probabilities, expected.probabilities)
    assert not (moved / "rules").exists()
    with pytest.raises(LogifoldError, match="Read-only"):
        opened.add("more", INPUTS[:, :3], kind="logits", val=LABELS)


names = st.one_of(
    st.sampled_from(
        ["../up", "/etc/x", "a/b", "CON", ".", "no", "010", "NaN", "a,b", "${x}", "靴", "A", "a"]
    ),
    st.text(st.characters(categories="LNPS") | st.just(" "), min_size=1, max_size=12),
)
tensors = st.builds(
    lambda shape, dtype, seed: (9 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).to(
        dtype
    ),
    st.sampled_from([(), (0,), (3,), (2, 0), (40, 40), (2, 3, 20, 5)]),
    st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.bool]),
    st.integers(0, 2),
)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    st.lists(names, min_size=3, max_size=3, unique=True),
    st.dictionaries(names, st.dictionaries(names, tensors, max_size=4), min_size=1, max_size=3),
)
def test_the_store_round_trip(classes, members):
    with tempfile.TemporaryDirectory() as folder:
        society = Society(Path(folder) / "deep" / "society", classes)
        targets = [[name] for name in reversed(classes)]
        for name, weights in members.items():
            turned = {key: tensor.t() if tensor.ndim == 2 else tensor for key, tensor in weights.items()}
            members[name] = turned
            member = Member(name, name, targets, bodies=[Body({"name": "custom", "run": name})])
            admit(society, member, Answers(INPUTS[:, :3], LABELS), [turned])
        assert all(society.path in path.parents for path in Path(folder).rglob("*") if path.is_file())
        opened = Society(society.path)
        assert (opened.classes, list(opened.members)) == (classes, list(members))
        for name, member in opened.members.items():
            assert member.targets == targets
            assert torch.equal(opened.evidence().logits[name], INPUTS[:, :3])
            torch.testing.assert_close(
                opened._store.tensors.get(member.weights), members[name], rtol=0, atol=0
            )


def test_four_processes_harvest_into_one_society(tmp_path, context):
    workers = [context.Process(target=harvest, args=(tmp_path, seed, 6)) for seed in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(300)
    assert [worker.exitcode for worker in workers] == [0] * 4
    society = Society(tmp_path)
    runs = ("run", "run.2", "run.3", "run.4")
    assert set(society.members) == {f"{run}/epoch-00{epoch}" for run in runs for epoch in range(6)}
    assert society.check() == []


@pytest.mark.parametrize("kills", [3, pytest.param(50, marks=pytest.mark.long)])
def test_kills_lose_no_saved_member(tmp_path, context, kills):
    chance, reported = random.Random(0), set()
    for seed in range(kills):
        heard, reports = context.Pipe(duplex=False)
        worker = context.Process(target=harvest, args=(tmp_path, seed, 10_000, reports))
        worker.start()
        assert heard.poll(300)
        time.sleep(chance.uniform(0, 0.1))
        assert worker.is_alive()
        worker.kill()
        worker.join()
        while heard.poll():
            reported.add(heard.recv())
        society = Society(tmp_path)
        assert reported <= set(society.members)
        assert society.check() == []
    assert len(reported) >= kills


def test_a_format_1_society_opens_whole(tmp_path):
    """Never regenerate this fixture: every later release must open it as it is."""
    society = Society(shutil.copytree(FIXTURE / "society", tmp_path / "society"))
    expected = json.loads((FIXTURE / "expected.json").read_text())
    assert society.check() == []
    assert society.classes == expected["classes"]
    assert {name: member.lineage.operation for name, member in society.members.items()} == expected["members"]
    assert (society.active, society.committees) == (expected["active"], expected["committees"])
    evidence = society.evidence(list(society.members))
    assert {name: evidence.accuracy(name) for name in evidence.atlas.charts} == expected["accuracy"]
    assert evidence.calibration.nonzero().flatten().tolist() == expected["calibration"]
    build = {"custom": lambda: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2))}
    module = LogifoldModule(society, "refined", committee=expected["runnable"], build=build)
    images = torch.tensor(expected["images"]) / 255
    reasons = module.reasons(images)
    assert reasons.said.tolist() == expected["said"]
    assert torch.allclose(reasons.certainty, torch.tensor(expected["certainty"]), atol=1e-4)
    assert module(images).names == expected["names"]
    assert LogifoldModule(society, committee="fast", build=build)(images).names == expected["cascade_names"]
