"""The tables that a command prints at its end."""

import math
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from logifold.report.evaluation import Evaluation
from logifold.report.views.comparison import verdict
from logifold.report.words import BASELINES, figure, method_name, metric_words, mix_words, percent
from logifold.voting.goal import Goal

#: With more charts than this, the best are listed.
MOST_CHARTS = 40
FURTHER = {"complete_average", "majority"}


def print_evaluation(evaluation: Evaluation, console: Console) -> None:
    """Print the scores, with the paper's table by level if its rule votes, then what else should be known."""
    methods = evaluation.methods
    if methods.levelled is methods.rule and (levels := evaluation.levels()):
        title = f"The {method_name(methods.levelled.name)}"
        table = Table("level", "accuracy", "in the certain part", "certain part", title=title)
        for row in levels:
            shares = (row.get(key) for key in ("accuracy", "certain_accuracy", "coverage"))
            table.add_row(f"{row['level']:.4f}", *map(percent, shares))
        console.print(table)
    if scores := evaluation.scores:
        named = [(method_name(method), each) for method, each in _worth_showing(scores, methods.rule.goal)]
        console.print(_score_table(f"{len(evaluation.vote):,} rows", named))
        console.print(verdict(evaluation))
    elif validation := evaluation.validation_scores():
        console.print(_validation_table(validation, methods.rule.goal))
    if point := evaluation.operating_point():
        console.print(point["message"])
    if evaluation.shift.is_unexpected(methods.rule):
        console.print(evaluation.shift.message, style="bold red")
    if evaluation.labels is None:
        console.print(evaluation.estimate.message)
    if methods.rule.goal.prior == "adapt":
        console.print(mix_words(evaluation.vote.prior or {}))
    if promise := evaluation.promise():
        console.print(promise["message"], style="bold red" if promise["disproved"] else None)
    if threshold := evaluation.estimated_threshold():
        console.print(threshold["message"])
    if methods.rule.accuracy is not None or not evaluation.vote.accepted.all() or methods.rule.goal.strangers:
        console.print(f"Accepted: {percent(evaluation.scalars()['coverage'])} of the rows.")


def _worth_showing(scores: dict[str, dict[str, float]], goal: Goal) -> list[tuple[str, dict[str, float]]]:
    """A further baseline is left to the report's files, unless it beats the usual two."""

    def merit(method: str) -> float:
        return goal.sign * scores[method].get(goal.name, -goal.sign * math.inf)

    usual = max(
        (merit(method) for method in BASELINES.keys() - FURTHER if method in scores), default=-math.inf
    )
    return [(method, own) for method, own in scores.items() if method not in FURTHER or merit(method) > usual]


def _validation_table(validation: dict[str, Any], goal: Goal) -> Table:
    """The methods' cross-fitted scores, and under them each chart's, best first."""
    methods = [
        (method_name(method), scores) for method, scores in _worth_showing(validation["methods"], goal)
    ]
    charts = sorted(validation["charts"].items(), key=lambda item: item[1][goal.name], reverse=goal.sign > 0)
    table = _score_table(
        f"{validation['rows']:,} validation rows, cross-fitted", methods, charts[:MOST_CHARTS]
    )
    if len(charts) > MOST_CHARTS:
        table.caption = f"report.json has all {len(charts):,} charts."
    return table


def _score_table(title: str, *sections: list[tuple[str, dict[str, float]]]) -> Table:
    keys = list(sections[0][0][1])
    table = Table(Column("method", overflow="fold"), *map(metric_words, keys), title=title)
    for section in sections:
        for name, scores in section:
            cells = (figure(key, scores.get(key)) for key in keys)
            table.add_row(Text(name), *cells)
        table.add_section()
    return table
