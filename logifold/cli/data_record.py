"""The data that a society was made from, kept with it so that later commands need not be told."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from logifold.cli.settings import literal, read_settings
from logifold.data.settings import DataSettings
from logifold.errors import LogifoldError
from logifold.society.society import Society

T = TypeVar("T")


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


def settings_with_data(schema: type[T], society: Society, overrides: list[str]) -> T:
    """Read a command's settings, whose ``data`` is that of the society's run unless they say otherwise.

    ``data=NAME`` is short for ``data.name=NAME``.
    """
    overrides = [
        f"data.name={item[5:]}" if item.startswith("data=") and item[5:6] != "{" else item
        for item in overrides
    ]
    note = society.read_note("data")
    renamed = any(item.startswith(("data.name=", "data.parts=", "data={")) for item in overrides)
    if not note:
        if not renamed:
            raise LogifoldError(
                f"The society at {society.path} was not made by `logifold run`, so its data is not known. "
                "Give data=NAME, a .npz file or a folder of images."
            )
        return read_settings(schema, overrides)
    data = note["settings"]
    for holder, key in _paths(data):
        beside = society.path / note["relative"].get(holder[key], "")
        if holder[key] in note["relative"] and beside.exists():
            holder[key] = os.path.normpath(beside)
    if renamed:
        data["parts"] = []
    return read_settings(schema, overrides, {"data": literal(data)})
