"""Each fold harvests into a small society of its own. When all have finished, their epochs join as one.

The note ``folds`` holds ``k``, the ``seed`` and ``recipe`` of the split, per run the folds that are
``waiting`` to be joined, and the step at which each fold's training has ``finished``.
"""

import re
import uuid
import weakref
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor
from torch.utils.data import Subset

from logifold.errors import LogifoldError
from logifold.files import fingerprint
from logifold.members.member import Head, Member
from logifold.society.admitting import Answers
from logifold.society.keep import Keep
from logifold.society.membership import Membership
from logifold.society.series import Series
from logifold.society.storage.validation import Validation
from logifold.voting.outputs import mean_of_folds


@dataclass(frozen=True)
class Fold:
    """One split. Give it to `Harvest` as ``fold``, and its two data sets to your loaders.

    Attributes:
        number: From 0.
        train: The rows of all the other folds.
        val: This fold's rows, and any that joined the validation set later.
    """

    society: Membership
    number: int
    train: Subset[Any]
    val: Subset[Any]


class Presence:
    """While this object and its process live, a fold of the run counts as training."""

    def __init__(self, society: Membership, run: str) -> None:
        with society._store.turn():
            (society.path / "folds").mkdir(exist_ok=True)
            path = society.path / "folds" / f".{fingerprint(run)}-{uuid.uuid4().hex}.lock"
            lock = FileLock(path, thread_local=False)
            lock.acquire()
        weakref.finalize(self, lock.release)


def training_now(society: Membership) -> set[str]:
    """The fingerprints of the names of the runs that have a `Presence`."""
    found = set()
    for path in (society.path / "folds").glob(".*.lock"):
        if match := re.fullmatch(r"\.([0-9a-f]{32})-[0-9a-f]{32}\.lock", path.name):
            try:
                with FileLock(path, timeout=0):
                    pass
                path.unlink(missing_ok=True)
            except Timeout:
                found.add(match[1])
    return found


def still_joining(society: Membership) -> set[str]:
    """`training_now`, and the runs whose folds have all ended, but which a kill or a full disk kept out."""
    note = society.read_note("folds")
    ended = (run for run, done in note.get("waiting", {}).items() if len(done) == note["k"])
    return training_now(society).union(map(fingerprint, ended))


def stored_parts(society: Membership) -> list[Membership]:
    """The folds' societies, those of earlier classes and validation sets too."""
    paths = sorted((society.path / "folds").glob("*/"))
    return [Membership(path) for path in paths if re.fullmatch(r"[0-9a-f]{8}-\d+-[0-9a-f]{4}", path.name)]


def discard(society: Membership, runs: Collection[str] | None = None) -> None:
    """Delete what waits in the folds' societies of these runs, or of all. One that is training is spared."""
    busy = still_joining(society) if runs is None else training_now(society)

    def goes(run: str) -> bool:
        return (runs is None or run in runs) and fingerprint(run) not in busy

    if leaving := list(filter(goes, society.read_note("folds").get("waiting", {}))):
        with society.edit_note("folds") as note:
            for run in leaving:
                for run_id in note["waiting"].pop(run).values():
                    note.get("finished", {}).pop(run_id, None)
    for part in stored_parts(society):
        if runs is None and not busy:
            part._store.erase()
        elif part._store.header_path.exists():
            part._store.remove([name for name, member in part.members.items() if goes(member.run)])


def record_folds(society: Membership, validation: Validation, recipe: str, seed: int) -> None:
    """Make these rows the validation set of a new society, unless another process just has."""
    store = society._store
    assert validation.folds is not None
    with store.editing("folds") as note:
        if store.validation is None:
            note.update(k=int(validation.folds.max()) + 1, seed=seed, recipe=recipe)
    with store.writing() as files:
        if store.validation is None and store.read_note("folds")["recipe"] == recipe:
            store.begin_with(files, validation)


def answered_by(folds: Tensor, number: int) -> Tensor:
    """The (rows,) mask of a fold's own rows, and of those that came later and are in no fold."""
    return (folds == number) | (folds < 0)


def part_of(society: Membership, number: int) -> Membership:
    """The society of one fold, whose validation set is that fold's rows with the marks that they have."""
    whole = society.validation
    assert whole is not None and whole.folds is not None
    part = Membership(society.path / "folds" / f"{whole.key[:8]}-{number}-{fingerprint(society.classes)[:4]}")
    part.functions = society.functions
    if not part._store.header_path.exists():
        part._store.create(society.classes, *society.calibration_settings)
    if part.validation is None:
        with part._store.writing() as files:
            rows = answered_by(whole.folds, number)
            part._store.begin_with(files, replace(whole, groups=None, folds=None).rows(rows))
    return part


def has_finished(society: Membership, run_id: str | None, step: int) -> bool:
    """Whether a fold's training was seen to end at this step."""
    return society.read_note("folds").get("finished", {}).get(run_id) == step


