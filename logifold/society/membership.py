"""The door of a society: all that other packages may ask of its folder."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from logifold.errors import DamageError, LogifoldError, WriteError, listing
from logifold.files import now
from logifold.members.loaders import label_reader
from logifold.members.member import Member, References, Transform
from logifold.models.layout import Unpack, split_batch
from logifold.society.storage.damage import find_damage
from logifold.society.storage.store import Store
from logifold.society.storage.validation import Validation as Validation
from logifold.voting.evidence import Evidence
from logifold.voting.labels import ClassHistory, LabelReader
from logifold.voting.metrics import check_metric
from logifold.voting.outputs import LazyLogits
from logifold.voting.targets import (
    Atlas,
    ClassName,
    resolve_targets,
)

#: Who votes: the active members, a saved committee by its name, or a list of members' and runs' names.
Committee = str | Sequence[str] | None


class Membership:
    """Who belongs to a society, and what is stored of them. `Society` adds joining, voting and checking.

    Reading takes no lock and shows what is there now. Each change happens whole or not at all.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._store = Store(path)
        #: The transforms and views that cannot be stored, for as long as this object lives.
        self.functions: dict[str, Transform] = {}

    @property
    def classes(self) -> list[ClassName]:
        """The class names, in the order of a `Vote`'s positions."""
        return list(self._store.header["classes"])

    @property
    def class_history(self) -> ClassHistory:
        """What labels meant before the classes were changed."""
        return ClassHistory(**self._store.header.get("class_history", {}))

    def label_reader(self, loader: Any = None) -> LabelReader:
        """A reader of labels for this society, and for those of this loader if one is given."""
        return label_reader(self.classes, loader, self.class_history)

    def unpacker(self, unpack: Unpack | None = None, members: Iterable[Member] | None = None) -> Unpack:
        """What gives a batch's inputs and labels: ``unpack``, or else what the members recorded."""
        members = self.members.values() if members is None else members
        layouts = {
            repr(member.body.call.layout): member.body.call.layout for member in members if member.bodies
        }
        return unpack or partial(split_batch, layouts=list(layouts.values()))

    @property
    def calibration_settings(self) -> tuple[float | None, int]:
        """The share of the validation rows that choose nothing, and the seed that draws them."""
        return self._store.header["calibration"], self._store.header["seed"]

    @property
    def metric(self) -> str | None:
        """What votes aim at unless they are told otherwise: the latest named metric that a run was given.

        Set it to change that, or to ``None`` to forget it.
        """
        return self.read_note("committees").get("metric")

    @metric.setter
    def metric(self, name: str | None) -> None:
        if name is not None and callable(check_metric(name)):
            raise LogifoldError("A society cannot store a function. Vote with rule=Glued(metric=function).")
        if name != self.metric:
            with self.edit_note("committees") as note:
                note["metric"] = name

    @property
    def members(self) -> dict[str, Member]:
        """Every member by name, active or not, in the order of joining."""
        return self._store.members()

    @property
    def active(self) -> list[str]:
        """The members that vote unless a committee is named."""
        inactive = set(self._store.read_note("committees").get("inactive", []))
        return [name for name, member in self.members.items() if not (name in inactive or member.is_pruned)]

    def candidates(self, committee: Committee = None) -> list[str]:
        """`select` for a vote that promises. It leaves out those whom calibration rows saved from pruning."""
        if committee is not None:
            return self.select(committee)
        pruning = self.read_note("committees").get("pruning", {})
        header = self._store.header
        spared: set[str] = set()
        for names, unexposed in pruning.get("spared", []):
            if header["validation"] not in [*unexposed, *header.get("unexposed", [])]:
                spared.update(names)
        return [name for name in self.active if name not in spared]

    @property
    def committees(self) -> dict[str, list[str]]:
        """The saved committees."""
        return self._store.read_note("committees").get("committees", {})

    @property
    def waiting(self) -> list[str]:
        """A sentence for each run that cannot join, and so does not vote, until more folds have finished."""
        note = self._store.read_note("folds")
        lacking = {
            run: [number for number in range(note["k"]) if str(number) not in done]
            for run, done in note.get("waiting", {}).items()
        }
        return [
            f"The run {run!r} lacks fold {listing(folds, 64)}." for run, folds in lacking.items() if folds
        ]

    def __len__(self) -> int:
        return len(self.members)

    def count_as_writer(self) -> int:
        """How many members there are, without looking at every record unless another process has written."""
        return len(self._store.known()[0])

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Society({str(self.path)!r}, {len(self.classes)} classes, {len(self)} members)"

    @property
    def validation(self) -> Validation | None:
        """The validation rows' labels, calibration marks and ids, once a member has joined."""
        return self._store.validation

    @property
    def labels(self) -> Tensor | None:
        """Those rows' (rows,) class positions."""
        return None if self.validation is None else self.validation.labels

    @property
    def revision(self) -> object:
        """Changes whenever the classes, the members or the committees do, and is cheap to ask."""
        return self._store.state()

    @property
    def recent_revision(self) -> object:
        """The same with no look at the disk, but once a second or after this process has written."""
        return self._store.recent_state()

    def evidence(self, committee: Committee = None) -> Evidence:
        """The members' validation logits, read from disk as they are needed. Damaged ones are left out."""
        with self.snapshot() as hold:
            validation = self._store.validation
            classes = tuple(self.classes)
            members = self.members
            if validation is None or (not members and self.waiting):
                remedy = " ".join(self.waiting) or "Harvest or add one first."
                raise LogifoldError(f"The society at {self.path} has no member yet. {remedy}")
            names = [name for name in self.select(committee) if self._store.has_answered(members[name])]
        charts = {}
        for name in names:
            try:
                self._store.tensors.verify([self._store.logits_reference(members[name])])
                charts[name] = resolve_targets(classes, members[name].targets, name)
            except DamageError as error:
                warnings.warn(f"The member {name!r} is left out: {error}", stacklevel=1)

        # The evidence keeps the hold, so it stays whole when members leave.
        def read(name: str, rows: slice, _hold: object = hold) -> Tensor:
            return self._store.logits(members[name])[rows]

        logits = LazyLogits(charts, len(validation.labels), read)
        trained = frozenset(name for name in charts if validation.key in members[name].trained_on)
        rows = validation.labels, validation.calibration
        heads = frozenset(name for name in charts if members[name].role == "head")
        distances = frozenset(name for name in charts if members[name].gives_distances)
        folded = validation.folds is not None
        runs = {name: members[name].label or name for name in charts}
        return Evidence(
            Atlas(classes, charts),
            logits,
            *rows,
            trained,
            validation.groups,
            folded,
            runs=runs,
            heads=heads,
            distances=distances,
            share=self.calibration_settings[0],
        )

    def select(self, committee: Committee = None) -> list[str]:
        """The members that a committee stands for. A run's name stands for its unpruned members."""
        if committee is None:
            return self.active
        members = self.members
        if isinstance(committee, str) and committee in self.committees:
            return [name for name in members if name in self.committees[committee]]
        names = {committee} if isinstance(committee, str) else set(committee)
        runs = names - set(members)
        known = dict.fromkeys(member.run for member in members.values())
        if unknown := runs - set(known):
            raise LogifoldError(
                f"The society has no committee, member or run named {listing(sorted(unknown))}. "
                f"It has {listing([*self.committees, *known])}."
            )
        # A run with nothing left stands for its pruned members, so that an error can name the cause.
        alive = {member.run for member in members.values() if not member.is_pruned}
        return [
            name
            for name, member in members.items()
            if name in names or (member.run in runs and not (member.is_pruned and member.run in alive))
        ]

    def weights(self, member: Member) -> dict[str, Tensor]:
        """A member's state dict, which is empty if it has only outputs."""
        return self.read_tensors(member.weights or {})

    def read_tensors(self, references: References) -> dict[str, Tensor]:
        """Stored tensors by their references."""
        return self._store.tensors.get(references)

    def in_parts(self, references: References) -> Iterator[References]:
        """The same references a few at a time, for reading a network with no whole copy of it."""
        return self._store.tensors.parts(references)

    def size_of(self, members: Iterable[Member]) -> int:
        """The bytes of some members' weights on the disk. A tensor that they share counts once."""
        return self._store.tensors.size(ref for member in members for ref in (member.weights or {}).values())

    def verify_tensors(self, references: Iterable[str]) -> None:
        """Raise `DamageError` unless they can be read."""
        self._store.tensors.verify(references)

    def is_whole(self, member: Member) -> bool:
        """Whether a member's outputs and weights are on the disk as they were written."""
        return self._store.tensors.intact(member.references())

    def damage(self) -> list[str]:
        """Read every file afresh, and name each one that is damaged or missing."""
        return find_damage(self.path)

    def snapshot(self, weights: bool = False) -> AbstractContextManager[object]:
        """Inside this context the members are those of one moment, whoever joins or leaves.

        Their outputs, and if asked their weights, stay readable for as long as the context's value is kept.
        """
        return self._store.snapshot(weights)

    @contextmanager
    def files(self) -> Iterator[list[Path]]:
        """The files that make a whole copy. Writers wait until the context ends."""
        with ExitStack() as stack:
            # A read-only folder has no writer, and takes no lock.
            with suppress(LogifoldError):
                stack.enter_context(self._store.writing())
            yield self._store.own_files()

    def read_note(self, name: str) -> dict[str, Any]:
        """Plain data that is kept with the society under a name; empty if none was written."""
        return self._store.read_note(name)

    def edit_note(self, name: str) -> AbstractContextManager[dict[str, Any]]:
        """A context that gives the note, and saves what is changed in it. Other writers wait."""
        return self._store.editing(name)

    def record_event(self, sentence: str) -> None:
        """Add a sentence to the society's story. A member's joining needs none, since its record says it."""
        after = max((member.number for member in self.members.values()), default=0)
        # The change that it tells of has happened, so a full disk is no reason to fail.
        with suppress(WriteError), self._store.editing("story") as story:
            story.setdefault("events", []).append({"time": now(), "after": after, "text": sentence})

    def was_trained(self, members: Iterable[Member]) -> bool:
        """Whether any of these is known to have learnt from the validation rows."""
        key = self._store.header["validation"]
        return any(key in member.trained_on for member in members)
