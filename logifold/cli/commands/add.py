"""Add saved outputs, checkpoints or a pretrained classifier to a society.

SOURCE is one of:
  a file of validation outputs, with labels= and kind=
  a checkpoint, a state dict or a folder of .ckpt files, with network=
  torchvision:NAME, timm:NAME or hf:NAME, a pretrained classifier with its own preprocessing
  module:function, your own code that returns a trained module, or (module, transform)

A model answers the validation split of the society's data, or of data=, as images in 0..1."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import logifold
from logifold.cli.named_models import LIBRARY, input_shape, is_named, named_network, running
from logifold.cli.settings import read_settings
from logifold.data.settings import DataSettings
from logifold.errors import LogifoldError

ARGUMENTS = ("SOCIETY", "NAME", "SOURCE")


@dataclass
class Settings:
    #: [cat, [dog, fox]] with one entry per output, {dog: [151-268], cat: [tabby]} to merge the model's
    #: outputs by position or name, or a YAML file of either.
    targets: str | None = None
    #: logits, probs or log-probs. Saved outputs must say.
    kind: str | None = None
    #: [cat, dog, fox] or a YAML file of that list, for a new society. By default those of the data.
    classes: str | None = None
    #: The file of validation labels, for saved outputs.
    labels: str | None = None
    #: For checkpoints: fast, {name: mlp, widths: [64]}, torchvision:NAME, timm:NAME, hf:NAME or
    #: module:function.
    network: str | None = None
    #: The side in pixels at which a torchvision or timm model sees images, if not its own.
    size: int | None = None
    #: As in a pool's manifest, these four settle how both files are read. Where the labels need another
    #: value, give it as labels_header and so on.
    header: bool | None = None
    id: str | None = None
    separator: str | None = None
    key: str | None = None
    labels_header: bool | None = None
    labels_id: str | None = None
    labels_separator: str | None = None
    labels_key: str | None = None
    data: DataSettings = field(default_factory=DataSettings)


def main(path: str, name: str, source: str, overrides: list[str]) -> None:
    from logifold.cli.finishing import console
    from logifold.files import local_path

    folder = local_path(path, "A society")
    overrides = [re.sub(r"^data=(?!\{)", "data.name=", item) for item in overrides]
    settings = read_settings(Settings, overrides)
    if Path(source).suffix in (".pkl", ".pickle", ".joblib"):
        raise LogifoldError(
            f"Chart {name!r} ({source}) is a pickle, and reading it could run code. If you trust it, load it "
            "in Python and pass the estimator to society.add, or save its probabilities and add those."
        )
    is_model = settings.network is not None or (is_named(source) and not Path(source).exists())
    if is_model == (settings.labels is not None):
        raise LogifoldError(
            f"Chart {name!r} ({source}): give labels=FILE for saved outputs, or network= for checkpoints. "
            "A model takes its labels from the data."
        )
    if settings.size is not None and not LIBRARY.fullmatch(settings.network or source):
        raise LogifoldError("`size` is for torchvision and timm models. Leave it out, or set `data.size`.")

    with _nothing_left_behind(folder):
        add = _add_model if is_model else _add_outputs
        society, before = add(path, name, source, settings, overrides)
    evidence = society.evidence([member.name for member in society.members.values() if member.run == name])
    for chart in evidence.atlas.charts:
        event = "was a member already" if chart in before else "joined"
        accuracy = f"{evidence.accuracy(chart):.2%} on the validation rows of its classes"
        console().print(f"{chart} {event}: {accuracy}", soft_wrap=True)


@contextmanager
def _nothing_left_behind(folder: Path) -> Iterator[None]:
    """Take back a society that was created only for a member that is then refused."""
    had_folder, had_society = folder.exists(), (folder / "society.json").exists()
    try:
        yield
    finally:
        if not had_society and (folder / "society.json").exists() and not (folder / "members").exists():
            for file in (folder / "society.json", folder / ".lock", *folder.glob("notes/roster-*.json")):
                file.unlink(missing_ok=True)
            with suppress(OSError):
                (folder / "notes").rmdir()
                if not had_folder:
                    folder.rmdir()


def _add_outputs(
    path: str, name: str, source: str, settings: Settings, overrides: list[str]
) -> tuple["logifold.Society", set[str]]:
    from logifold.society.admission.adding import Addition

    def reading(prefix: str) -> dict[str, Any]:
        keys = ("header", "id", "separator", "key")
        given = {k: v for p in ("", prefix) for k in keys if (v := getattr(settings, p + k)) is not None}
        column, separator = given.get("id", ""), given.get("separator", "")
        return given | {
            "id": False if column == "false" else int(column) if column.isdecimal() else column or None,
            "separator": separator.replace("\\t", "\t") or None,
        }

    society = logifold.Society(path, _classes(settings))
    before, files = set(society.members), {"outputs": reading(""), "labels": reading("labels_")}
    targets = _targets(settings, society)
    try:
        Addition(society, name, targets=targets, kind=settings.kind, val=settings.labels, reading=files).add(
            source
        )
    except LogifoldError as error:
        # The readers word their remedies for a manifest.
        prefix = "labels_" if str(error).startswith("Labels (") else ""
        remedy = re.sub(r"`(header|id|separator|key)(: |(?=`))", rf"`{prefix}\1=", str(error))
        raise LogifoldError(remedy) from error
    return society, before


def _add_model(
    path: str, name: str, source: str, settings: Settings, overrides: list[str]
) -> tuple["logifold.Society", set[str]]:
    import torch

    from logifold.cli.data_record import remember_data, settings_with_data
    from logifold.data.load import load_data
    from logifold.society.admission.adding import Addition

    exists = Path(path, "society.json").expanduser().exists()
    society = logifold.Society(path, _classes(settings)) if exists else None
    if society is not None:
        settings = settings_with_data(Settings, society, overrides)
    elif not any(item.startswith(("data.name=", "data.parts=", "data=")) for item in overrides):
        raise LogifoldError(
            f"There is no society at {path}. To create one, give data=NAME, a file or a folder."
        )
    data = load_data(settings.data)
    society = society or logifold.Society(path, _classes(settings) or data.classes)
    before, targets = society.members, _targets(settings, society)
    if (shapes := {tuple(shape) for m in before.values() if (shape := input_shape(m))}) - {tuple(data.shape)}:
        raise LogifoldError(
            f"The society's members take images shaped {list(min(shapes))}, not {data.shape}. "
            "Set `data.size` and `data.channels` to match."
        )
    typed = settings.network or source
    outputs = None if isinstance(targets, dict) else len(targets or society.classes)
    module, transform = named_network(typed, settings.network is None, outputs, data.shape, settings.size)
    module.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    origin = {
        "shape": data.shape,
        **({"model": typed, "size": settings.size} if LIBRARY.fullmatch(typed) else {}),
    }
    addition = Addition(
        society,
        name,
        targets=targets,
        kind=settings.kind,
        val=data.val_dataloader(),
        transform=transform,
        origin=origin,
    )
    with running(f"Chart {name!r}", f"Check that it takes images shaped {data.shape}."):
        addition.add(*((module,) if settings.network is None else (source, module)))
    # Members that came another way may expect other inputs than these.
    if all(member.weights is None for member in before.values()) and not society.read_note("data"):
        remember_data(society, settings.data)
    return society, set(before)


def _plain_yaml(text: str, key: str) -> Any:
    """A setting's list or mapping, typed in place or kept in a file, with names as they were written."""
    from logifold.limits import MAX_MANIFEST_BYTES
    from logifold.plain_yaml import parse

    path, in_place = Path(text).expanduser(), text.lstrip().startswith(("[", "{"))
    if not in_place and not (path.is_file() and path.stat().st_size <= MAX_MANIFEST_BYTES):
        raise LogifoldError(
            f"`{key}` must be a list such as [cat, dog], or a YAML file of at most {MAX_MANIFEST_BYTES:,} "
            f"bytes, not {text!r}."
        )
    try:
        value = parse(os.fsencode(text) if in_place else path.read_bytes())
    except LogifoldError as error:
        raise LogifoldError(f"`{key}` ({text:.80}): {error}") from error
    if not isinstance(value, list | dict):
        raise LogifoldError(f"`{key}` ({text}) holds no YAML list. Write it as [cat, dog].")
    return value


def _classes(settings: Settings) -> Any:
    from logifold.pools.manifest import parse_classes

    return None if settings.classes is None else parse_classes(_plain_yaml(settings.classes, "classes"))


def _targets(settings: Settings, society: "logifold.Society") -> Any:
    named = {str(name): name for name in society.classes}

    def by_name(item: Any) -> Any:
        return [*map(by_name, item)] if isinstance(item, list) else named.get(str(item), str(item))

    value = None if settings.targets is None else _plain_yaml(settings.targets, "targets")
    if isinstance(value, dict):
        return {by_name(target): outputs for target, outputs in value.items()}
    return value and by_name(value)
