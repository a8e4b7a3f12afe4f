"""The errors that name a user's mistake, as opposed to a fault of ours."""

from collections.abc import Iterable
from difflib import get_close_matches


class LogifoldError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line prints it and exits with 2."""


class DamageError(LogifoldError):
    """A stored file is missing, or is not what was written."""


class WriteError(LogifoldError):
    """A change could not be written, and nothing of it was."""


def listing(items: Iterable[object], most: int = 8) -> str:
    """Name the first few items, for a message.

    >>> listing("abcd", most=2)
    "'a', 'b' and 2 more"
    """
    items = list(items)
    shown = ", ".join(repr(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def in_bytes(count: float) -> str:
    """A size, for a message.

    >>> in_bytes(950), in_bytes(1_234_000_000)
    ('950 B', '1.2 GB')
    """
    for power, unit in ((12, "TB"), (9, "GB"), (6, "MB"), (3, "kB")):
        if count >= 10**power:
            return f"{count / 10**power:,.1f} {unit}"
    return f"{count:.0f} B"


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The remedy for a misspelt name.

    >>> suggestion("rul", ["out", "rule"])
    "Did you mean 'rule'?"
    """
    choices = list(choices)
    close = get_close_matches(word, choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from {listing(choices, 30)}."
