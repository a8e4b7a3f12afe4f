"""The tables that a command prints at its end."""

from rich.console import Console
from rich.table import Table

from logifold.report.evaluation import Evaluation
from logifold.report.views.comparison import verdict
from logifold.report.words import method_name, percent


def print_evaluation(evaluation: Evaluation, console: Console) -> None:
    """Print the paper's table by level, then every method's accuracy."""
    if levels := evaluation.levels():
        title = f"The {method_name(evaluation.panel.levelled.name)}"
        table = Table("level", "accuracy", "in the certain part", "certain part", title=title)
        for row in levels:
            shares = (row.get(key) for key in ("accuracy", "certain_accuracy", "coverage"))
            table.add_row(f"{row['level']:.4f}", *map(percent, shares))
        console.print(table)
    if accuracy := evaluation.accuracy():
        table = Table("method", "accuracy", title=f"{len(evaluation.vote):,} rows")
        for method, value in accuracy.items():
            table.add_row(method_name(method), percent(value))
        console.print(table)
        console.print(verdict(evaluation))
    if promise := evaluation.promise():
        console.print(promise["message"], style="bold red" if promise["disproved"] else None)
    if evaluation.panel.rule.accuracy is not None:
        console.print(f"Accepted: {percent(evaluation.scalars()['coverage'])} of the rows.")
