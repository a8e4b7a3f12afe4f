"""What is known of validation rows and of labels is never forgotten."""

import errno
import itertools
import os
import shutil

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from logifold import Folds, Harvest, LogifoldError, LogifoldModule, Society
from logifold.evolution import Training, add_views, battle, fine_tune
from tests.helpers import CLASSES, blobs, chart, loader, network, only_epochs, trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*(trained on|learnt from|cannot be promised)")

BUILD = {"run": network}
INPUTS, LABELS = blobs(300, 0).tensors
PETS = ["ant", "bee", "cat", "dog"]


def batches(inputs, labels):
    return DataLoader(TensorDataset(inputs, labels), 64)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    for fold in Folds(folded := Society(folder / "folded", CLASSES), TensorDataset(INPUTS, LABELS), k=3):
        loaders = DataLoader(fold.train, 32), DataLoader(fold.val, 32)
        trainer(only_epochs(folded, "run", fold=fold), max_epochs=2).fit(chart(), *loaders)
    leaky = only_epochs(folder / "leaky", "run", classes=CLASSES)
    trainer(leaky, max_epochs=2).fit(chart(), batches(INPUTS, LABELS), batches(INPUTS, LABELS))
    return folder


@pytest.fixture
def folded(stored, tmp_path):
    return Society(shutil.copytree(stored / "folded", tmp_path / "folded"))


@pytest.fixture
def leaky(stored, tmp_path):
    return Society(shutil.copytree(stored / "leaky", tmp_path / "leaky"))


def own_rows(how):
    """Some of the society's rows by their positions, with one label corrected, and so many fresh ones."""
    shuffled = torch.randperm(300, generator=torch.Generator().manual_seed(5))
    rows, n_fresh = {"same": (torch.arange(300), 0), "some": (shuffled[:200], 0), "more": (shuffled, 99)}[how]
    fresh, labels = blobs(n_fresh, 7).tensors, LABELS[rows]
    labels[0] = (labels[0] + 1) % 3
    return rows, batches(torch.cat([INPUTS[rows], fresh[0]]), torch.cat([labels, fresh[1]]))


@pytest.mark.parametrize("how", ["same", "some", "more"])
def test_own_rows_keep_their_answers_out_of_fold_and_their_marks(folded, how):
    before, marks = dict(folded.evidence().logits), folded.validation.calibration
    rows, val = own_rows(how)
    folded.revalidate(val, BUILD)
    for name, logits in folded.evidence().logits.items():
        torch.testing.assert_close(logits[: len(rows)], before[name][rows], atol=1e-4, rtol=0)
    assert folded.validation.calibration[: len(rows)].equal(marks[rows])
    assert (folded.validation.folds[len(rows) :] == -1).all()
    assert folded.check(val, BUILD) == []


@pytest.mark.parametrize("how", ["same", "some", "more"])
def test_own_rows_keep_their_flags_even_after_other_rows(leaky, how):
    leaky.revalidate(loader(300, 9), BUILD)
    assert not leaky.evidence().trained
    next((leaky.path / "notes").glob("training-*")).unlink()
    with pytest.warns(UserWarning, match="is missing"):
        leaky.revalidate(own_rows(how)[1], BUILD)
    assert leaky.evidence().trained == set(leaky.members)


def test_fresh_rows_are_answered_by_the_mean_of_the_folds(folded):
    folded.revalidate(loader(300, 9), BUILD)
    assert folded.validation.folds is None


def test_a_runs_training_rows_are_known_again(tmp_path):
    society = Society(tmp_path, CLASSES)
    trainer(only_epochs(society, "run"), max_epochs=1).fit(chart(), batches(INPUTS, LABELS), loader(200, 1))
    society.revalidate(batches(INPUTS[:200], LABELS[:200]), BUILD)
    assert not society.fit(accuracy=0.5).promise.certified


def test_own_rows_cannot_join_themselves(folded):
    with pytest.raises(LogifoldError, match="has 200 of these rows already"):
        folded.revalidate(own_rows("some")[1], BUILD, join=True)


