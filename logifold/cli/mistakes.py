"""What is wrong with settings, in words that do not depend on the version of OmegaConf."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

import yaml

from logifold.errors import suggestion

#: The most values that the aliases of one config or setting may stand for.
MAX_REPEATED = 10_000


def misfits(kind: Any, value: Any, path: tuple[Any, ...] = (), dotted: int = 0) -> Iterator[str]:
    """A message for each unknown key in ``value``, and each list or mapping that is out of place.

    The first ``dotted`` levels come from a key such as ``parts.0.name``, which may index a list.
    """
    if isinstance(kind, UnionType):
        kind = next(option for option in get_args(kind) if option is not NoneType)
    if kind is Any or value is None or (isinstance(value, str) and "${" in value):
        return
    key = ".".join(map(str, path))
    if is_dataclass(kind) and isinstance(value, Mapping):
        known = get_type_hints(kind)
        for name, item in value.items():
            if name in known:
                yield from misfits(known[name], item, (*path, name), dotted)
            else:
                whole = f"{key}.{name}" if key else name
                yield f"There is no setting {whole!r}. {suggestion(str(name), sorted(known))}"
    elif get_origin(kind) is dict and isinstance(value, Mapping):
        for name, item in value.items():
            yield from misfits(get_args(kind)[1], item, (*path, name), dotted)
    elif is_dataclass(kind) or get_origin(kind) is dict:
        yield f"Wrong setting {key!r}: it takes settings by key, written {{key: value}}, not {value!r}."
    elif get_origin(kind) is list:
        indexed = len(path) < dotted and all(name.lstrip("-").isdecimal() for name in value)
        if indexed or isinstance(value, list):
            for place, item in value.items() if indexed else enumerate(value):
                yield from misfits(get_args(kind)[0], item, (*path, place), dotted)
        else:
            yield f"Wrong setting {key!r}: it takes a list, written [a, b], not {value!r}."
    elif isinstance(value, list | Mapping):
        yield f"Wrong setting {key!r}: it takes one value, not {value!r}."


def check_yaml(text: str | bytes) -> None:
    """Raise for bad syntax, and for aliases that multiply without bound, which OmegaConf 2.3 would expand."""
    sizes: dict[str | None, float] = {}
    opened: list[tuple[str | None, float]] = []
    total = repeated = 0.0
    for event in yaml.parse(text, Loader=getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
        if isinstance(event, yaml.AliasEvent):
            size = sizes.get(event.anchor, 0)
            total, repeated = total + size, repeated + size
            if repeated > MAX_REPEATED:
                raise yaml.YAMLError(f"its aliases expand past the limit of {MAX_REPEATED:,} values.")
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            # An alias of a collection that is still open would never end.
            sizes[event.anchor], total = math.inf, total + 1
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor], total = 1, total + 1
