"""How did the society grow? Its accuracy as members joined, and where they came from."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import torch

from logifold.members.member import Member
from logifold.report.growth import GrowthEstimator
from logifold.report.views.view import Column, Plot, Row, Table, View
from logifold.report.words import count, some
from logifold.society.society import Society
from logifold.voting.evidence import Evidence

#: Points on the curve, each of which is a fit. Few rows could not tell more of them apart.
POINTS, FEW_POINTS, FEW_ROWS = 8, 5, 500
MOST_RUNS = 1000


def with_ancestors(society: Society, voters: Collection[str]) -> Evidence:
    """The voters' evidence and that of the members they were made from, which evolution often deactivates."""
    names, members = set(voters), society.members
    for member in reversed(members.values()):
        if member.name in names:
            names.update(member.lineage.parents)
    return society.evidence([name for name in members if name in names])


def growth_view(evidence: Evidence, voters: Collection[str]) -> View | None:
    """The society beside its best member, for the first few charts, the first few more, and so on."""
    evidence = evidence.sound()
    names = list(evidence.atlas.charts)
    estimator = GrowthEstimator(len(evidence.labels), len(evidence.atlas.classes))
    if len(names) < 2:
        return None
    n_points = POINTS if estimator.n_scored > FEW_ROWS else FEW_POINTS
    sizes = torch.linspace(1, len(names), n_points).round().long().unique().tolist()
    standings = {size: estimator.measure(evidence, names[:size]) for size in sizes}
    rows: list[Row] = [
        {"method": method, "charts": size, "newest": names[size - 1], "accuracy": accuracy}
        for method, key in (("glued vote", "society"), ("best member", "best_member"))
        for size, standing in standings.items()
        if (accuracy := getattr(standing, key)) is not None
    ]
    note = (
        f"Charts in the order of joining{', with their inactive ancestors' * (len(names) > len(voters))}. An "
        f"estimate: on {count(estimator.n_fitted, 'validation row')} the vote is fitted and the best member "
        f"chosen, and both are scored on {estimator.n_scored:,} others."
    )
    if len(names) > estimator.n_charts:
        note += f" Past {estimator.n_charts} charts, the others are merged by their targets."
    if standings[1].society is None:
        note += " There is no vote until every class is known."
    plot = Plot("steps", "charts", "accuracy", by="method", x_label="Charts", y_label="Accuracy")
    return View("Growth", note, rows, plot)


def lineage_view(
    members: Mapping[str, Member], accuracy: Mapping[str, float], voters: Collection[str]
) -> View | None:
    """The members that have an ``accuracy``, by run, each run under that of its first parent."""
    run_of = {name: member.series for name, member in members.items()}
    runs: dict[str, list[Member]] = defaultdict(list)
    for name, member in members.items():
        if name in accuracy:
            runs[member.series].append(member)
    children: dict[str | None, list[str]] = defaultdict(list)
    earlier: set[str] = set()
    for run, (first, *_) in runs.items():
        # A parent's name may have been freed and used again, so only an earlier run can be one.
        parent = next((run_of[name] for name in first.lineage.parents if run_of.get(name) in earlier), None)
        children[parent].append(run)
        earlier.add(run)
    rows, stack = list[Row](), [(run, 0) for run in reversed(children[None])]
    while stack and len(rows) < MOST_RUNS:
        run, depth = stack.pop()
        lineage, names = runs[run][-1].lineage, [member.name for member in runs[run]]
        origin = lineage.operation + (f" of {some(lineage.parents, 2)}" if lineage.parents else "")
        if (seconds := lineage.cost.get("seconds")) is not None:
            origin += f", {seconds:,.{int(seconds < 10)}f} s"
        voting, best = sum(name in voters for name in names), max(map(accuracy.__getitem__, names))
        rows.append({"depth": depth, "run": run, "origin": origin, "voters": voting, "accuracy": best})
        stack += [(child, depth + 1) for child in reversed(children[run])]
    columns = [
        Column("run", "Run", remark="origin"),
        Column("voters", "Voters", "count"),
        Column("accuracy", "Best accuracy", "bar"),
    ]
    note = "Each run stands under its parent. Accuracy is on validation, inside the run's own flat target."
    return View("Lineage", note, rows, Table(columns, shown=8)) if rows else None
