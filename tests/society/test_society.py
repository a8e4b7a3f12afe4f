import pickle
from copy import deepcopy

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from logifold import LogifoldError, Refined, Rule, Society, Vote
from logifold.voting.labels import LabelReader
from tests.helpers import CLASSES, blobs, loader, network

INPUTS, LABELS = blobs(120, 1).tensors
GOOD = INPUTS[:, :3]


@pytest.fixture
def society(tmp_path):
    society = Society(tmp_path / "society", CLASSES)
    society.add("good", GOOD, kind="logits", val=LABELS)
    return society


def files(society):
    return {path: path.read_bytes() for path in society.path.rglob("*") if path.is_file()}


def test_it_opens_again_and_refuses_other_classes(society, tmp_path):
    assert Society(society.path).classes == CLASSES
    assert list(Society(society.path, CLASSES).members) == ["good"]
    assert list(pickle.loads(pickle.dumps(society)).members) == ["good"]
    with pytest.raises(LogifoldError, match="has the classes"):
        Society(society.path, ["cat", "dog"])
    with pytest.raises(LogifoldError, match="no society at"):
        Society(tmp_path / "nowhere")
    assert not (tmp_path / "nowhere").exists()


@pytest.mark.parametrize(
    "classes", [["a"], ["a", "a"], ["a", 1], [0.5, 1.5], [True, False], "ab", {"a", "b"}]
)
def test_bad_classes_are_refused(tmp_path, classes):
    with pytest.raises(LogifoldError, match="lass"):
        Society(tmp_path, classes)


def test_charts_are_aligned_by_name_whatever_their_kind(society):
    society.add(
        "turned", GOOD.flip(1).softmax(1).numpy(), CLASSES[::-1], "probs", [CLASSES[i] for i in LABELS]
    )
    new = blobs(50, 2).tensors[0][:, :3]
    vote = society.vote({"good": new, "turned": new.flip(1).softmax(1)}, "refined")
    assert vote.names == [CLASSES[i] for i in new.argmax(1)]
    assert vote.accepted.all()


def test_labels_are_read_by_name():
    assert LabelReader([7, 3])(np.array([[3.0], [7.0]])).tolist() == [1, 0]
    assert LabelReader([7, 3])(torch.eye(2)).tolist() == [0, 1]
    assert LabelReader([1, 2, 10], listed=["1", "10", "2"])([1, 2]).tolist() == [2, 1]
    assert LabelReader(["zero", "one"], listed=["0 - zero", "1 - one"])([1]).tolist() == [1]
    for labels in ([3], [-1], [0.5], ["wolf"], [float("nan")], [[0.5, 0.5, 0]]):
        with pytest.raises(LogifoldError, match="abel"):
            LabelReader(CLASSES)(labels)
    with pytest.raises(LogifoldError, match="'wolf'"):
        LabelReader(CLASSES, listed=["dog", "cat", "wolf"])([2])


def test_the_same_member_again_changes_nothing_and_another_is_refused(society):
    model = network()
    society.add("model", model, val=loader(120, 1))
    before = files(society)
    society.add("good", GOOD.clone(), kind="logits", val=LABELS)
    society.add("model", deepcopy(model), val=loader(120, 1, batch_size=7))
    for name, thing, val in (("good", GOOD + 1, LABELS), ("model", network(seed=5), loader(120, 1))):
        with pytest.raises(LogifoldError, match="different member"):
            society.add(name, thing, kind="logits", val=val)
    assert files(society) == before
    assert model.training


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kind": None}, "`kind` must be"),
        ({"kind": "probs"}, "add up to 1"),
        ({"model_or_outputs": GOOD.where(GOOD < 3, torch.nan)}, "NaN"),
        ({"model_or_outputs": INPUTS}, r"shaped \(rows, 3\)"),
        ({"model_or_outputs": GOOD[1:]}, "119 rows"),
        ({"model_or_outputs": GOOD[1:], "val": LABELS[1:]}, "does not line up"),
        ({"val": LABELS.flip(0)}, "labels differ"),
        ({"val": None}, "validation labels"),
        ({"targets": ["cat", "dog", "wolf"]}, "unknown class 'wolf'"),
        ({"targets": ["cat", "dog", ["dog", "fox"]]}, "overlapping"),
        ({"targets": [CLASSES]}, "two targets"),
        ({"model_or_outputs": network(), "val": loader(120, 1, shuffle=True)}, "reshuffles"),
        ({"model_or_outputs": network(), "val": loader(120, 1, drop_last=True)}, "partial"),
    ],
)
def test_a_refused_member_is_named_and_changes_nothing(society, changes, message):
    before = files(society)
    with pytest.raises(LogifoldError, match=message) as refusal:
        society.add("bad", **{"model_or_outputs": GOOD, "kind": "logits", "val": LABELS, **changes})
    assert "'bad'" in str(refusal.value)
    assert files(society) == before


def test_doubtful_members_get_a_warning(society):
    with pytest.warns(UserWarning, match="chance"):
        society.add("shifted", GOOD.roll(1, 1), kind="logits", val=LABELS)
    with pytest.warns(UserWarning, match="looks like probabilities"):
        society.add("soft", GOOD.softmax(1), kind="logits", val=LABELS)


