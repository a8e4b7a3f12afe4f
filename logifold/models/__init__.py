"""Reference networks, and how networks and their preprocessing are rebuilt from plain settings."""

from logifold.models.building import build_network, describe_network
from logifold.models.reference.fast import prime_network
from logifold.models.transforms import build_transform, describe_transform

__all__ = ["build_network", "build_transform", "describe_network", "describe_transform", "prime_network"]
