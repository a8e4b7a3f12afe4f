"""How did the society grow? Its accuracy as members joined, and where they came from."""

from collections import defaultdict
from collections.abc import Mapping

import torch

from logifold.report.growth import Gauge
from logifold.report.survey import Survey, run_of
from logifold.report.view import Column, Plot, Row, Table, View, count, some
from logifold.society.member import Member
from logifold.voting.evidence import Evidence

POINTS = 8
MOST_RUNS = 1000


def growth_view(evidence: Evidence) -> View | None:
    """The society beside its best member, for the first few charts, the first few more, and so on."""
    names, gauge = list(evidence.atlas.charts), Gauge(len(evidence.labels), len(evidence.atlas.classes))
    if len(names) < 2:
        return None
    sizes = torch.linspace(1, len(names), POINTS).round().long().unique().tolist()
    standings = {size: gauge.measure(evidence, names[:size]) for size in sizes}
    rows: list[Row] = [
        {"method": method, "charts": size, "newest": names[size - 1], "accuracy": accuracy}
        for method, key in (("glued vote", "society"), ("best member", "best_member"))
        for size, standing in standings.items()
        if (accuracy := getattr(standing, key)) is not None
    ]
    note = (
        f"Charts in the order of joining. An estimate: each vote is fitted on {count(gauge.n_fitted, 'validation row')}"
        + (
            f", with the best {gauge.n_charts} charts across the kinds,"
            if len(names) > gauge.n_charts
            else ""
        )
        + f" and scored on {gauge.n_scored:,} others."
    )
    if standings[1].society is None:
        note += " There is no vote until every class is known."
    return View("Growth", note, rows, Plot("steps", "charts", "accuracy", "method", "Charts", "Accuracy"))


def lineage_view(members: Mapping[str, Member], survey: Survey) -> View | None:
    """The voting members by run, each run under that of its first parent."""
    runs: dict[str, list[Member]] = defaultdict(list)
    for name in survey.accuracy:
        if name in members:
            runs[run_of(name)].append(members[name])
    children: dict[str | None, list[str]] = defaultdict(list)
    earlier: set[str] = set()
    for run, (first, *_) in runs.items():
        # A parent's name may have been freed and used again, so only an earlier run can be one.
        parent = next((run_of(name) for name in first.lineage.parents if run_of(name) in earlier), None)
        children[parent].append(run)
        earlier.add(run)
    rows, stack = list[Row](), [(run, 0) for run in reversed(children[None])]
    while stack and len(rows) < MOST_RUNS:
        run, depth = stack.pop()
        lineage, accuracy = runs[run][-1].lineage, max(survey.accuracy[member.name] for member in runs[run])
        origin = lineage.operation + (f" of {some(lineage.parents, 2)}" if lineage.parents else "")
        if (seconds := lineage.cost.get("seconds")) is not None:
            origin += f", {seconds:,.{int(seconds < 10)}f} s"
        rows.append(
            {"depth": depth, "run": run, "origin": origin, "members": len(runs[run]), "accuracy": accuracy}
        )
        stack += [(child, depth + 1) for child in reversed(children[run])]
    columns = [
        Column("run", "Run", remark="origin"),
        Column("members", "Members", "count"),
        Column("accuracy", "Best accuracy", "bar"),
    ]
    note = "Each run stands under the one that it was made from. Accuracy is on validation, inside its own flat target."
    return View("Lineage", note, rows, Table(columns, shown=8)) if rows else None
