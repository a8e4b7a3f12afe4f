"""A pool's manifest: the classes, the charts, and the files that hold their outputs."""

import glob
import re
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from logifold.errors import LogifoldError
from logifold.files import natural_order
from logifold.limits import MAX_CHARTS, MAX_FOLDS, MAX_MANIFEST_BYTES, MAX_NAME_LENGTH
from logifold.plain_yaml import Bare, parse
from logifold.pools.files import File
from logifold.voting.outputs import check_kind
from logifold.voting.targets import Atlas, ClassName, Targets, check_classes, resolve_targets

SPLITS = ("val", "test")
SETTINGS = ("header", "id", "separator", "key")
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_NOTHING = ("", "~", "null", "Null", "NULL")
_TRUTH = {"true": True, "yes": True, "false": False, "no": False}


@dataclass(frozen=True)
class Manifest:
    """What a manifest declares.

    Attributes:
        atlas: The classes, and each chart's targets.
        kinds: Each chart's kind of output.
        outputs: By split, each chart's file, or one for each fold.
        labels: By split, the files of labels. The test split may have none.
    """

    atlas: Atlas
    kinds: dict[str, str]
    outputs: dict[str, dict[str, list[File]]]
    labels: dict[str, list[File]]


def read_manifest(path: Path) -> Manifest:
    """Read and check a manifest, without opening the files that it names."""
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_MANIFEST_BYTES + 1)
    except OSError as error:
        raise LogifoldError(
            f"The manifest {path} cannot be read ({error.strerror}). Give the path of a pool's YAML file."
        ) from error
    try:
        if len(data) > MAX_MANIFEST_BYTES:
            raise LogifoldError(
                f"a manifest's size limit is {MAX_MANIFEST_BYTES // 2**20} MiB. Leave out `targets` where "
                "they equal `classes`, or use fewer charts."
            )
        return _manifest(parse(data), path.parent)
    except LogifoldError as error:
        raise LogifoldError(f"{path}: {error}") from error


def _manifest(document: Any, folder: Path) -> Manifest:
    top = _entry(document, "The manifest", ("classes", "labels", "charts"), SETTINGS)
    classes = parse_classes(top["classes"])
    defaults = {setting: top[setting] for setting in SETTINGS if setting in top}
    entry = defaults | _entry(top["labels"], "`labels`", ("val",), ("test", "groups", *SETTINGS))
    owners = {"val": "Validation labels", "test": "Test labels"}
    labels = {split: _files(entry, split, folder, owners[split]) for split in SPLITS if split in entry}

    entries = top["charts"]
    if not isinstance(entries, list) or not entries:
        raise LogifoldError("`charts` must be a list of one chart or more, each starting with `- name:`.")
    if len(entries) > MAX_CHARTS:
        raise LogifoldError(f"There are {len(entries):,} charts; the limit is {MAX_CHARTS:,}. Use fewer.")
    every_class = resolve_targets(classes, None, "")
    by_text = {str(name): name for name in classes}
    charts: dict[str, Targets] = {}
    kinds: dict[str, str] = {}
    outputs: dict[str, dict[str, list[File]]] = {split: {} for split in SPLITS}
    for number, entry in enumerate(entries, 1):
        named = isinstance(entry, dict) and "name" in entry
        name = _name(entry["name"], f"The name of chart {number}") if named else ""
        owner = f"Chart {name!r}" if named else f"Chart {number}"
        entry = _entry(entry, owner, ("name", "kind", *SPLITS), ("targets", *SETTINGS))
        entry = defaults | entry | {"key_is_default": "key" not in entry}
        if name in charts:
            raise LogifoldError(f"The chart name {name!r} is used twice. Give each chart its own name.")
        kinds[name] = check_kind(_text(entry["kind"], f"{owner}: `kind`"), owner)
        charts[name] = every_class
        if "targets" in entry:
            charts[name] = resolve_targets(classes, _targets(entry["targets"], by_text, owner), name)
        for split in SPLITS:
            outputs[split][name] = _files(entry, split, folder, owner)
    return Manifest(Atlas(classes, charts), kinds, outputs, labels)


