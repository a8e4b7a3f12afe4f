"""The tables that a command prints at its end."""

from rich.console import Console
from rich.table import Table

from logifold.report.evaluation import Evaluation
from logifold.report.views.comparison import verdict
from logifold.report.words import method_name, metric_words, mix_words, percent
from logifold.voting.deciding.metrics import METRICS


def print_evaluation(evaluation: Evaluation, console: Console) -> None:
    """Print the paper's table by level, then every method's scores, then whatever else should be known."""
    if levels := evaluation.levels():
        title = f"The {method_name(evaluation.panel.levelled.name)}"
        table = Table("level", "accuracy", "in the certain part", "certain part", title=title)
        for row in levels:
            shares = (row.get(key) for key in ("accuracy", "certain_accuracy", "coverage"))
            table.add_row(f"{row['level']:.4f}", *map(percent, shares))
        console.print(table)
    if scores := evaluation.scores:
        keys = list(next(iter(scores.values())))
        table = Table("method", *map(metric_words, keys), title=f"{len(evaluation.vote):,} rows")
        for method, own in scores.items():
            table.add_row(
                method_name(method), *(percent(own[k]) if k in METRICS else f"{own[k]:.4g}" for k in keys)
            )
        console.print(table)
        console.print(verdict(evaluation))
    if lost := evaluation.recall_lost():
        console.print(lost, style="bold red")
    if evaluation.shift.is_unexpected(evaluation.panel.rule):
        console.print(evaluation.shift.message, style="bold red")
    if evaluation.labels is None:
        console.print(evaluation.estimate.message)
    if evaluation.panel.rule.goal.prior == "adapt":
        console.print(mix_words(evaluation.vote.prior or {}))
    if promise := evaluation.promise():
        console.print(promise["message"], style="bold red" if promise["disproved"] else None)
    if evaluation.panel.rule.accuracy is not None or evaluation.panel.rule.goal.strangers:
        console.print(f"Accepted: {percent(evaluation.scalars()['coverage'])} of the rows.")
