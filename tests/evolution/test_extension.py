from pathlib import Path

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

from logifold import LogifoldError, LogifoldModule, Society
from logifold.evolution import Training, add_filter, evolve
from tests.evolution.helpers import CLASSES, QUIET, network, rerun, rows, stored

BUILD = {"base": network}


def strangers(count, seed):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed)) - 2
    return TensorDataset(inputs, torch.full((count,), 4))


def with_strangers(**options):
    train = DataLoader(ConcatDataset([rows(512, 0), strangers(128, 0)]), 64, shuffle=True)
    val = DataLoader(ConcatDataset([rows(601, 1), strangers(99, 1)]), 256)
    return Training(train, val, build=BUILD, trainer=QUIET, **options)


@pytest.mark.parametrize("whole", [False, True])
def test_extending_reruns_members_and_keeps_the_old_rows(society, whole):
    before, members = society.evidence(), society.members
    old = dict(before.logits)
    val = with_strangers().val if whole else DataLoader(strangers(99, 1), 32)
    for _ in range(2):
        society.extend([*CLASSES, "other"] if whole else ["other"], val, BUILD)
    after = Society(society.path, CLASSES).evidence()
    assert society.classes == [*CLASSES, "other"] and not society.check()
    assert after.labels.equal(torch.cat([before.labels, torch.full((99,), 4)]))
    assert after.calibration[:601].equal(before.calibration) and after.calibration[601:].sum() == 57
    for name, member in society.members.items():
        assert member.weights == members[name].weights and stored(society, member)[:601].equal(old[name])
        torch.testing.assert_close(
            after.logits[name][601:], rerun(society, member, inputs=strangers(99, 1)[:][0])
        )


@pytest.mark.parametrize("grow", ["filter", "evolve"])
def test_a_society_learns_a_new_class(society, grow):
    inputs, labels = rows(1000, 9).tensors
    before = (LogifoldModule(society, build=BUILD)(inputs).prediction == labels).float().mean()
    society.extend(["other"], DataLoader(strangers(99, 1), 32), BUILD)
    if grow == "filter":
        add_filter(society, with_strangers(), ["other"])
    else:
        evolve(society, with_strangers(recipe={"lr": 0.02}), epochs=4, say=lambda text: None)
    module = LogifoldModule(society, build=BUILD)
    assert (module(strangers(200, 9)[:][0]).prediction == 4).float().mean() > 0.85
    assert (module(inputs).prediction == labels).float().mean() > before - 0.02


def test_members_that_cannot_be_rerun_are_all_named_before_anything_changes(society):
    evidence = society.evidence()
    society.add("table", evidence.logits["base/epoch-000"], kind="logits", val=evidence.labels)
    files = {path: path.read_bytes() for path in society.path.rglob("*.*")}
    with pytest.raises(
        LogifoldError, match=r"'base/epoch-000', 'base/epoch-001'.*build.*'table'.*no weights"
    ):
        society.extend(["other"], DataLoader(strangers(99, 1), 32))
    with pytest.raises(LogifoldError, match="no row of the new class 'emu'"):
        society.extend(["other", "emu"], DataLoader(strangers(99, 1), 32), BUILD)
    assert files == {path: path.read_bytes() for path in society.path.rglob("*.*")}


def test_an_extension_that_is_cut_short_leaves_the_old_society(society, monkeypatch):
    old, rename, val = dict(society.evidence().logits), Path.replace, DataLoader(strangers(99, 1), 32)

    def fail_at_the_header(path, target):
        if target.name == "society.json":
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", fail_at_the_header)
        society.extend(["other"], val, BUILD)
    assert society.classes == CLASSES and not society.check()
    assert all(society.evidence().logits[name].equal(logits) for name, logits in old.items())
    society.extend(["other"], val, BUILD)
    assert len(society.evidence().labels) == 700 and not society.check()
