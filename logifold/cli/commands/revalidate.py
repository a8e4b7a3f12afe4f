"""Run the members on fresh labelled rows, which become the validation set. Nothing is retrained.

The rows are those of val=module:function, all those of data=NAME, or those of labels=FILE if every member is
given saved outputs."""

from dataclasses import dataclass, field
from typing import Any

import logifold
from logifold.cli.named_models import imported, read_build, running
from logifold.cli.settings import read_settings
from logifold.data.settings import DataSettings
from logifold.errors import LogifoldError

ARGUMENTS = ("SOCIETY",)


@dataclass
class Settings:
    #: module:function that gives a loader of the fresh rows.
    val: str | None = None
    #: A file of their labels.
    labels: str | None = None
    #: For each member that has no weights, its outputs on the fresh rows: outputs.NAME=FILE.
    outputs: dict[str, str] = field(default_factory=dict)
    #: Keep the present rows too.
    join: bool = False
    #: Bring back the validation set from before the latest revalidation instead.
    undo: bool = False
    #: Then say whether this accuracy can be promised.
    accuracy: float | None = None
    #: For each run whose network the society cannot rebuild: build.RUN=module:function, timm:NAME or hf:NAME.
    build: dict[str, str] = field(default_factory=dict)
    data: DataSettings = field(default_factory=DataSettings)


def main(path: str, overrides: list[str]) -> None:
    from logifold.cli.data_record import settings_with_data
    from logifold.voting.rule import check_accuracy

    society = logifold.Society(path)
    has_data = any(item.startswith(("data=", "data.name=", "data.parts=")) for item in overrides)
    settings = (
        settings_with_data(Settings, society, overrides) if has_data else read_settings(Settings, overrides)
    )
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
