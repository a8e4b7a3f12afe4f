"""Test a society, by default on the data of the run that made it."""

from dataclasses import dataclass, field

import logifold
from logifold.cli.named_models import read_build
from logifold.cli.trainers import TrainerSettings
from logifold.data.settings import DataSettings
from logifold.setting import setting

ARGUMENTS = ("SOCIETY",)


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
    data: DataSettings = field(default_factory=DataSettings)


def main(path: str, overrides: list[str]) -> None:
    from lightning.pytorch.utilities import rank_zero_only

    from logifold.cli.building import evaluate_society
    from logifold.cli.data_record import settings_with_data
    from logifold.cli.finishing import check_results
    from logifold.data.load import load_data

    society = logifold.Society(path)
    settings = settings_with_data(Settings, society, overrides)
    rank_zero_only(check_results)(settings)
    members = society.members
    build = read_build(
        settings.build, society, [members[name] for name in society.select(settings.committee)]
    )
    evaluate_society(society, load_data(settings.data), settings, settings.committee, build=build)
