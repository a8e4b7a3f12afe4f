"""Fresh validation rows in place of the old ones or beside them, corrected labels, and the way back."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from logifold.errors import LogifoldError, listing
from logifold.members.member import Member
from logifold.members.runner import Build
from logifold.models.layout import Unpack
from logifold.society.changes.fresh_rows import FreshRows, same_answers
from logifold.society.changes.replacing import Answered, Change
from logifold.society.membership import Membership
from logifold.society.premises import trained_on_rows
from logifold.society.splitting import divided_rows, numbered
from logifold.society.storage.validation import Validation
from logifold.voting.copies import find_originals, first_alike
from logifold.voting.evidence import mark_groups, representatives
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
    """Nothing changes unless every member answers the rows. The same call again does nothing.

    A row that the society has had before keeps all that is known of it: its calibration mark, its group, its
    fold with the answers out of fold, and who was trained on it.
    """
    change = Change(society)
    old = change.current
    members = change.members
    if not members:
        raise LogifoldError("The society has no member yet. Harvest or add one first.")
    fresh = FreshRows(change, val, build, unpack, outputs)
    if groups is not None:
        groups = numbered(groups, len(fresh.stays), "groups")[fresh.stays].unique(return_inverse=True)[1]
    if _has_already(change, fresh, groups, slice(-len(fresh.labels) if join else None, None)):
        return
    earlier = {key: rows for key in change.sets if ((rows := fresh.rows_in(key)) >= 0).any()}
    if join and old.key in earlier:
        raise LogifoldError(
            f"The validation set has {int((earlier[old.key] >= 0).sum()):,} of these rows already. Give "
            "fresh rows alone, or leave `join` out."
        )
    new = _validation(change, fresh, earlier, groups)
    trained = trained_on_rows(society, members.values(), fresh.feed.loader).union(
        *map(change.trained_on, earlier)
    )
    if new.folds is not None and len(divided_rows(new.folds, new.groups)):
        # A fold's model then answered groups of which it had learnt other rows.
        trained |= {name for name, member in members.items() if member.n_folds or member.weights is None}
    if newly := sorted(trained - change.trained_on(old.key)):
        warnings.warn(
            f"{listing(newly)} learnt from these rows or their groups, and will vote only if no other member "
            "can, with no promise. Validate on rows that no chart trains on.",
            stacklevel=1,
        )

    def logits(member: Member) -> Tensor | None:
        if member.is_pruned:
            return None
        own = fresh.out_of_fold(member, earlier)
        if not join:
            return own
        stored = change.store.logits(member)
        return torch.cat([stored, own.to(stored)])

    if join:
        new = old.followed_by(new)
        trained |= change.trained_on(old.key)
    event = f"The society was revalidated on {len(fresh.labels):,} {'more ' * join}rows."
    change.commit([*change.sets, Answered(new, logits, trained, [*earlier, *[old.key] * join])], event)


def _has_already(change: Change, fresh: FreshRows, groups: Tensor | None, rows: slice) -> bool:
    """Whether these rows of the current set are the fresh ones, with the same labels, groups and answers."""
    old = change.current
    if not old.labels[rows].equal(fresh.labels):
        return False
    if groups is not None and (
        old.groups is None or not first_alike(groups).equal(first_alike(old.groups[rows]))
    ):
        return False
    same = {old.key: torch.arange(len(old.labels))[rows]}
    # A member that is not run keeps its answers out of fold, which say nothing of whether the rows are those.
    return all(
        same_answers(
            fresh.out_of_fold(member, same) if member.name in fresh.by_fold else fresh.logits[member.name],
            change.store.logits(member)[rows],
        )
        for member in change.members.values()
    )


def _validation(
    change: Change, fresh: FreshRows, earlier: Mapping[str, Tensor], given: Tensor | None
) -> Validation:
    """The fresh rows as a set. ``earlier`` gives their (rows,) positions in the sets that have some."""
    classes = change.society.classes
    header = change.header
    labels = fresh.labels
    charts = (
        (fresh.logits[name], resolve_targets(classes, member.targets, name))
        for name, member in change.members.items()
    )
    units = find_originals(charts, labels, len(classes)) if given is None else given
    seed = header["seed"] + 1000 * (header.get("revalidations", 0) + 1)
    marks = mark_groups(units, header["calibration"], seed)
    folds = torch.full_like(labels, -1)
    groups = torch.arange(len(labels))
    for key, rows in earlier.items():
        known = change.store.validation_at(key)
        is_own = rows >= 0
        marks[is_own] = known.calibration[rows[is_own]]
        if known.folds is not None:
            folds[is_own] = known.folds[rows[is_own]]
        if known.groups is not None:
            groups[is_own] = known.groups[rows[is_own]] + groups.max() + 1
    groups = groups.unique(return_inverse=True)[1]
    if given is not None:
        # The one row of a group that the promise tests must have chosen nothing, so its mark is the group's.
        groups = given
        marks = marks[representatives(given)]
    has_groups = given is not None or len(groups.unique()) < len(groups)
    return Validation(
        labels, marks, fresh.ids, groups if has_groups else None, folds if folds.max() >= 0 else None
    )


def correct_labels(society: Membership, corrections: Any) -> None:
    """Change some labels, and nothing else of their rows. The same call again does nothing."""
    change = Change(society)
    old = change.current
    if not isinstance(corrections, Mapping):
        raise LogifoldError("`corrections` must be a dict from a row's number or id to its right label.")
    if society.waiting:
        raise LogifoldError(
            f"Labels cannot be corrected until all folds have ended. {society.waiting[0]} "
            "Finish it, or remove it."
        )
    by_id = {name: row for row, name in enumerate(old.sample_ids or ())}
    keys = [key.item() if hasattr(key, "item") else key for key in corrections]
    rows = [int(key) if isinstance(key, Integral) else by_id.get(key, -1) for key in keys]
    if unknown := [key for key, row in zip(keys, rows, strict=True) if not 0 <= row < len(old.labels)]:
        raise LogifoldError(
            f"The validation set has no row {listing(unknown)}. Give a number from 0 to "
            f"{len(old.labels) - 1:,} or an id, as likely_wrong_labels does."
        )
    labels = old.labels.clone()
    reader = society.label_reader()
    for row, label in zip(rows, corrections.values(), strict=True):
        labels[row] = reader([label])[0]

    def logits(member: Member) -> Tensor | None:
        return change.store.logits(member) if change.store.has_answered(member) else None

    if n_changed := int((labels != old.labels).sum()):
        corrected = Answered(replace(old, labels=labels), logits, change.trained_on(old.key), [old.key])
        change.commit([*change.sets, corrected], f"{n_changed:,} of the validation labels were corrected.")


def restore_validation(society: Membership) -> None:
    """Go back to the set before the current one, which takes its place behind all the others."""
    change = Change(society)
    *earlier, current = change.sets
    if not earlier:
        raise LogifoldError("There is no earlier validation set.")
    if later := [name for name, member in change.members.items() if earlier[-1] not in member.outputs]:
        raise LogifoldError(
            f"{listing(later)} joined after the revalidation, and never answered the earlier rows. "
            f"Remove them first, or revalidate on the earlier loader."
        )
    change.commit([current, *earlier], "The earlier validation set was brought back.")
