"""Reading ``key=value`` settings and YAML configs onto a dataclass."""

import inspect
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar, get_args, get_type_hints

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from logifold.cli.mistakes import check_yaml, misfits
from logifold.errors import LogifoldError, listing, suggestion
from logifold.limits import MAX_MANIFEST_BYTES

T = TypeVar("T")


def separate(schema: type, arguments: Sequence[str], n_positional: int) -> tuple[list[str], list[str]]:
    """Tell positional arguments from settings. A path may hold ``=``, as Lightning's checkpoints do."""
    keys = {field.name for field in fields(schema)}
    positional, settings = list[str](), list[str]()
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


def read_settings(schema: type[T], overrides: Sequence[str], *layers: Any) -> T:
    """The schema's defaults, under each layer of config in turn, under the overrides."""
    config = OmegaConf.structured(schema)
    with _refusing(schema, *layers):
        # OmegaConf 2.3 follows a `${key}` while it merges, and would look for the key in that layer alone.
        whole = OmegaConf.merge(OmegaConf.to_container(config), *layers)
        config.merge_with(*(OmegaConf.create(layer, parent=whole) for layer in layers))
    for override in overrides:
        _override(schema, config, override)
    with _refusing(schema):
        return OmegaConf.to_object(config)  # type: ignore[return-value]


def _override(schema: type, config: DictConfig, override: str) -> None:
    key, _, text = override.partition("=")
    with _refusing(schema, key=key):
        if _is_text(schema, key) and text != "null":
            # As typed: YAML would read `010` as 8 and cut `run #1` short.
            return OmegaConf.update(config, key, literal(text))
        check_yaml(text)
        typed = OmegaConf.from_dotlist([override])
        (value,) = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"])).values()  # type: ignore[union-attr]
    with _refusing(schema, typed, key=key):
        try:
            if not isinstance(value, list | dict):
                config.merge_with_dotlist([override])
            elif OmegaConf.is_config(_present(config, key)):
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


def _present(config: DictConfig, key: str) -> Any:
    return OmegaConf.select(config, key, default=..., throw_on_resolution_failure=False)


@contextmanager
def _refusing(schema: type, *layers: Any, key: str = "") -> Iterator[None]:
    """Turn a failure to read the layers, or the override of ``key``, into one line that names the setting."""
    try:
        yield
    except LogifoldError:
        raise
    except (OmegaConfBaseException, yaml.YAMLError, RecursionError, TypeError, ValueError) as error:
        dotted = len(re.findall(r"[^.[\]]+", key))
        for layer in layers:
            plain = OmegaConf.to_container(layer) if OmegaConf.is_config(layer) else layer
            if misfit := next(misfits(schema, plain, dotted=dotted), None):
                raise LogifoldError(misfit) from error
        # Inside a list, OmegaConf names only the last part of a key.
        if (found := str(getattr(error, "full_key", None) or "")).startswith(key):
            key = found
        raise LogifoldError(f"Wrong setting{f' {key!r}' if key else ''}: {_cause(error)}") from error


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
        check_yaml(path.read_bytes())
        with path.open("rb") as file:
            config = OmegaConf.load(file)
    except (OmegaConfBaseException, yaml.YAMLError, RecursionError, OSError) as error:
        raise LogifoldError(f"{path} is not a YAML config: {_cause(error)}") from error
    if not isinstance(config, DictConfig):
        raise LogifoldError(f"{path} must hold settings by key, not a list.")
    return config


def describe(schema: type) -> str:
    """Every setting with its default and its comment, for ``--help``."""
    return "\n".join(_lines(schema, OmegaConf.to_container(OmegaConf.structured(schema)), ""))


def _lines(schema: type, defaults: Any, prefix: str) -> Iterator[str]:
    # A dataclass that was made at run time has no source, and holds its help in its fields.
    written = [base for base in schema.__mro__[::-1] if hasattr(inspect.getmodule(base), base.__name__)]
    source = "".join(map(inspect.getsource, filter(is_dataclass, written)))
    comments = {key: text for text, key in re.findall(r"((?: +#:.*\n)+) +(\w+):", source)}
    comments |= {one.name: one.metadata["help"] for one in fields(schema) if one.metadata}
    for key, kind in get_type_hints(schema).items():
        if isinstance(kind, type) and is_dataclass(kind):
            yield from _lines(kind, defaults[key], f"{prefix}{key}.")
        else:
            default = yaml.safe_dump([defaults[key]], default_flow_style=True, width=10_000).strip()[1:-1]
            comment = " ".join(comments.get(key, "").replace("#:", "").split())
            yield f"  {f'{prefix}{key}={default}':<30} {comment}".rstrip()
