"""Fresh validation rows in place of the old ones, or beside them."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from logifold.errors import LogifoldError, listing
from logifold.models.calling.batches import Unpack
from logifold.pools import order_by_id, read_labels
from logifold.society.admission.extension import batches_of_inputs, read_rows, require_runnable, same_answers
from logifold.society.admission.saved_outputs import saved_outputs
from logifold.society.folds.splitting import numbered
from logifold.society.inference.loading import Build, Networks
from logifold.society.membership import Membership
from logifold.society.storage.validation import Validation
from logifold.voting.evidence import mark_groups
from logifold.voting.labels import LabelReader
from logifold.voting.promise.copies import find_originals
from logifold.voting.targets import resolve_targets


def revalidate(
    society: Membership,
    val: Any,
    build: Build | None,
    unpack: Unpack | None,
    *,
    outputs: Mapping[str, Any],
    join: bool,
    groups: Any,
) -> None:
    """Nothing changes unless every member answers the fresh rows. The same call again does nothing."""
    store, old, members, classes = society._store, society.validation, society.members, society.classes
    if old is None or not members:
        raise LogifoldError("The society has no member yet. Harvest or add one first.")
    labels, ids, answers = _answers(society, val, Networks(society, build), unpack, outputs)
    last = slice(-len(labels), None) if join else slice(None)
    if old.labels[last].equal(labels) and all(
        same_answers(answers[name], store.logits(member)[last]) for name, member in members.items()
    ):
        return
    if join and ids and old.sample_ids and (twice := sorted(set(ids) & set(old.sample_ids))):
        raise LogifoldError(
            f"The validation set has the samples {listing(twice, 3)} already. Give fresh rows alone."
        )

    header, count = store.header, store.header.get("revalidations", 0) + 1
    groups = None if groups is None else numbered(groups, len(labels), "groups")
    charts = (
        (answers[name], resolve_targets(classes, member.targets, name)) for name, member in members.items()
    )
    units = find_originals(charts, labels, len(classes)) if groups is None else groups
    new = Validation(
        labels, mark_groups(units, header["calibration"], header["seed"] + 1000 * count), ids, groups
    )
    new = old.followed_by(new) if join else new
    kept = [old.key, *(earlier["key"] for earlier in header.get("replaced", []))]
    while new.key in kept:
        # Logits are filed by the labels and the marks, and with no calibration rows those can recur.
        new = replace(new, calibration=new.calibration.index_fill(0, new.calibration.byte().argmin(), True))
    with store.writing() as files:
        if store.members() != members or store.header["validation"] != old.key:
            raise LogifoldError("The society changed meanwhile, and was not revalidated. Try again.")
        for name, member in members.items():
            logits = (
                torch.cat([(earlier := store.logits(member)), answers[name].to(earlier)])
                if join
                else answers[name]
            )
            # With the old keys too, a record is whole on either side of the header's change.
            filed = {key: reference for key, reference in member.outputs.items() if key in kept}
            filed |= store.tensors.put(files, {new.key: logits})
            files.write_document(store.member_path(name), replace(member, outputs=filed).to_document())
        # Members that were trained on the old rows are not held to that on others.
        cleared = header.get("cleared", []) if join else sorted(store.read_note("trained"))
        store.stage_validation(files, new, revalidations=count, cleared=cleared, replaced=[_entry(header)])
    society.record_event(
        f"The society was revalidated on {len(labels):,} {'more' if join else 'fresh'} rows."
    )


def restore_validation(society: Membership) -> None:
    """Swap the validation set with the one that it replaced."""
    store = society._store
    with store.writing() as files:
        header = store.header
        if not header.get("replaced"):
            raise LogifoldError("There is no earlier validation set. A change of classes gives it up.")
        (earlier,) = header["replaced"]
        if later := [
            name for name, member in store.members().items() if earlier["key"] not in member.outputs
        ]:
            raise LogifoldError(
                f"{listing(later)} joined after the revalidation, and never answered the earlier rows. "
                f"Remove them first, or revalidate on the earlier loader."
            )
        changes = {"cleared": earlier["cleared"], "replaced": [_entry(header)]}
        store.stage_validation(
            files, store.validation_at(earlier["key"]), revalidations=header["revalidations"] + 1, **changes
        )
    society.record_event("The earlier validation set was brought back.")


def _entry(header: dict[str, Any]) -> dict[str, Any]:
    return {"key": header["validation"], "cleared": header.get("cleared", [])}


def _answers(
    society: Membership, val: Any, networks: Networks, unpack: Unpack | None, outputs: Mapping[str, Any]
) -> tuple[Tensor, list[str] | None, dict[str, Tensor]]:
    """The fresh rows' (rows,) labels and their ids, and each member's (rows, targets) logits."""
    members, classes = society.members, society.classes
    if unknown := [name for name in outputs if name not in members]:
        raise LogifoldError(f"The society has no member {listing(unknown)}. It has {listing(members)}.")
    run = {name: member for name, member in members.items() if name not in outputs}
    if bare := [name for name, member in run.items() if member.weights is None]:
        raise LogifoldError(
            f"{listing(bare, 50)} cannot be run, having outputs but no weights. Nothing has changed. Give "
            "their outputs on the fresh rows as `outputs`, or remove them."
        )
    require_runnable(networks, run)
    if run or isinstance(val, DataLoader):
        labels, ids = read_rows(val, classes, unpack)
    elif isinstance(val, str | PathLike):
        labels, ids = read_labels(Path(val).expanduser(), classes)
    else:
        labels, ids = LabelReader(classes)(val).cpu(), None
    answers = {}
    for name, given in outputs.items():
        values, own = saved_outputs(society, members[name], given)
        if own is not None and ids is not None:
            values = values[order_by_id(own, ids, f"Chart {name!r}", "the fresh rows")]
        ids = ids or own
        answers[name] = members[name].logits(values)
        if len(values) != len(labels):
            raise LogifoldError(
                f"Chart {name!r} has {len(values):,} rows of outputs for {len(labels):,} labels."
            )
    networks.to(torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu"))
    with torch.random.fork_rng(devices=[]):
        answers |= {
            name: networks.logits(m, batches_of_inputs(val, 0, unpack)).cpu() for name, m in run.items()
        }
    return labels, ids, answers
