"""How a command ends: test the society, write the results and print the tables."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from rich.console import Console

from logifold.runs.loggers import group_name, open_logger
from logifold.runs.settings import VoteSettings
from logifold.runs.trainers import TrainerSettings, make_trainer

if TYPE_CHECKING:
    from logifold.data.images import ImageData
    from logifold.report.evaluation import Evaluation
    from logifold.society.inference.loading import Build
    from logifold.society.membership import Committee
    from logifold.society.society import Society


def console() -> Console:
    """Prints users' names as they are, with no markup read in them."""
    return Console(markup=False, emoji=False, highlight=False)


def deliver(
    evaluation: "Evaluation",
    settings: VoteSettings,
    rows: Sequence[object] | None = None,
    extra: Mapping[str, bytes] | None = None,
) -> None:
    """Write the results and any ``extra`` files under ``out``, then print the tables."""
    from logifold.report.results import result_files, write_files
    from logifold.report.terminal import print_evaluation

    write_files(settings.folder, {**result_files(evaluation, rows), **(extra or {})})
    print_evaluation(evaluation, console())
    console().print(f"The results are in {settings.out}", soft_wrap=True)


def evaluate_society(
    society: "Society",
    data: "ImageData",
    settings: TrainerSettings,
    committee: "Committee" = None,
    extra: Mapping[str, bytes] | None = None,
    build: "Build | None" = None,
) -> None:
    """Test the society on the data's test split, and `deliver` on rank 0."""
    from lightning.pytorch.loggers import WandbLogger

    from logifold.training.module import LogifoldModule
    from logifold.training.wandb.artifacts import log_society

    module = LogifoldModule(society, settings.rule, settings.accuracy, committee, build)
    with open_logger(settings, "evaluation") as logger:
        trainer = make_trainer(settings.trainer, logger=logger, fast_dev_run=False)
        trainer.test(module, datamodule=data, verbose=False)
        if trainer.is_global_zero and module.evaluation is not None:
            deliver(module.evaluation, settings, extra=extra)
            if settings.wandb.artifact and isinstance(logger, WandbLogger):
                log_society(logger, society, group_name(settings))
        trainer.strategy.barrier()
