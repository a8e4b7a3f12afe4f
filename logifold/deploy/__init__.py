"""A society at the price of one model: `compress` it into a committee, then `export` that."""

from logifold.deploy.compression import compress
from logifold.deploy.exporting import export

__all__ = ["compress", "export"]
