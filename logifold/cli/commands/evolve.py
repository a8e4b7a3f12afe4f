"""Grow a society by itself within a budget, by default with the data of the run that made it.

The budget counts everything spent under the same `name`: run the command again to resume, or with a larger
budget to go on. The test rows are not used; `logifold evaluate` reports on them."""

from dataclasses import dataclass, field
from typing import Any

import logifold
from logifold.cli.config import GrowingSettings, Step
from logifold.data.settings import DataSettings
from logifold.setting import setting

ARGUMENTS = ("SOCIETY",)


@dataclass
class Settings(GrowingSettings):
    minutes: float | None = setting(None, "The budget on the clock.")
    epochs: int | None = setting(None, "Or the budget in passes over the training rows.")
    name: str = setting("evolve", "The children are NAME/generation-001 and so on.")
    recipe: dict[str, Any] = setting(
        {}, "The keys in which the recipe differs from that of the chart being trained further."
    )
    data: DataSettings = field(default_factory=DataSettings)


def main(path: str, overrides: list[str]) -> None:
    from logifold.cli.data_record import settings_with_data
    from logifold.cli.steps import check_step, train_step
    from logifold.data.load import load_data

    society = logifold.Society(path)
    settings = settings_with_data(Settings, society, overrides)
    keys = ("minutes", "epochs", "name", "recipe", "accuracy")
    step = Step(operation="evolve", **{key: getattr(settings, key) for key in keys})
    check_step(step, society.classes)
    train_step(step, society, load_data(settings.data), settings)
