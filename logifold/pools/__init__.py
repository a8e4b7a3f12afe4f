"""Pools: charts' saved outputs and their labels, read as people save them."""

from logifold.pools.labels import read_labels
from logifold.pools.pool import Pool, read_pool
from logifold.pools.rows import order_by_id

__all__ = ["Pool", "order_by_id", "read_labels", "read_pool"]
