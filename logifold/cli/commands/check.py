"""Read every file of a society and run each member. The status is 2 if anything is wrong.

Members run on a few validation rows: those of the run that made the society, of data=NAME, or of
val=module:function."""

from dataclasses import dataclass, field
from typing import Any

import logifold
from logifold.cli.named_models import imported, read_build, running
from logifold.data.settings import DataSettings
from logifold.errors import DamageError, LogifoldError
from logifold.setting import setting

ARGUMENTS = ("SOCIETY",)


@dataclass
class Settings:
    val: str | None = setting(None, "module:function that gives your own validation loader or data module.")
    build: dict[str, str] = setting(
        {},
        "For each run whose network the society cannot rebuild: build.RUN=module:function, timm:NAME or "
        "hf:NAME.",
    )
    data: DataSettings = field(default_factory=DataSettings)


def main(path: str, overrides: list[str]) -> None:

    society = logifold.Society(path)
    if problems := society.damage():
        raise DamageError("\n  ".join([f"The society at {path} is damaged:", *problems]))
    print(f"The society at {path} is whole: {len(society)} members.")
    if not (able := [member for member in society.members.values() if member.weights is not None]):
        return
    try:
        settings, val = _validation(society, overrides)
        build = read_build(settings.build, society, able)
    except LogifoldError as error:
        if overrides:
            raise
        print(f"No member was run. {error}")
        val = build = None
    if problems := society.check(val, build):
        raise LogifoldError("\n  ".join(["Some members fail when they are run:", *problems]))
    if val is not None:
        print(f"{len(able)} were run, and gave the outputs that they stored.")


def _validation(society: "logifold.Society", overrides: list[str]) -> tuple[Settings, Any]:
    from logifold.cli.data_record import read_over_data, require_data

    settings = read_over_data(Settings, society, overrides)
    if settings.val is not None:
        given = imported(settings.val)
        with running(settings.val, "It must take no arguments."):
            return settings, given() if callable(given) else given
    require_data(society, overrides)

    from logifold.data.load import load_data

    data = load_data(settings.data)
    is_folded = getattr(society.validation, "folds", None) is not None
    return settings, data.replace(val=data.pooled()) if is_folded else data
