"""Run the members on fresh labelled rows, which become the validation set. Nothing is retrained.

The rows are those of val=module:function, all those of data=NAME, or those of labels=FILE if every member is
given saved outputs."""

from dataclasses import dataclass, field
from typing import Any

import logifold
from logifold.cli.named_models import imported, read_build, running
from logifold.data.settings import DataSettings
from logifold.errors import LogifoldError
from logifold.setting import setting

ARGUMENTS = ("SOCIETY",)


@dataclass
class Settings:
    val: str | None = setting(None, "module:function that gives a loader of the fresh rows.")
    labels: str | None = setting(None, "A file of their labels.")
    outputs: dict[str, str] = setting(
        {}, "For each member that has no weights, its outputs on the fresh rows: outputs.NAME=FILE."
    )
    join: bool = setting(False, "Keep the present rows too.")
    undo: bool = setting(False, "Bring back the validation set from before the latest revalidation instead.")
    accuracy: float | None = setting(None, "Then say whether this accuracy can be promised.")
    build: dict[str, str] = setting(
        {},
        "For each run whose network the society cannot rebuild: build.RUN=module:function, timm:NAME or "
        "hf:NAME.",
    )
    data: DataSettings = field(default_factory=DataSettings)


def main(path: str, overrides: list[str]) -> None:
    from logifold.cli.data_record import names_data, read_over_data
    from logifold.voting.rule import check_accuracy

    society = logifold.Society(path)
    has_data = names_data(overrides)
    settings = read_over_data(Settings, society, overrides)
    check_accuracy(settings.accuracy)
    if [has_data, settings.val is not None, settings.labels is not None, settings.undo].count(True) != 1:
        raise LogifoldError("Give one of val=module:function, data=NAME, labels=FILE and undo=true.")
    if settings.undo:
        society.restore_validation()
    else:
        run = [
            m for m in society.members.values() if m.weights is not None and m.name not in settings.outputs
        ]
        build = read_build(settings.build, society, run)
        with running("A network", "Check that the inputs are like those it was trained on."):
            society.revalidate(
                settings.labels or _loader(settings), build, outputs=settings.outputs, join=settings.join
            )
    print(f"The validation set has {len(society.evidence().labels):,} rows.")
    if settings.accuracy is not None:
        print(society.fit(accuracy=settings.accuracy).summary()["promise"]["message"])


def _loader(settings: Settings) -> Any:
    from torch.utils.data import ConcatDataset, DataLoader

    from logifold.data.load import load_data

    if settings.val is None:
        data = load_data(settings.data)
        return DataLoader(ConcatDataset([data.train, data.val, data.test]), data.batch_size)
    given = imported(settings.val)
    with running(settings.val, "It must take no arguments."):
        return given() if callable(given) else given
