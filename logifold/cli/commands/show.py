"""Print a society's members and sizes, target tree, lineage and story, without loading a network."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import logifold
from logifold.errors import LogifoldError, in_bytes, listing

if TYPE_CHECKING:
    from logifold.members.member import Member
    from logifold.voting.evidence import Evidence

ARGUMENTS = ("SOCIETY",)


@dataclass
class Settings:
    pass


def main(path: str, overrides: list[str]) -> None:
    from rich.table import Table

    from logifold.cli.finishing import console
    from logifold.evolution.timeline import story
    from logifold.report.words import figure, metric_words
    from logifold.society.pruning import folder_size
    from logifold.voting.goal import Goal
    from logifold.voting.ranking import merits

    society = logifold.Society(path)
    with society.snapshot():
        members = society.members
        active = set(society.active)
        classes = society.classes
        evidence = society.evidence(list(members)) if members else None
        events = story(society)
    print(
        f"{len(members)} members, {len(active)} active, over {len(classes)} classes: {listing(classes, 12)}"
    )
    weights = in_bytes(society.size_of(members.values()))
    print(f"{in_bytes(folder_size(society))} on the disk. Weights take {weights}; shared ones count once.")
    for sentence in society.waiting:
        print(f"{sentence} It does not vote yet.")
    if evidence is None:
        return
    accuracy = {name: evidence.accuracy(name) for name in evidence.atlas.charts}
    goal = Goal(society.metric)
    scores = merits(evidence, "flat_score", goal, all_rows=True)
    words = metric_words(goal.name)
    table = Table(box=None, pad_edge=False)
    for column in ("Member", "Kind", "Active", "Targets", words[0].upper() + words[1:], "Weights"):
        table.add_column(column, overflow="fold")
    for name, member in members.items():
        measured = "-" if member.is_pruned else "damaged"
        if name in scores:
            measured = figure(goal.name, goal.sign * scores[name])
        weights = "pruned" if member.is_pruned else "none"
        if member.bodies:
            weights = in_bytes(society.size_of([member]))
        is_active = "yes" if name in active else "no"
        table.add_row(name, _kind(member), is_active, _shape(member, len(classes)), measured, weights)
    print(f"\nMembers, with their validation {words} inside their own classes")
    console().print(table)
    sections = {
        "Doubts": [
            *(f"{name} learnt from the validation rows." for name in members if name in evidence.trained),
            *(f"{name} {member.mismatch}" for name, member in members.items() if member.mismatch),
        ],
        "Committees": [f"{name}: {listing(names)}" for name, names in society.committees.items()],
        "Target tree": _tree(
            evidence, sorted(active & set(accuracy), key=lambda name: (-accuracy[name], name))
        ),
        "Lineage": _lineage(members),
        "Story": events,
    }
    for title, lines in sections.items():
        if lines:
            print(f"\n{title}", *lines, sep="\n  ")


def _kind(member: "Member") -> str:
    kind = member.lineage.operation if member.role == "child" else member.role
    return f"{kind}, {member.n_folds} folds" if member.n_folds else kind


def _shape(member: "Member", n_classes: int) -> str:
    known = sum(map(len, member.targets))
    kinds = ["partial"] * (known < n_classes) + ["coarse"] * (known > len(member.targets))
    return f"{len(member.targets)}, {' and '.join(kinds) or 'complete'}"


def _tree(evidence: "Evidence", ranked: list[str]) -> list[str]:
    from logifold.voting.refined.tree import target_tree

    try:
        nodes = target_tree(evidence.atlas, ranked)
    except LogifoldError as error:
        return [str(error)]
    lines = []
    for node in nodes:
        classes = listing(evidence.atlas.classes[i] for i in node.classes) if node.depth else "all classes"
        charts = listing((name for page in node.pages for name in page), 3)
        lines.append(f"{'  ' * node.depth}{classes}: {charts or 'no chart'}")
    return lines


def _lineage(members: dict[str, "Member"]) -> list[str]:
    """Each child under its first parent. Members with neither parents nor children are left out."""
    children: dict[str, list[Member]] = {}
    for member in members.values():
        if member.lineage.parents:
            children.setdefault(member.lineage.parents[0], []).append(member)
    born = {member.name for group in children.values() for member in group}
    lines = []
    stack = [(name, 0) for name in reversed(children) if name not in born]
    while stack:
        name, depth = stack.pop()
        note = "" if name in members else " (removed)"
        if depth:
            lineage = members[name].lineage
            partners = f" with {listing(lineage.parents[1:])}" if lineage.parents[1:] else ""
            cost = ", ".join(f"{value:g} {unit}" for unit, value in lineage.cost.items())
            note = f": {lineage.operation}{partners}" + (f" ({cost})" if cost else "")
        lines.append(f"{'  ' * depth}{name}{note}")
        stack += [(child.name, depth + 1) for child in reversed(children.get(name, []))]
    return lines
