import json
import shutil
import warnings

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from sklearn.model_selection import KFold, ShuffleSplit
from sklearn.neighbors import KNeighborsClassifier
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

from logifold import Folds, LogifoldError, LogifoldModule, Society
from logifold.cli import main
from logifold.deploy import compress, export
from logifold.deploy.runner import Committee
from tests.helpers import ROOT, only_epochs, python, trainer
from tests.training.folds_script import RULE
from tests.training.plain_project import Small, pictures

ROWS, BUILD, (INPUTS, LABELS) = pictures(301, 0), {"run": Small}, pictures(200, 2).tensors


def train(fold, *others, epochs=2, resume=None, model=Small, **options):
    loaders = DataLoader(fold.train, 32, shuffle=True), DataLoader(fold.val, 64)
    harvest, module = only_epochs(fold.society, "run", fold=fold, **options), model()
    trainer(harvest, *others, max_epochs=epochs).fit(module, *loaders, ckpt_path=resume)
    return module.eval()


def folds_of(path, *arguments, rows=ROWS, **options):
    return Folds(path, rows, *arguments, classes=range(3), **options)


def test_splits_are_stratified_seeded_and_stored(tmp_path):
    folds, other = folds_of(tmp_path / "a"), folds_of(tmp_path / "b", seed=1)
    assert sorted(row for fold in folds for row in fold.val.indices) == list(range(301))
    counts = torch.stack([ROWS.tensors[1][fold.val.indices].bincount() for fold in folds])
    assert (counts.amax(0) - counts.amin(0)).max() <= 1
    assert folds_of(tmp_path / "a")[3].val.indices == folds[3].val.indices != other[3].val.indices
    with pytest.raises(LogifoldError, match="other rows or folds"):
        folds_of(tmp_path / "a", seed=1)


def test_groups_copies_a_column_and_a_splitter(tmp_path):
    groups = [f"patient {row // 7}" for row in range(301)]
    validation = folds_of(tmp_path / "groups", groups=groups).society.validation
    assert all(len(x.view(-1, 7).unique(dim=1).T) == 1 for x in (validation.folds, validation.calibration))
    validation = folds_of(tmp_path / "copies", rows=ConcatDataset([ROWS, ROWS])).society.validation
    assert all(x[:301].equal(x[301:]) for x in (validation.folds, validation.calibration))
    assert folds_of(tmp_path / "column", split=list("xyz" * 100 + "x"))[1].val.indices == list(
        range(1, 301, 3)
    )
    assert folds_of(tmp_path / "splitter", split=KFold(2))[0].val.indices == list(range(151))
    darker = TensorDataset(ROWS.tensors[0] - 1, ROWS.tensors[1])
    fold = folds_of(tmp_path / "val", val=darker)[0]
    assert (fold.train.dataset, fold.val.dataset) == (ROWS, darker)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 1}, "from 2 to 64"),
        ({"groups": [0, 1]}, "each of the 301 rows"),
        ({"groups": [0, 1] * 150 + [None]}, "no value at row 300"),
        ({"groups": [0, 1] * 150 + [0]}, "at most the 2 groups"),
        ({"split": ShuffleSplit(3)}, "exactly once"),
        ({"split": KFold(2), "groups": [0, 1] * 150 + [0]}, "another fold than others of their group"),
        ({"rows": DataLoader(ROWS)}, "not a loader"),
    ],
)
def test_a_wrong_split_is_refused(tmp_path, options, message):
    with pytest.raises(LogifoldError, match=message):
        folds_of(tmp_path, **options)


def test_folds_in_any_order_and_of_any_length_become_one_member(tmp_path, capsys):
    folds = folds_of(tmp_path / "society", 3)
    society, models = folds.society, {2: train(folds[2], epochs=1)}
    assert main(["show", str(society.path)]) == 0 and "lacks fold 0, 1" in capsys.readouterr().out
    with pytest.raises(LogifoldError, match="lacks fold 0, 1"):
        society.fit()
    models |= {0: train(folds[0], epochs=3), 1: train(folds[1])}
    assert (
        list(society.members) == ["run/epoch-000", "run/epoch-001", "run/epoch-002"] and not society.waiting
    )
    stored, module = (
        society.evidence().logits["run/epoch-002"],
        LogifoldModule(society, committee=["run/epoch-002"], build=BUILD),
    )
    for number, model in models.items():
        rows = folds[number].val.indices
        torch.testing.assert_close(stored[rows], model(ROWS.tensors[0][rows]))
        assert society.state_dict("run/epoch-002", number)["net.5.bias"].equal(model.net[5].bias)
    mean = sum(model(INPUTS) for model in models.values()) / 3
    assert module(INPUTS).names == society.vote({"run/epoch-002": mean}, committee=["run/epoch-002"]).names
    assert society.check(DataLoader(ROWS, 50), BUILD) == []
    assert "estimate and no proof" in society.fit(accuracy=0.5).promise.message
    with pytest.raises(LogifoldError, match="Give `fold`, from 0 to 2"):
        society.state_dict()
    with pytest.raises(LogifoldError, match="Pass fold=fold"):
        trainer(only_epochs(society)).fit(Small(), DataLoader(folds[0].train), DataLoader(folds[0].val))


