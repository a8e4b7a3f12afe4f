"""A plain PyTorch loop harvests through public names alone."""

import pytest
import torch
from torch.nn import functional
from torch.utils.data import DataLoader

from logifold import Folds, LogifoldError, LogifoldModule, Society
from logifold.evolution import Training, average
from tests.helpers import CLASSES, blobs, loader, network, python

pytestmark = pytest.mark.filterwarnings("error:Harvest")

INPUTS = blobs(121, 1).tensors[0]
VIEWS = {"fainter": lambda inputs: 0.9 * inputs}


@pytest.fixture
def society(tmp_path):
    return Society(tmp_path / "society", CLASSES)


def loop(society, model, train, val, epochs=range(5), **options):
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    with society.run(
        "mine", model, val=val, train=train, **{"average": False, "heads": False} | options
    ) as run:
        for epoch in epochs:
            for inputs, labels in train:
                optimizer.zero_grad()
                functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
                run.step()
            run.offer(epoch)
    return run


def test_a_loop_keeps_its_best_epochs_means_and_views_under_one_name(society):
    model = network()
    loop(society, model, loader(128, 0), loader(121, 1), keep=3, average=True, views=VIEWS)
    assert model.training
    assert [member.role for member in society.members.values()] == ["epoch"] * 3 + ["mean"] * 2 + ["view"]
    build = {"mine": network, **VIEWS}
    assert society.check(loader(121, 1), build) == []
    voter = LogifoldModule(Society(society.path), committee="mine", build=build)
    assert list(voter.reasons(INPUTS).atlas.charts) == list(society.members)


def test_the_last_member_is_the_model_and_average_takes_the_run_by_default(society):
    model = network()
    loop(society, model, loader(128, 0), loader(121, 1))
    torch.testing.assert_close(society.evidence().logits["mine/epoch-004"], model.eval()(INPUTS))
    means = average(society, Training(loader(128, 0), loader(121, 1), build={"mine": network}))
    assert [member.name for member in means] == ["mine/mean-1", "mine/mean-2"]


def test_folds_join_as_one_run(society):
    for fold in Folds(society, blobs(150, 0), k=3):
        loaders = DataLoader(fold.train, 20), DataLoader(fold.val, 20)
        loop(society, network(), *loaders, fold=fold, keep=2, average=True, views=VIEWS)
    assert [member.n_folds for member in society.members.values()] == [3] * 5
    assert society.check(DataLoader(blobs(150, 0), 50), {"mine": network, **VIEWS}) == []


def test_a_run_goes_on_from_its_state(society):
    model = network()
    state = loop(society, model, loader(64, 0), loader(121, 1), range(2)).state_dict()
    loop(society, model, loader(64, 0), loader(121, 1), range(2, 3), state=state)
    assert list(society.members) == [f"mine/epoch-00{epoch}" for epoch in range(3)]


def test_a_loop_that_raises_adds_no_means_and_a_leak_is_noticed(society):
    with pytest.raises(KeyError), pytest.warns(UserWarning, match="is trained on about 100%"):  # noqa: SIM117
        with society.run("mine", network(), val=loader(121, 1), train=loader(121, 1), average=True) as run:
            run.offer(0)
            raise KeyError
    assert society.evidence().trained == {"mine/epoch-000"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val": loader(121, 1, shuffle=True)}, "reshuffles"),
        ({"targets": ["cat", "dog"]}, "2 targets"),
    ],
)
def test_what_cannot_work_is_refused_before_the_loop(society, options, message):
    with pytest.raises(LogifoldError, match=message):
        society.run("mine", network(), **{"val": loader(121, 1), **options})


@pytest.mark.integration
def test_it_needs_no_lightning(tmp_path):
    script = (
        "import sys, torch, logifold\n"
        "val = torch.utils.data.DataLoader([(torch.eye(2)[n % 2], n % 2) for n in range(20)], 5)\n"
        "with logifold.Society('society', [0, 1]).run('mine', torch.nn.Linear(2, 2), val=val) as run:\n"
        "    assert run.offer(0).name == 'mine/epoch-000'\n"
        "assert 'lightning' not in sys.modules\n"
    )
    python("-c", script, cwd=tmp_path)
