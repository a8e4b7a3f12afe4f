import shutil
from pathlib import Path

import pytest
import torch

from logifold import Society
from logifold.cli.building import Run
from logifold.cli.commands.run import Settings
from logifold.cli.profiles import read_run
from logifold.errors import LogifoldError
from logifold.society.storage.tensors import contents
from tests.cli.helpers import CLASSES, write_stand_ins
from tests.helpers import python

ALONE = f"""
share: true
data: {{name: cifar10, batch_size: 32, flip: true}}
network: {{name: fast, widths: [8]}}
epochs: 2
trainer: {{enable_progress_bar: false}}
charts: {{photos: {{targets: {CLASSES["cifar10"]}}}}}
"""
UNION = f"""
base: alone.yaml
data: {{parts: [{{name: mnist}}, {{name: cifar10}}], flip: false}}
charts: {{photos: {{training: {{flip: true}}}}, digits: {{targets: {CLASSES["mnist"]}, epochs: 1}}}}
"""
INCLUDING = f"""
include: [alone.yaml]
data: {{parts: [{{name: mnist}}, {{name: cifar10}}]}}
trainer: {{enable_progress_bar: false}}
charts: {{digits: {{targets: {CLASSES["mnist"]}, epochs: 1, network: {{widths: [8]}}}}}}
grow: [{{operation: filter, name: filter, parent: alone, targets: [{CLASSES["mnist"]}], epochs: 1}}]
"""


def build(config, out, *overrides):
    return Run.checked(config, read_run(Settings, config, [f"out={out}", *overrides])).build()


def weights(society):
    return {name: contents(member.weights) for name, member in society.members.items()}


@pytest.fixture(scope="module")
def first(workplace):
    for name, text in (("alone", ALONE), ("union", UNION), ("including", INCLUDING)):
        Path(f"{name}.yaml").write_text(text)
    return build("alone.yaml", "first/alone")


@pytest.fixture
def beside(first, tmp_path):
    """A folder in which the chart has been trained."""
    shutil.copytree(first.path, tmp_path / "alone" / "society")
    return tmp_path


def test_a_copy_is_what_training_gives_in_a_union(first, beside, capsys):
    copied = build("union.yaml", beside / "union")
    assert "photos: copied from" in capsys.readouterr().out
    trained = build("union.yaml", beside / "trained", "share=false")
    assert "copied" not in capsys.readouterr().out
    assert weights(copied) == weights(trained)
    for name, member in first.members.items():
        assert copied.members[name].lineage == member.lineage
        torch.testing.assert_close(copied.evidence().logits[name], trained.evidence().logits[name])
    assert weights(Society(beside / "alone" / "society")) == weights(first)


@pytest.mark.parametrize(
    "change",
    ["seed=1", "data.seed=1", "data.shift=1", "data.size=6", "recipe.lr=0.5", "trainer.gradient_clip_val=1"],
)
def test_another_training_is_not_copied(beside, change, capsys):
    build("alone.yaml", beside / "other", change)
    assert "copied" not in capsys.readouterr().out


def test_other_images_under_the_same_ids_are_not_copied(beside, capsys):
    write_stand_ins(beside / "data", seed=1)
    build("alone.yaml", beside / "other", f"data.root={beside / 'data'}")
    assert "copied" not in capsys.readouterr().out


def test_a_copy_keeps_its_own_epochs_and_needs_all_that_it_may_keep(beside, capsys):
    last = build("alone.yaml", beside / "last", "charts.photos.keep={every: 2}")
    assert list(last.members) == ["photos/epoch-001"]
    assert "copied" in capsys.readouterr().out
    shutil.rmtree(beside / "alone")
    assert len(build("alone.yaml", beside / "all")) == 2
    assert "copied" not in capsys.readouterr().out


def test_a_damaged_neighbour_is_passed_over(first, beside):
    for pack in (beside / "alone" / "society" / "tensors").iterdir():
        pack.write_bytes(b"")
    assert weights(build("alone.yaml", beside / "other")) == weights(first)


def test_an_included_config_is_run_and_its_active_members_join(first, beside):
    Society(beside / "alone" / "society").set_active(["photos/epoch-000"], False)
    society = build("including.yaml", beside / "including")
    assert list(society.members) == ["alone/photos/epoch-001", "digits/epoch-000", "filter"]
    assert society.members["filter"].lineage.parents == ["alone/photos/epoch-001"]
    rows = society.evidence().labels >= 10
    torch.testing.assert_close(
        society.evidence().logits["alone/photos/epoch-001"][rows], first.evidence().logits["photos/epoch-001"]
    )


def test_a_society_that_trained_on_held_out_rows_is_not_included(first, tmp_path):
    with pytest.raises(LogifoldError, match="in its train split, which this run holds out"):
        build("including.yaml", tmp_path / "including", "data.parts.1.val=0.5")
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_ranks_agree_on_what_is_included_and_copied(first, workplace, tmp_path):
    two = ["trainer.devices=2", "trainer.accelerator=cpu"]
    python("-m", "logifold", "run", "including.yaml", f"out={tmp_path / 'including'}", *two, cwd=workplace)
    shared = [f"out={tmp_path / 'union'}", *two]
    assert "photos: copied" in python("-m", "logifold", "run", "union.yaml", *shared, cwd=workplace).stdout
    assert len(Society(tmp_path / "union" / "society")) == 3
