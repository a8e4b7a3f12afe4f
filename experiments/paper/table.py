"""Print the tables of the paper's experiments from their reports: python -m experiments.paper.table."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from experiments.paper.figures import PAPER, RESULTS

METHODS = {
    "glued": "Glued vote",
    "refined": "Refined vote",
    "best_chart": "Best chart",
    "average": "Average",
    "stacking": "Stacking",
}
Reports = dict[str, dict[str, Any]]


def markdown(head: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (head, ["---"] * len(head), *rows))


def _accuracy(report: dict[str, Any], method: str) -> str:
    if method not in report["accuracy"]:
        return "-"
    low, high = report["interval"][method]
    return f"{100 * report['accuracy'][method]:.2f} ± {50 * (high - low):.2f}"


def _lead(report: dict[str, Any], method: str) -> str:
    return "{:+.2f} ({:+.2f}, {:+.2f})".format(*(100 * value for value in report["glued_lead"][method]))


def accuracies(reports: Reports) -> str:
    """The paper's figure beside each of our methods."""
    rows = []
    for name, report in reports.items():
        paper = PAPER[name]
        beaten = "yes" if 100 * report["accuracy"]["glued"] > paper.logifold else "no"
        ours = [_accuracy(report, method) for method in METHODS]
        cost = [report["n_charts"], f"{report['training_seconds'] / 60:.0f}"]
        rows.append([f"`{name}`", paper.section, f"{paper.logifold:.2f}", beaten, *ours, *cost])
    return markdown(
        ["Experiment", "Section", "Paper", "Beaten", *METHODS.values(), "Charts", "Minutes"], rows
    )


def gains(reports: Reports) -> str:
    """What training gained over the paper's best chart, and what each vote gained over its own."""
    rows = []
    for name, report in reports.items():
        paper, best = PAPER[name], 100 * report["accuracy"]["best_chart"]
        theirs = ["-", "-"]
        if paper.best_chart is not None:
            theirs = [f"{best - paper.best_chart:+.2f}", f"{paper.logifold - paper.best_chart:+.2f}"]
        rows.append(
            [f"`{name}`", *theirs, *(_lead(report, m) for m in ("best_chart", "average", "stacking"))]
        )
    head = ["Experiment", "Our best chart over the paper's", "The paper's vote over its best chart"]
    return markdown([*head, "Glued over our best chart", "Over the average", "Over stacking"], rows)


def committees(reports: Reports) -> str:
    """The parts of societies for which the paper has figures."""
    rows = [
        [f"`{name}`", f"`{committee}`", own["n_charts"], f"{PAPER[name].committees[committee]:.2f}"]
        + [f"{100 * own['accuracy'][rule]:.2f}" for rule in ("glued", "refined")]
        for name, report in reports.items()
        for committee, own in report["committees"].items()
        if committee in PAPER[name].committees
    ]
    return markdown(["Experiment", "Committee", "Charts", "Paper", "Glued vote", "Refined vote"], rows)


def tables(results: Path = RESULTS) -> list[str]:
    """Every table, over the experiments that have a report."""
    paths = {name: results / name / "report.json" for name in PAPER}
    reports = {name: json.loads(path.read_text("utf-8")) for name, path in paths.items() if path.exists()}
    return [table(reports) for table in (accuracies, gains, committees)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m experiments.paper.table", description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    print("\n".join(tables(parser.parse_args().results)), end="")
