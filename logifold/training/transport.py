"""Getting a society to ranks that share no disk with it, and results back from ranks that end."""

import os
import pickle
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning import Trainer

from logifold.members.member import Member
from logifold.society.society import Society
from logifold.training.ranks import from_every_rank, on_rank_zero


def reach_society(trainer: Trainer, society: Society, voters: Mapping[str, Member]) -> Society:
    """The society, or a temporary copy where rank 0's voters cannot be seen. Call it on every rank."""
    if trainer.world_size == 1:
        return society
    own = society.members
    lacks = not trainer.is_global_zero and any(own.get(name) != member for name, member in voters.items())
    if not any(from_every_rank(trainer, lacks)):
        return society

    def packs(members: Mapping[str, Member]) -> set[str]:
        return {
            reference.partition("/")[0] for member in members.values() for reference in member.references()
        }

    def needed() -> list[Path]:
        idle = packs(own) - packs(voters)
        with society.files() as paths:
            return [path.relative_to(society.path) for path in paths if path.stem not in idle]

    folder = Path(tempfile.mkdtemp(prefix="logifold-")) if lacks else None
    for name in on_rank_zero(trainer, needed):
        content = on_rank_zero(trainer, (society.path / name).read_bytes)
        if folder is not None:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
    if folder is None:
        return society
    weakref.finalize(copy := Society(folder), shutil.rmtree, folder, ignore_errors=True)
    return copy


class Handover:
    """Carries results from rank 0 to the process that started it. Nothing is written unless one is posted."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.gettempdir()) / f"logifold-{uuid.uuid4().hex}"
        self._reader = os.getpid()
        weakref.finalize(self, self._clear, self.folder, self._reader)

    @staticmethod
    def _clear(folder: Path, reader: int) -> None:
        # A forked rank inherits the finalizer.
        if os.getpid() == reader:
            shutil.rmtree(folder, ignore_errors=True)

    def post(self, trainer: Trainer, key: str, value: Any) -> None:
        """Leave a value, in a folder that only this user can write to."""
        if trainer.is_global_zero:
            self.folder.mkdir(mode=0o700, exist_ok=True)
            (self.folder / key).write_bytes(pickle.dumps(value))

    def take(self, key: str) -> Any:
        """The value that was left since the last call, or ``None``."""
        if os.getpid() != self._reader or not (path := self.folder / key).exists():
            return None
        value = pickle.loads(path.read_bytes())
        path.unlink()
        return value
