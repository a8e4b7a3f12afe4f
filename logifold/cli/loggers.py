"""Loggers from settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger

    from logifold.cli.trainers import TrainerSettings

LOGGERS = ("none", "csv", "wandb")


@dataclass
class WandbSettings:
    """The settings under ``wandb``."""

    #: offline, or online once you have logged in.
    mode: str = "offline"
    project: str = "logifold"


@contextmanager
def open_logger(settings: "TrainerSettings", name: str) -> Iterator["Logger | bool"]:
    """The logger of one run of a command, such as one chart's training. ``False`` if there is none."""
    from lightning.pytorch.loggers import CSVLogger, WandbLogger

    if settings.logger != "wandb":
        yield settings.logger == "csv" and CSVLogger(settings.folder / "logs", name=None)
        return
    import wandb

    settings.folder.mkdir(parents=True, exist_ok=True)
    try:
        yield WandbLogger(name, settings.folder, project=settings.wandb.project, mode=settings.wandb.mode)
    finally:
        wandb.finish()
