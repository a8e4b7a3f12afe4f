"""A society at the price of one model: `export` chooses a few members, and writes their vote."""

from logifold.deploy.compression import compress
from logifold.deploy.exporting import export
from logifold.deploy.saving import save_pretrained

__all__ = ["compress", "export", "save_pretrained"]
