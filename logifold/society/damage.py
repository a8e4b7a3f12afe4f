"""Checking a society's files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from logifold.errors import DamageError
from logifold.society.files import read_document
from logifold.society.store import Store


def find_damage(folder: Path) -> list[str]:
    """Read every file afresh, and name what is damaged."""
    fresh = Store(folder)
    members, damaged = fresh.scan()
    found = [str(error) for error in damaged.values()]

    @contextmanager
    def noting(what: str) -> Iterator[None]:
        try:
            yield
        except DamageError as error:
            found.append(f"{what}: {error}")

    with noting("The validation set"):
        _ = fresh.validation
    for member in members.values():
        with noting(f"The outputs of {member.name!r}"):
            fresh.tensors.verify([fresh.logits_reference(member)])
        with noting(f"The weights of {member.name!r}"):
            fresh.tensors.verify((member.weights or {}).values())
    for path in sorted((folder / "notes").glob("[a-z0-9]*.json")):
        with noting("A note"):
            read_document(path)
    return found
