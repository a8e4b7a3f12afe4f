"""Lightning Trainers from settings."""

import inspect
import logging
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from logifold.cli.vote_settings import VoteSettings
from logifold.errors import LogifoldError, suggestion
from logifold.setting import setting
from logifold.training.recipe import best_precision

if TYPE_CHECKING:
    from lightning import Trainer

_OURS = {"self", "callbacks", "logger", "plugins", "default_root_dir", "enable_checkpointing"}
#: Lightning's advice that does not apply to our data modules and runs.
_NOISE = (
    "does not have many workers",
    "smaller than the logging interval",
    "exists and is not empty",
    "DistributedSampler",
    "in eval mode at the start",
    "LeafSpec",
    "have no logger configured",
)
LOGGERS = ("none", "csv", "wandb")
MODES = ("offline", "online")


@dataclass
class WandbSettings:
    """The settings under ``wandb``."""

    mode: str = setting("offline", "offline, or online once you have logged in.")
    project: str = "logifold"
    group: str | None = setting(
        None, "What the runs of one experiment share. By default it is made from `out`."
    )
    artifact: bool = setting(False, "Log the society, with its weights, as an artifact of the evaluation.")
    inputs: bool = setting(False, "Also log pictures and a map of single inputs, and the rows' ids.")

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise LogifoldError(f"There is no wandb.mode {self.mode!r}. {suggestion(self.mode, MODES)}")


@dataclass
class TrainerSettings(VoteSettings):
    """What every command that runs networks takes."""

    trainer: dict[str, Any] = setting(
        {"accelerator": "auto", "devices": 1},
        "Arguments of Lightning's Trainer, such as trainer.devices=2 for DDP.",
    )
    logger: str = setting("none", "none, csv or wandb.")
    wandb: WandbSettings = field(default_factory=WandbSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.logger not in LOGGERS:
            raise LogifoldError(f"There is no logger {self.logger!r}. {suggestion(self.logger, LOGGERS)}")
        trainer_arguments(self.trainer)


def trainer_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """The user's arguments for a Trainer, checked, over the tuned defaults."""
    from lightning import Trainer

    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    for text in _NOISE:
        warnings.filterwarnings("ignore", f"(?s).*{text}")
    known = set(inspect.signature(Trainer).parameters) - _OURS
    for key in given:
        if key not in known:
            raise LogifoldError(f"There is no setting 'trainer.{key}'. {suggestion(key, sorted(known))}")
    precision = best_precision(str(given.get("accelerator", "auto")))
    return {"precision": precision, "enable_model_summary": False, "num_sanity_val_steps": 0, **given}


def make_trainer(given: Mapping[str, Any], **fixed: Any) -> "Trainer":
    """A Trainer, or one line on what is wrong with the user's arguments."""
    from lightning import Trainer
    from lightning.fabric.utilities.exceptions import MisconfigurationException

    try:
        return Trainer(
            **{"logger": False, "enable_checkpointing": False, **trainer_arguments(given), **fixed}
        )
    except (MisconfigurationException, TypeError, ValueError, RuntimeError) as error:
        raise LogifoldError(f"Wrong setting under 'trainer': {' '.join(str(error).split())}") from error


def voting_trainer(given: Mapping[str, Any], **fixed: Any) -> "Trainer":
    """A Trainer under which each member runs in its own precision, unless the user names one."""
    # The mixed precision that suits training would override a member that was validated in float32.
    return make_trainer({"precision": "32-true", **given}, fast_dev_run=False, **fixed)
