"""What a promise assumes of the validation rows: all members answer the same ones, and none trained on them.

The notes ``rows`` and ``training`` keep hashes of a sample of the validation rows, and of each run's own.
"""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from logifold.errors import DamageError, LogifoldError, WriteError
from logifold.files import fingerprint
from logifold.members.member import Member
from logifold.society.membership import Membership
from logifold.society.sampling import Sample, content_key, share_among
from logifold.society.storage.store import Store
from logifold.voting.copies import TOLERATED


def check_run(
    society: Membership, name: str, run_id: str, train: Any, val: Any, parents: Iterable[Member] = ()
) -> bool:
    """Before a run trains: refuse other validation rows, and tell whether it or a parent learns from them.

    ``train`` is a loader, or lists and dicts of them. Call it on one rank only.
    """
    store = society._store
    rows, trained = Sample(val), [Sample(loader) for loader in _flat(train)]
    _record(store, _require_same_rows(store, name, rows, trained))
    _remember_training(store, run_id, trained)
    earlier = (member for member in society.members.values() if member.run_id == run_id)
    if (share := max(map(rows.share_in, trained), default=0)) > TOLERATED:
        warn_of_training(name, f"is trained on about {share:.0%} of the validation rows")
    elif society.was_trained([*parents, *earlier]):
        warn_of_training(name, "goes on from a chart that was trained on the validation rows")
    else:
        return False
    return True


@contextmanager
def checking_rows(store: Store, name: str, val: Any) -> Iterator[None]:
    """Refuse other validation rows around adding a member. Nothing is remembered of one that is refused."""
    record = _require_same_rows(store, name, Sample(val), [])
    yield
    with suppress(WriteError):
        _record(store, record)


def _remember_training(store: Store, run_id: str, trained: list[Sample]) -> None:
    samples = [{"rows": len(each.places), "keys": each.keys} for each in trained if each.keys]
    if samples:
        with suppress(DamageError), store.editing("training") as note:
            note.setdefault("samples", {})[fingerprint(samples)] = samples
            note.setdefault("runs", {})[run_id] = fingerprint(samples)


def trained_on_rows(society: Membership, members: Iterable[Member], val: Any) -> set[str]:
    """The names of the members whose training rows are seen among those of a loader."""
    keys, note = Sample(val).keys, society.read_note("training")
    seen = {
        name
        for name, samples in note.get("samples", {}).items()
        if any(share_among(keys, sample["keys"], sample["rows"]) for sample in samples)
    }
    return {member.name for member in members if note.get("runs", {}).get(member.run_id) in seen}


def _flat(loaders: Any) -> list[Any]:
    if not isinstance(loaders, Mapping | list | tuple):
        return [loaders]
    parts = list(loaders.values() if isinstance(loaders, Mapping) else loaders)
    return [loader for part in parts for loader in _flat(part)]


def _require_same_rows(store: Store, name: str, rows: Sample, trained: list[Sample]) -> dict[str, Any] | None:
    """Refuse rows that are seen to differ from the recorded ones. Returns a record of them, if none is kept.

    Other contents alone prove nothing, since each member may preprocess the rows in its own way.
    """
    if not rows.keys:
        return None
    sizes, positions = [len(source) for source in rows.sources.values()], content_key(rows.places[:, 1])[0]
    record = {
        "run": name,
        "rows": len(rows.places),
        "sizes": sizes,
        "positions": positions,
        "keys": rows.keys,
        "revalidations": store.header.get("revalidations", 0),
    }
    try:
        known, validation = store.read_note("rows"), store.validation
    except DamageError:
        # `check` names it, and losing this guard is no reason to stop a run.
        return None
    if validation is not None and len(validation.labels) != record["rows"]:
        return None
    if (
        not known
        or known["rows"] != record["rows"]
        or known.get("revalidations", 0) != record["revalidations"]
        or known["run"] not in {m.run for m in store.members().values()}
    ):
        return record
    moved = [old for old, new in zip(known["keys"], rows.keys, strict=False) if old != new]
    if len(moved) <= TOLERATED * len(rows.keys) or (rows.ids and validation and validation.sample_ids):
        return None
    if known["sizes"] == sizes and known["positions"] != positions:
        fault = "it is another subset of the same data set"
    elif rows.share_of(moved):
        fault = "it has the society's rows in other places"
    elif any(each.share_of(moved) for each in trained):
        fault = "it has other rows, and trains on the society's"
    else:
        return None
    raise LogifoldError(
        f"The validation set of {name!r} does not line up with the society's: {fault}. Every member "
        "must answer the same rows in the same order, so hold out one set for them all. To move the society "
        "to new rows, call `revalidate` first."
    )


def _record(store: Store, record: dict[str, Any] | None) -> None:
    if record:
        with store.editing("rows") as note:
            note.update(record)


def warn_of_training(name: str, fault: str) -> None:
    """Say what follows from a chart's having learnt from the validation rows."""
    warnings.warn(
        f"The model {name!r} {fault}. It votes only where no other can, and then no accuracy is promised. "
        "Validate on rows that no model trains on.",
        stacklevel=1,
    )
