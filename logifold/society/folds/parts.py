"""Each fold harvests into a small society of its own. When all have finished, their epochs join as one.

The note ``folds`` holds ``k``, the ``recipe`` of the split, per run the folds that are ``waiting`` to be
joined, and the step at which each fold's training has ``finished``.
"""

from dataclasses import replace
from typing import Any

import torch
from filelock import FileLock

from logifold.errors import LogifoldError
from logifold.files import fingerprint
from logifold.society.admission.epochs import claim_label, offer
from logifold.society.admission.joining import Answers
from logifold.society.admission.keep import Keep
from logifold.society.member import Member
from logifold.society.society import Society
from logifold.society.storage.validation import Validation


def record_folds(society: Society, validation: Validation, recipe: str) -> None:
    """Make these rows the validation set of a new society, unless another process just has."""
    store = society._store
    assert validation.folds is not None
    with store.editing("folds") as note:
        if store.validation is None:
            note.update(k=int(validation.folds.max()) + 1, recipe=recipe)
    with store.writing() as files:
        if store.validation is None and store.read_note("folds")["recipe"] == recipe:
            store.begin_with(files, validation)


def calibration_settings(society: Society) -> tuple[float, int]:
    """The share of the rows that choose nothing, and the seed that draws them."""
    return society._store.header["calibration"], society._store.header["seed"]


def part_of(society: Society, number: int) -> Society:
    """The society of one fold, whose validation set is that fold's rows with the marks that they have."""
    whole = society.validation
    assert whole is not None and whole.folds is not None
    part = Society(
        society.path / "folds" / f"{whole.key[:8]}-{number}-{_classes_key(society)}", society.classes
    )
    part._views = society._views
    if part.validation is None:
        with part._store.writing() as files:
            part._store.begin_with(files, replace(whole, groups=None, folds=None).rows(whole.folds == number))
    return part


def _classes_key(society: Society) -> str:
    return fingerprint(society.classes)[:4]


def has_finished(society: Society, run_id: str | None, step: int) -> bool:
    """Whether a fold's training was seen to end at this step."""
    return society.read_note("folds").get("finished", {}).get(run_id) == step


def begin(society: Society, run: str, number: int) -> None:
    """Note that a fold is training, so that the run waits for it."""
    with society.edit_note("folds") as note:
        note.setdefault("waiting", {}).setdefault(run, {}).pop(str(number), None)


def finish(society: Society, run: str, number: int, run_id: str, step: int, keep: Keep) -> str | None:
    """Note that a fold has ended. If it is the last, the run joins, and its id is returned."""
    (society.path / "folds").mkdir(exist_ok=True)
    with FileLock(society.path / "folds" / ".lock"):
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


def _join(society: Society, run: str, ids: list[str], keep: Keep) -> str:
    parts = [part_of(society, number) for number in range(len(ids))]
    folds = [
        [m for m in part.members.values() if m.run_id == own] for part, own in zip(parts, ids, strict=True)
    ]
    epochs = [_by_position([member for member in fold if not member.is_derived]) for fold in folds]
    if not all(epochs):
        raise LogifoldError(f"Fold {epochs.index({})} of the run {run!r} stored no epoch. Train it again.")
    run_id = fingerprint(ids)
    is_trained = any(part.was_trained(fold) for part, fold in zip(parts, folds, strict=True))
    label = claim_label(society, run, run_id)

    def admit(name: str, members: list[Member], keep: Keep, **fields: Any) -> None:
        member = replace(_whole(members), name=f"{label}/{name}", run_id=run_id, **fields)
        pairs, validation = list(enumerate(zip(parts, members, strict=True))), society.validation
        assert validation is not None and validation.folds is not None
        logits = torch.empty(len(validation.labels), len(member.targets), dtype=torch.float32)
        weights: dict[str, Any] = {}
        for number, (part, own) in pairs:
            logits[validation.folds == number] = part._store.logits(own).float()
            weights |= {f"folds.{number}.{key}": tensor for key, tensor in part.weights(own).items()}
        answers = Answers(logits, validation.labels, is_trained=is_trained)
        offer(society, member, answers, weights if member.network else None, keep)

    # A fold that stopped early lends its last epoch to the later members.
    for position in sorted({key for fold in epochs for key in fold if key >= max(map(min, epochs))}):
        members = [fold[max(key for key in fold if key <= position)] for fold in epochs]
        leader = next(fold[position] for fold in epochs if position in fold)
        admit(leader.name.rpartition("/")[2], members, keep, epoch=leader.epoch, step=leader.step)
    derived = [{_role(member): member for member in fold if member.is_derived} for fold in folds]
    for name in (name for name in derived[0] if all(name in fold for fold in derived)):
        admit(name, [fold[name] for fold in derived], Keep())
    return run_id


def _by_position(epochs: list[Member]) -> dict[tuple[int, int], Member]:
    """By epoch, and by place within it: folds of other sizes validate at other steps."""
    latest = {(member.epoch or 0, member.step or 0, "-swa" in member.name[-7:]): member for member in epochs}
    found: dict[tuple[int, int], Member] = {}
    for (epoch, *_), member in sorted(latest.items()):
        found[epoch, sum(key[0] == epoch for key in found)] = member
    return found


def _role(member: Member) -> str:
    view = member.lineage.settings.get("view")
    return f"view-{view}" if view else member.name.rpartition("/")[2].partition(".")[0]


def _whole(members: list[Member]) -> Member:
    first = members[0]
    for number, other in enumerate(members):
        if any(
            getattr(first, key) != getattr(other, key) for key in ("network", "targets", "transform", "kind")
        ):
            raise LogifoldError(
                f"Folds 0 and {number} of the run {first.run!r} have different networks or targets, so they "
                "cannot be one member. Train every fold of a run alike, and give another network another "
                "name."
            )
    reading = {"parent": first.network, "k": len(members), "place": first.place, "kind": first.kind}
    cost = {**first.lineage.cost, "seconds": round(sum(m.lineage.cost.get("seconds", 0) for m in members), 3)}
    lineage = replace(first.lineage, parents=[], cost=cost)
    network = first.network and {"name": "folded", **reading}
    probes = [probe for member in members for probe in member.probes]
    proof: dict[str, Any] = {
        "probes": probes if len(probes) == len(members) else [],
        "mismatch": next((member.mismatch for member in members if member.mismatch), None),
    }
    return replace(first, network=network, place=None, kind="logits", lineage=lineage, **proof)


def _tidy(part: Society, run: str, run_id: str) -> None:
    """Remove what has joined or was abandoned, but for the last epoch, which a longer run may still need."""
    members = [member for member in part.members.values() if member.run == run]
    own = [member for member in members if member.run_id == run_id]
    last = [member for member in own if not member.is_derived][-1]
    part._store.remove(m.name for m in members if m.number <= own[-1].number and m is not last)
