"""A society as a W&B artifact, and back."""

import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from logifold.errors import LogifoldError
from logifold.files import read_document, transaction
from logifold.society.society import Society

if TYPE_CHECKING:
    from wandb import Artifact

KIND = "society"


@rank_zero_only
def log_society(
    logger: WandbLogger, society: Society, name: str = "society", *, log_inputs: bool = False
) -> "Artifact":
    """Log a copy of the society's folder, on rank 0. W&B stores a file once, however many versions hold it.

    Characters that an artifact's name cannot have become dashes. The validation rows' ids are left out,
    unless ``log_inputs`` is set.
    """
    import wandb

    artifact = wandb.Artifact(
        re.sub(r"[^A-Za-z0-9_.-]", "-", name)[:128],
        KIND,
        metadata={"members": len(society), "classes": len(society.classes)},
    )
    with society.files() as paths, tempfile.TemporaryDirectory() as scratch:
        for path in paths:
            inside = path.relative_to(society.path)
            if inside.parent.name == "validation" and not log_inputs:
                path = _without_ids(path, Path(scratch) / inside)
            # W&B copies the file at once, so the scratch folder need not outlast the upload.
            artifact.add_file(str(path), inside.as_posix())
    return logger.experiment.log_artifact(artifact)


def _without_ids(source: Path, target: Path) -> Path:
    """Write a validation set's document again, as that of rows which have no ids."""
    with transaction(target.parent) as staged:
        staged.write_document(target, read_document(source) | {"sample_ids": None})
    return target


def open_society(artifact: "Artifact") -> Society:
    """Download a society's artifact, such as ``run.use_artifact("society:latest")`` gives, and open it."""
    if getattr(artifact, "type", None) != KIND:
        raise LogifoldError(
            f"{getattr(artifact, 'name', artifact)!r} is not an artifact of the type {KIND!r}. "
            "Pass what run.use_artifact(NAME) returns for one that log_society made."
        )
    return Society(artifact.download())
