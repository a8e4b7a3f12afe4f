"""Reading a member's record. All that formats 1 and 2 need is here."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Protocol

from logifold.errors import DamageError
from logifold.files import read_document
from logifold.members.member import Body, Cut, Head, Lineage, Member, Probe, Role, Step
from logifold.members.precision import Precision
from logifold.models.calling import Call
from logifold.models.layout import Form, Layout, Selection

Record = dict[str, Any]

#: The batch that a run's hooks are taken to have seen, if its record does not say: inputs, then labels.
_USUAL_HOOKS = {"blanks": [[0], [1, "int64", []]], "before": 0, "names": []}
_ROLES: dict[str, Role] = {"harvest": "epoch", "average": "mean", "view": "view", "add": "added"}


class Folder(Protocol):
    """What an old record leaves to the rest of its society."""

    @property
    def header(self) -> Record:
        """The contents of ``society.json``."""

    def read_note(self, name: str, strict: bool = False) -> Record:
        """With ``strict``, a lost note raises `DamageError`."""

    def member_path(self, name: str) -> Path:
        """Where a member's record is."""


def read_member(record: Record, folder: Folder) -> Member:
    """The member of a record in any format."""
    if "bodies" not in record:
        return _old_member(record, folder)
    typed: Record = {
        "head": Head(**record["head"]),
        "bodies": list(map(_body, record["bodies"])),
        "lineage": Lineage(**record["lineage"]),
    }
    return Member(**record | typed)


def _body(record: Record) -> Body:
    typed: Record = {
        "call": Call.read(record["call"]),
        "precision": Precision(**record["precision"]),
        "probe": record["probe"] and Probe(**record["probe"]),
        "cuts": record["cuts"] and [Cut(**cut) for cut in record["cuts"]],
    }
    return Body(**record | typed)


def _old_member(record: Record, folder: Folder) -> Member:
    lineage = Lineage(**record["lineage"])
    role = _ROLES.get(lineage.operation, "child")
    if role == "added" and record["run_id"]:
        role = "epoch"
    label, _, tag = record["name"].rpartition("/")
    is_in_series = role in ("epoch", "mean", "view")
    bodies, kind = _old_bodies(record, lineage)
    return Member(
        **{
            key: record[key]
            for key in ("name", "run", "targets", "run_id", "epoch", "step", "outputs", "number", "joined")
        },
        head=Head(kind, record.get("merge")),
        bodies=bodies,
        role=role,
        label=label if is_in_series else None,
        tag=re.sub(r"\.\d+$", "", tag) if is_in_series else None,
        recipe=_recipe(record, folder),
        lineage=lineage,
        trained_on=_trained_on(record, folder),
    )


def _old_bodies(record: Record, lineage: Lineage) -> tuple[list[Body], str]:
    """The bodies, and the kind of their outputs."""
    if record["weights"] is None:
        return [], record["kind"]
    settings = lineage.settings
    network, call = _old_network(record["network"], record["place"])
    # A record without `hardware` says nothing of batch hooks, though they shaped a harvest's outputs.
    if lineage.operation == "harvest" and "hardware" not in settings and network["name"] == "custom":
        call = _old_call(_USUAL_HOOKS, record["place"])
    body = Body(
        network,
        call,
        _old_steps(record["transform"], record["run"]),
        Precision(str(settings.get("precision", "32-true")), settings.get("hardware")),
        record["weights"],
        data_hooks=settings.get("datamodule"),
        shape=settings.get("shape"),
        size=settings.get("size"),
    )
    if network["name"] != "folded":
        return [body], record["kind"]
    body = replace(body, network=network["parent"], call=Call.read(network["call"]))
    starts = [f"folds.{number}." for number in range(network["k"])]
    folds = [
        {key.removeprefix(start): ref for key, ref in body.weights.items() if key.startswith(start)}
        for start in starts
    ]
    return [replace(body, weights=weights) for weights in folds], network["kind"]


def _old_steps(transform: list[Step] | str | None, run: str) -> list[Step]:
    steps = [{"name": "custom"}] if isinstance(transform, str) else transform or []
    return [step | {"run": run} if step["name"] == "custom" else step for step in steps]


def _old_network(settings: Record, place: str | None) -> tuple[Record, Call]:
    """A network's settings held its hooks, which are now part of its call."""
    settings = dict(settings)
    call = Call(place=place)
    if hooks := settings.pop("hooks", None):
        settings["whole"] = True
        call = _old_call(hooks, place)
    elif settings["name"] in ("headed", "widened"):
        settings["parent"], call = _old_network(settings["parent"], place)
    elif settings["name"] == "folded":
        settings["parent"], inner = _old_network(settings["parent"], settings.pop("place"))
        settings["call"] = asdict(inner)
    elif settings["name"] == "married":
        settings["parents"] = list(map(_old_parent, settings["parents"]))
    return settings, call


def _old_parent(parent: Record) -> Record:
    network, call = _old_network(parent["network"], parent["place"])
    return {key: parent[key] for key in ("targets", "kind", "merge")} | {
        "network": network,
        "call": asdict(call),
    }


def _old_call(hooks: Mapping[str, Any], place: str | None) -> Call:
    inputs = _old_selection(hooks["before"])

    def form(key: Any, dtype: str | None = None, shape: list[int] | None = None) -> Form:
        if dtype is not None:
            return {"tensor": dtype, "shape": shape}
        return {} if any(path == [key] for _, path in inputs) else {"column": "text"}

    items = [[blank[0], form(*blank)] for blank in hooks["blanks"]]
    layout = Layout({"list" if all(isinstance(key, int) for key, _ in items) else "dict": items}, inputs)
    arguments = _old_selection(hooks["after"]) if "after" in hooks else None
    return Call(layout, hooks["names"], arguments=arguments, place=place)


def _old_selection(where: Any) -> Selection:
    if isinstance(where, list | dict):
        return [
            [key, [item]] for key, item in (where.items() if isinstance(where, dict) else enumerate(where))
        ]
    return [[None, [] if where is None else [where]]]


def _recipe(record: Record, folder: Folder) -> Record:
    """That of the nearest of the member and its first parents that was trained from fresh weights."""
    lineage = record["lineage"]
    if lineage["parents"] and lineage["operation"] != "clone":
        with suppress(DamageError):
            parent = read_document(folder.member_path(lineage["parents"][0]))
            # A later member may have taken the name of a parent that was removed.
            if parent["number"] < record["number"]:
                return parent["recipe"] if "bodies" in parent else _recipe(parent, folder)
    return {**(lineage["settings"].get("recipe") or {}), "epochs": lineage["cost"].get("epochs")}


def _trained_on(record: Record, folder: Folder) -> list[str]:
    """A note named the runs that trained on validation rows, and each set listed those ``cleared`` on it."""
    run = record["run_id"] or record["run"]
    header = folder.header
    try:
        is_noted = run in folder.read_note("trained", strict=True)
    except DamageError:
        # The note named some run, and there is no telling which.
        is_noted = True
    sets = [{"key": header["validation"], "cleared": header.get("cleared", [])}, *header.get("replaced", [])]
    return [each["key"] for each in sets if is_noted and run not in each.get("cleared", [])]
