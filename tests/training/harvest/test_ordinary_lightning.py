"""Trainer settings and callbacks that people use every day."""

import pickle

import pytest
import torch
from lightning.pytorch.callbacks import (
    BasePredictionWriter,
    EMAWeightAveraging,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from torch import nn

from logifold import Chart, LogifoldError, LogifoldModule, Society, Vote
from logifold.evolution import Training
from logifold.training.recipe import Recipe
from tests.helpers import CLASSES, blobs, chart, loader, network, only_epochs, trainer
from tests.training.projects import Plain, WithoutBatchNorm, harvest

INPUTS = blobs(41, 1).tensors[0]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"max_steps": 3}, ["epoch-000-step-3"]),
        ({"max_steps": 6}, ["epoch-000", "epoch-001-step-6"]),
        ({"max_steps": 4}, ["epoch-000"]),
        ({"check_val_every_n_epoch": 9}, ["epoch-001"]),
        ({"check_val_every_n_epoch": 2, "max_epochs": 3}, ["epoch-001", "epoch-002"]),
        ({"val_check_interval": 5, "check_val_every_n_epoch": None}, ["epoch-001-step-5", "epoch-001"]),
        ({"max_steps": 3, "enable_progress_bar": True, "num_sanity_val_steps": 0}, ["epoch-000-step-3"]),
    ],
)
def test_the_weights_that_a_fit_ends_with_join(tmp_path, options, names):
    society, module = harvest(tmp_path, Plain, **options)
    assert [name for name in society.members if "epoch" in name] == [f"run/{name}" for name in names]
    torch.testing.assert_close(society.evidence().logits[f"run/{names[-1]}"], module.eval()(INPUTS).detach())


@pytest.mark.parametrize("kind", [Plain, WithoutBatchNorm])
@pytest.mark.parametrize("averaging", [lambda: StochasticWeightAveraging(0.05, 1), EMAWeightAveraging])
@pytest.mark.parametrize("order", [1, -1])
def test_a_final_average_joins_once(tmp_path, kind, averaging, order):
    society, module = Society(tmp_path, CLASSES), kind()
    trainer(*[only_epochs(society, "run"), averaging()][::order]).fit(module, loader(64, 0), loader(41, 1))
    final = module.eval()(INPUTS)
    assert [logits.allclose(final, atol=1e-6) for logits in society.evidence().logits.values()].count(
        True
    ) == 1


def test_the_last_pass_is_unseen_by_checkpoints_and_serves_each_harvest(tmp_path):
    society, saved = Society(tmp_path / "society", CLASSES), []
    for harvests in ([], [only_epochs(society, "a"), only_epochs(society, "b")]):
        folder = tmp_path / str(len(harvests))
        checkpoint = ModelCheckpoint(folder, monitor="val/loss", save_top_k=-1, save_on_train_epoch_end=False)
        fitting = trainer(*harvests, checkpoint, max_steps=6)
        before = list(fitting.callbacks)
        fitting.fit(Plain(), loader(64, 0), loader(41, 1))
        assert fitting.callbacks == before
        saved.append(sorted(path.name for path in folder.iterdir()))
    assert saved[0] == saved[1]
    assert sorted(society.members) == [f"{run}/epoch-00{end}" for run in "ab" for end in ("0", "1-step-6")]


def test_classes_start_a_society_for_a_data_set_that_lists_none(tmp_path):
    with pytest.raises(LogifoldError, match=r"Pass classes=\[...\]"):
        trainer(only_epochs(tmp_path, "run")).fit(Plain(), loader(64, 0), loader(41, 1))
    callback = only_epochs(tmp_path, "run", classes=CLASSES)
    trainer(callback).fit(Plain(), loader(64, 0), loader(41, 1))
    assert (callback.society.classes, len(callback.society)) == (CLASSES, 3)
    with pytest.raises(LogifoldError, match="has the classes"):
        only_epochs(tmp_path, "run", classes=CLASSES[::-1])


@pytest.mark.parametrize("interval", ["batch", "epoch"])
def test_a_prediction_writer_saves_votes(tmp_path, interval):
    written = []

    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, *_):
            written.append(pickle.dumps(prediction))

        def write_on_epoch_end(self, trainer, module, predictions, _):
            written.extend(map(pickle.dumps, predictions))

    module = LogifoldModule(harvest(tmp_path, Plain)[0], build={"run": Plain})
    trainer(Writer(interval)).predict(module, loader(41, 1), return_predictions=False)
    votes = list(map(pickle.loads, written))
    assert Vote.concatenate(votes).names == module(INPUTS).names
    assert module.gather(votes).names == module(INPUTS).names


def test_averaging_and_half_precision_leave_a_charts_tables_and_metrics_alone(tmp_path):
    society = Society(tmp_path, CLASSES)
    module = Chart(network(2), CLASSES, ["fox", "cat"], emphasis={"cat": 1.003})
    fitting = trainer(EMAWeightAveraging(decay=0.9995), only_epochs(society, "run"), precision="bf16-true")
    fitting.fit(module, loader(64, 0), loader(3001, 1, batch_size=100))
    assert module.owner.tolist() == [1, -1, 0]
    assert module.class_weight.tolist() == pytest.approx([1.003, 1, 1])
    assert fitting.callback_metrics["val/accuracy"] == pytest.approx(
        society.evidence().accuracy("run/epoch-002")
    )


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw", "muon"])
def test_a_layer_may_sit_out_the_first_step(optimizer):
    class Late(nn.Module):
        def __init__(self):
            super().__init__()
            self.extra, self.head, self.calls = nn.Linear(6, 6), nn.Linear(6, 3), 0

        def forward(self, inputs):
            self.calls += 1
            return self.head(self.extra(inputs) if self.calls > 2 else inputs)

    module = Chart(Late(), CLASSES, recipe=Recipe(optimizer=optimizer))
    before = module.net.extra.weight.clone()
    trainer(max_epochs=1, limit_val_batches=0).fit(module, loader(96, 0))
    assert not torch.equal(module.net.extra.weight, before)


def test_operations_refuse_ranks_that_end_with_each_call():
    with pytest.raises(LogifoldError, match="strategy='ddp' in a script"):
        Training(loader(64, 0), loader(41, 1), trainer={"devices": 2, "strategy": "ddp_notebook"})


def test_a_loader_with_persistent_workers_is_harvested_whole(tmp_path):
    society, val = Society(tmp_path, CLASSES), loader(41, 1, num_workers=1, persistent_workers=True)
    trainer(only_epochs(society, "run"), max_epochs=2).fit(module := chart(), loader(64, 0), val)
    assert len(society) == 2
    assert society.check(val, {"run": module}) == []