def test_own_rows_take_groups(tmp_path):
    society, groups = Society(tmp_path, CLASSES), torch.arange(300) // 5
    society.add("net", INPUTS[:, :3], kind="logits", val=LABELS)
    before = society.validation.calibration
    society.revalidate(LABELS, outputs={"net": INPUTS[:, :3]}, groups=groups)
    evidence = society.evidence()
    assert evidence.groups.equal(groups)
    assert set(evidence.calibration.view(-1, 5).sum(1).tolist()) == {0, 5}
    assert before[evidence.calibration & evidence.independent()].all()


def test_groups_that_the_folds_divide_void_the_promise(folded):
    folded.revalidate(batches(INPUTS, LABELS), BUILD, groups=torch.arange(300) // 5)
    assert not folded.fit(accuracy=0.5).promise.certified


def test_correcting_labels_changes_nothing_else_and_can_be_undone(folded):
    before, validation = dict(folded.evidence().logits), folded.validation
    for _ in range(2):
        folded.correct_labels({0: CLASSES[LABELS[0] - 1], torch.tensor(7): (LABELS[7] + 1) % 3})
    assert (folded.validation.labels != LABELS).nonzero().flatten().tolist() == [0, 7]
    torch.testing.assert_close(dict(folded.evidence().logits), before, atol=0, rtol=0)
    assert folded.validation.folds.equal(validation.folds)
    assert folded.validation.calibration.equal(validation.calibration)
    folded.restore_validation()
    assert folded.validation.labels.equal(LABELS)


def test_correcting_labels_keeps_the_flags(leaky):
    leaky.correct_labels({0: CLASSES[LABELS[0] - 1]})
    assert leaky.evidence().trained == set(leaky.members)


@pytest.mark.parametrize("corrections", [{300: "cat"}, {-1: "cat"}, {"a.png": "cat"}, {0: "owl"}, [0]])
def test_a_wrong_correction_changes_nothing(leaky, corrections):
    with pytest.raises(LogifoldError):
        leaky.correct_labels(corrections)
    assert leaky.validation.labels.equal(LABELS)


def test_a_trained_member_neither_votes_nor_wins_a_battle_beside_a_sound_one(tmp_path):
    society, val, new = Society(tmp_path, CLASSES), (INPUTS.numpy(), LABELS.numpy()), blobs(99, 2)[:][0]
    sound = LogisticRegression().fit(*blobs(300, 1).tensors)
    society.add("sound", sound, val=val)
    society.add("leaky", KNeighborsClassifier(1).fit(*val), val=val)
    assert list(society.fit(accuracy=0.7).atlas.charts) == ["sound"]
    assert society.vote({"sound": sound.predict_proba(new)}, accuracy=0.7).accepted.any()
    assert battle(society) == []


def test_views_and_children_inherit_the_flag_and_are_passed_over(leaky):
    training = Training(loader(64, 5), batches(INPUTS, LABELS), epochs=0, build=BUILD | {"sound": network})
    add_views(leaky, training, {"halved": lambda inputs: inputs / 2}, "run")
    fine_tune(leaky, training)
    assert leaky.evidence().trained == set(leaky.members)
    trainer(only_epochs(leaky, "sound"), max_epochs=1).fit(chart(), loader(32, 5), batches(INPUTS, LABELS))
    assert leaky.best_network().run == "sound"
    assert fine_tune(leaky, training, name="next").lineage.parents == ["sound/epoch-000"]


def pets(*labels, count=60):
    labels = torch.tensor(labels).repeat(count)
    return batches(5 * torch.eye(4)[labels] + torch.randn(len(labels), 4), labels)


@pytest.fixture
def society(tmp_path):
    society = Society(tmp_path / "society", PETS)
    society.add("net", nn.Identity(), val=pets(0, 1, 2, 3))
    return society


def named_labels(society):
    return {society.classes[label] for label in society.validation.labels.tolist()}


def test_every_earlier_set_comes_back_in_turn_whatever_happens_to_the_classes(society):
    for count in (30, 20):
        society.revalidate(pets(0, 1, 2, 3, count=count), {"net": nn.Identity()})
    society.change_classes({"cat": "kitten", "ant": None})
    sizes = []
    for _ in range(4):
        sizes.append(len(society.evidence().logits["net"]))
        assert society.evidence().accuracy("net") > 0.95
        society.restore_validation()
    assert sizes == [60, 90, 180, 60]


CHANGES = [
    ([{"ant": None}], (0, 1, 2, 3), {"bee", "cat", "dog"}),
    ([{"ant": None}], (1, 2), {"bee", "cat"}),
    ([{"ant": "bug", "bee": "bug"}], (1, 2), {"bug", "cat"}),
    ([{"ant": "bee"}, {"cat": None}, {"dog": "hound"}], (0, 3), {"bee", "hound"}),
]


@pytest.mark.parametrize(("changes", "labels", "names"), CHANGES)
def test_an_unchanged_loaders_labels_keep_their_meaning(society, changes, labels, names):
    for change in changes:
        society.change_classes(change)
    society.revalidate(pets(*labels), {"net": nn.Identity()})
    assert named_labels(society) == names
    assert society.evidence().accuracy("net") > 0.95


def test_they_keep_it_in_a_test_and_a_retired_one_is_refused(society):
    society.change_classes({"ant": None, "cat": "pet", "dog": "pet"})
    module = LogifoldModule(society, build={"net": nn.Identity()})
    assert trainer().test(module, pets(1, 2, 3), verbose=False)[0]["test/accuracy"] > 0.95
    with pytest.raises(LogifoldError, match="The label 0 stands for a class that was retired"):
        trainer().test(module, pets(0, 1), verbose=False)


def test_integer_classes_keep_it_too(tmp_path):
    society = Society(tmp_path, [0, 1, 2, 3])
    society.add("net", nn.Identity(), val=pets(0, 1, 2, 3))
    society.change_classes({0: 1})
    society.revalidate(pets(0, 2), {"net": nn.Identity()})
    assert named_labels(society) == {1, 2}


def test_labels_that_could_count_either_way_are_settled_by_the_stored_ones_or_refused(society):
    society.change_classes({"ant": "bee"})
    labels = society.validation.labels
    society.add("new", 3 * torch.eye(3)[labels], kind="logits", val=labels)
    society.remove(["new"])
    with pytest.raises(LogifoldError, match="as they were before they changed or as they are now"):
        society.revalidate(pets(0, 1, 2), {"net": nn.Identity()})


WRITES = {
    "revalidate": lambda society: society.revalidate(loader(90, 3), BUILD),
    "correct": lambda society: society.correct_labels({0: CLASSES[LABELS[0] - 1]}),
    "classes": lambda society: society.change_classes({"cat": "kitten"}),
    "extend": lambda society: society.extend(["owl"], DataLoader([(INPUTS[0], 3)]), BUILD),
    "add": lambda society: society.add("new", network(), val=batches(INPUTS, LABELS)),
    "remove": lambda society: society.remove(["run/epoch-000"]),
    "committee": lambda society: society.save_committee("mine", ["run"]),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("write", WRITES)
def test_on_a_full_disk_a_change_succeeds_or_changes_nothing(leaky, tmp_path, monkeypatch, write):
    def state(society):
        return society.classes, list(society.members), society.committees, society.validation.labels.tolist()

    for room in range(12):
        society, writes = Society(shutil.copytree(leaky.path, tmp_path / str(room))), itertools.count()

        def fsync(_, room=room, writes=writes):
            if next(writes) >= room:
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            try:
                WRITES[write](society)
                assert state(society) != state(leaky)
            except LogifoldError as error:
                assert "It is as it was" in str(error)
                assert state(society) == state(leaky)


def test_the_users_files_in_a_societys_folder_are_neither_taken_nor_deleted(leaky):
    names = ["records.json", "notes/mine.json", "members/mine.json", "tensors/mine.safetensors"]
    mine = [leaky.path / name for name in names]
    for path in mine:
        path.write_text("{}")
    leaky.change_classes({"cat": "kitten"})
    leaky.remove(["run/epoch-000"])
    with leaky.files() as files:
        assert set(files).isdisjoint(mine)
    assert all(path.exists() for path in mine)
    assert leaky.check() == []


@pytest.mark.parametrize(
    "make", [Society, Harvest, lambda url, **_: Folds(url, blobs(30, 0), classes=CLASSES)]
)
@pytest.mark.parametrize("url", ["s3://bucket/society", "simplecache::gs://bucket/society"])
def test_a_url_is_refused(tmp_path, monkeypatch, make, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LogifoldError, match="is a URL"):
        make(url, classes=CLASSES)
    assert list(tmp_path.iterdir()) == []
