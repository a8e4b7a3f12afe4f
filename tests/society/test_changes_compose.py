"""One change does not stand in the way of the next, nor is it made twice."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

from logifold import Folds, LogifoldError, Society
from logifold.cli import main
from logifold.society.storage.store import Store
from tests.helpers import CLASSES, blobs, loader

pytestmark = pytest.mark.filterwarnings("error:Harvest", "ignore:.*chance")

DATA = blobs(120, 0)


def cross_validate(society, dataset, name, width=3, **options):
    """Returns the folds and their models."""
    folds = list(Folds(society, dataset, k=2))
    models = [nn.Linear(6, width) for _ in folds]
    for fold, model in zip(folds, models, strict=True):
        with society.run(name, model, val=DataLoader(fold.val, 200), fold=fold, **options) as run:
            run.offer(0)
    return folds, models


@pytest.fixture
def folded(tmp_path):
    society = Society(tmp_path, CLASSES)
    cross_validate(society, DATA, "first", views={"fainter": lambda inputs: 0.9 * inputs})
    return society


@pytest.mark.parametrize("is_filtered", [False, True])
def test_folds_go_on_after_a_class_is_retired(folded, is_filtered):
    inputs, labels = DATA[DATA.tensors[1] != 2]
    fold_of = folded.validation.folds[DATA.tensors[1] != 2]
    folded.change_classes({"fox": None})
    folds, models = cross_validate(
        folded, TensorDataset(inputs, labels) if is_filtered else DATA, "second", 2
    )
    assert folds[0].train[:][0].equal(inputs[fold_of == 1])
    expected = torch.where(fold_of[:, None] == 0, models[0](inputs), models[1](inputs))
    torch.testing.assert_close(folded.evidence().logits["second/epoch-000"], expected)
    with pytest.raises(LogifoldError, match="other rows or folds"):
        Folds(folded, DATA, k=2, seed=1)
    with pytest.raises(LogifoldError, match="labels differ"):
        Folds(folded, TensorDataset(inputs, 1 - labels), k=2)


def test_folds_go_on_after_rows_are_joined(folded):
    fresh = blobs(40, 3)
    folded.revalidate(DataLoader(fresh, 40), {"first": nn.Linear(6, 3)}, join=True)
    with pytest.raises(LogifoldError, match="`revalidate` or `extend` has added 40"):
        Folds(folded, DATA, k=2)
    folds, models = cross_validate(folded, ConcatDataset([DATA, fresh]), "second")
    assert max(folds[0].train.indices + folds[1].train.indices) == 119
    expected = (models[0](fresh.tensors[0]) + models[1](fresh.tensors[0])) / 2
    torch.testing.assert_close(folded.evidence().logits["second/epoch-000"][120:], expected)


def test_a_run_that_was_given_up_leaves_and_blocks_no_change(folded):
    fold = Folds(folded, DATA, k=2)[0]
    with folded.run("given-up", nn.Linear(6, 3), val=DataLoader(fold.val, 60), fold=fold) as run:
        run.offer(0)
    with pytest.raises(LogifoldError, match="or remove it"):
        folded.change_classes({"cat": "kitten"})
    folded.remove(["given-up"])
    folded.change_classes({"cat": "kitten"})
    assert not list(folded.path.glob("folds/*/members/given-up*"))


def test_show_tells_what_each_member_is(folded, capsys):
    assert main(["show", str(folded.path)]) == 0
    shown = capsys.readouterr().out
    assert "epoch, 2 folds" in shown
    assert "view, 2 folds" in shown
    assert "168 B" in shown
    assert "was added" not in shown


@pytest.fixture
def society(tmp_path):
    society = Society(tmp_path, CLASSES)
    for name in ("one", "two", "three"):
        society.add(name, nn.Linear(6, 3), val=loader(90, 1, batch_size=90))
    society.revalidate(loader(90, 2, batch_size=90), BUILD)
    society.set_active(["three"], False)
    return society


BUILD = {name: lambda: nn.Linear(6, 3) for name in ("one", "two", "three")}
CALLS = {
    "change_classes": lambda society: society.change_classes({"cat": "dog", "dog": "cat"}),
    "restore_validation": lambda society: society.restore_validation(),
    "remove": lambda society: society.remove(["two"]),
    "revalidate": lambda society: society.revalidate(loader(90, 3, batch_size=90), BUILD, join=True),
    "correct_labels": lambda society: society.correct_labels(dict.fromkeys(range(9), "cat")),
    "extend": lambda society: society.extend(
        ["owl"], DataLoader([(row, "owl") for row, _ in DATA], 120), BUILD
    ),
    "prune": lambda society: society.prune(),
}


def events(society):
    return len(society.read_note("story")["events"])


@pytest.mark.parametrize("call", CALLS)
def test_two_callers_that_wait_together_make_one_change(society, monkeypatch, call):
    before = events(society)
    meeting = threading.Barrier(2, timeout=60)
    met = threading.local()
    turn = Store.turn

    def turn_after_meeting(store, *arguments, **keywords):
        if not vars(met):
            met.place = meeting.wait()
        return turn(store, *arguments, **keywords)

    monkeypatch.setattr(Store, "turn", turn_after_meeting)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(CALLS[call], [Society(society.path), Society(society.path)]))
    assert events(society) == before + 1


def test_a_rank_that_comes_late_repeats_nothing_and_a_second_call_counts(society, monkeypatch):
    before = events(society)
    for rank in ("0", "1"):
        monkeypatch.setenv("LOCAL_RANK", rank)
        for call in ("restore_validation", "restore_validation", "change_classes", "remove"):
            CALLS[call](society)
    assert (events(society), society.classes) == (before + 4, ["dog", "cat", "fox"])
    CALLS["change_classes"](society)
    assert society.classes == CLASSES


def test_errors_about_new_rows_name_revalidate(society):
    fresh = loader(60, 4)
    for call in (
        lambda: society.add("four", nn.Linear(6, 3), val=fresh),
        lambda: society.run("four", nn.Linear(6, 3), val=fresh),
        lambda: society.extend(CLASSES, fresh, BUILD),
        lambda: society.check(fresh, BUILD),
    ):
        with pytest.raises(LogifoldError, match="`revalidate`"):
            call()


def test_changing_classes_compares_each_name_a_few_times(tmp_path):
    comparisons = []

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return str.__eq__(self, other)

    classes = [f"class-{number}" for number in range(500)]
    society = Society(tmp_path, classes)
    society.add("net", torch.randn(20, 500), kind="logits", val=torch.arange(20))
    society.change_classes({Name(name): "rest" for name in classes[2:]})
    assert society.members["net"].head.merge["columns"] == [[0], [1], list(range(2, 500))]
    assert len(comparisons) < 10 * len(classes)