def begin(society: Membership, run: str, number: int) -> None:
    """Note that a fold is training, so that the run waits for it."""
    with society.edit_note("folds") as note:
        note.setdefault("waiting", {}).setdefault(run, {}).pop(str(number), None)


def finish(society: Membership, run: str, number: int, run_id: str, step: int, keep: Keep) -> str | None:
    """Note that a fold has ended. If it is the last, the run joins, and its id is returned."""
    with society._store.turn():
        with society.edit_note("folds") as note:
            done = note.setdefault("waiting", {}).setdefault(run, {})
            done[str(number)] = run_id
        ids = [done.get(str(each)) for each in range(note["k"])]
        joined = _join(society, run, ids, keep) if all(ids) else None
        # Written last, so that resuming after a kill goes through all of this again.
        with society.edit_note("folds") as note:
            note.setdefault("finished", {})[run_id] = step
            if joined:
                del note["waiting"][run]
        for each, own in enumerate(ids if joined else ()):
            _tidy(part_of(society, each), run, own)
    return joined


def _join(society: Membership, run: str, ids: list[str], keep: Keep) -> str:
    parts = [part_of(society, number) for number in range(len(ids))]
    folds = [
        [m for m in part.members.values() if m.run_id == own] for part, own in zip(parts, ids, strict=True)
    ]
    epochs = [_by_position([member for member in fold if not member.is_derived]) for fold in folds]
    if not all(epochs):
        raise LogifoldError(f"Fold {epochs.index({})} of the run {run!r} stored no epoch. Train it again.")
    run_id = fingerprint(ids)
    is_trained = any(part.was_trained(fold) for part, fold in zip(parts, folds, strict=True))
    series = Series(society, run, run_id, keep)
    validation = society.validation
    assert validation is not None and validation.folds is not None
    fold_of = validation.folds

    def offer(members: list[Member], leader: Member) -> None:
        whole = replace(_whole(members), tag=leader.tag, epoch=leader.epoch, step=leader.step)
        logits = torch.empty(len(validation.labels), len(whole.targets), dtype=torch.float32)
        of_later_rows = []
        for number, (part, member) in enumerate(zip(parts, members, strict=True)):
            logits[answered_by(fold_of, number)] = part._store.logits(member).float()
            of_later_rows.append(logits[fold_of < 0])
        logits[fold_of < 0] = mean_of_folds(of_later_rows, leader.head.kind)
        weights = [part.weights(member) for part, member in zip(parts, members, strict=True) if member.bodies]
        series.offer(whole, Answers(logits, validation.labels, is_trained=is_trained), weights)

    # A fold that stopped early lends its last epoch to the later members.
    for position in sorted({key for fold in epochs for key in fold if key >= max(map(min, epochs))}):
        members = [fold[max(key for key in fold if key <= position)] for fold in epochs]
        offer(members, next(fold[position] for fold in epochs if position in fold))
    derived = [{member.tag: member for member in fold if member.is_derived} for fold in folds]
    if all(derived):
        series.drop_derived()
    for tag, leader in derived[0].items():
        # A head may have left a rare class out in one fold alone.
        if all(tag in fold and fold[tag].targets == leader.targets for fold in derived):
            offer([fold[tag] for fold in derived], leader)
    return run_id


def _by_position(epochs: list[Member]) -> dict[tuple[int, int], Member]:
    """By epoch, and by place within it: folds of other sizes validate at other steps."""
    latest = {(member.epoch or 0, member.step or 0, member.tag or ""): member for member in epochs}
    found: dict[tuple[int, int], Member] = {}
    for (epoch, *_), member in sorted(latest.items()):
        found[epoch, sum(key[0] == epoch for key in found)] = member
    return found


def _whole(members: list[Member]) -> Member:
    """One member of each fold's."""

    def manner(member: Member) -> list[Any]:
        return [
            member.targets,
            member.head,
            [(body.network | {"sizes": None}, body.steps) for body in member.bodies],
        ]

    first = members[0]
    for number, other in enumerate(members):
        if manner(other) != manner(first):
            raise LogifoldError(
                f"Folds 0 and {number} of the run {first.run!r} have different networks or targets, so they "
                "cannot be one member. Train every fold of a run alike, and name another network anew."
            )
    seconds = sum(member.lineage.cost.get("seconds", 0) for member in members)
    return replace(
        first,
        head=first.head if first.bodies else Head(),
        bodies=[body for member in members for body in member.bodies],
        lineage=replace(first.lineage, parents=[], cost=first.lineage.cost | {"seconds": round(seconds, 3)}),
        mismatch=next((member.mismatch for member in members if member.mismatch), None),
    )


def _tidy(part: Membership, run: str, run_id: str) -> None:
    """Remove what has joined or was abandoned, but for the last epoch, which a longer run may still need."""
    members = [member for member in part.members.values() if member.run == run]
    own = [member for member in members if member.run_id == run_id]
    last = [member for member in own if not member.is_derived][-1]
    part._store.remove(m.name for m in members if m.number <= own[-1].number and m is not last)
