import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from logifold import LogifoldError, LogifoldModule, Society
from logifold.cli import main
from logifold.deploy import compress
from tests.helpers import ROOT

PETS = ["cat", "dog", "fox", "owl"]


def rows(count, seed, noise=1.0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 4
    return 3 * torch.eye(4)[labels] + noise * torch.randn(count, 4, generator=generator), labels


def loader(*arguments):
    return DataLoader(TensorDataset(*rows(*arguments)), 500)


def reader(*columns):
    net = nn.Linear(4, len(columns), bias=False)
    net.weight.data = 3 * torch.eye(4)[list(columns)]
    return net


BUILD = {"all": reader(0, 1, 2, 3), "three": reader(2, 1, 0)}


@pytest.fixture
def society(tmp_path):
    society = Society(tmp_path / "society", PETS)
    society.add("all", BUILD["all"], val=loader(2000, 0))
    society.add("three", BUILD["three"], ["fox", "dog", "cat"], val=loader(2000, 0))
    return society


def state(society):
    evidence = society.evidence()
    return (
        society.classes,
        evidence.labels.tolist(),
        {name: own.tolist() for name, own in evidence.logits.items()},
    )


def test_after_a_shift_the_promise_is_true_again_and_the_old_rows_come_back(society):
    (inputs, labels), before, module = (
        rows(20_000, 2, 1.4),
        state(society),
        LogifoldModule(society, accuracy=0.95, build=BUILD),
    )

    def accepted_accuracy():
        return ((vote := module(inputs)).prediction == labels)[vote.accepted].float().mean()

    assert accepted_accuracy() < 0.9 and society.monitor(accuracy=0.95).update(module(inputs)).alarm
    for _ in range(2):
        society.revalidate(loader(2000, 1, 1.4), BUILD)
    assert accepted_accuracy() >= 0.95 and not society.monitor(accuracy=0.95).update(module(inputs)).alarm
    assert society.check(loader(2000, 1, 1.4), BUILD) == []
    society.add("late", reader(0, 1, 2, 3), val=loader(2000, 1, 1.4))
    with pytest.raises(LogifoldError, match="'late' joined after"):
        society.restore_validation()
    society.remove(["late"])
    society.restore_validation()
    assert state(society) == before and society.check() == []


def test_fresh_rows_can_join_once_and_keep_the_old_marks(society):
    marks = society.validation.calibration
    for _ in range(2):
        society.revalidate(loader(400, 1), BUILD, join=True)
    assert len(society.validation.labels) == 2400 and society.validation.calibration[:2000].equal(marks)
    torch.testing.assert_close(society.evidence().logits["all"][2000:], 3 * rows(400, 1)[0])


def test_members_without_weights_take_outputs_or_are_named(society, tmp_path, capsys):
    society.add("saved", rows(2000, 0)[0], kind="logits", val=rows(2000, 0)[1])
    before, (inputs, labels) = state(society), rows(400, 1)
    with pytest.raises(LogifoldError, match="'saved' cannot be run"):
        society.revalidate(loader(400, 1), BUILD)
    with pytest.raises(LogifoldError, match="399 rows of outputs"):
        society.revalidate(loader(400, 1), BUILD, outputs={"saved": inputs[1:]})
    assert state(society) == before
    society.remove(["all", "three"])
    np.save(tmp_path / "x.npy", inputs), np.save(tmp_path / "y.npy", labels)
    assert (
        main(
            [
                "revalidate",
                str(society.path),
                f"labels={tmp_path}/y.npy",
                f"outputs.saved={tmp_path}/x.npy",
                "accuracy=0.8",
            ]
        )
        == 0
    )
    assert "has 400 rows" in capsys.readouterr().out and society.evidence().logits["saved"].equal(inputs)
    assert (
        main(["revalidate", str(society.path), "undo=true"]) == 0 and len(society.validation.labels) == 2000
    )


def test_rows_with_the_same_labels_and_no_calibration_are_still_other_rows(tmp_path):
    society = Society(tmp_path, PETS, calibration=0)
    society.add("all", BUILD["all"], val=loader(200, 0))
    before = state(society)
    society.revalidate(loader(200, 1), BUILD)
    assert state(society) != before
    society.restore_validation()
    assert state(society) == before


def test_rename_merge_and_retire(society):
    compress(society, costs={"all": 1, "three": 1}, loss=0.1)
    inputs, labels = rows(1000, 2)
    before = LogifoldModule(society, committee="fast", build=BUILD)(inputs)
    society.change_classes({"cat": "dog", "dog": "cat"})
    after = LogifoldModule(society, committee="fast", build=BUILD)(inputs)
    assert after.prediction.equal(before.prediction) and after.classes == ("dog", "cat", "fox", "owl")
    society.change_classes({"cat": "canine", "fox": "canine", "owl": None})
    society = Society(society.path)
    assert (
        society.classes == ["dog", "canine"]
        and len(society.validation.labels) == 1500
        and society.check() == []
    )
    assert society.members["three"].targets == [["canine"], ["dog"]]
    known = labels < 3
    vote = LogifoldModule(society, build=BUILD)(inputs[known])
    assert (vote.prediction == labels[known].clamp(max=1)).float().mean() > 0.95
    assert society.vote({name: net(inputs[known]) for name, net in BUILD.items()}).names == vote.names
    with pytest.raises(LogifoldError, match="Compress it again"):
        society.fit(committee="fast")


def test_after_a_split_one_specialist_tells_the_halves_apart(society):
    def finer(inputs, labels):
        return [
            "snowy" if label == 3 and row[0] > 0 else "barn" if label == 3 else PETS[label]
            for row, label in zip(inputs, labels, strict=True)
        ]

    with pytest.raises(LogifoldError, match="give `labels`"):
        society.change_classes({"owl": ["barn", "snowy"]})
    with pytest.raises(LogifoldError, match="does not become"):
        society.change_classes({"owl": ["barn", "snowy"]}, finer(*rows(2000, 0))[::-1])
    society.change_classes({"owl": ["barn", "snowy"]}, finer(*rows(2000, 0)))
    assert society.members["all"].targets[-1] == ["barn", "snowy"]
    society.add("owls", 9 * rows(2000, 0)[0][:, 0], ["barn", "snowy"], "logits", finer(*rows(2000, 0)))
    inputs, labels = rows(1000, 2)
    vote = society.vote({name: net(inputs) for name, net in BUILD.items()} | {"owls": 9 * inputs[:, 0]})
    assert np.mean(np.array(vote.names) == finer(inputs, labels)) > 0.92


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"wolf": "dog"}, "no class 'wolf'"),
        ({"cat": 1}, "all strings"),
        ({"cat": None, "dog": "fox"}, "'three' would tell no two"),
    ],
)
def test_a_wrong_change_changes_nothing(society, changes, message):
    before = state(society)
    with pytest.raises(LogifoldError, match=message):
        society.change_classes(changes)
    assert state(society) == before


