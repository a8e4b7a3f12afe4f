"""What a promise assumes of the validation rows: all members answer the same ones, and none trained on them.

What is seen of either is kept in the notes ``rows`` and ``trained``.
"""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from logifold.errors import DamageError, LogifoldError
from logifold.society.member import Member
from logifold.society.membership import Membership
from logifold.society.rows.estimator_traces import was_fitted_on
from logifold.society.rows.sampling import Sample, content_key
from logifold.society.storage.store import Store
from logifold.voting.promise.copies import TOLERATED


def check_run(
    society: Membership, name: str, run_id: str, train: Any, val: Any, parents: Iterable[Member] = ()
) -> None:
    """Before a run trains: refuse other validation rows, and remember if it, or a parent, trains on them.

    ``train`` is a loader, or lists and dicts of them. Call it on one rank only.
    """
    store = society._store
    rows, trained = Sample(val), [Sample(loader) for loader in _flat(train)]
    _record(store, _require_same_rows(store, name, rows, trained))
    if (share := max(map(rows.share_in, trained), default=0)) > TOLERATED:
        _mark_trained(store, name, run_id, f"is trained on about {share:.0%} of the validation rows")
    elif society._trained(parents):
        _mark_trained(store, name, run_id, "has a parent that was trained on the validation rows")


@contextmanager
def checking_rows(store: Store, name: str, source: Any, val: Any) -> Iterator[None]:
    """The same around adding a trained member. Nothing is remembered of one that is refused."""
    record, is_new = _require_same_rows(store, name, Sample(val), []), not store.member_path(name).exists()
    yield
    _record(store, record)
    if isinstance(val, tuple) and was_fitted_on(source, val[0]):
        _mark_trained(store, name, name, "was trained on the validation rows")
    elif is_new and name in store.read_note("trained"):
        with store.editing("trained") as note:
            del note[name]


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
        f"The validation set of chart {name!r} does not line up with the society's: {fault}. Every member "
        "must answer the same rows in the same order, so hold out one set for them all."
    )


def _record(store: Store, record: dict[str, Any] | None) -> None:
    if record:
        with store.editing("rows") as note:
            note.update(record)


def _mark_trained(store: Store, name: str, key: str, fault: str) -> None:
    with store.editing("trained") as note:
        note[key] = f"Chart {name!r} {fault}."
    if key in store.header.get("cleared", ()):
        with store.writing() as files:
            cleared = [other for other in store.header["cleared"] if other != key]
            files.write_document(store.header_path, store.header | {"cleared": cleared})
    warnings.warn(
        f"{note[key]} The vote will trust it too much, and no accuracy is promised while it votes. "
        "Validate on rows that no chart trains on.",
        stacklevel=1,
    )
