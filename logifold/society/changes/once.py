"""A change that every rank asks for is made once.

The note ``calls`` holds, per recent call, how often it was ``done`` and asked for by each of the ``ranks``.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import distributed

from logifold.errors import DamageError, WriteError
from logifold.files import fingerprint
from logifold.society.membership import Membership

#: A call that comes this long after the same one is a new one, whichever rank makes it.
MEMORY_SECONDS = 3600


def once(society: Membership, call: list[Any], act: Callable[[], None]) -> None:
    """Act, unless another rank has done so for this ``call``, or anyone did while this one waited."""
    key = fingerprint(repr(call))
    rank = _rank()
    done_before = _recent(society).get(key, {}).get("done", 0)
    with society._store.turn():
        calls = _recent(society)
        entry = calls.setdefault(key, {"done": 0, "ranks": {}})
        asked = entry["ranks"].get(rank, 0) + 1
        if asked > entry["done"] and entry["done"] <= done_before:
            act()
            entry["done"] += 1
        entry["ranks"][rank] = min(asked, entry["done"])
        entry["time"] = time.time()
        # The change has happened, whether or not a full disk takes the note.
        with suppress(WriteError, DamageError), society.edit_note("calls") as note:
            note.clear()
            note.update(calls)


def _recent(society: Membership) -> dict[str, Any]:
    with suppress(DamageError):
        calls = society._store.read_note("calls", strict=True)
        return {key: entry for key, entry in calls.items() if time.time() - entry["time"] < MEMORY_SECONDS}
    return {}


def _rank() -> str:
    """A launcher names the rank before the processes have met."""
    if distributed.is_available() and distributed.is_initialized():
        return str(distributed.get_rank())
    local = os.environ.get("LOCAL_RANK", "0")
    node = os.environ.get("NODE_RANK", "0")
    return os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or f"{node}.{local}".removeprefix("0.")
