"""Run by test_wandb.py, once per rank: harvest and test with one offline W&B run."""

import sys
from pathlib import Path

import wandb
from lightning.pytorch.loggers import WandbLogger

from logifold import LogifoldModule, Society
from logifold.training.wandb.artifacts import log_society
from tests.helpers import CLASSES, chart, loader, only_epochs, trainer


def main(folder, ranks):
    logger = WandbLogger("script", folder, mode="offline")
    options = {"devices": ranks, "strategy": "ddp" if ranks > 1 else "auto", "logger": logger}
    society, general = Society(folder / "society", CLASSES), chart()
    trainer(only_epochs(society, "general"), **options).fit(
        general, loader(192, 0, shuffle=True), loader(241, 1)
    )
    module = LogifoldModule(society, accuracy=0.8, build={"general": general.net}, log_inputs=True)
    trainer(**options).test(module, loader(101, 2), verbose=False)
    log_society(logger, society, "pets #1")
    wandb.finish()
    return general.net


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
