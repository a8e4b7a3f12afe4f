"""Linear logical graphs, their fuzzy and quantum kin, and logifolds.

These are sections 2 and 3 of Jung and Lau, "A logifold structure on measure spaces" (arXiv 2405.05492),
and the numbers in the docstrings are that paper's. Names are imported on first use.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "STAR": "graph",
    "Affine": "guards",
    "FuzzyGraph": "fuzzy",
    "Graph": "graph",
    "LocalChart": "logifolds",
    "Logifold": "logifolds",
    "Polynomial": "guards",
    "QuantumClassicalGraph": "quantum",
    "QuantumGraph": "quantum",
    "SemilinearSet": "semilinear",
    "Step": "network",
    "approximate": "approximation",
    "approximate_sample": "approximation",
    "chambers": "cells",
    "cover": "approximation",
    "cover_sample": "approximation",
    "draw_chambers": "drawing",
    "draw_graph": "drawing",
    "fibres": "semilinear",
    "from_fibres": "semilinear",
    "from_network": "network",
    "fuzzy_from_network": "network",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
