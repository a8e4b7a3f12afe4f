"""Freeing the disk: removing members, and dropping the weights that nothing uses.

The note of the committees keeps the latest ``pruning``: the ``pools`` of charts that each vote was fitted to,
the ``state`` for which those hold, and for each pruning so far the members that it ``spared`` only for a fit
on all rows. No promise uses those, but on the validation sets that have none of those rows: the ones listed
beside them, and the ones that the header lists as ``unexposed``.
"""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from logifold.errors import LogifoldError, WriteError, in_bytes, listing
from logifold.files import fingerprint
from logifold.members.member import Member
from logifold.society import folds
from logifold.society.fitted import pool_name, pools_before_pruning, saved_fits, voting_state
from logifold.society.membership import Membership
from logifold.society.ranking import ranked
from logifold.voting.evidence import Evidence
from logifold.voting.glued.rule import plain_glued
from logifold.voting.targets import flat_target


@dataclass(frozen=True)
class Pruning:
    """What `Society.prune` did, or would do. It prints as a sentence.

    Attributes:
        members: Those whose weights went.
        runs: Those that went because their folds never finished.
        freed: In bytes. A dry run leaves out the little that the records shrink.
    """

    members: list[str]
    runs: list[str]
    freed: int
    dry_run: bool

    def __str__(self) -> str:
        parts = [f"the weights of {listing(self.members, 3)}"] if self.members else []
        parts += [f"the unfinished folds of {listing(self.runs, 3)}"] if self.runs else []
        verb = "would free" if self.dry_run else "freed"
        if not parts:
            return f"Pruning {verb} {in_bytes(self.freed)}. Every member's weights are in use."
        return f"Pruning {verb} {in_bytes(self.freed)}: {', and '.join(parts)}."


def remove(society: Membership, members: Sequence[str]) -> None:
    """Delete members and runs, whether they have joined or wait for folds."""
    store = society._store
    names = [members] if isinstance(members, str) else list(members)
    with store.turn():
        whole = store.scan()[0]
        # A member whose record is damaged can no longer be selected, but must still be able to leave.
        lost = sorted(store.roster().intersection(names) - set(whole))
        runs = {name for name in names if name not in whole}
        if isinstance(members, str) and members in society.committees:
            runs = set()
        unfinished = [run for run in _unfinished(society) if run in runs]
        training = folds.training_now(society) if unfinished else set()
        if busy := [run for run in unfinished if fingerprint(run) in training]:
            raise LogifoldError(f"A fold of {listing(busy)} is training now. Stop it first.")
        others = [name for name in names if name not in (*lost, *unfinished)]
        chosen = society.select(members if others == names else others)
        chosen += [name for name, member in whole.items() if member.run in runs and name not in chosen] + lost
        store.remove(chosen)
        store.strike(chosen)
        # They have left, whether or not a full disk takes the note.
        with suppress(WriteError):
            folds.discard(society, runs)
        society.record_event(f"{listing([*chosen, *unfinished])} left the society.")


def _unfinished(society: Membership) -> list[str]:
    return list(society.read_note("folds").get("waiting", {}))


def prune(society: Membership, dry_run: bool) -> Pruning:
    """Each step leaves a whole society, and the next call finishes what a killed one began."""
    store = society._store
    with society.snapshot() if dry_run else store.turn():
        members, damaged = store.scan()
        if damaged:
            raise LogifoldError(f"Nothing is pruned from a damaged society. {next(iter(damaged.values()))}")
        pools = _pools(society)
        needed, spared = _needed(society, pools)
        for name in needed | spared:
            store.tensors.verify(members[name].references())
        staying = needed | spared
        unused = {name: member for name, member in members.items() if member.bodies and name not in staying}
        left = [member.pruned() if name in unused else member for name, member in members.items()]
        busy = folds.still_joining(society)
        runs = [run for run in _unfinished(society) if fingerprint(run) not in busy]
        if dry_run:
            freed = store.tensors.surplus(store.in_use(left)) + _size(saved_fits(society))
            return Pruning(list(unused), runs, freed + _surplus_of_folds(society, busy), dry_run)
        before = folder_size(society)
        # These go first, which makes room for the new records on a full disk.
        for path in saved_fits(society):
            path.unlink()
        folds.discard(society)
        if unused:
            _retire(society, unused, pools, spared)
            store.update({name: (member, member.pruned()) for name, member in unused.items()})
        store.remove([])
        done = Pruning(list(unused), runs, max(before - folder_size(society), 0), dry_run)
        if unused or runs:
            society.record_event(str(done))
        return done


