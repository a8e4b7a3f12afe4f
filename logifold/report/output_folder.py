"""A folder that the user names, in which logifold replaces or deletes only what it wrote.

A hidden list holds the digests of those files. It names a file before the file is in place, and until the
file is gone, so a kill at any point leaves none that a later command would take for the user's.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock

from logifold.errors import DamageError, LogifoldError, listing
from logifold.files import STAGED, read_document, transaction

LIST = ".logifold-files.json"
LOCK = ".logifold.lock"

#: What a folder holds. No kind takes another's place, since an export may be in service.
Kind = Literal["results", "an export", "a network"]


def require_free(folder: Path, files: Mapping[str, bytes | None], kind: Kind = "results") -> None:
    """Refuse now what `fill_folder` would refuse later. ``None`` stands for contents not yet known."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise LogifoldError(f"{nearest} is not a folder that you can write to. Choose another `out`.")
    with _locked(folder) if (folder / LOCK).exists() else nullcontext():
        _replaceable(folder, files, kind)


def fill_folder(folder: Path, files: Mapping[str, bytes], kind: Kind = "results") -> None:
    """Put the files, in their order, in place of all that an earlier command wrote there."""
    require_free(folder, files, kind)
    new = {name: [_digest(content)] for name, content in files.items()}
    with _locked(folder):
        old = _replaceable(folder, files, kind)
        _remove_staged(folder)
        both = {name: old.get(name, []) + new.get(name, []) for name in old | new}
        with transaction(folder) as staged:
            staged.write_document(folder / LIST, {"kind": kind, "files": both})
            for name, content in files.items():
                staged.write(folder / name, content)
        for name in old.keys() - new.keys():
            (folder / name).unlink()
        # The longer list is true as well, so a disk that has just filled is no failure.
        with suppress(OSError), transaction(folder) as staged:
            staged.write_document(folder / LIST, {"kind": kind, "files": new})


def write_new_file(path: Path, content: bytes) -> None:
    """Write a file that the user names. It is then theirs, and no later command replaces or deletes it."""
    if not os.path.lexists(path):
        with transaction(path.parent) as staged:
            staged.write(path, content)
    elif _file_digest(path) != _digest(content):
        raise LogifoldError(f"{path} exists with other contents. Choose another name, or delete it first.")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / LOCK):
            yield
    # Under DDP only this kind of error reaches the other ranks, which would otherwise wait.
    except OSError as error:
        raise LogifoldError(
            f"Cannot write to {folder}: {error.strerror or error}. Free some space, or choose another `out`."
        ) from error


def _replaceable(folder: Path, files: Mapping[str, bytes | None], kind: Kind) -> dict[str, list[str]]:
    """The digests of the files that are as logifold wrote them, by name. Refuses a clash with any other."""
    try:
        record = read_document(folder / LIST)
    except DamageError:
        record = {"kind": kind, "files": {}}
    written = {}
    # The names come from the folder, so that a list can never point outside it.
    for path in folder.glob("*"):
        if path.name in record["files"] and (found := _file_digest(path)) in record["files"][path.name]:
            written[path.name] = [found]
    if written and record["kind"] != kind:
        raise LogifoldError(
            f"{folder} holds {record['kind']}, which {kind} would replace. Choose another `out`, or delete "
            f"{listing(sorted(written))} first."
        )
    clashes = []
    for name, content in files.items():
        if name in written or not os.path.lexists(folder / name):
            continue
        if content is None or _file_digest(folder / name) != _digest(content):
            clashes.append(name)
    if clashes:
        raise LogifoldError(
            f"{folder} has {listing(clashes)}, which logifold has no record of writing, or which changed "
            "since. Nothing is overwritten: move or delete what is named, or choose another `out`."
        )
    return written


def _remove_staged(folder: Path) -> None:
    """Delete what a killed command left half written. A society's writers hold another lock, and do so."""
    if not (folder / "society.json").exists():
        for path in folder.glob(STAGED + "[0-9a-f]" * 32):
            path.unlink()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _file_digest(path: Path) -> str:
    """Empty for a folder or a broken link, which equal no contents."""
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
