"""A large epoch is written while training goes on."""

import errno
import os
import threading

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from logifold import Harvest, Society
from tests.helpers import CLASSES, chart, loader, only_epochs, trainer

EPOCHS = [f"run/epoch-00{epoch}" for epoch in range(3)]


@pytest.fixture(autouse=True)
def _every_model_is_large(monkeypatch):
    monkeypatch.setattr("logifold.society.writer.BACKGROUND_BYTES", 0)


def on_writing(monkeypatch, action):
    """Call ``action`` whenever the writer's thread has written a file."""
    sync = os.fsync

    def fsync(descriptor):
        if threading.current_thread() is not threading.main_thread():
            action()
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)


def fit(society, *callbacks, resume=None, harvest=only_epochs, workers=0, **options):
    train = loader(64, 0, num_workers=workers)
    trainer(harvest(society, "run"), *callbacks, **options).fit(
        chart(), train, loader(120, 1), ckpt_path=resume
    )
    return society


def digests(society):
    return {
        name: {key: reference.split("/")[1] for key, reference in member.weights.items()}
        for name, member in society.members.items()
    }


def test_training_goes_on_and_the_members_are_those_written_at_once(tmp_path, monkeypatch):
    stepped, seen = threading.Event(), []

    def after_step(trainer, *_):
        if trainer.global_step == 6:
            seen.append(list(society.members))
            stepped.set()

    on_writing(monkeypatch, lambda: stepped.wait(60))
    society, logger = Society(tmp_path / "late", CLASSES), CSVLogger(tmp_path)
    fit(society, LambdaCallback(on_train_batch_end=after_step), harvest=Harvest, workers=1, logger=logger)
    assert seen == [[]]
    assert society.check() == []
    assert (tmp_path / "lightning_logs/version_0/metrics.csv").read_text().count("society/size") == 1
    monkeypatch.setattr("logifold.society.writer.BACKGROUND_BYTES", 2**30)
    assert digests(society) == digests(fit(Society(tmp_path / "at once", CLASSES), harvest=Harvest))


def test_an_error_of_the_writer_reaches_the_user_and_later_epochs_join(tmp_path, monkeypatch):
    failures = [OSError(errno.ENOSPC, "No space left on device")]

    def fail_once():
        if failures:
            raise failures.pop()

    on_writing(monkeypatch, fail_once)
    with pytest.warns(UserWarning, match="skips 'run/epoch-000'.*No space left"):
        society = fit(Society(tmp_path, CLASSES))
    assert (list(society.members), society.check()) == (EPOCHS[1:], [])


@pytest.mark.parametrize("is_lost", [True, False])
def test_a_checkpoint_made_while_its_epoch_is_in_flight_loses_nothing(tmp_path, monkeypatch, is_lost):
    saved = threading.Event()
    on_writing(monkeypatch, lambda: saved.wait(60))
    releasing = LambdaCallback(on_train_epoch_start=lambda own, _: own.current_epoch and saved.set())
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    society = fit(Society(tmp_path / "society", CLASSES), releasing, saver)
    whole = digests(society)
    # As a kill just after the first checkpoint would have left it.
    society.remove(EPOCHS[not is_lost :])
    passes = []
    counting = LambdaCallback(on_validation_end=lambda own, _: passes.append(own.global_step))
    resumed = ModelCheckpoint(tmp_path / "again")
    fit(society, counting, resumed, resume=tmp_path / "epoch=0.ckpt", num_sanity_val_steps=0)
    assert digests(society) == whole
    assert passes == [4, 8, 12][not is_lost :]


def test_a_checkpoint_of_later_weights_waits_for_the_epoch(tmp_path, monkeypatch):
    asked, seen = threading.Event(), []

    def save(trainer, *_):
        if trainer.global_step == 5:
            asked.set()
            trainer.save_checkpoint(tmp_path / "later.ckpt")
            seen.extend(society.members)

    on_writing(monkeypatch, lambda: asked.wait(60))
    society = Society(tmp_path / "society", CLASSES)
    fit(society, LambdaCallback(on_train_batch_end=save))
    assert seen == EPOCHS[:1]
    (state,) = torch.load(tmp_path / "later.ckpt")["callbacks"].values()
    assert state["writing"] is None