def _pools(society: Membership) -> dict[str, list[str]]:
    """The charts that each vote of the active members is fitted to."""
    if pools := pools_before_pruning(society):
        return pools
    members = society.members
    for is_promise, names in ((False, society.active), (True, society.candidates())):
        pools[pool_name(is_promise, False)] = names
        pools[pool_name(is_promise, True)] = [
            name for name in names if members[name].bodies and not members[name].mismatch
        ]
    return pools


def _needed(society: Membership, pools: dict[str, list[str]]) -> tuple[set[str], set[str]]:
    """The members that stay whatever the calibration rows hold, and the further ones that a vote uses."""
    members = society.members
    committees = society._store.read_note("committees", strict=True).get("committees", {})
    needed = set(members).intersection(name for names in committees.values() for name in names)
    spared: set[str] = set()
    for name in {name for pool in pools.values() for name in pool}:
        society.verify_tensors(members[name].outputs.values())
    for is_promise, found in ((True, needed), (False, spared)):
        for pool in {tuple(pools[pool_name(is_promise, is_run)]) for is_run in (False, True)} - {()}:
            found |= _voters(society.evidence(pool).sound(), is_promise)
    with suppress(LogifoldError):
        needed.add(ranked(society, (members[name] for name in society.candidates()))[0].name)
    return needed, {name for name in spared - needed if members[name].bodies}


def _voters(evidence: Evidence, is_promise: bool) -> set[str]:
    """The charts that the glued vote reads, and enough others that every class is known."""
    known = {name: flat_target(targets) for name, targets in evidence.atlas.charts.items()}
    if len(frozenset().union(*known.values())) < len(evidence.atlas.classes):
        # There is no vote yet, and so no telling whom it will need.
        return set(known)
    with warnings.catch_warnings(action="ignore"):
        voters = set(plain_glued().fit(evidence, 0.5 if is_promise else None).voters)
    covered = frozenset[int]().union(*(known[name] for name in voters))
    for name in reversed(known):
        if known[name] - covered:
            voters.add(name)
            covered |= known[name]
    return voters


def _retire(
    society: Membership, unused: Iterable[str], pools: dict[str, list[str]], spared: set[str]
) -> None:
    """Take the members out of the vote in one step, before any of them loses its weights."""
    store = society._store
    active = [name for name in society.active if name not in unused]
    # One that an earlier pruning spared stays suspect for as long as those rows are in use.
    last = society.read_note("committees").get("pruning", {})
    unexposed = store.header.get("unexposed", [])
    earlier = [(names, keys + unexposed) for names, keys in last.get("spared", []) if names]
    with store.writing() as files:
        store.stage_header(files, unexposed=[])
    with society.edit_note("committees") as note:
        note["inactive"] = sorted({*note.get("inactive", []), *unused})
        state = voting_state(society, active)
        note["pruning"] = {"state": state, "pools": pools, "spared": [*earlier, (sorted(spared), [])]}


def _surplus_of_folds(society: Membership, busy: set[str]) -> int:
    def in_training(part: Membership) -> list[Member]:
        return [member for member in part.members.values() if fingerprint(member.run) in busy]

    parts = folds.stored_parts(society)
    if not busy:
        return sum(_size(part._store.written()) for part in parts)
    stores = [(part._store, in_training(part)) for part in parts if part._store.header_path.exists()]
    return sum(store.tensors.surplus(store.in_use(members)) for store, members in stores)


def folder_size(society: Membership) -> int:
    """The bytes of the files that logifold has written there."""
    stores = [each._store for each in (society, *folds.stored_parts(society))]
    return _size([*saved_fits(society), *(path for store in stores for path in store.written())])


def _size(paths: Iterable[Path]) -> int:
    total = 0
    for path in paths:
        # A fold that is training renames its files meanwhile.
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total