CHANGES = {
    "revalidate": lambda society: society.revalidate(loader(400, 1), BUILD, join=True),
    "classes": lambda society: society.change_classes({"cat": "pet", "dog": "pet", "owl": None}),
}


def die_at(path, change, step):
    """Be killed just before the so-manieth write reaches the disk, or file takes its name."""
    steps = iter(range(step, -1, -1))

    def mortal(act):
        return lambda *arguments: act(*arguments) if next(steps) else os.kill(os.getpid(), signal.SIGKILL)

    os.fsync, Path.replace = mortal(os.fsync), mortal(Path.replace)
    CHANGES[change](Society(path))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("change", CHANGES)
def test_a_kill_at_any_step_loses_nothing(society, tmp_path, change):
    society.add("again", reader(3, 2, 0), ["owl", "fox", "cat"], val=loader(2000, 0))
    BUILD["again"] = reader(3, 2, 0)
    CHANGES[change](whole := Society(shutil.copytree(society.path, tmp_path / "whole")))
    states, seen = [state(society), state(whole)], []
    for step in range(20):
        path = shutil.copytree(society.path, tmp_path / str(step))
        (
            child := multiprocessing.get_context("fork").Process(target=die_at, args=(path, change, step))
        ).start()
        child.join(60)
        assert child.exitcode == -signal.SIGKILL and Society(path).check() == []
        seen.append(states.index(state(Society(path))))
        if not seen[-1]:
            CHANGES[change](Society(path))
            assert state(Society(path)) == states[1]
    del BUILD["again"]
    assert seen == sorted(seen) and set(seen) == {0, 1}


def test_a_society_of_format_1_can_change(tmp_path):
    society = Society(
        shutil.copytree(next((ROOT / "tests/fixtures/format-1").rglob("society.json")).parent, tmp_path / "s")
    )
    before = state(society)
    society.change_classes({society.classes[0]: "other"})
    assert state(society)[1:] == before[1:] and society.check() == []
