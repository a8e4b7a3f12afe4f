"""Adding classes, and their validation rows, to a society that has members."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from logifold.errors import LogifoldError, listing
from logifold.models.calling.batches import Unpack, labelled, take_inputs
from logifold.society.inference.loading import Build, Networks
from logifold.society.member import Member
from logifold.society.membership import Membership
from logifold.society.rows.loaders import label_reader, planned_rows, require_whole_pass, sample_ids
from logifold.society.storage.validation import Validation
from logifold.voting.evidence import mark_calibration
from logifold.voting.targets import ClassName, check_classes


def extend(
    society: Membership, classes: Iterable[ClassName], val: Any, build: Build | None, unpack: Unpack | None
) -> None:
    """Append classes and validation rows. Nothing changes unless every member can answer the new rows.

    ``classes`` may repeat the known ones. ``val`` holds the new rows alone, or the old ones and then the new.
    The same call again does nothing.
    """
    store, old = society._store, society._store.validation
    if isinstance(classes, str | set | frozenset):
        raise LogifoldError(f"`classes` must be an ordered list of names, not {classes!r}.")
    if old is None:
        raise LogifoldError("The society has no member yet. Create it anew with all its classes.")
    known = society.classes
    everything = list(check_classes([*known, *(name for name in classes if name not in known)]))
    labels, ids = read_rows(val, everything, unpack)
    members, networks = society.members, Networks(society, build)

    def has_already(stored: slice) -> bool:
        """Whether ``val`` begins with these of the society's rows. So many rows a class repeat any labels."""
        n_rows = len(old.labels[stored])
        if not labels[:n_rows].equal(old.labels[stored]):
            return False
        if ids and old.sample_ids:
            return ids[:n_rows] == old.sample_ids[stored]
        require_runnable(networks, members)
        return all(
            same_answers(
                networks.logits(member, batches_of_inputs(val, 0, unpack))[:n_rows],
                store.logits(member)[stored],
            )
            for member in list(members.values())[-1:]
        )

    if everything == known:
        if len(labels) <= len(old.labels) and has_already(slice(-len(labels), None)):
            return
        raise LogifoldError(
            f"The society has the classes {listing(known)} already, and takes new validation rows only with "
            "a new class. Name a new one."
        )
    first = len(old.labels) if has_already(slice(None)) else 0
    present = set(labels[first:].tolist())
    if absent := [everything[i] for i in range(len(known), len(everything)) if i not in present]:
        raise LogifoldError(f"`val` has no row of the new class {listing(absent)}. Add some.")
    if not first and ids and old.sample_ids and (twice := sorted(set(ids) & set(old.sample_ids))):
        raise LogifoldError(
            f"The validation set has the samples {listing(twice, 3)} already. Give the new rows alone, or "
            "all the old ones in their order and then the new."
        )
    marks = mark_calibration(
        len(labels) - first, store.header["calibration"], store.header["seed"] + len(known)
    )
    new = old.followed_by(Validation(labels[first:], marks, ids and ids[first:]))
    new = replace(new, sample_ids=ids) if first else new

    require_runnable(networks, members)
    answers = {
        name: networks.logits(member, batches_of_inputs(val, first, unpack))
        for name, member in members.items()
    }
    with store.writing() as files:
        if store.members() != members or store.header["validation"] != old.key:
            raise LogifoldError(
                "The society changed while it was being extended. Nothing was added; try again."
            )
        for name, member in members.items():
            earlier = store.logits(member)
            logits = torch.cat([earlier, answers[name].to(earlier)])
            # With both keys, a record is whole on either side of the header's change.
            outputs = {old.key: member.outputs[old.key], **store.tensors.put(files, {new.key: logits})}
            files.write_document(store.member_path(name), replace(member, outputs=outputs).to_document())
        counts = [*store.header.get("earlier", []), len(known)]
        store.stage_validation(files, new, classes=everything, earlier=counts, replaced=[])
    society.record_event(
        f"The society learnt of {listing(everything[len(known) :])}, with {len(marks):,} validation rows."
    )


def same_answers(logits: Tensor, stored: Tensor) -> bool:
    """Whether two runs answered the same (rows, targets), allowing for another device or precision."""
    logits, stored = logits.cpu().float(), stored.float()
    return bool((logits - stored).abs().mean() <= 0.02 * stored.abs().mean())


def read_rows(val: Any, classes: list[ClassName], unpack: Unpack | None) -> tuple[Tensor, list[str] | None]:
    """A loader's (rows,) class positions and its ids."""
    rows = planned_rows(val)
    require_whole_pass([rows], val, "A change of the validation set")
    if rows != list(range(len(val.dataset))):
        raise LogifoldError("The validation loader must give each row once, in order. Use shuffle=False.")
    reader = label_reader(classes, val)
    with torch.random.fork_rng(devices=[]):
        labels = torch.cat([reader(labelled(batch, unpack)[1]).cpu() for batch in val])
    return labels, sample_ids(val.dataset)


def batches_of_inputs(val: DataLoader[Any], skipped: int, unpack: Unpack | None) -> Iterator[Any]:
    """The batches of inputs after the first ``skipped`` rows."""
    for batch in val:
        inputs, labels = labelled(batch, unpack)
        if skipped < len(labels):
            yield take_inputs(inputs, torch.arange(skipped, len(labels))) if skipped else inputs
        skipped = max(0, skipped - len(labels))


def require_runnable(networks: Networks, members: Mapping[str, Member]) -> None:
    """Name every one of these that cannot answer new rows."""
    unable: dict[str, list[str]] = {}
    for name, member in members.items():
        try:
            obstacle = networks.obstacle(member)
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
