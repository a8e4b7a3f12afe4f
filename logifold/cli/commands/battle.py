"""Deactivate the fine charts that are certain and right only where better ones are. Nothing is deleted."""

from dataclasses import dataclass

import logifold
from logifold.cli.settings import read_settings
from logifold.errors import listing
from logifold.evolution.operations.selection import undo_battle
from logifold.evolution.registry import all_operations
from logifold.setting import setting

ARGUMENTS = ("SOCIETY",)


@dataclass
class Settings:
    accuracy: float = setting(0.95, "The wanted accuracy at which a chart is certain.")
    undo: bool = setting(False, "Bring back the losers of the latest battle instead.")


def main(path: str, overrides: list[str]) -> None:
    settings = read_settings(Settings, overrides)

    society = logifold.Society(path)
    if settings.undo:
        print(f"Brought back {listing(undo_battle(society)) or 'no chart'}.")
    else:
        battle = all_operations()["battle"]
        battle.check_numbers(accuracy=settings.accuracy)
        print(battle(society, accuracy=settings.accuracy))
