"""Reading ``key=value`` settings and YAML configs onto a dataclass."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar, get_args, get_type_hints

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from logifold.errors import LogifoldError, listing, suggestion
from logifold.limits import MAX_MANIFEST_BYTES
from logifold.plain_yaml import check_limits

T = TypeVar("T")


def separate(schema: type, arguments: Sequence[str], n_positional: int) -> tuple[list[str], list[str]]:
    """Tell positional arguments from settings. A path may hold ``=``, as Lightning's checkpoints do."""
    keys = {field.name for field in fields(schema)}
    positional: list[str] = []
    settings: list[str] = []
    for argument in arguments:
        key, equals, _ = argument.partition("=")
        is_setting = equals and key.split(".")[0] in keys
        if not is_setting and len(positional) < n_positional and not argument.startswith("--"):
            positional.append(argument)
        elif is_setting:
            settings.append(argument)
        elif equals and not argument.startswith("--"):
            raise LogifoldError(f"There is no setting {key!r}. {suggestion(key, sorted(keys))}")
        else:
            raise LogifoldError(f"Cannot use the argument {argument!r}. Settings are written key=value.")
    return positional, settings


def read_settings(schema: type[T], overrides: Sequence[str], *layers: Mapping[str, Any]) -> T:
    """The schema's defaults, under each layer of config in turn, under the overrides."""
    config = OmegaConf.structured(schema)
    # OmegaConf 2.3 follows a `${key}` while it merges, and would look for the key in that layer alone.
    whole = DictConfig(OmegaConf.to_container(config))
    for target in (whole, config):
        # One value at a time, since not every error of OmegaConf's names its key.
        for key, single in itertools.chain.from_iterable(map(_singly, layers)):
            with _refusing(key):
                target.merge_with(OmegaConf.create(single, parent=whole))
    for override in overrides:
        key, text = _split(override)
        with _refusing(key):
            _override(schema, config, key, text)
    with _refusing():
        return OmegaConf.to_object(config)  # type: ignore[return-value]


