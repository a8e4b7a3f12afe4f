"""A project that imports pytorch_lightning, with a data module, SWA and a step to replay, on two ranks."""

import sys
from pathlib import Path

import pytorch_lightning as pl
import torch

from logifold import Harvest, LogifoldModule
from tests.helpers import CLASSES
from tests.training.shapes import OnlyAMetric
from tests.training.test_any_project import QUIET, batches


class Model(OnlyAMetric, pl.LightningModule):
    def validation_step(self, batch, batch_idx):
        self.accuracy.update(self(batch[0]) / 2, batch[1])
        self.log("so far", self.accuracy.compute(), sync_dist=True)


class Data(pl.LightningDataModule):
    def train_dataloader(self):
        return batches(Model, 256, 0)

    def val_dataloader(self):
        return batches(Model, 91, 1)

    test_dataloader = predict_dataloader = val_dataloader

    def on_after_batch_transfer(self, batch, _):
        return batch[0] + 1, batch[1]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.manual_seed(0)
    model, harvest = Model(), Harvest(folder / "society", "run", classes=CLASSES, average=True)
    options = {"devices": 2, "strategy": "ddp", "enable_checkpointing": False, **QUIET}
    callbacks = [harvest, pl.callbacks.StochasticWeightAveraging(0.02, 1)]
    pl.Trainer(max_epochs=3, callbacks=callbacks, **options).fit(model, datamodule=Data())
    inputs = torch.cat([batch[0] for batch in Data().val_dataloader()]) + 1
    torch.testing.assert_close(harvest.society.evidence().logits["run/epoch-002-swa"], model(inputs) / 2)

    voter, trainer = LogifoldModule(harvest.society, build={"run": Model}), pl.Trainer(**options)
    assert trainer.test(voter, datamodule=Data(), verbose=False)[0]["test/accuracy"] > 0.7
    assert voter.gather(trainer.predict(voter, datamodule=Data())).names == voter(inputs).names
    (folder / f"passed-{trainer.global_rank}").touch()
