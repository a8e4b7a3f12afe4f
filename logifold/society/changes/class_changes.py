"""Renaming, merging, splitting and retiring classes. No weight changes: only what the outputs stand for."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from logifold.errors import LogifoldError, listing
from logifold.members.member import Member
from logifold.society.changes.replacing import Answered, Change
from logifold.society.membership import Membership
from logifold.voting.labels import LabelReader
from logifold.voting.targets import ClassName, check_classes

#: Per old class, the new classes that its rows may belong to.
Heirs = dict[ClassName, list[ClassName]]


def change_classes(society: Membership, changes: Mapping[Any, Any], labels: Any) -> None:
    """Change the members' targets, and the labels of the current validation set and of the earlier ones."""
    known = society.classes
    if not isinstance(changes, Mapping) or not changes:
        raise LogifoldError(
            "`changes` must map each class that changes to its new name, a list of names, or None."
        )
    present = set(known)
    if unknown := [name for name in changes if name not in present]:
        raise LogifoldError(f"The society has no class {listing(unknown)}. It has {listing(known)}.")
    classes = list(
        check_classes(dict.fromkeys(h for name in known for h in _as_list(changes.get(name, name))))
    )
    plain = {name: name for name in classes}
    heirs: Heirs = {name: [plain[heir] for heir in _as_list(changes.get(name, name))] for name in known}
    waiting = [f"{sentence} Finish it, or remove it." for sentence in society.waiting]
    if faults := [*society._store.scan()[1].values(), *waiting]:
        raise LogifoldError(f"The society's classes cannot be changed now. {faults[0]}")
    change = Change(society)
    regrouped = {name: _regroup(member, heirs, classes) for name, member in change.everyone.items()}
    if idle := [name for name, (targets, _) in regrouped.items() if len(targets) < 2]:
        raise LogifoldError(
            f"{listing(idle, 50)} would tell no two classes apart. Nothing has changed. Remove them first."
        )

    def answered(key: str, positions: Tensor) -> Answered:
        old = change.store.validation_at(key)
        rows = positions >= 0

        def logits(member: Member) -> Tensor | None:
            if key not in member.outputs:
                return None
            stored = change.store.logits(member, key)[rows]
            outputs = regrouped[member.name][1]
            if len(outputs) == len(member.targets):
                return stored
            return torch.stack([stored[:, merged].float().logsumexp(1) for merged in outputs], dim=1)

        return Answered(replace(old, labels=positions).rows(rows), logits, change.trained_on(key), [key])

    # The rows of a class that is split have new labels in the current set alone.
    place = {name: position for position, name in enumerate(classes)}
    sole_heir = torch.tensor([place[own[0]] if len(own) == 1 else -1 for own in heirs.values()])
    positions = {key: sole_heir[change.store.validation_at(key).labels] for key in change.sets}
    if any(len(own) > 1 for own in heirs.values()):
        positions[change.sets[-1]] = _split_labels(change.current.labels, heirs, classes, labels)
    elif labels is not None:
        raise LogifoldError("`labels` is only for splitting a class. To correct some, use correct_labels.")
    if (positions[change.sets[-1]] < 0).all():
        raise LogifoldError("No validation row would be left. Revalidate on rows of the other classes first.")
    is_renaming = len(classes) == len(known) and all(len(own) == 1 for own in heirs.values())
    said = (
        f"{name!r} {f'became {listing(heirs[name])}' if heirs[name] else 'was retired'}" for name in changes
    )
    change.commit(
        [answered(key, each) for key, each in positions.items() if (each >= 0).any()],
        f"The classes changed: {'; '.join(said)}.",
        {name: _with_targets(member, *regrouped[name]) for name, member in change.everyone.items()},
        classes=classes,
        class_history=asdict(society.class_history.after(heirs)),
        reshaped=change.header.get("reshaped", 0) + (not is_renaming),
        earlier=[],
    )


def _with_targets(member: Member, targets: list[list[ClassName]], outputs: list[list[int]]) -> Member:
    """The member whose new targets each add up some of its old outputs."""
    if len(outputs) == len(member.targets):
        return replace(member, targets=targets)
    width = len(member.targets)
    merge = member.head.merge or {"width": width, "columns": [[column] for column in range(width)]}
    columns = [[column for output in merged for column in merge["columns"][output]] for merged in outputs]
    return replace(
        member,
        targets=targets,
        head=replace(member.head, merge={"width": merge["width"], "columns": columns}),
    )


def _as_list(heirs: Any) -> list[Any]:
    return [] if heirs is None else list(heirs) if isinstance(heirs, list | tuple) else [heirs]


def _split_labels(old: Tensor, heirs: Heirs, classes: list[ClassName], given: Any) -> Tensor:
    """The (rows,) positions of the labels that are given for a split, or -1 where the class is retired."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if given is None or len(given) != len(old):
        split = [name for name, own in heirs.items() if len(own) > 1]
        raise LogifoldError(
            f"To split {listing(split)}, give `labels`: the new class of each of the {len(old):,} "
            "validation rows, in their order."
        )
    known = list(heirs)
    labels = torch.full_like(old, -1)
    rows = [row for row, label in enumerate(old.tolist()) if heirs[known[label]]]
    labels[rows] = LabelReader(classes)([given[row] for row in rows])
    for row, before, after in zip(rows, old[rows].tolist(), labels[rows].tolist(), strict=True):
        if classes[after] not in heirs[known[before]]:
            raise LogifoldError(
                f"Row {row} was {known[before]!r}, which does not become {classes[after]!r}. Give `labels` "
                "in the order of the validation rows."
            )
    return labels


def _regroup(
    member: Member, heirs: Heirs, classes: list[ClassName]
) -> tuple[list[list[ClassName]], list[list[int]]]:
    """A member's new targets, and the old outputs that each adds up. Targets that come to overlap merge."""
    # Each output points to an earlier one that it merges with. The first of a group points to itself.
    leaders = list(range(len(member.targets)))

    def leader(output: int) -> int:
        while leaders[output] != output:
            leaders[output] = leaders[leaders[output]]
            output = leaders[output]
        return output

    owner: dict[ClassName, int] = {}
    for output, target in enumerate(member.targets):
        for heir in (heir for name in target for heir in heirs[name]):
            first, second = sorted((leader(owner.setdefault(heir, output)), leader(output)))
            leaders[second] = first
    names: dict[int, list[ClassName]] = {}
    for name in filter(owner.__contains__, classes):
        names.setdefault(leader(owner[name]), []).append(name)
    outputs: dict[int, list[int]] = {first: [] for first in sorted(names)}
    for output in range(len(leaders)):
        outputs.get(leader(output), []).append(output)
    return [names[first] for first in outputs], list(outputs.values())
