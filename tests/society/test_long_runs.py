"""A run says what it takes, stays within the disk, and replaces what it derived before."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader

from logifold import Folds, LogifoldError, Society
from logifold.society import room
from tests.helpers import CLASSES, blobs, chart, loader, only_epochs, trainer

VAL = loader(100, 1, batch_size=100)
VIEWS = {"fainter": lambda inputs: 0.9 * inputs}


@pytest.fixture
def society(tmp_path):
    return Society(tmp_path / "society", CLASSES)


@pytest.fixture
def disk(monkeypatch):
    disk = SimpleNamespace(free=10**12)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    return disk


def partly_frozen():
    """280 kB that are frozen, and 120 kB that train."""
    return nn.Sequential(nn.Linear(6, 10_000).requires_grad_(False), nn.Linear(10_000, 3))


def test_a_large_run_says_what_it_then_takes(society, monkeypatch):
    monkeypatch.setattr(room, "LARGE", 10**6)
    model = partly_frozen()
    with pytest.warns(
        UserWarning, match=r"about 1\.5 MB for 10 epochs: 121\.2 kB for each epoch, and 280\.0 kB"
    ):
        run = society.run("run", model, val=VAL, average=False, heads=False, epochs=10)
    for epoch in range(10):
        model[1].reset_parameters()
        run.offer(epoch)
    taken = sum(path.stat().st_size for path in society.path.glob("tensors/*"))
    assert taken == pytest.approx(1.492e6, rel=0.01)


def test_a_run_that_cannot_fit_is_refused_and_fits_with_keep(society, disk):
    disk.free = 2 * 10**6
    with pytest.raises(LogifoldError, match=r"cannot fit.*`keep`"):
        society.run("run", partly_frozen(), val=VAL, average=False, heads=False, epochs=10)
    run = society.run("run", partly_frozen(), val=VAL, average=False, heads=False, epochs=10, keep=3)
    assert run.offer(0).name == "run/epoch-000"


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({"max_epochs": 90}, 90),
        ({"max_epochs": 90, "check_val_every_n_epoch": 2}, 45),
        ({"max_epochs": -1, "max_steps": 60, "val_check_interval": 2, "accumulate_grad_batches": 2}, 60),
    ],
)
def test_a_fit_counts_its_validation_passes(society, disk, options, passes):
    disk.free = 20_000
    with pytest.raises(LogifoldError, match=f"for {passes} epochs"):
        trainer(only_epochs(society, "run"), **options).fit(chart(), loader(64, 0), VAL)


def test_a_fit_that_may_stop_early_is_only_warned(society, disk):
    disk.free = 20_000
    stopping = EarlyStopping("val/loss", stopping_threshold=99)
    with pytest.warns(UserWarning, match="up to"):
        trainer(only_epochs(society, "run"), stopping, max_epochs=90).fit(chart(), loader(64, 0), VAL)
    assert len(society) == 1


def test_a_run_outlasts_a_disk_that_fills(society, disk):
    with society.run("run", partly_frozen(), val=VAL, average=False) as run:
        run.offer(0)
        disk.free = 700_000
        with pytest.warns(UserWarning, match="nearly full"):
            assert run.offer(1) is None
        disk.free = 800_000
        run.offer(2)
    assert (list(society.members), society.check()) == (["run/epoch-000", "run/epoch-002"], [])


def stretch(society, epochs, state, val=VAL, **options):
    model = nn.Linear(6, 3)
    with society.run("run", model, val=val, state=state, average=True, views=VIEWS, **options) as run:
        for epoch in epochs:
            model.weight.data = 2 * torch.eye(3, 6) + 0.3 * torch.randn(3, 6)
            run.step()
            run.offer(epoch)
    return run.state_dict()


def derived(society):
    return {name: member for name, member in society.members.items() if member.role in ("mean", "view")}


def test_a_resumed_run_replaces_its_means_and_views_unless_a_committee_needs_them(society):
    state = stretch(society, range(3), None)
    first = derived(society)
    society.save_committee("shipped", ["run/mean-1"])
    society.set_active(["run/mean-2"], False)
    for epochs in (range(3, 5), range(5, 7)):
        state = stretch(society, epochs, state, keep=2)
    last = derived(society)
    assert list(last) == ["run/mean-1", "run/mean-1.2", "run/mean-2", "run/view-fainter"]
    assert [name for name in first if first[name] == last[name]] == ["run/mean-1"]
    assert society.active == list(society.members)


def test_resumed_folds_replace_theirs(society):
    folds = Folds(society, blobs(120, 0), k=2)
    states = {}
    for epochs in (range(2), range(2, 4)):
        first = derived(society)
        for fold in folds:
            val = DataLoader(fold.val, 60)
            states[fold.number] = stretch(society, epochs, states.get(fold.number), val, fold=fold)
    assert sorted(derived(society)) == sorted(first) == ["run/mean-1", "run/mean-2", "run/view-fainter"]
    assert derived(society)["run/mean-1"].weights != first["run/mean-1"].weights