def _singly(layer: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each value's dotted key, and a layer that holds that value alone."""
    for key, value in layer.items():
        if isinstance(value, dict) and value:
            yield from ((f"{key}.{inner}", {key: single}) for inner, single in _singly(value))
        else:
            yield str(key), {key: value}


def given_keys(overrides: Sequence[str]) -> set[str]:
    """The keys that some overrides set, with those directly inside a mapping.

    >>> sorted(given_keys(["data=mnist", "recipe={lr: 1}"]))
    ['data.name', 'recipe', 'recipe.lr']
    """
    keys = set()
    for key, text in map(_split, overrides):
        keys.add(key)
        # Text that is no mapping is for `read_settings` to take or refuse.
        with suppress(LogifoldError), _refusing(key):
            value = _parse(text)
            if isinstance(value, dict):
                keys.update(f"{key}.{inner}" for inner in value)
    return keys


def _split(override: str) -> tuple[str, str]:
    """The key and the text of its value. ``data=NAME`` is short for ``data.name=NAME``."""
    key, _, text = override.partition("=")
    return "data.name" if key == "data" and not text.startswith("{") else key, text


def _parse(text: str) -> Any:
    check_limits(text)
    return OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore[index, call-overload]


def _override(schema: type, config: DictConfig, key: str, text: str) -> None:
    # Text is taken as typed: YAML would read `010` as 8 and cut `run #1` short.
    value = literal(text) if _is_text(schema, key) and text != "null" else _parse(text)
    try:
        if isinstance(value, list | dict) and OmegaConf.is_config(_present(config, key)):
            OmegaConf.update(config, key, OmegaConf.create(value, parent=config))
        else:
            # OmegaConf 2.3 cannot merge into a null.
            OmegaConf.update(config, key, value, merge=False)
    except (AssertionError, OmegaConfBaseException) as error:
        # The first is how OmegaConf 2.3 refuses a key inside a null.
        for outer in itertools.accumulate(key.split(".")[:-1], "{}.{}".format):
            if _present(config, outer) is None:
                raise ValueError(f"{outer!r} is not set, so give all of it, as {outer}=...") from error
        raise


def _present(config: DictConfig, key: str) -> object:
    return OmegaConf.select(config, key, default=..., throw_on_resolution_failure=False)


@contextmanager
def _refusing(key: str = "") -> Iterator[None]:
    """Turn a failure to read the setting ``key`` into one line that names it."""
    try:
        yield
    except LogifoldError:
        raise
    except (OmegaConfBaseException, yaml.YAMLError, RecursionError, TypeError, ValueError) as error:
        found = str(getattr(error, "full_key", None) or "")
        # Inside a list, OmegaConf names only the last part of a key.
        is_whole = bool(found) and (found.startswith(key) or key.startswith(f"{found}."))
        owner: Any = getattr(error, "object_type", None)
        if isinstance(error, ConfigKeyError | ConfigAttributeError) and is_dataclass(owner):
            unknown = repr(found) if is_whole else f"{error.key!r} under {key!r}"
            remedy = suggestion(str(error.key), sorted(one.name for one in fields(owner)))
            raise LogifoldError(f"There is no setting {unknown}. {remedy}") from error
        key = found if is_whole else key
        message = f"Wrong setting{f' {key!r}' if key else ''}: {_cause(error)}"
        if isinstance(error, TypeError):
            message += ". A list is written [a, b], and settings by key {key: value}."
        raise LogifoldError(message) from error


def _cause(error: Exception) -> str:
    return " ".join(str(error).split("\n    full_key")[0].split())


def literal(value: Any) -> Any:
    """Plain data whose text OmegaConf reads back as it is, calling no resolver."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _is_text(schema: Any, key: str) -> bool:
    for part in key.split("."):
        if not is_dataclass(schema):
            return False
        schema = get_type_hints(schema).get(part)
    return schema is str or set(get_args(schema)) == {str, type(None)}


def shipped_configs() -> dict[str, Path]:
    """The run configs inside the package, by name. Subfolders hold their parts, and other tools' files."""
    root = Path(str(files("logifold.conf")))
    return {path.stem: path for path in sorted(root.glob("*.yaml"))}


def config_path(name: str) -> Path:
    """The file of a shipped config, or the file that is named."""
    shipped = shipped_configs()
    path = shipped.get(name, Path(name).expanduser())
    if not path.is_file():
        raise LogifoldError(
            f"There is no config {name!r}. Give a YAML file, or one of {listing(shipped, 40)}."
        )
    return path


def read_config(name: str) -> DictConfig:
    """A shipped config by its name, or a YAML file."""
    path = config_path(name)
    if path.stat().st_size > MAX_MANIFEST_BYTES:
        raise LogifoldError(f"{path} is larger than the limit of {MAX_MANIFEST_BYTES:,} bytes for a config.")
    try:
        check_limits(path.read_bytes())
        with path.open("rb") as file:
            config = OmegaConf.load(file)
    except (OmegaConfBaseException, yaml.YAMLError, RecursionError, OSError) as error:
        raise LogifoldError(f"{path} is not a YAML config: {_cause(error)}") from error
    if not isinstance(config, DictConfig):
        raise LogifoldError(f"{path} must hold settings by key, not a list.")
    return config


def describe(schema: type) -> str:
    """Every setting with its default and its help, for ``--help``."""
    lines = (f"  {f'{key}={default}':<30} {help}" for key, default, help in each_setting(schema))
    return "\n".join(map(str.rstrip, lines))


def each_setting(schema: type) -> Iterator[tuple[str, str, str]]:
    """Each one's dotted key, its default as it would be typed, and its help."""
    return _settings(schema, OmegaConf.to_container(OmegaConf.structured(schema)), "")


def _settings(schema: type, defaults: Any, prefix: str) -> Iterator[tuple[str, str, str]]:
    helps = {one.name: one.metadata.get("help", "") for one in fields(schema)}
    for key, kind in get_type_hints(schema).items():
        if isinstance(kind, type) and is_dataclass(kind):
            yield from _settings(kind, defaults[key], f"{prefix}{key}.")
        else:
            default = yaml.safe_dump([defaults[key]], default_flow_style=True, width=10_000).strip()[1:-1]
            yield f"{prefix}{key}", default, helps[key]
