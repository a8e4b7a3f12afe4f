"""How a society grows: the operations that make and choose members, and the loop that automates them."""

from importlib import import_module
from typing import Any

# Imported on first use, so that a battle never pays for Lightning.
_HOMES = {
    "Training": ".training",
    "add_filter": ".specialists",
    "battle": ".selection",
    "clone": ".variations",
    "evolve": ".generations",
    "fine_charts": ".selection",
    "fine_tune": ".variations",
    "marry": ".marriage",
    "migrate": ".migration",
    "scale": ".variations",
    "specialize": ".specialists",
    "story": "logifold.society.story",
    "undo_battle": ".selection",
    "widen": ".variations",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