def test_keep_means_views_compress_export_and_the_report(tmp_path):
    for fold in (folds := folds_of(tmp_path / "society", 2)):
        train(fold, epochs=4, keep=2, average=True, views=["mirror"])
    society = folds.society
    assert [name for name in society.members if "epoch" not in name] == [
        "run/mean-1",
        "run/mean-2",
        "run/view-mirror",
    ]
    assert len(society) == 5 and society.check(DataLoader(ROWS, 50), BUILD) == []
    compress(society, INPUTS, loss=0.05, build=BUILD)
    module = LogifoldModule(society, committee="fast", build=BUILD)
    assert (
        Committee(export(society, INPUTS, tmp_path / "out", build=BUILD))(INPUTS)["names"]
        == module(INPUTS).names
    )
    trainer().test(module, DataLoader(pictures(200, 2), 50), verbose=False)
    assert module.evaluation.alarms() == [] and "Each class" in module.evaluation.html()


def test_a_killed_fold_resumes(tmp_path):
    def kill(own, *_):
        if own.current_epoch == 1:
            raise RuntimeError("killed")

    folds, saver = folds_of(tmp_path / "society", 2), ModelCheckpoint(tmp_path)
    train(folds[0])
    with pytest.raises(RuntimeError, match="killed"):
        train(folds[1], saver, LambdaCallback(on_train_epoch_start=kill))
    assert folds.society.waiting == ["The run 'run' lacks fold 1."]
    for _ in range(2):
        latest = max(tmp_path.glob("*.ckpt"))
        train(folds_of(tmp_path / "society", 2)[1], ModelCheckpoint(tmp_path), resume=latest)
        assert list(folds.society.members) == ["run/epoch-000", "run/epoch-001"] and not folds.society.waiting


def test_a_fold_that_trains_on_its_own_rows_promises_nothing(tmp_path):
    for fold in (folds := folds_of(tmp_path, 2)):
        with pytest.warns(UserWarning, match="trained on about"):
            trainer(only_epochs(tmp_path, fold=fold), max_epochs=1).fit(
                Small(), DataLoader(ROWS, 64), DataLoader(fold.val, 64)
            )
    with pytest.warns(UserWarning, match="used to train"):
        assert not folds.society.fit(accuracy=0.4).promise.certified


@pytest.mark.long
def test_two_ranks(tmp_path):
    python(ROOT / "tests/training/folds_script.py", tmp_path)
    society = Society(tmp_path / "society")
    assert len(society) == 6 and society.check(DataLoader(ROWS, 50), BUILD) == []
    module, (names, prior) = (
        LogifoldModule(society, RULE, build=BUILD),
        json.loads((tmp_path / "vote.json").read_text()),
    )
    vote = module.gather(trainer().predict(module, DataLoader(pictures(101, 2), 101)))
    assert vote.names == names and list(vote.prior.values()) == pytest.approx(prior, abs=1e-5)


@pytest.mark.parametrize("seed", range(2))
def test_groups_keep_the_promise_among_near_copies(tmp_path, seed):
    def patients(count):
        labels = torch.randint(3, (count,))
        inputs = (torch.randn(count, 6) + 1.5 * torch.eye(6)[labels]).repeat_interleave(8, 0)
        return inputs + 0.02 * torch.randn_like(inputs), labels.repeat_interleave(8)

    torch.manual_seed(seed)
    (inputs, labels), (new, truth), outcome = patients(400), patients(500), {}
    for name, groups in (("rows", None), ("groups", torch.arange(3200) // 8)):
        folds, answers, mean = (
            folds_of(tmp_path / name, rows=TensorDataset(inputs, labels), groups=groups),
            torch.zeros(3200, 3),
            0,
        )
        for fold in folds:
            model = KNeighborsClassifier(3, weights="distance").fit(
                inputs[fold.train.indices], labels[fold.train.indices]
            )
            answers[fold.val.indices] = torch.tensor(model.predict_proba(inputs[fold.val.indices])).float()
            mean += model.predict_proba(new) / 5
        with warnings.catch_warnings(action="ignore"):
            folds.society.add("near", answers, kind="probs", val=labels)
            vote = folds.society.vote({"near": mean}, accuracy=0.99)
        outcome[name] = int(vote.accepted.sum()), int(((vote.prediction != truth) & vote.accepted).sum())
    assert outcome["rows"][1] > 0.2 * outcome["rows"][0] > 0
    assert outcome["groups"][1] <= 0.01 * outcome["groups"][0]


def test_a_config_takes_folds_means_and_views(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "data: {name: digits}\nnetwork: {name: mlp}\nrecipe: {lr: 0.02}\nepochs: 2\ncharts: {a: {}}"
    )
    arguments = [
        "run",
        str(tmp_path / "c.yaml"),
        f"out={tmp_path}",
        "folds=3",
        "average=true",
        "views=[shift]",
    ]
    assert main([*arguments, "trainer.enable_progress_bar=false"]) == 0
    members = Society(tmp_path / "society").members
    assert {member.n_folds for member in members.values()} == {3} and "a/view-shift-se" in members
    assert json.loads((tmp_path / "report.json").read_text())["accuracy"]["glued"] > 0.85
    assert (
        main([*arguments, "trainer.enable_progress_bar=false"]) == 0
        and Society(tmp_path / "society").members == members
    )
    assert main(["check", str(tmp_path / "society")]) == 0


def test_the_stored_society_of_format_2_opens_whole(tmp_path):
    fixture = ROOT / "tests/fixtures/format-2"
    society, expected = (
        Society(shutil.copytree(fixture / "society", tmp_path / "society")),
        json.loads((fixture / "expected.json").read_text()),
    )
    assert (
        society.check() == []
        and society.classes == expected["classes"]
        and list(society.members) == expected["members"]
    )
    assert (
        society.validation.groups.tolist() == expected["groups"]
        and society.validation.folds.tolist() == expected["folds"]
    )
    vote = LogifoldModule(society)(torch.tensor(expected["inputs"]))
    torch.testing.assert_close(vote.probabilities, torch.tensor(expected["probabilities"]), atol=0.01, rtol=0)
