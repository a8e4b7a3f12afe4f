"""Renaming, merging, splitting and retiring classes. No weight changes: only what the outputs stand for."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from logifold.errors import LogifoldError, listing
from logifold.society.member import Member
from logifold.society.membership import Membership
from logifold.society.storage.validation import Validation
from logifold.voting.labels import LabelReader
from logifold.voting.targets import ClassName, check_classes

#: Per old class, the new classes that its rows may belong to.
Heirs = dict[ClassName, list[ClassName]]


def change_classes(society: Membership, changes: Mapping[Any, Any], labels: Any) -> None:
    """Write new records beside the old ones, and then the header that makes them the members."""
    store, known = society._store, society.classes
    if not isinstance(changes, Mapping) or not changes:
        raise LogifoldError(
            "`changes` must map each class that changes to its new name, a list of names, or None."
        )
    if unknown := [name for name in changes if name not in known]:
        raise LogifoldError(f"The society has no class {listing(unknown)}. It has {listing(known)}.")
    heirs: Heirs = {name: _as_list(changes.get(name, name)) for name in known}
    classes = list(check_classes(dict.fromkeys(heir for own in heirs.values() for heir in own)))
    with store.writing() as files:
        (members, damaged), old, header = store.scan(), store.validation, store.header
        if damaged or old is None or society.waiting:
            fault = next(iter([*damaged.values(), *society.waiting]), "It has no member yet.")
            raise LogifoldError(f"The society's classes cannot be changed now. {fault}")
        new, rows = _relabelled(old, heirs, classes, labels)
        regrouped = {name: _regroup(member, heirs, classes) for name, member in members.items()}
        if idle := [name for name, (targets, _) in regrouped.items() if len(targets) < 2]:
            raise LogifoldError(
                f"{listing(idle, 50)} would tell no two classes apart. Nothing has changed. Remove them "
                f"first."
            )
        count, before = header.get("class_changes", 0) + 1, store.records
        # A change that was killed may have left records there.
        shutil.rmtree(folder := store.path / f"members-{count}", ignore_errors=True)
        for name, (targets, outputs) in regrouped.items():
            member, logits = members[name], store.logits(members[name])[rows]
            if len(outputs) < len(member.targets):
                logits = torch.stack([logits[:, own].float().logsumexp(1) for own in outputs], dim=1)
                merge = member.merge or {
                    "width": len(member.targets),
                    "columns": [[n] for n in range(len(member.targets))],
                }
                columns = [
                    [column for output in own for column in merge["columns"][output]] for own in outputs
                ]
                member = replace(member, merge={"width": merge["width"], "columns": columns})
            member = replace(member, targets=targets, outputs=store.tensors.put(files, {new.key: logits}))
            files.write_document(folder / store.member_path(name).name, member.to_document())
        is_renaming = len(classes) == len(known) and all(len(own) == 1 for own in heirs.values())
        reshaped = header.get("reshaped", 0) + (not is_renaming)
        changed = {
            "classes": classes,
            "class_changes": count,
            "reshaped": reshaped,
            "earlier": [],
            "replaced": [],
        }
        store.stage_validation(files, new, format=2, **changed)
    shutil.rmtree(before, ignore_errors=True)
    said = (
        f"{name!r} {f'became {listing(heirs[name])}' if heirs[name] else 'was retired'}" for name in changes
    )
    society.record_event(f"The classes changed: {'; '.join(said)}.")


def _as_list(heirs: Any) -> list[Any]:
    return [] if heirs is None else list(heirs) if isinstance(heirs, list | tuple) else [heirs]


def _relabelled(
    old: Validation, heirs: Heirs, classes: list[ClassName], given: Any
) -> tuple[Validation, Tensor]:
    """The validation set under the new classes, and the (rows,) mask of the old rows that stay."""
    places = [[classes.index(heir) for heir in own] for own in heirs.values()]
    rows = torch.tensor([bool(own) for own in places])[old.labels]
    labels = torch.tensor([own[0] if own else -1 for own in places])[old.labels]
    if split := [name for name, own in heirs.items() if len(own) > 1]:
        given = given.tolist() if hasattr(given, "tolist") else given
        if given is None or len(given) != len(labels):
            raise LogifoldError(
                f"To split {listing(split)}, give `labels`: the new class of each of the {len(labels):,} "
                "validation rows, in their order."
            )
        labels[rows] = LabelReader(classes)([given[row] for row in rows.nonzero()[:, 0].tolist()])
        for row, (before, after) in enumerate(zip(old.labels.tolist(), labels.tolist(), strict=True)):
            if places[before] and after not in places[before]:
                raise LogifoldError(
                    f"Row {row} was {list(heirs)[before]!r}, which does not become {classes[after]!r}. Give "
                    "`labels` in the order of the validation rows."
                )
    elif given is not None:
        raise LogifoldError("`labels` is only for splitting a class. To correct labels, revalidate.")
    kept = {key: tensor[rows] for key, tensor in (old.tensors | {"labels": labels}).items()}
    ids = old.sample_ids and [
        name for name, stays in zip(old.sample_ids, rows.tolist(), strict=True) if stays
    ]
    return Validation(sample_ids=ids, **kept), rows


def _regroup(
    member: Member, heirs: Heirs, classes: list[ClassName]
) -> tuple[list[list[ClassName]], list[list[int]]]:
    """A member's new targets, and the old outputs that each adds up. Targets that come to overlap merge."""
    groups: dict[int, tuple[set[ClassName], list[int]]] = {}
    owner: dict[ClassName, int] = {}
    for output, target in enumerate(member.targets):
        names, outputs = {heir for name in target for heir in heirs[name]}, [output]
        for other in {owner[name] for name in names if name in owner}:
            theirs = groups.pop(other)
            names, outputs = names | theirs[0], outputs + theirs[1]
        if names:
            groups[min(outputs)] = names, sorted(outputs)
            owner |= dict.fromkeys(names, min(outputs))
    place = {name: position for position, name in enumerate(classes)}
    ordered = [groups[first] for first in sorted(groups)]
    return [sorted(names, key=place.__getitem__) for names, _ in ordered], [outputs for _, outputs in ordered]
