"""The data that a society was made from, kept with it so that later commands need not be told."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from logifold.cli.settings import given_keys, literal, read_settings
from logifold.data.settings import DataSettings
from logifold.errors import LogifoldError
from logifold.society.society import Society

T = TypeVar("T")

_NAME_IT = "Give data=NAME, a .npz file or a folder of images."


def _paths(data: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """The places in the data's settings that may hold a path."""
    return [(data, "root"), (data, "name"), *((part, "name") for part in data["parts"])]


def remember_data(society: Society, settings: DataSettings) -> None:
    """Record the settings, with each path also relative to the society so that both can move together."""
    from logifold.data.arrays import DOWNLOADS

    data = asdict(settings)
    texts = [holder[key] for holder, key in _paths(data)]
    # A bare word is a data set's name, even if a folder of that name lies here.
    relative = {
        text: os.path.relpath(Path(text).expanduser(), society.path)
        for text in texts
        if Path(text).expanduser().exists() and (text == settings.root or text not in ("digits", *DOWNLOADS))
    }
    with society.edit_note("data") as note:
        note.update(settings=data, relative=relative)


def names_data(overrides: Sequence[str]) -> bool:
    """Whether some overrides say which data to load."""
    return not given_keys(overrides).isdisjoint({"data.name", "data.parts"})


def require_data(society: Society, overrides: Sequence[str], remedy: str = _NAME_IT) -> None:
    """Refuse to go on with data that is neither recorded nor named."""
    if not society.read_note("data") and not names_data(overrides):
        raise LogifoldError(
            f"The society at {society.path} was not made by `logifold run`, so its data is not known. "
            f"{remedy}"
        )


def settings_with_data(schema: type[T], society: Society, overrides: Sequence[str]) -> T:
    """`read_over_data` for a command that cannot do without data."""
    require_data(society, overrides)
    return read_over_data(schema, society, overrides)


def read_over_data(schema: type[T], society: Society, overrides: Sequence[str]) -> T:
    """Read a command's settings, whose ``data`` is that of the society's run unless they say otherwise."""
    note = society.read_note("data")
    if not note:
        return read_settings(schema, overrides)
    data = note["settings"]
    for holder, key in _paths(data):
        beside = society.path / note["relative"].get(holder[key], "")
        if holder[key] in note["relative"] and beside.exists():
            holder[key] = os.path.normpath(beside)
    if names_data(overrides):
        data["parts"] = []
    return read_settings(schema, overrides, {"data": literal(data)})
