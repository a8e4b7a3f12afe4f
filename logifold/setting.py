"""A field of a dataclass of settings, with the help that the command line shows for it."""

from copy import deepcopy
from dataclasses import field
from typing import TypeVar

T = TypeVar("T")


def setting(default: T, help: str) -> T:
    """Each instance gets its own copy of a default that is a list or a mapping."""
    if isinstance(default, list | dict):
        return field(default_factory=lambda: deepcopy(default), metadata={"help": help})
    return field(default=default, metadata={"help": help})
