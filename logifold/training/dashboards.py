"""The report's views in W&B."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from logifold.training.module import LogifoldModule


def log_views(module: "LogifoldModule", stage: str) -> None:
    """Called on every rank once ``module.evaluation`` is set."""
