"""The society's folder, format 1. docs/format.md describes it."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch import Tensor

from logifold.errors import DamageError, LogifoldError
from logifold.limits import MAX_CHARTS
from logifold.society.files import (
    STAGED,
    Transaction,
    digest,
    read_document,
    read_unchecked,
    stamp,
    transaction,
)
from logifold.society.member import CUSTOM, Member
from logifold.society.tensors import TensorStore, contents, tensor_digest
from logifold.society.validation import Validation, first_marks
from logifold.voting.targets import ClassName

FORMAT = 1


def now() -> str:
    """The time, as records and the story give it."""
    return datetime.now(UTC).isoformat(timespec="seconds")


class Store:
    """Reads and writes the folder. Reading takes no lock, writes nothing, and shows what is there now."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header_path = path / "society.json"
        self.tensors = TensorStore(path / "tensors")
        self._documents: dict[Path, tuple[object, Any]] = {}

    @contextmanager
    def writing(self) -> Iterator[Transaction]:
        """Hold the writers' lock, and put the staged files in place at the end. Not reentrant."""
        with self._locked(), transaction(self.path) as files:
            yield files

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path / ".lock"):
                for leftover in self.path.glob(f"{STAGED}*"):
                    leftover.unlink()
                yield
        except OSError as error:
            raise LogifoldError(
                f"Cannot write to the society {self.path}: {error.strerror or error}. It is as it was; "
                "free some space, or copy it to a folder that you can write to."
            ) from error

    def create(self, classes: Sequence[ClassName], calibration: float, seed: int) -> None:
        """Start a society, unless another process just has."""
        with self.writing() as files:
            if self.header_path.exists():
                return
            if (self.path / "members").exists():
                raise DamageError(f"{self.header_path} is missing. Restore it from a copy.")
            header = {"classes": list(classes), "calibration": calibration, "seed": seed, "validation": None}
            files.write_document(self.header_path, {"format": FORMAT, **header})

    def _cached(self, path: Path, read: Any) -> Any:
        current = stamp(path)
        if path not in self._documents or self._documents[path][0] != current:
            self._documents[path] = current, read(path)
        return self._documents[path][1]

    @property
    def header(self) -> dict[str, Any]:
        """The classes, the calibration settings and the key of the validation set."""

        def read(path: Path) -> dict[str, Any]:
            version = read_unchecked(path).get("format")
            if isinstance(version, int) and version > FORMAT:
                raise LogifoldError(
                    f"{path} is in the newer format {version}, and this release reads format {FORMAT}. "
                    "Upgrade logifold."
                )
            return read_document(path)

        return self._cached(self.header_path, read)

    @property
    def validation(self) -> Validation | None:
        """The validation set, once a member has joined."""

        def read(path: Path) -> Validation:
            content = read_document(path)
            return Validation(**self.tensors.get(content["tensors"]), sample_ids=content["sample_ids"])

        key = self.header["validation"]
        return None if key is None else self._cached(self._named("validation", key), read)

    def stage_validation(self, files: Transaction, validation: Validation, **header: Any) -> None:
        """Record a validation set. The header, staged last, is what makes it the current one."""
        tensors = self.tensors.put(
            files, {"labels": validation.labels, "calibration": validation.calibration}
        )
        content = {"tensors": tensors, "sample_ids": validation.sample_ids}
        files.write_document(self._named("validation", validation.key), content)
        files.write_document(self.header_path, {**self.header, **header, "validation": validation.key})

    def _named(self, folder: str, name: str) -> Path:
        """A file for any name: a harmless hint of it, and its digest."""
        hint = re.sub("[^a-z0-9]+", "-", name.lower()).strip("-")[:40]
        return self.path / folder / f"{hint or 'x'}-{digest(name.encode())[:12]}.json"

    def member_path(self, name: str) -> Path:
        """Where a member's record is."""
        return self._named("members", name)

    def scan(self) -> tuple[dict[str, Member], dict[Path, DamageError]]:
        """The members in the order of joining, and the records that cannot be read."""
        members, damaged, expected = [], {}, self.roster()
        for path in (self.path / "members").glob("[a-z0-9]*.json"):
            try:
                members.append(self._cached(path, lambda path: Member.from_document(read_document(path))))
            except DamageError as error:
                # Another process may have removed the member since the folder was listed.
                if path.exists():
                    damaged[path] = error
        # The roster is read before and after, since a member may join or leave in between.
        for name in (expected - {member.name for member in members}) & self.roster():
            path = self.member_path(name)
            cause = damaged.get(path, f"{path} is missing. Restore it from a copy.")
            damaged[path] = DamageError(f"The record of {name!r}: {cause}")
        members.sort(key=lambda member: (member.number, member.name))
        return {member.name: member for member in members}, damaged

    def roster(self) -> set[str]:
        """The names that should have a record, so that a lost one is missed. The records are the truth."""
        try:
            return set(self._cached(self._named("notes", "roster"), read_document)["names"])
        except DamageError:
            return set()

    def _stage_roster(self, files: Transaction, names: set[str]) -> None:
        files.write_document(self._named("notes", "roster"), {"names": sorted(names)})

    def members(self) -> dict[str, Member]:
        """The members whose records can be read, with a warning for each other one."""
        members, damaged = self.scan()
        for error in damaged.values():
            warnings.warn(f"A member is left out. {error}", stacklevel=1)
        return members

    def state(self) -> object:
        """Changes whenever the classes, the members or the committees do, and is cheap to ask."""
        folder = self.path / "members"
        records = {entry.name: entry.inode() for entry in os.scandir(folder)} if folder.exists() else {}
        return records, stamp(folder), stamp(self.header_path), stamp(self._named("notes", "committees"))

    def logits(self, member: Member) -> Tensor:
        """A member's validation logits, (rows, targets)."""
        return self.tensors.get({"logits": self.logits_reference(member)})["logits"]

    def logits_reference(self, member: Member) -> str:
        """Where its logits on the current validation set are."""
        if (key := self.header["validation"]) not in member.outputs:
            raise DamageError(f"{self.member_path(member.name)} belongs to another validation set.")
        return member.outputs[key]

    def join(
        self,
        member: Member,
        logits: Tensor,
        labels: Tensor,
        sample_ids: list[str] | None,
        weights: Mapping[str, Tensor] | None,
    ) -> Member:
        """Store a member whole. The same one again changes nothing, and another under its name is refused."""
        with self.writing() as files:
            validation = self._line_up(files, labels, sample_ids, member, logits)
            members, _ = self.scan()
            if (old := members.get(member.name)) is not None:
                self._require_same(old, member, logits, weights)
                # If its files have been damaged, writing it again mends them.
                with suppress(DamageError):
                    self.tensors.verify(old.references())
                    return old
            elif len(members) >= MAX_CHARTS:
                raise LogifoldError(
                    f"{self.path} has the limit of {MAX_CHARTS:,} members. Remove some first."
                )
            stored = (reference for other in members.values() for reference in (other.weights or {}).values())
            member = replace(
                member,
                outputs=self.tensors.put(files, {validation.key: logits}),
                weights=None if weights is None else self.tensors.put(files, weights, stored),
                number=1 + max((other.number for other in members.values()), default=0),
                joined=now(),
            )
            files.write_document(self.member_path(member.name), member.to_document())
            self._stage_roster(files, {*self.roster(), *members, member.name})
            return member

    def _line_up(
        self, files: Transaction, labels: Tensor, sample_ids: list[str] | None, member: Member, logits: Tensor
    ) -> Validation:
        validation = self.validation
        if validation is None:
            calibration = first_marks(self.header, member, logits, labels)
        else:
            validation.require_same(labels, sample_ids, member.name)
            if sample_ids is None or validation.sample_ids is not None:
                return validation
            calibration = validation.calibration
        validation = Validation(labels, calibration, sample_ids)
        self.stage_validation(files, validation)
        return validation

    def _require_same(
        self, old: Member, new: Member, logits: Tensor, weights: Mapping[str, Tensor] | None
    ) -> None:
        # Equal weights are the same member even if another device rounds their outputs differently.
        if weights is None or old.weights is None:
            same = self.logits_reference(old).endswith(tensor_digest(logits))
        else:
            same = contents(old.weights) == {key: tensor_digest(tensor) for key, tensor in weights.items()}
            same = same and (old.transform != CUSTOM or self._close(old, logits))
        if not same or any(
            getattr(old, key) != getattr(new, key) for key in ("targets", "transform", "merge", "kind")
        ):
            raise LogifoldError(
                f"The society already has a different member named {old.name!r}, and nothing is overwritten. "
                "Choose another name, or remove that member first."
            )

    def _close(self, member: Member, logits: Tensor) -> bool:
        return self.logits(member).float().allclose(logits.float(), rtol=0.02, atol=0.02)

    def remove(self, names: Iterable[str]) -> None:
        """Delete members, and the packs that no other member uses."""
        with self._locked():
            names = set(names)
            # Removing must work on a full disk, where the roster can be dropped but not rewritten.
            try:
                with transaction(self.path) as files:
                    self._stage_roster(files, self.roster() - names)
            except OSError:
                self._named("notes", "roster").unlink(missing_ok=True)
            for name in names:
                self.member_path(name).unlink(missing_ok=True)
            members, damaged = self.scan()
            # A damaged record might yet be restored, and there is no telling which packs it names.
            if not damaged and self.header["validation"] is not None:
                own = read_document(self._named("validation", self.header["validation"]))["tensors"].values()
                self.tensors.keep_only(
                    [*own, *(ref for member in members.values() for ref in member.references())]
                )

    def read_note(self, name: str) -> dict[str, Any]:
        """One of the small documents beside the members, such as the committees; empty if never written."""
        path = self._named("notes", name)
        return read_document(path) if path.exists() else {}

    @contextmanager
    def editing(self, name: str) -> Iterator[dict[str, Any]]:
        """Change a note in place, under the writers' lock."""
        with self.writing() as files:
            note = self.read_note(name)
            yield note
            files.write_document(self._named("notes", name), note)
