"""Add saved outputs, checkpoints or a pretrained classifier to a society.

SOURCE is one of:
  a file of validation outputs, with labels= and kind=
  a checkpoint, a state dict or a folder of .ckpt files, with network=
  torchvision:NAME, timm:NAME or hf:NAME, a pretrained classifier with its own preprocessing
  module:function, your own code that returns a trained module, or (module, transform)

A model answers the validation split of the society's data, or of data=, as images in 0..1."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import logifold
from logifold.cli.named_models import LIBRARY, input_shape, is_named, named_network, running
from logifold.cli.settings import read_settings
from logifold.data.settings import DataSettings
from logifold.errors import LogifoldError
from logifold.setting import setting

ARGUMENTS = ("SOCIETY", "NAME", "SOURCE")


@dataclass
class Settings:
    targets: str | None = setting(
        None,
        "[cat, [dog, fox]] with one entry per output, {dog: [151-268], cat: [tabby]} to merge the model's "
        "outputs by position or name, or a YAML file of either.",
    )
    kind: str | None = setting(None, "logits, probs or log-probs. Saved outputs must say.")
    classes: str | None = setting(
        None, "[cat, dog, fox] or a YAML file of that list, for a new society. By default those of the data."
    )
    labels: str | None = setting(None, "The file of validation labels, for saved outputs.")
    network: str | None = setting(
        None,
        "For checkpoints: fast, {name: mlp, widths: [64]}, torchvision:NAME, timm:NAME, hf:NAME or "
        "module:function.",
    )
    size: int | None = setting(
        None, "The side in pixels at which a torchvision or timm model sees images, if not its own."
    )
    header: bool | None = setting(
        None,
        "As in a pool's manifest, these four settle how both files are read. Where the labels need another "
        "value, give it as labels_header and so on.",
    )
    id: str | None = None
    separator: str | None = None
    key: str | None = None
    labels_header: bool | None = None
    labels_id: str | None = None
    labels_separator: str | None = None
    labels_key: str | None = None
    data: DataSettings = field(default_factory=DataSettings)


def main(path: str, name: str, source: str, overrides: list[str]) -> None:
    from logifold.cli.data_record import names_data, read_over_data, remember_data, require_data
    from logifold.cli.finishing import console
    from logifold.files import local_path

    folder = local_path(path, "A society")
    existing = logifold.Society(folder) if (folder / "society.json").exists() else None
    if existing is None:
        settings = read_settings(Settings, overrides)
    else:
        settings = read_over_data(Settings, existing, overrides)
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

    if is_model and existing is not None:
        require_data(existing, overrides)
    elif is_model and not names_data(overrides):
        raise LogifoldError(
            f"There is no society at {path}. To create one, give data=NAME, a file or a folder."
        )

    before = {} if existing is None else existing.members
    add = partial(_add_model if is_model else _add_outputs, name=name, source=source, settings=settings)
    knows_classes = is_model or settings.classes is not None
    if existing is None and knows_classes:
        _create(folder, add)
    else:
        add(folder)
    society = logifold.Society(folder)
    # Members that came another way may expect other inputs than these.
    has_first_weights = is_model and all(member.weights is None for member in before.values())
    if has_first_weights and not society.read_note("data"):
        remember_data(society, settings.data)
    evidence = society.evidence([member.name for member in society.members.values() if member.run == name])
    for chart in evidence.atlas.charts:
        event = "was a member already" if chart in before else "joined"
        accuracy = f"{evidence.accuracy(chart):.2%} on the validation rows of its classes"
        console().print(f"{chart} {event}: {accuracy}", soft_wrap=True)


def _create(folder: Path, add: Callable[[Path], None]) -> None:
    """Make a society together with its first member, so that one that is refused leaves nothing behind."""
    place = folder.absolute()
    nearest = next(path for path in (place, *place.parents) if path.is_dir())
    with TemporaryDirectory(prefix=".logifold-", dir=nearest) as scratch:
        draft = Path(scratch, "society")
        add(draft)
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            # It fails if another process has made the society meanwhile.
            with suppress(OSError):
                draft.rename(folder)
                return
    # A folder that is there is never replaced, and the draft has shown that the member is sound.
    add(folder)


def _add_outputs(folder: Path, name: str, source: str, settings: Settings) -> None:
    from logifold.society.adding.addition import Addition

    society = logifold.Society(folder, _classes(settings))
    reading = {"outputs": _reading(settings, ""), "labels": _reading(settings, "labels_")}
    targets = _targets(settings, society)
    addition = Addition(
        society, name, targets=targets, kind=settings.kind, val=settings.labels, reading=reading
    )
    addition.add(source)


def _reading(settings: Settings, prefix: str) -> dict[str, Any]:
    """The keywords of a `File`, from the settings that start with ``prefix`` or else from the shared ones."""
    reading: dict[str, Any] = {"typed_prefix": prefix}
    for key in ("header", "id", "separator", "key"):
        value = getattr(settings, prefix + key)
        reading[key] = getattr(settings, key) if value is None else value
    column = reading["id"] or ""
    reading["id"] = False if column == "false" else int(column) if column.isdecimal() else column or None
    reading["separator"] = (reading["separator"] or "").replace("\\t", "\t") or None
    return reading


def _add_model(folder: Path, name: str, source: str, settings: Settings) -> None:
    import torch

    from logifold.data.load import load_data
    from logifold.society.adding.addition import Addition

    data = load_data(settings.data)
    is_new = not (folder / "society.json").exists()
    society = logifold.Society(folder, _classes(settings) or (data.classes if is_new else None))
    targets = _targets(settings, society)
    shapes = {tuple(shape) for shape in map(input_shape, society.members.values()) if shape}
    if shapes - {tuple(data.shape)}:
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


def _plain_yaml(text: str, key: str) -> Any:
    """A setting's list or mapping, typed in place or kept in a file, with names as they were written."""
    from logifold.limits import MAX_MANIFEST_BYTES
    from logifold.plain_yaml import parse

    path = Path(text).expanduser()
    in_place = text.lstrip().startswith(("[", "{"))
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
