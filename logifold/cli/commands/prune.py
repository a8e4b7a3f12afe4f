"""Free the weights that no vote or committee uses. Outputs and history stay, and so do the votes."""

from dataclasses import dataclass

import logifold
from logifold.cli.settings import read_settings
from logifold.setting import setting

ARGUMENTS = ("SOCIETY",)


@dataclass
class Settings:
    dry_run: bool = setting(False, "Only say what would go.")


def main(path: str, overrides: list[str]) -> None:
    settings = read_settings(Settings, overrides)
    pruning = logifold.Society(path).prune(settings.dry_run)
    print(pruning)
    for name in pruning.members if settings.dry_run else ():
        print(f"  {name}")
