"""What `evolve` does in each situation, and the operation that cleans labels."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from logifold import Chart, LogifoldModule, Society
from logifold.evolution import Training, clean, evolve
from logifold.evolution.search import generations
from logifold.evolution.search.situation import Situation
from logifold.evolution.search.strategy import choose_move
from logifold.training.recipe import Recipe
from tests.evolution.helpers import CLASSES, QUIET, network, rows
from tests.helpers import only_epochs, trainer


def fitted(path, train, val, make=network, epochs=6, **chart):
    torch.manual_seed(0)
    society, name = Society(path, CLASSES), "-".join(chart.get("targets", ["base"]))
    module = Chart(make(), CLASSES, recipe=Recipe(lr=0.02), **chart)
    trainer(only_epochs(society, name, keep=1), max_epochs=epochs).fit(
        module, DataLoader(train, 64, shuffle=True), DataLoader(val, 256)
    )
    return society


def given(train, val, build, **options):
    loaders = DataLoader(train, 64, shuffle=True), DataLoader(val, 256)
    return Training(*loaders, build=build, trainer=QUIET, **{"recipe": {"lr": 0.02}, **options})


def spoilt(data, share):
    inputs, labels = data.tensors
    return TensorDataset(
        inputs, labels.where(torch.arange(len(labels)) >= share * len(labels), (labels + 1) % 4)
    )


@pytest.mark.parametrize(
    ("passes", "timed", "settings", "training_error", "move"),
    [
        (25, True, {"widths": [8]}, 1, ("train", "widen")),
        (8, True, {"widths": [8]}, 1, ("train", "fine_tune")),
        (25, False, {"widths": [8]}, 1, ("train", "fine_tune")),
        (25, True, {"name": "custom"}, 1, ("train", "fine_tune")),
        (25, True, {"widths": [8]}, 0, ("branch", "fine_tune")),
        (400, True, {"widths": [8]}, 0, ("branch", "widen")),
        (1, True, {"widths": [8]}, 1, ("specialize", "specialize")),
        (0.1, True, {"widths": [8]}, 1, None),
    ],
)
def test_the_move_suits_the_chart_and_the_budget(society, passes, timed, settings, training_error, move):
    leader = society.members["base/epoch-001"].with_body(network=settings)
    fixed = {"recipe_epochs": 2, "history": [], "answering": 0.2, "images": False}
    asked = {"passes": passes, "timed": timed, "training_error": training_error}
    chosen = choose_move(
        Situation(society.evidence().for_choosing(), [leader], torch.arange(8) % 4, **fixed, **asked)
    )
    assert (chosen and (chosen.kind, chosen.operation)) == move and (not chosen or chosen.passes <= passes)


def test_cleaning_leaves_out_the_wrong_labels_and_few_others(tmp_path):
    train, val = spoilt(rows(600, 0), 0.15), rows(600, 1)
    Society(tmp_path / "society", CLASSES, calibration=0.5)
    society = fitted(tmp_path / "society", train, val)
    seen = []

    class Watched(TensorDataset):
        def __getitem__(self, row):
            seen.append(row)
            return super().__getitem__(row)

    child = clean(society, given(Watched(*train.tensors), val, {"base": network}, epochs=1, keep="last"))
    trained = torch.tensor(seen[-child.lineage.settings["rows"] :])
    assert len(trained) == 600 - child.lineage.settings["doubted_rows"]
    assert (trained < 90).sum() < 0.2 * 90 and (trained >= 90).sum() > 0.85 * 510


def test_wrong_labels_are_cleaned_and_sound_ones_are_not(tmp_path):
    def first(share):
        train, val = spoilt(rows(600, 0), share), spoilt(rows(600, 1), share)
        society = fitted(tmp_path / str(share), train, val)
        return evolve(society, given(train, val, {"base": network}), epochs=4, say=len)[0]["move"]["kind"]

    assert first(0.3) == "clean" and first(0) != "clean"


def test_each_site_learns_the_classes_that_it_lacks(tmp_path):
    train, val, sites = rows(600, 0), rows(600, 1), [["cat", "dog"], ["fox", "owl"]]
    for targets in sites:
        society = fitted(tmp_path / "society", train, val, lambda: network(2), targets=targets)
    build = {"-".join(targets): lambda: network(2) for targets in sites}
    inputs, labels = rows(1000, 9).tensors

    def accuracy():
        return (LogifoldModule(society, build=build)(inputs).prediction == labels).float().mean()

    before = accuracy()
    records = evolve(society, given(Subset(train, range(200)), val, build), epochs=22, say=len)
    moves = [record["move"] for record in records[:2]]
    assert [move["kind"] for move in moves] == ["complete"] * 2 and moves[0]["parent"] != moves[1]["parent"]
    assert society.members[records[0]["child"]].targets == [[name] for name in CLASSES]
    assert accuracy() > before


def pictures(count, seed):
    """Images whose class is their brightness, so that every view is as good as the image."""
    labels = torch.arange(count) % 4
    noise = torch.randn(count, 1, 6, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(noise + labels.view(-1, 1, 1, 1), labels)


def one_eyed():
    """It sees one pixel, so each view shows it something new."""
    return nn.Sequential(
        nn.ZeroPad2d((-1, -4, -1, -4)), nn.Flatten(), nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 4)
    )


@pytest.mark.parametrize("stopped", [False, True])
def test_images_end_with_views_of_the_leader(tmp_path, monkeypatch, stopped):
    train, val = pictures(2000, 0), pictures(400, 1)
    society, training = (
        fitted(tmp_path / "society", train, val, one_eyed),
        given(train, val, {"base": one_eyed}),
    )
    if stopped:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(generations, "now", lambda: 1 / 0)
            evolve(society, training, epochs=1, say=len)
    record = evolve(society, training, epochs=1, say=len)[0]
    views = [name for name, member in society.members.items() if member.lineage.operation == "view"]
    assert record["move"]["kind"] == "view" and record["kept"] and record["child"] == views[0]
    assert len(views) == 5 and record["accuracy"][1] > record["accuracy"][0] + 0.1 and record["epochs"] <= 1
