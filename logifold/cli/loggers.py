"""Loggers from settings."""

import hashlib
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from logifold.cli.trainers import TrainerSettings
from logifold.errors import LogifoldError


def group_name(settings: TrainerSettings) -> str:
    """The same for every command that writes to one folder, and different for another of the same name."""
    folder = settings.folder.resolve()
    return settings.wandb.group or f"{folder.name[:64]}-{hashlib.sha256(bytes(folder)).hexdigest()[:6]}"


def _logged_in() -> bool:
    import wandb

    # W&B asks for a key at a terminal, and its older releases have no `prompt=False`.
    terminal = sys.stdin
    sys.stdin = io.StringIO()
    try:
        return wandb.login(verify=False)
    except wandb.errors.UsageError:
        return False
    finally:
        sys.stdin = terminal


@contextmanager
def open_logger(settings: TrainerSettings, name: str) -> Iterator[Logger | bool]:
    """The logger of one run of a command, such as one chart's training. ``False`` if there is none."""
    if settings.logger != "wandb":
        yield settings.logger == "csv" and CSVLogger(settings.folder / "logs", name=None)
        return
    offline = settings.wandb.mode == "offline"
    if offline:
        # Offline, W&B would still send reports of its own errors.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    # A sweep's trial has one run id, so all its charts log to one run, which ends with the process.
    in_sweep = "WANDB_SWEEP_ID" in os.environ
    if not offline and wandb.run is None and getattr(rank_zero_only, "rank", 0) == 0 and not _logged_in():
        raise LogifoldError(
            "W&B is not logged in, or is switched off. Run `wandb login`, or use wandb.mode=offline."
        )
    settings.folder.mkdir(parents=True, exist_ok=True)
    logger = WandbLogger(
        None if in_sweep else name,
        settings.folder,
        project=settings.wandb.project,
        experiment=wandb.run if in_sweep else None,
        mode=settings.wandb.mode,
        group=group_name(settings),
        job_type="evaluation" if name == "evaluation" else "training",
        config=asdict(settings),
    )
    exit_code = 1
    try:
        # Started here, so that a name which W&B refuses stops the command before it trains.
        _ = logger.experiment
        yield logger
        exit_code = 0
    except wandb.Error as error:
        raise LogifoldError(f"W&B: {error} Correct the settings under `wandb`, or use logger=csv.") from error
    finally:
        if exit_code or not in_sweep:
            wandb.finish(exit_code)