def test_two_splits_with_the_same_labels_are_told_apart(tmp_path):
    for split in ("val", "test"):
        for name in CLASSES:
            (tmp_path / split / name).mkdir(parents=True)
            Image.new("RGB", (1, 2)).save(tmp_path / split / name / "0.png")
    model = torch.nn.Sequential(torch.nn.Flatten(), network())
    society = Society(tmp_path / "society", CLASSES[::-1])
    val, test = (ImageFolder(tmp_path / split, ToTensor()) for split in ("val", "test"))
    society.add("a", model, CLASSES, val=DataLoader(val))
    society.add("b", model, CLASSES, val=DataLoader(Subset(val, [0, 1, 2])))
    assert society.evidence().labels.tolist() == [2, 1, 0]
    with pytest.raises(LogifoldError, match=r"test/cat/0\.png"):
        society.add("c", model, CLASSES, val=DataLoader(test))


def test_a_class_that_no_chart_knows_is_refused_only_when_voting(tmp_path):
    society = Society(tmp_path, CLASSES)
    society.add("pair", GOOD[:, :2], ["cat", "dog"], "logits", LABELS)
    with pytest.raises(LogifoldError, match="No chart knows the class 'fox'"):
        society.vote({"pair": GOOD[:, :2]})


def test_half_of_the_rows_are_for_calibration_by_a_seeded_draw(society, tmp_path):
    marks = society.evidence().calibration
    assert int(marks.sum()) == 60
    for seed in (0, 1):
        other = Society(tmp_path / str(seed), CLASSES, seed=seed)
        other.add("good", GOOD, kind="logits", val=LABELS)
        assert torch.equal(other.evidence().calibration, marks) == (seed == 0)


def test_equal_tensors_are_stored_once_and_outlive_their_first_member(society):
    model = torch.nn.Sequential(torch.nn.Linear(6, 512), torch.nn.Linear(512, 512), torch.nn.Linear(512, 3))
    for number in range(5):
        model[2].reset_parameters()
        society.add(f"head{number}", model, val=loader(120, 1))
    assert 2**20 < sum(map(len, files(society).values())) < 1.15 * 2**20
    society.remove(["head0"])
    assert society.check() == []
    society.remove(["head1", "head2", "head3", "head4"])
    assert sum(map(len, files(society).values())) < 20_000


@pytest.mark.parametrize("rule", ["refined", "glued"])
def test_a_fit_is_saved_and_goes_stale(society, rule, monkeypatch):
    first = society.vote({"good": GOOD}, rule, 0.6)
    with monkeypatch.context() as patch:
        patch.setattr(Rule, "fit", None)
        assert torch.equal(Society(society.path).vote({"good": GOOD}, rule, 0.6).confidence, first.confidence)
    (saved,) = (society.path / "rules").iterdir()
    saved.write_bytes(saved.read_bytes()[:-4] + b"oops")
    assert torch.equal(society.vote({"good": GOOD}, rule, 0.6).confidence, first.confidence)
    perfect = 9 * torch.eye(3)[LABELS] + GOOD
    society.add("perfect", perfect, kind="logits", val=LABELS)
    assert torch.equal(society.vote({"good": GOOD, "perfect": perfect}, rule, 0.6).prediction, LABELS)


def test_outputs_must_match_the_voters(society):
    society.add("other", GOOD * 2, kind="logits", val=LABELS)
    for outputs, message in (
        ({"good": GOOD}, "no outputs for 'other'"),
        ({"good": GOOD, "other": GOOD, "typo": GOOD}, "no member 'typo'"),
        ({"good": GOOD, "other": GOOD[:5]}, "same rows"),
    ):
        with pytest.raises(LogifoldError, match=message):
            society.vote(outputs, "refined")
    with pytest.raises(LogifoldError, match="fraction"):
        society.vote({"good": GOOD, "other": GOOD}, accuracy=99)
    for rule in ("glued", "refined"):
        assert len(society.vote({"good": GOOD[:0], "other": GOOD[:0]}, rule)) == 0


def test_committees_and_inactive_members(society):
    society.add("other", GOOD * 2, kind="logits", val=LABELS)
    society.save_committee("solo", ["other"])
    society.set_active(["other"], False)
    assert society.active == ["good"]
    assert list(Society(society.path).fit(Refined(), committee="solo").atlas.charts) == ["other"]
    society.set_active(["other"], True)
    assert society.active == ["good", "other"]


def test_a_rule_of_ones_own(society):
    class Loudest(Rule):
        def learn(self, evidence):
            self.chart = max(evidence.atlas.charts, key=evidence.accuracy)

        def forward(self, logits):
            probabilities = logits[self.chart].softmax(1)
            confidence, prediction = probabilities.max(1)
            return Vote(prediction, confidence, confidence > 0, probabilities)

    assert society.vote({"good": GOOD}, Loudest()).names == [CLASSES[i] for i in GOOD.argmax(1)]
