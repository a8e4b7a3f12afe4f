"""Labelled rows that are offered to a society, with every member's answers on them."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from logifold.errors import LogifoldError, listing
from logifold.members.feed import Feed
from logifold.members.loaders import planned_rows, require_whole_pass
from logifold.members.member import Member
from logifold.members.runner import Build, Runner, of_folds
from logifold.models.layout import Unpack
from logifold.pools import order_by_id
from logifold.society.adding.saved_outputs import saved_labels, saved_outputs
from logifold.society.changes import recognising
from logifold.society.changes.replacing import Change
from logifold.voting.labels import RETIRED, as_column

#: How many members' outputs are compared to know a row again.
_COMPARED = 3


class FreshRows:
    """Runs the members that ``outputs`` does not answer for. Rows of a retired class are left out.

    Attributes:
        stays: The mask of the given rows that are not.
        labels: (rows,) class positions.
        ids: One per row, where the data has them.
        logits: Per member, (rows, targets).
        by_fold: Per member that was run and is made of folds, each fold's (rows, targets) logits.
    """

    def __init__(
        self, change: Change, val: Any, build: Build | None, unpack: Unpack | None, outputs: Mapping[str, Any]
    ) -> None:
        self.change = change
        self.feed = Feed(None)
        society = change.society
        members = change.members
        if unknown := [name for name in outputs if name not in change.everyone]:
            raise LogifoldError(f"The society has no member {listing(unknown)}. It has {listing(members)}.")
        outputs = {name: given for name, given in outputs.items() if name in members}
        run = {name: member for name, member in members.items() if name not in outputs}
        if bare := [name for name, member in run.items() if member.weights is None]:
            raise LogifoldError(
                f"{listing(bare, 50)} cannot be run, having outputs but no weights. Nothing has changed. "
                "Give their outputs on the fresh rows as `outputs`, or remove them."
            )
        runner = ready_runner(change, build, run)
        if run or isinstance(val, DataLoader) or hasattr(val, "val_dataloader"):
            self.feed = feed = ordered_feed(val, society.unpacker(unpack))
            labels = society.label_reader(feed.loader).fresh(feed.labels())
            ids = feed.ids
        elif isinstance(val, str | PathLike):
            column, ids = saved_labels(society, val)
            labels = society.label_reader().fresh(column)
        else:
            labels = society.label_reader().fresh(as_column(val))
            ids = None
        logits = {}
        for name, given in outputs.items():
            values, own = saved_outputs(society, members[name], given)
            if own is not None and ids is not None:
                values = values[order_by_id(own, ids, f"Chart {name!r}", "the fresh rows")]
            ids = ids or own
            logits[name] = members[name].logits(values)
            if len(values) != len(labels):
                raise LogifoldError(
                    f"Chart {name!r} has {len(values):,} rows of outputs for {len(labels):,} labels."
                )
        self.stays = stays = labels != RETIRED
        if not stays.any():
            raise LogifoldError("Every one of these rows belongs to a retired class. Give others.")
        self.labels = labels[stays]
        self.ids = ids and [name for name, is_kept in zip(ids, stays.tolist(), strict=True) if is_kept]
        self.logits = {name: values.cpu()[stays] for name, values in logits.items()}
        self.by_fold: dict[str, Tensor] = {}
        for name, member in run.items():
            parts = [runner.unproved_outputs(part, feed.inputs()).cpu()[stays] for part in member.parts()]
            if member.n_folds:
                self.by_fold[name] = torch.stack(list(map(member.fold(0).logits, parts)))
            self.logits[name] = member.logits(of_folds(member, parts) if member.n_folds else parts[0])

    def rows_in(self, key: str) -> Tensor:
        """Each row's (rows,) position in one of the society's validation sets, or -1."""
        store = self.change.store
        n_rows = len(self.labels)
        known = store.validation_at(key)
        found = recognising.by_ids(self.ids, known.sample_ids)
        members = [member for member in self.change.members.values() if key in member.outputs]
        # Saved outputs come last, since there is no telling how they were made.
        members = sorted(members, key=lambda member: member.weights is not None)[-_COMPARED:]
        if (found is not None and (found >= 0).any()) or not members:
            return torch.full((n_rows,), -1) if found is None else found
        members = [member for member in members if member.weights is not None] or members
        stored = [store.logits(member, key) for member in members]
        folds = torch.full_like(known.labels, -1) if known.folds is None else known.folds
        found = torch.full((n_rows,), -1)
        for fold in folds.unique().tolist():
            rows = (folds == fold).nonzero()[:, 0]
            fresh = [self._answers(member, fold) for member in members]
            places = recognising.by_outputs(fresh, [each[rows] for each in stored])
            found = torch.where(places >= 0, rows[places], found)
        size = len(known.labels)
        if n_rows >= size and 2 * int((found >= 0).sum()) < size:
            fresh = [self.logits[member.name][:size] for member in members]
            if recognising.in_same_order(fresh, stored, known.labels):
                found[:size] = torch.arange(size)
        return found

    def _answers(self, member: Member, fold: int) -> Tensor:
        is_split = fold >= 0 and member.name in self.by_fold
        return self.by_fold[member.name][fold] if is_split else self.logits[member.name]

    def out_of_fold(self, member: Member, earlier: Mapping[str, Tensor]) -> Tensor:
        """A member's (rows, targets) logits, where a row that was in a fold is still answered out of it.

        ``earlier`` holds `rows_in` for the sets that have some of the rows.
        """
        logits = self.logits[member.name].clone()
        for key, places in earlier.items():
            folds = self.change.store.validation_at(key).folds
            if folds is None:
                continue
            rows = ((places >= 0) & (folds[places] >= 0)).nonzero()[:, 0]
            if member.name in self.by_fold:
                logits[rows] = self.by_fold[member.name][folds[places[rows]], rows]
            elif key in member.outputs and (member.n_folds or member.weights is None):
                logits[rows] = self.change.store.logits(member, key)[places[rows]].to(logits)
        return logits


def same_answers(logits: Tensor, stored: Tensor) -> bool:
    """Whether two runs answered the same (rows, targets), allowing for another device or precision."""
    logits, stored = logits.cpu().float(), stored.float()
    return bool((logits - stored).abs().mean() <= 0.02 * stored.abs().mean())


def ordered_feed(val: Any, unpack: Unpack) -> Feed:
    """That of a loader or data module which gives every row once, and in order."""
    who = "A change of the validation set"
    feed = Feed.of_validation(val, who, unpack)
    rows = planned_rows(feed.loader)
    require_whole_pass([rows], feed.loader, who)
    if rows != list(range(len(feed.loader.dataset))):
        raise LogifoldError("The validation loader must give each row once, in order. Use shuffle=False.")
    return feed


def ready_runner(change: Change, build: Build | None, members: Mapping[str, Member]) -> Runner:
    """A runner on the best device at hand, or an error that names each member that cannot be run."""
    runner = Runner(change.society, build, device=torch.accelerator.current_accelerator(check_available=True))
    unable: dict[str, list[str]] = {}
    for name, member in members.items():
        try:
            obstacle = runner.obstacle(member)
        except LogifoldError as error:
            obstacle = str(error)
        if obstacle is not None:
            unable.setdefault(obstacle.rstrip("."), []).append(name)
    if unable:
        reasons = "; ".join(f"{listing(names, 50)}: {obstacle}" for obstacle, names in unable.items())
        raise LogifoldError(
            f"Every member must answer the new rows, and some cannot be run ({reasons}). Nothing has "
            "changed. Supply what they need, or remove them."
        )
    return runner