def _entry(value: Any, owner: str, required: tuple[str, ...], optional: tuple[str, ...]) -> dict[str, Any]:
    """A mapping with the right keys, less those that were left empty."""
    known = required + optional
    if not isinstance(value, dict):
        raise LogifoldError(f"{owner} must be a mapping with the keys {', '.join(required)}.")
    for key in value:
        if key not in known:
            close = get_close_matches(key[:MAX_NAME_LENGTH].lower(), known, n=1)
            remedy = f"Did you mean `{close[0]}`?" if close else f"The keys are {', '.join(known)}."
            raise LogifoldError(f"{owner} has the unknown key `{key[:MAX_NAME_LENGTH]}`. {remedy}")
    entry = {
        key: item
        for key, item in value.items()
        if key == "name" or not (isinstance(item, Bare) and item in _NOTHING)
    }
    for key in required:
        if key not in entry:
            choices = ": logits, probs or log-probs" if key == "kind" else ""
            raise LogifoldError(f"{owner} has no `{key}`. Add it{choices}.")
    return entry


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise LogifoldError(f"{what} must be one piece of text. Quote it if it holds a colon or brackets.")
    return str(value)


def _name(value: Any, what: str) -> str:
    name = _text(value, what)
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise LogifoldError(
            f"{what} has {len(name):,} characters; it needs one, and the limit is {MAX_NAME_LENGTH}. "
            "Rename it, or quote it if it starts with #, & or !."
        )
    return name


def _is_integer(value: Any) -> bool:
    return isinstance(value, Bare) and len(value) <= MAX_NAME_LENGTH and bool(_INTEGER.fullmatch(value))


def parse_classes(value: Any) -> tuple[ClassName, ...]:
    """The classes in a list of plain YAML: integers if all are unquoted decimals, and otherwise text."""
    if not isinstance(value, list):
        raise LogifoldError("`classes` must be a list of names, such as [cat, dog].")
    names = [_name(name, "A name in `classes`") for name in value]
    return check_classes([int(name) for name in names] if all(map(_is_integer, value)) else names)


def _targets(value: Any, by_text: dict[str, ClassName], owner: str) -> list[list[ClassName]]:
    if not isinstance(value, list):
        raise LogifoldError(f"{owner}: `targets` must be a list with one entry per output.")
    what = f"{owner}: a class in `targets`"
    groups = [target if isinstance(target, list) else [target] for target in value]
    texts = [[_name(name, what) for name in group] for group in groups]
    return [[by_text.get(text, text) for text in group] for group in texts]


def matching_paths(folder: Path, name: str) -> list[Path]:
    """The file of that name, or else those that it matches as a pattern, with 2 before 10."""
    if (folder / name).exists() or "*" not in name:
        return [folder / name]
    found = [folder / path for path in glob.glob(name, root_dir=folder)]  # noqa: PTH207
    if len(found) > MAX_FOLDS:
        raise LogifoldError(f"{name!r} matches {len(found):,} files; the limit is {MAX_FOLDS} folds.")
    return sorted(sorted(found), key=natural_order) or [folder / name]


def _files(entry: dict[str, Any], split: str, folder: Path, owner: str) -> list[File]:
    settings: dict[str, Any] = {"key_is_default": entry.get("key_is_default", False)}
    if "groups" in entry and split == "val":
        settings["groups"] = _text(entry["groups"], f"{owner}: `groups`")
    for setting in SETTINGS:
        value = entry.get(setting)
        if setting == "key" and isinstance(value, dict):
            value = _entry(value, f"{owner}: `key`", (), SPLITS).get(split)
        if value is None:
            continue
        settings[setting] = text = _text(value, f"{owner}: `{setting}`")
        if setting == "header" or (setting == "id" and isinstance(value, Bare)):
            settings[setting] = int(text) if _is_integer(value) else _TRUTH.get(text.lower(), text)
        elif setting == "separator" and text == r"\t":
            settings[setting] = "\t"
    names = (
        entry[split]
        if isinstance(entry[split], list) and 0 < len(entry[split]) <= MAX_FOLDS
        else [entry[split]]
    )
    paths = (path for name in names for path in matching_paths(folder, _text(name, f"{owner}: `{split}`")))
    return [File(path, owner, **settings) for path in paths]
