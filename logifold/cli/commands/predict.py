"""Let a society answer on image files, folders of images and arrays.

Images are brought to the shape of the society's data, with values in 0..1. For a society that was made in
Python from other inputs, give shape= or prepare=; without either, arrays reach its networks as they are."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import logifold
from logifold.cli.commands.add import Settings as WithData
from logifold.cli.named_models import input_shape, read_build, running
from logifold.cli.settings import read_settings
from logifold.cli.trainers import TrainerSettings, voting_trainer
from logifold.errors import LogifoldError
from logifold.setting import setting

if TYPE_CHECKING:
    from logifold.members.member import Member

ARGUMENTS = ("SOCIETY", "INPUTS...")


@dataclass
class Settings(TrainerSettings):
    committee: str | None = setting(
        None, "A saved committee or a run, to vote in place of all the active members."
    )
    build: dict[str, str] = setting(
        {},
        "For each run whose network the society cannot rebuild: build.RUN=module:function, timm:NAME or "
        "hf:NAME.",
    )
    shape: list[int] | None = setting(
        None, "[channels, height, width] of the images, if the society does not know it."
    )
    prepare: str | None = setting(
        None, "module:name of your own transform from a PIL image to a tensor, as ImageFolder takes it."
    )
    key: str | None = setting(None, "The array to take from a file of several.")
    batch_size: int = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size < 1:
            raise LogifoldError(f"`batch_size` must be 1 or more, not {self.batch_size}.")
        if self.shape is not None and (
            len(self.shape) != 3 or self.shape[0] not in (1, 3) or min(self.shape) < 1
        ):
            raise LogifoldError(
                f"`shape` must be [channels, height, width] with 1 or 3 channels, not {self.shape}."
            )
        if self.shape is not None and self.prepare is not None:
            raise LogifoldError("`prepare` gives the images their shape. Leave `shape` out.")


def main(path: str, *rest: Any) -> None:
    from logifold.cli.finishing import check_results, console

    *paths, overrides = rest
    settings = read_settings(Settings, overrides)

    from lightning.pytorch.utilities import rank_zero_only
    from torch.utils.data import DataLoader

    from logifold.cli.inputs import Inputs
    from logifold.report.output_folder import fill_folder
    from logifold.report.results import json_file, vote_files
    from logifold.report.words import mix_words
    from logifold.training.module import LogifoldModule
    from logifold.training.ranks import on_rank_zero

    society = logifold.Society(path)
    rank_zero_only(check_results)(settings, ["report.json"])
    members = society.members
    voters = [
        members[name] for name in society.select(settings.committee) if members[name].weights is not None
    ]
    if not voters:
        raise LogifoldError(
            f"No member of {path} has weights to run on new inputs. Add a model, or vote on saved "
            "outputs with `logifold vote` or society.vote."
        )
    shape = None if settings.prepare else settings.shape or _shape(society, voters)
    inputs: Any = Inputs(paths, shape, settings.prepare, settings.key)
    build = read_build(settings.build, society, voters)
    module = LogifoldModule(society, settings.make_rule(), settings.accuracy, settings.committee, build)
    trainer = voting_trainer(settings.trainer, limit_predict_batches=1.0)
    if len(inputs) < trainer.world_size:
        # Lightning cannot predict with a rank that has no row.
        alone = {"devices": 1, "num_nodes": 1, "strategy": "auto"}
        trainer = voting_trainer(settings.trainer, limit_predict_batches=1.0, **alone)
    elif trainer.world_size > 1:
        inputs.require_readable()
    with running("A network", "Check that the inputs are like those it was trained on."):
        batches = trainer.predict(module, DataLoader(inputs, settings.batch_size), return_predictions=True)
    vote = module.gather(batches)

    def deliver() -> None:
        assert module.shift is not None and module.estimate is not None
        report = {"n_test": len(vote), "shift": module.shift.summary(), "estimate": module.estimate.summary()}
        files = vote_files(vote, inputs.names(), settings.probabilities)
        fill_folder(settings.folder, files | {"report.json": json_file(report | {"prior": vote.prior})})
        console().print(module.estimate.message)
        if settings.prior == "adapt":
            console().print(mix_words(vote.prior or {}))
        accepted = f", {int(vote.accepted.sum()):,} accepted" * bool(
            settings.accuracy is not None or settings.strangers
        )
        console().print(
            f"{settings.folder / 'predictions.csv'}: {len(vote):,} rows{accepted}", soft_wrap=True
        )

    on_rank_zero(trainer, deliver)


def _shape(society: "logifold.Society", voters: "list[Member]") -> list[int] | None:
    """The shape of the society's images, if every voter is known to take them in 0..1."""
    from logifold.cli.data_record import settings_with_data
    from logifold.data.load import load_data

    shapes = [input_shape(member) for member in voters]
    known = [shape for shape in shapes if shape is not None]
    if known and all(shape == known[0] for shape in shapes):
        return known[0]
    if not society.read_note("data"):
        return None
    return known[0] if known else load_data(settings_with_data(WithData, society, []).data).shape
