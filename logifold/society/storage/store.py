"""The society's folder. docs/files.md describes it.

The files of a change are written in full under temporary names and then renamed, a record after its tensors.
A reader maps the packs that it needs, so a writer may remove them meanwhile, unless it is on another machine.
A change of rows or classes first writes all that the new state needs, and then switches the header.
"""

import os
import re
import threading
import time
import uuid
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch import Tensor

from logifold.errors import DamageError, LogifoldError, WriteError
from logifold.files import (
    STAGED,
    Transaction,
    digest,
    now,
    read_document,
    read_unchecked,
    stamp,
    tensor_digest,
    transaction,
)
from logifold.limits import MAX_CHARTS
from logifold.members.member import Body, Member, Weights
from logifold.models.views import function_keys
from logifold.society.storage.records import read_member
from logifold.society.storage.tensors import Hold, TensorStore, by_pack, contents
from logifold.society.storage.validation import Validation, first_marks
from logifold.voting.targets import ClassName

#: The format that is written. A society in an older one keeps that until it is changed.
FORMAT = 3
#: The name of a document that `Store._named` gave. Any other file in the folder is the user's.
_DOCUMENT = re.compile(r"[a-z0-9-]+-[0-9a-f]{12}\.json")
#: The folders whose lock is held, each with the process and the thread that hold it.
_TURNS: set[tuple[Path, int, int]] = set()

#: The members in the order of joining, and the records that cannot be read.
Scan = tuple[dict[str, Member], dict[Path, DamageError]]


