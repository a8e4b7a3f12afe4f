"""Apply one operation to a society, by default with the data of the run that made it.

OPERATION is extend, which adds the classes and validation rows that `data` has beyond the society's, or
one of these, each with its own settings:"""

from dataclasses import dataclass, field, fields

import logifold
from logifold.cli.config import GrowingSettings, Options, Step
from logifold.cli.settings import read_settings
from logifold.data.settings import DataSettings
from logifold.errors import LogifoldError, listing, suggestion
from logifold.evolution.registry import all_operations

ARGUMENTS = ("SOCIETY", "OPERATION")
OPERATIONS = all_operations()
__doc__ += "".join(f"\n  {name:<11} {', '.join(one.parameters)}" for name, one in OPERATIONS.items())


@dataclass
class Settings(Options, GrowingSettings):
    data: DataSettings = field(default_factory=DataSettings)


def main(path: str, operation: str, overrides: list[str]) -> None:
    from logifold.cli.data_record import remember_data, settings_with_data
    from logifold.cli.steps import check_step, choose_step, train_step

    if operation not in (names := [*OPERATIONS, "extend"]):
        raise LogifoldError(f"There is no operation {operation!r}. {suggestion(operation, names)}")

    from logifold.data.load import load_data

    society = logifold.Society(path)
    needs_data = operation == "extend" or OPERATIONS[operation].trains
    if needs_data:
        settings = settings_with_data(Settings, society, overrides)
    else:
        settings = read_settings(Settings, overrides)
    step = Step(**{key.name: getattr(settings, key.name) for key in fields(Options)}, operation=operation)
    if operation != "extend":
        check_step(step, society.classes)
    elif step.given():
        raise LogifoldError(f"extend takes no {listing(step.given())}, only `data`.")
    if not needs_data:
        choose_step(step, society)
        return

    data = load_data(settings.data)
    if operation != "extend":
        train_step(step, society, data, settings)
        return
    if missing := [name for name in society.classes if name not in data.classes]:
        raise LogifoldError(
            f"The data lacks the society's classes {listing(missing)}. Give the old data and then the new, "
            "as in data.parts=[{name: cifar10}, {name: cifar100, collapse: unclassified}]."
        )
    society.extend(data.classes, data.val_dataloader())
    remember_data(society, settings.data)
    print(f"The society has {len(society.classes)} classes and {len(data.val):,} validation rows.")
