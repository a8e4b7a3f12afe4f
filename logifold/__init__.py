"""Turn many imperfect classifiers into one better one.

Names are imported on first use, so that voting on saved outputs never pays for Lightning.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "Chart": "logifold.training.chart",
    "Evidence": "logifold.voting.evidence",
    "Glued": "logifold.voting.glued",
    "Harvest": "logifold.training.harvest",
    "LogifoldClassifier": "logifold.estimator",
    "LogifoldError": "logifold.errors",
    "LogifoldModule": "logifold.training.module",
    "Reasons": "logifold.voting.vote",
    "Refined": "logifold.voting.refined",
    "Rule": "logifold.voting.rule",
    "Society": "logifold.society.society",
    "Vote": "logifold.voting.vote",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'logifold' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