class Store:
    """Reads and writes the folder. Reading takes no lock, writes nothing, and shows what is there now."""

    #: How many turns at writing this process has ended, in any society.
    turns_ended = 0

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header_path = path / "society.json"
        self.tensors = TensorStore(path / "tensors")
        self.roster_path = self._named("notes", "roster")
        self._committees_path = self._named("notes", "committees")
        self._documents: dict[Path, tuple[object, Any]] = {}
        self._known: tuple[object, Scan] = None, ({}, {})
        self._thread = threading.local()
        self._state: tuple[object, object] = None, None

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.path,)

    @contextmanager
    def writing(self) -> Iterator[Transaction]:
        """Hold the writers' lock, and put the staged files in place at the end."""
        with self._locked(), transaction(self.path) as files:
            yield files

    @contextmanager
    def turn(self, wait: bool = True) -> Iterator[None]:
        """Keep other writers waiting. Inside, this thread may write as often as it likes.

        Without ``wait``, another writer's turn raises `WriteError`.
        """
        holder = self.path.resolve(), os.getpid(), threading.get_ident()
        with ExitStack() as stack:
            if holder not in _TURNS:
                with self._explaining():
                    self.path.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(FileLock(self.path / ".lock", timeout=-1 if wait else 0))
                    for leftover in self.path.glob(f"{STAGED}*"):
                        leftover.unlink()
                        # A killed writer may have put a record in place, and not the roster.
                        self._known = None, ({}, {})
                _TURNS.add(holder)
                stack.callback(_end_turn, holder)
            yield

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self.turn(), self._explaining():
            yield

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise WriteError(
                f"Cannot write to the society {self.path}: {error.strerror or error}. It is as it was; "
                "free some space, or copy it to a folder that you can write to."
            ) from error

    def create(self, classes: Sequence[ClassName], calibration: float | None, seed: int) -> None:
        """Start a society, unless another process just has."""
        with self.writing() as files:
            if self.header_path.exists():
                return
            if (self.path / "members").exists():
                raise DamageError(f"{self.header_path} is missing. Restore it from a copy.")
            header = {"classes": list(classes), "calibration": calibration, "seed": seed, "validation": None}
            self._stage_roster(files, set())
            files.write_document(
                self.header_path, {"format": FORMAT, **header, "notes": [self.roster_path.name]}
            )

    def _cached(self, path: Path, read: Any) -> Any:
        current = stamp(path)
        if (entry := self._documents.get(path)) is None or entry[0] != current:
            entry = self._documents[path] = current, read(path)
        return entry[1]

    @property
    def header(self) -> dict[str, Any]:
        """The classes, the calibration settings, the key of the validation set and the notes' files."""

        def read(path: Path) -> dict[str, Any]:
            version = read_unchecked(path).get("format")
            if isinstance(version, int) and version > FORMAT:
                raise LogifoldError(
                    f"{path} is in the newer format {version}, and this release reads up to format {FORMAT}. "
                    "Upgrade logifold."
                )
            return read_document(path)

        return self._cached(self.header_path, read)

    @property
    def validation(self) -> Validation | None:
        """The validation set, once a member has joined."""
        return None if (key := self.header["validation"]) is None else self.validation_at(key)

    def validation_at(self, key: str) -> Validation:
        """The current validation set or an earlier one, by its key."""

        def read(path: Path) -> Validation:
            content = read_document(path)
            tensors: dict[str, Any] = self.tensors.get(content["tensors"])
            return Validation(sample_ids=content["sample_ids"], key=key, **tensors)

        return self._cached(self._named("validation", key), read)

    def validation_keys(self) -> list[str]:
        """Those of the earlier validation sets, and then that of the current one."""
        keys = [*(earlier["key"] for earlier in self.header.get("replaced", [])), self.header["validation"]]
        return [key for key in keys if key is not None]

    def stage_validation(self, files: Transaction, validation: Validation) -> None:
        """Record a validation set, which counts only once the header names it."""
        content = {
            "tensors": self.tensors.put(files, validation.tensors),
            "sample_ids": validation.sample_ids,
        }
        files.write_document(self._named("validation", validation.key), content)

    def stage_header(self, files: Transaction, **changes: Any) -> None:
        """Record changes of the header, in the newest format."""
        files.write_document(self.header_path, {**self.header, **changes, "format": FORMAT})

    def begin_with(self, files: Transaction, validation: Validation) -> None:
        """Record the first validation set, or the current one again with its ids."""
        self.stage_validation(files, validation)
        self.stage_header(files, validation=validation.key)

    def _named(self, folder: str, name: str) -> Path:
        """A file for any name: a harmless hint of it, and its digest."""
        hint = re.sub("[^a-z0-9]+", "-", name.lower()).strip("-")[:40]
        return self.path / folder / f"{hint or 'x'}-{digest(name.encode())[:12]}.json"

    def member_path(self, name: str) -> Path:
        """Where a member's record is."""
        return self._named(self.records.name, name)

    @property
    def records(self) -> Path:
        """The folder of the members' records. A change of classes writes a new one, and then the header."""
        return self._records_after(self.header.get("class_changes", 0))

    def _records_after(self, changes: int) -> Path:
        return self.path / (f"members-{int(changes)}" if changes else "members")

    def empty_records(self, changes: int) -> Path:
        """The folder for the records after so many changes of classes, rid of any that a killed one left."""
        self.delete_records(folder := self._records_after(changes))
        return folder

    def delete_records(self, folder: Path) -> None:
        """Delete a folder of records that the header does not name, but for any file of the user's."""
        with suppress(OSError):
            for path in _documents(folder):
                path.unlink()
            folder.rmdir()

    def _record(self, path: Path) -> Member:
        member = read_member(read_document(path), self)
        self.tensors.seen |= {ref.rpartition("/")[2]: ref for ref in (member.weights or {}).values()}
        return member

    def scan(self) -> Scan:
        """Look at every record, or inside `snapshot` give what that saw."""
        return getattr(self._thread, "scan", None) or self._scan()

    def _scan(self) -> Scan:
        members = []
        damaged = {}
        expected = self.roster()
        folder = self.records
        for path in _documents(folder):
            try:
                members.append(self._cached(path, self._record))
            except DamageError as error:
                # It left after the folder was listed, perhaps for a better epoch that the list lacks.
                if not os.path.lexists(path):
                    return self._scan()
                damaged[path] = error
        if folder != self.records:
            return self._scan()
        # The roster is read before and after, since a member may join or leave in between.
        for name in (expected - {member.name for member in members}) & self.roster():
            path = self.member_path(name)
            cause = damaged.get(path, f"{path} is missing. Restore it from a copy.")
            damaged[path] = DamageError(f"The record of {name!r}: {cause}")
        members.sort(key=lambda member: (member.number, member.name))
        return {member.name: member for member in members}, damaged

    @contextmanager
    def snapshot(self, weights: bool = False) -> Iterator[Hold]:
        """Inside, this thread sees the members of one moment, whoever joins or leaves.

        Their outputs, and if asked their weights, stay readable for as long as the result is kept.
        """
        outer = getattr(self._thread, "scan", None)
        while True:
            scan = self.scan()
            needs = {name: m.references() if weights else m.outputs.values() for name, m in scan[0].items()}
            hold = self.tensors.hold(reference for own in needs.values() for reference in own)
            # A record changes before its tensors go, so one that is as it was has truly lost them.
            doubted = [name for name, own in needs.items() if weights or by_pack(own).keys() - hold.keys()]
            if outer or not doubted:
                break
            later = self._scan()[0]
            if all(later.get(name) == scan[0][name] for name in doubted):
                break
        self._thread.scan = scan
        try:
            yield hold
        finally:
            self._thread.scan = outer

    def known(self) -> Scan:
        """A writer's `scan`, repeated only after another has written, so it may overlook new damage."""
        with self._locked():
            return self._current()

    def _current(self) -> Scan:
        if (mark := self._mark()) is None or mark != self._known[0]:
            self._known = mark, self._scan()
        return self._known[1]

    def _mark(self) -> object:
        # The roster's bytes, since file times are too coarse to tell one change from the next.
        with suppress(OSError):
            return self.roster_path.read_bytes(), stamp(self.records), stamp(self.header_path)
        return None

    def roster(self) -> set[str]:
        """The names that should have a record, so that a lost one is missed. The records are the truth."""
        try:
            return set(read_document(self.roster_path)["names"])
        except DamageError:
            return set()

    def _stage_roster(self, files: Transaction, names: set[str]) -> None:
        files.write_document(self.roster_path, {"names": sorted(names), "change": uuid.uuid4().hex})

    def members(self) -> dict[str, Member]:
        """The members whose records can be read, with a warning for each other one."""
        members, damaged = self.scan()
        for error in damaged.values():
            warnings.warn(f"A member is left out. {error}", stacklevel=1)
        return dict(members)

    def state(self) -> object:
        """Changes whenever the classes, the members or the committees do, and is cheap to ask."""
        moment = _moment()
        folder = self.records
        records = {entry.name: entry.inode() for entry in os.scandir(folder)} if folder.exists() else {}
        state = records, stamp(folder), stamp(self.header_path), stamp(self._committees_path)
        self._state = moment, state
        return state

    def recent_state(self) -> object:
        """The same, but that another process's change may take a second to show."""
        moment, state = self._state
        return state if moment == _moment() else self.state()

    def logits(self, member: Member, key: str | None = None) -> Tensor:
        """A member's (rows, targets) logits on the current validation set, or on the one with this key."""
        reference = self.logits_reference(member) if key is None else member.outputs[key]
        return self.tensors.mapped(reference)

    def has_answered(self, member: Member) -> bool:
        """Whether it should have logits on the current validation set. A pruned one answers no new rows."""
        return not member.is_pruned or self.header["validation"] in member.outputs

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
        weights: Sequence[Weights],
        is_trained: bool = False,
    ) -> Member:
        """Store a member whole. The same one again changes nothing, and another under its name is refused.

        ``is_trained`` says that it is known to have learnt from the validation rows.
        """
        with self._locked():
            members, damaged = self._current()
            path = self.member_path(member.name)
            with transaction(self.path) as files:
                validation = self._line_up(files, labels, sample_ids, member, logits)
                trained_on = [validation.key] * is_trained
                if path.exists():
                    members, damaged = self._scan()
                if path.exists() and (old := members.get(member.name)) is not None:
                    if not self.is_same(old, member, logits, weights):
                        raise LogifoldError(
                            f"The society already has a different member named {old.name!r}, and nothing is "
                            "overwritten. Choose another name, or remove that member first."
                        )
                    # If its files have been damaged, writing it again mends them.
                    is_whole = self.tensors.intact(old.references()) and not (old.is_pruned and weights)
                    if is_whole and set(trained_on) <= set(old.trained_on):
                        return old
                    trained_on = sorted({*trained_on, *old.trained_on})
                elif len(members) >= MAX_CHARTS:
                    raise LogifoldError(
                        f"{self.path} has the limit of {MAX_CHARTS:,} members. Remove some first."
                    )
                member = replace(
                    member,
                    outputs=self.tensors.put(files, {validation.key: logits}),
                    bodies=self._stage_bodies(files, member.bodies, weights),
                    number=1 + max((other.number for other in members.values()), default=0),
                    joined=now(),
                    trained_on=trained_on,
                )
                files.write_document(path, member.to_document())
                self._stage_roster(files, {*self._expected(members, damaged), member.name})
            self._list_notes()
            if not damaged and member.name not in members:
                self._known = self._mark(), ({**members, member.name: self._cached(path, self._record)}, {})
            return member

    def _stage_bodies(
        self, files: Transaction, bodies: Sequence[Body], weights: Sequence[Weights]
    ) -> list[Body]:
        """The bodies with their references. They share one pack, so folds store their frozen layers once."""
        tensors = {f"{fold}.{key}": own[key] for fold, own in enumerate(weights) for key in own}
        references = self.tensors.put(files, tensors, share=True)
        return [
            replace(body, weights={key: references[f"{fold}.{key}"] for key in own})
            for fold, (body, own) in enumerate(zip(bodies, weights, strict=True))
        ]

    def _expected(self, members: Iterable[str], damaged: Mapping[Path, DamageError]) -> set[str]:
        return {*members, *(self.roster() if damaged else ())}

    def _line_up(
        self, files: Transaction, labels: Tensor, sample_ids: list[str] | None, member: Member, logits: Tensor
    ) -> Validation:
        validation = self.validation
        if validation is None:
            validation = Validation(labels, first_marks(self.header, member, logits, labels), None)
        else:
            validation.require_same(labels, sample_ids, member.name)
            if sample_ids is None or validation.sample_ids is not None:
                if self.header["format"] < FORMAT:
                    self.stage_header(files)
                return validation
        validation = replace(validation, sample_ids=sample_ids)
        self.begin_with(files, validation)
        return validation

    def update(self, changed: Mapping[str, tuple[Member, Member]]) -> None:
        """Rewrite some records from their first form to their second, where no other writer has since."""
        with self.writing() as files:
            members = self._scan()[0]
            self.stage_header(files)
            for name, (before, after) in changed.items():
                if members.get(name) == before:
                    files.write_document(self.member_path(name), after.to_document())
            # Other writers look at the records again only when the roster has changed.
            self._stage_roster(files, {*self.roster(), *members})

    def is_same(self, old: Member, new: Member, logits: Tensor, weights: Sequence[Weights]) -> bool:
        """Whether a newcomer, with these (rows, targets) logits and weights, is the stored member again."""
        if old.is_pruned:
            new = new.pruned()
        if (old.targets, old.head) != (new.targets, new.head) or not self.has_answered(old):
            return False
        if not weights or not old.bodies:
            return self.logits_reference(old).endswith(tensor_digest(logits))
        # Equal weights are the same member even if another device rounds their outputs differently.
        digests = [{key: tensor_digest(tensor) for key, tensor in own.items()} for own in weights]
        if [contents(body.weights) for body in old.bodies] != digests or old.body.steps != new.body.steps:
            return False
        return not function_keys(old.body.steps) or self._close(old, logits)

    def _close(self, member: Member, logits: Tensor) -> bool:
        return self.logits(member).float().allclose(logits.float(), rtol=0.02, atol=0.02)

    def remove(self, names: Iterable[str]) -> None:
        """Delete members, and the tensors that no other member uses."""
        with self._locked():
            names = set(names)
            members, damaged = self._current()
            staying = self._expected(members, damaged) - names

            def write_roster() -> bool:
                with suppress(OSError):
                    with transaction(self.path) as files:
                        self._stage_roster(files, staying)
                    return True
                return False

            # Removing must work on a full disk, where the roster can be rewritten only afterwards.
            if not (written := write_roster()):
                self.roster_path.unlink(missing_ok=True)
            for path in (paths := set(map(self.member_path, names))):
                path.unlink(missing_ok=True)
                self._documents.pop(path, None)
            members = {name: member for name, member in members.items() if name not in names}
            damaged = {path: error for path, error in damaged.items() if path not in paths}
            # A damaged record might yet be restored, and there is no telling which packs it names.
            if not damaged and self.header["validation"] is not None:
                with suppress(OSError):
                    self.tensors.keep_only(self.in_use(members.values()))
            if written or write_roster():
                self._known = self._mark(), (members, damaged)

    def strike(self, names: Collection[str]) -> None:
        """Take members that have left off every list, since others may come under their names."""
        with suppress(WriteError), self.editing("committees") as note:
            pruning = note.get("pruning", {})
            groups = [*note.get("committees", {}).values(), *pruning.get("pools", {}).values()]
            spared = [names for names, _ in pruning.get("spared", [])]
            for group in (*groups, note.get("inactive", []), *spared):
                group[:] = [name for name in group if name not in names]

    def in_use(self, members: Iterable[Member]) -> dict[str, set[str]]:
        """By pack, the tensors of these members and of the validation sets."""
        sets = (read_document(self._named("validation", key))["tensors"] for key in self.validation_keys())
        references = [reference for tensors in sets for reference in tensors.values()]
        return by_pack([*references, *(reference for member in members for reference in member.references())])

    def own_files(self) -> list[Path]:
        """Those of the current members and validation sets, the notes and the header."""
        sets = [self._named("validation", key) for key in self.validation_keys()]
        used = self.in_use(self._scan()[0].values())
        packs = [path for pack, path in self.tensors.packs().items() if pack in used]
        paths = [self.header_path, *sets, *_documents(self.records), *_documents(self.path / "notes"), *packs]
        return [path for path in paths if path.exists()]

    def written(self) -> list[Path]:
        """Every document and pack, whether it is needed or not."""
        folders = [*self.path.glob("members*"), self.path / "notes", self.path / "validation"]
        documents = [path for folder in folders for path in _documents(folder)]
        return [*documents, *self.tensors.packs().values(), *self.path.glob(f"{STAGED}*")]

    def erase(self) -> None:
        """Delete a fold's society that nobody is using, but for any file of the user's."""
        # What a kill leaves after the header has gone can be made a society again.
        if self.header_path.exists():
            self.remove([*self._scan()[0], *self.roster()])
        self.delete_records(self.path / "members")
        for path in (self.header_path, *self.written(), self.path / ".lock"):
            path.unlink(missing_ok=True)
        for name in ("notes", "validation", "tensors", ""):
            with suppress(OSError):
                (self.path / name).rmdir()

    def read_note(self, name: str, strict: bool = False) -> dict[str, Any]:
        """One of the small documents beside the members, such as the committees; empty if never written.

        A lost one is empty too, with a warning, unless ``strict`` makes that an error.
        """
        path = self._named("notes", name)
        listed = path.name in self.header.get("notes", ())
        if path.exists() or (listed and strict):
            return read_document(path)
        if listed:
            warnings.warn(f"{path} is missing, and is taken as empty. Restore it from a copy.", stacklevel=1)
        return {}

    @contextmanager
    def editing(self, name: str) -> Iterator[dict[str, Any]]:
        """Change a note in place, under the writers' lock."""
        with self._locked():
            with transaction(self.path) as files:
                note = self.read_note(name)
                yield note
                files.write_document(self._named("notes", name), note)
            self._list_notes()

    def notes(self) -> set[str]:
        """The notes' files, both those that are there and those that should be."""
        return {*self.header.get("notes", ()), *(path.name for path in _documents(self.path / "notes"))}

    def _list_notes(self) -> None:
        """Name new notes in the header, so that a lost one is missed. On a full disk the next writer does."""
        if (notes := sorted(self.notes())) != self.header.get("notes"):
            with suppress(OSError), transaction(self.path) as files:
                self.stage_header(files, notes=notes)


def _moment() -> tuple[int, int]:
    return Store.turns_ended, int(time.monotonic())


def _end_turn(holder: tuple[Path, int, int]) -> None:
    _TURNS.discard(holder)
    Store.turns_ended += 1


def _documents(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*.json") if _DOCUMENT.fullmatch(path.name))
