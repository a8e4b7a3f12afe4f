"""Adding classes, and their validation rows, to a society that has members."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from logifold.errors import LogifoldError, listing
from logifold.members.feed import Feed
from logifold.members.loaders import label_reader, like
from logifold.members.member import Member
from logifold.members.runner import Build
from logifold.models.layout import Unpack
from logifold.society.changes.fresh_rows import ordered_feed, ready_runner, same_answers
from logifold.society.changes.replacing import Answered, Change
from logifold.society.membership import Membership
from logifold.society.storage.validation import Validation
from logifold.voting.evidence import count_marks, mark_calibration
from logifold.voting.targets import ClassName, check_classes


def extend(
    society: Membership, classes: Iterable[ClassName], val: Any, build: Build | None, unpack: Unpack | None
) -> None:
    """Append classes and validation rows. Nothing changes unless every member can answer the new rows.

    ``classes`` may repeat the known ones. ``val`` holds the new rows alone, or the old ones and then the new.
    The same call again does nothing.
    """
    if isinstance(classes, str | set | frozenset):
        raise LogifoldError(f"`classes` must be an ordered list of names, not {classes!r}.")
    if society.validation is None:
        raise LogifoldError("The society has no member yet. Create it anew with all its classes.")
    change = Change(society)
    known = society.classes
    store = change.store
    old = change.current
    present = set(known)
    everything = list(check_classes([*known, *(name for name in classes if name not in present)]))
    feed = ordered_feed(val, society.unpacker(unpack))
    labels = label_reader(everything, feed.loader, society.class_history)(feed.labels())
    ids = feed.ids

    def begins_with(stored: slice) -> bool:
        """Whether ``val`` begins with these of the society's rows."""
        n_rows = len(old.labels[stored])
        if not labels[:n_rows].equal(old.labels[stored]):
            return False
        if ids and old.sample_ids:
            return ids[:n_rows] == old.sample_ids[stored]
        # Other rows may have the same labels in the same order, so one member is asked.
        runner = ready_runner(change, build, change.members)
        return all(
            same_answers(runner.logits(member, feed.inputs())[:n_rows], store.logits(member)[stored])
            for member in list(change.members.values())[-1:]
        )

    if everything == known:
        if len(labels) <= len(old.labels) and begins_with(slice(-len(labels), None)):
            return
        raise LogifoldError(
            f"The society has the classes {listing(known)} already, and takes new validation rows only with "
            "a new class. Name a new one, or for more rows of these classes call `revalidate` with join=True."
        )
    first = len(old.labels) if begins_with(slice(None)) else 0
    labelled = set(labels[first:].tolist())
    if absent := [everything[i] for i in range(len(known), len(everything)) if i not in labelled]:
        raise LogifoldError(f"`val` has no row of the new class {listing(absent)}. Add some.")
    if not first and ids and old.sample_ids and (twice := sorted(set(ids) & set(old.sample_ids))):
        raise LogifoldError(
            f"The validation set has the samples {listing(twice, 3)} already. Give the new rows alone, or "
            "all the old ones in their order and then the new. To replace rows, call `revalidate`."
        )
    header = change.header
    # The new classes get the share that the old ones have, or the promise would be tested on another mix.
    share = header["calibration"] or count_marks(len(old.labels), header["calibration"]) / len(old.labels)
    marks = mark_calibration(len(labels) - first, share, header["seed"] + len(known))
    new = old.followed_by(Validation(labels[first:], marks, ids and ids[first:]))
    new = replace(new, sample_ids=ids) if first else new
    runner = ready_runner(change, build, change.members)
    fresh = Feed(like(feed.loader, range(first, len(labels))), feed.unpack, feed.source) if first else feed
    answers = {name: runner.logits(member, fresh.inputs()) for name, member in change.members.items()}

    def logits(member: Member) -> Tensor | None:
        if member.is_pruned:
            return None
        earlier = store.logits(member)
        return torch.cat([earlier, answers[member.name].to(earlier)])

    change.commit(
        [*change.sets[:-1], Answered(new, logits, change.trained_on(old.key), [old.key])],
        f"The society learnt of {listing(everything[len(known) :])}, with {len(marks):,} validation rows.",
        classes=everything,
        earlier=[*header.get("earlier", []), len(known)],
    )
