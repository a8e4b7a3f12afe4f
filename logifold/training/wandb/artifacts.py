"""A society as a W&B artifact, and back."""

import re
from typing import TYPE_CHECKING

from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from logifold.errors import LogifoldError
from logifold.society.society import Society

if TYPE_CHECKING:
    from wandb import Artifact

KIND = "society"


@rank_zero_only
def log_society(logger: WandbLogger, society: Society, name: str = "society") -> "Artifact":
    """Log a copy of the society's folder, on rank 0. W&B stores a file once, however many versions hold it.

    Characters that an artifact's name cannot have become dashes.
    """
    import wandb

    artifact = wandb.Artifact(
        re.sub(r"[^A-Za-z0-9_.-]", "-", name)[:128],
        KIND,
        metadata={"members": len(society), "classes": len(society.classes)},
    )
    with society.files() as paths:
        for path in paths:
            artifact.add_file(str(path), path.relative_to(society.path).as_posix())
    return logger.experiment.log_artifact(artifact)


def open_society(artifact: "Artifact") -> Society:
    """Download a society's artifact, such as ``run.use_artifact("society:latest")`` gives, and open it."""
    if getattr(artifact, "type", None) != KIND:
        raise LogifoldError(
            f"{getattr(artifact, 'name', artifact)!r} is not an artifact of the type {KIND!r}. "
            "Pass what run.use_artifact(NAME) returns for one that log_society made."
        )
    return Society(artifact.download())
