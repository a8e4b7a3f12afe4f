"""Configs that build on others (``base``) and that come in several sizes (``profiles``)."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from omegaconf import OmegaConf

from logifold.cli.settings import config_path, read_config, read_settings
from logifold.errors import LogifoldError, listing

T = TypeVar("T")

#: The most files that one config may read, which also ends a circle of bases.
MAX_BASES = 64


def read_run(schema: type[T], config: str, overrides: Sequence[str], *over: dict[str, Any]) -> T:
    """The settings of a run: its bases, the config, its profile, the layers ``over`` it and the overrides."""
    asked = [item.partition("=")[2] for item in overrides if item.startswith("profile=")]
    given = [layer["profile"] for layer in (*_Reader(None).file(config), *over) if layer.get("profile")]
    reader = _Reader(str([*given, *asked][-1]) if given or asked else None)
    layers = [{"out": "runs/CONFIG"}, *reader.file(config)]
    if reader.profile not in (None, *reader.known) and (asked or reader.known):
        remedy = f"Choose one of {listing(reader.known)}." if reader.known else "Leave `profile` out."
        raise LogifoldError(f"The config {config!r} has no profile {reader.profile!r}. {remedy}")
    for layer in layers:
        if isinstance(out := layer.get("out"), str) and out.endswith("/CONFIG"):
            layer["out"] = out.removesuffix("CONFIG") + Path(config).stem
    return read_settings(schema, overrides, *layers, *over)


def locate(name: str, beside: Path) -> str:
    """A config that another names: a file relative to that one's folder, or else a shipped name."""
    return str(beside / name) if (beside / name).is_file() else name


class _Reader:
    """Unfolds a config into layers, each of which wins over those before it."""

    def __init__(self, profile: str | None) -> None:
        self.profile = profile
        self.known = dict[str, None]()
        self._files = 0

    def file(self, name: str) -> Iterator[dict[Any, Any]]:
        self._files += 1
        if self._files > MAX_BASES:
            raise LogifoldError(f"{name} is its own `base`, or there are over {MAX_BASES} bases. Remove one.")
        yield from self._section(OmegaConf.to_container(read_config(name)), config_path(name))

    def _section(self, section: Any, path: Path) -> Iterator[dict[Any, Any]]:
        bases = section.pop("base", [])
        profiles = section.pop("profiles", {})
        bases = [bases] if isinstance(bases, str) else bases
        for key, names in (("base", bases), ("include", section.get("include", []))):
            if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
                raise LogifoldError(f"`{key}` in {path} must be a list of configs, not {names!r}.")
            names[:] = [locate(name, path.parent) for name in names]
        if not isinstance(profiles, dict) or not all(
            isinstance(profile, dict) for profile in profiles.values()
        ):
            raise LogifoldError(f"`profiles` in {path} must give each profile's name its settings by key.")
        self.known |= dict.fromkeys(map(str, profiles))
        for base in bases:
            yield from self.file(base)
        yield section
        for name, profile in profiles.items():
            if str(name) == self.profile:
                yield from self._section(profile, path)
