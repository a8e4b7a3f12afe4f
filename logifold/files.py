"""Digests, writing files whole or not at all, and JSON documents that carry their own checksum."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from logifold.errors import DamageError, LogifoldError

STAGED = ".staged-"


def local_path(path: str | os.PathLike[str], what: str) -> Path:
    """A path that the user gives for ``what``. `Path` alone would make a folder of a URL's scheme."""
    # One letter before the colon is a drive, and `Path` has already merged the slashes of a URL given to it.
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+(::[^/]*)?:[/\\]", str(path)):
        raise LogifoldError(
            f"{what} must be on a local or mounted disk, and {str(path)!r} is a URL. Give a folder, and copy "
            "it there afterwards."
        )
    return Path(path).expanduser()


def natural_order(path: Path) -> list[str | int]:
    """A key that sorts ``version_2`` before ``version_10``, and ``a.ckpt`` before ``a-v1.ckpt``."""
    parts = re.split("([0-9]+)", path.with_suffix("").as_posix())
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]


def digest(*parts: bytes | memoryview) -> str:
    """The first 128 bits of SHA-256, in hexadecimal."""
    state = hashlib.sha256()
    for part in parts:
        state.update(part)
    return state.hexdigest()[:32]


def fingerprint(data: Any) -> str:
    """A digest of plain data that ignores layout and the order of keys."""
    return digest(json.dumps(data, sort_keys=True, separators=(",", ":")).encode())


def tensor_digest(tensor: Tensor) -> str:
    """Names a tensor by its type, shape and bytes."""
    return digest(f"{tensor.dtype}{list(tensor.shape)}".encode(), tensor_bytes(tensor))


def tensor_bytes(tensor: Tensor) -> memoryview:
    """Its values in order. They are copied only if they do not lie so on the CPU."""
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def now() -> str:
    """The time, as records and the story give it."""
    return datetime.now(UTC).isoformat(timespec="seconds")


class Transaction:
    """Files that are all written in full before any takes its name, so a full disk changes nothing."""

    def __init__(self, staging: Path) -> None:
        self.staging = staging
        self.staged: list[tuple[Path, Path]] = []

    def write(self, path: Path, data: bytes | Iterable[bytes | memoryview]) -> None:
        """Stage a file, given whole or in pieces. Files take their names in the order written."""
        temporary = self.staging / f"{STAGED}{uuid.uuid4().hex}"
        self.staged.append((temporary, path))
        with temporary.open("wb") as file:
            file.writelines([data] if isinstance(data, bytes) else data)
            file.flush()
            os.fsync(file.fileno())

    def write_document(self, path: Path, content: dict[str, Any]) -> None:
        """Stage a JSON document, adding its checksum."""
        # Through JSON first, since keys that are not strings would sort differently once read back.
        content = json.loads(json.dumps(content))
        self.write(path, json.dumps({**content, "checksum": fingerprint(content)}, indent=1).encode())


@contextmanager
def transaction(staging: Path) -> Iterator[Transaction]:
    """Stage files in a folder on the same disk, and put them in place unless the block fails."""
    staging.mkdir(parents=True, exist_ok=True)
    files = Transaction(staging)
    try:
        yield files
        for _, path in files.staged:
            path.parent.mkdir(parents=True, exist_ok=True)
        for temporary, path in files.staged:
            temporary.replace(path)
    finally:
        for temporary, _ in files.staged:
            temporary.unlink(missing_ok=True)


def read_unchecked(path: Path) -> dict[str, Any]:
    """A JSON object, whatever its checksum says."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise DamageError(f"{path} is missing. Restore it from a copy.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise DamageError(f"{path} is damaged ({error}). Restore it from a copy.") from error
    if not isinstance(content, dict):
        raise DamageError(f"{path} is damaged (it holds no JSON object). Restore it from a copy.")
    return content


def read_document(path: Path) -> dict[str, Any]:
    """What `Transaction.write_document` wrote."""
    content = read_unchecked(path)
    if content.pop("checksum", None) != fingerprint(content):
        raise DamageError(f"{path} is damaged (its checksum does not match). Restore it from a copy.")
    return content


def stamp(path: Path) -> tuple[int, int, int] | None:
    """Changes whenever the file does; ``None`` if it is absent."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
