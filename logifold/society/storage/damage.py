"""Checking a society's files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from logifold.errors import DamageError
from logifold.files import read_document
from logifold.society.storage.store import Store


def find_damage(folder: Path) -> list[str]:
    """Read every file afresh, and name what is damaged."""
    fresh = Store(folder)
    found = []

    @contextmanager
    def noting(what: str) -> Iterator[None]:
        try:
            yield
        except DamageError as error:
            found.append(f"{what}: {error}")

    with noting("The validation set"):
        _ = fresh.validation
    with fresh.snapshot(weights=True):
        members, damaged = fresh.scan()
        found += map(str, damaged.values())
        for member in members.values():
            with noting(f"The outputs of {member.name!r}"):
                current = [fresh.logits_reference(member)] if fresh.has_answered(member) else []
                fresh.tensors.verify([*current, *member.outputs.values()])
            with noting(f"The weights of {member.name!r}"):
                fresh.tensors.verify((member.weights or {}).values())
    # A header need not list its notes, but whoever adds a member writes the roster.
    for name in sorted(fresh.notes() | ({fresh.roster_path.name} if members else set())):
        with noting("A note"):
            read_document(folder / "notes" / name)
    return found
