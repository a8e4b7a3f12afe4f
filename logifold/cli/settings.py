"""Reading ``key=value`` settings and YAML configs onto a dataclass."""

import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar, get_args, get_type_hints

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from logifold.errors import LogifoldError, listing, suggestion
from logifold.limits import MAX_MANIFEST_BYTES

T = TypeVar("T")


@dataclass
class VoteSettings:
    """What every command that votes takes."""

    #: The folder of the results.
    out: str = "results"
    #: glued or refined.
    rule: str = "glued"
    #: The accuracy wanted among the accepted rows, such as 0.99.
    accuracy: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        from logifold.voting.rule import check_accuracy
        from logifold.voting.rules import make_rule

        make_rule(self.rule)
        check_accuracy(self.accuracy)
        if not 0 <= self.seed < 2**32:
            raise LogifoldError(f"`seed` must be from 0 to {2**32 - 1}, not {self.seed}.")
        if not self.out or any(path.is_file() for path in (self.folder, *self.folder.parents)):
            raise LogifoldError(f"`out` must be a folder, and {self.out!r} cannot be one. Choose another.")

    @property
    def folder(self) -> Path:
        """`out` as a path."""
        return Path(self.out).expanduser()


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
    try:
        config = OmegaConf.merge(OmegaConf.structured(schema), *layers)
        for override in overrides:
            key, _, value = override.partition("=")
            if _is_text(schema, key) and value != "null":
                # As typed: YAML would read `010` as 8 and cut `run #1` short.
                OmegaConf.update(config, key, re.sub(r"(\\*)\$\{", r"\1\1\\${", value))
            else:
                config.merge_with_dotlist([override])
        return OmegaConf.to_object(config)  # type: ignore[return-value]
    except (OmegaConfBaseException, yaml.YAMLError, TypeError) as error:
        key, cause = getattr(error, "full_key", ""), str(error).split("\n    full_key")[0]
        raise LogifoldError(
            f"Wrong setting{f' {key!r}' if key else ''}: {' '.join(cause.split())}"
        ) from error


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
        with path.open("rb") as file:
            config = OmegaConf.load(file)
    except (OmegaConfBaseException, yaml.YAMLError, RecursionError, OSError) as error:
        raise LogifoldError(f"{path} is not a YAML config: {' '.join(str(error).split())}") from error
    if not isinstance(config, DictConfig):
        raise LogifoldError(f"{path} must hold settings by key, not a list.")
    return config


def describe(schema: type) -> str:
    """Every setting with its default and its comment, for ``--help``."""
    return "\n".join(_lines(schema, OmegaConf.to_container(OmegaConf.structured(schema)), ""))


def _lines(schema: type, defaults: Any, prefix: str) -> Iterator[str]:
    source = "".join(inspect.getsource(base) for base in reversed(schema.__mro__) if is_dataclass(base))
    comments = {key: text for text, key in re.findall(r"((?: +#:.*\n)+) +(\w+):", source)}
    for key, kind in get_type_hints(schema).items():
        if isinstance(kind, type) and is_dataclass(kind):
            yield from _lines(kind, defaults[key], f"{prefix}{key}.")
        else:
            default = yaml.safe_dump([defaults[key]], default_flow_style=True, width=10_000).strip()[1:-1]
            comment = " ".join(comments.get(key, "").replace("#:", "").split())
            yield f"  {f'{prefix}{key}={default}':<30} {comment}".rstrip()
