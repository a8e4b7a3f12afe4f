"""Each file here registers its operations. `--help` reads them all, so none imports torch at its top."""

from logifold.evolution.operations import (
    cleaning,
    deriving,
    distillation,
    evolving,
    marriage,
    migration,
    selection,
    specialists,
    variations,
)

__all__ = [
    "cleaning",
    "deriving",
    "distillation",
    "evolving",
    "marriage",
    "migration",
    "selection",
    "specialists",
    "variations",
]
