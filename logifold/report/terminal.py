"""The tables that a command prints at its end."""

from rich.console import Console
from rich.table import Table

from logifold.report.evaluation import Evaluation

METHODS = {
    "glued": "glued vote",
    "refined": "refined vote",
    "best_chart": "best chart",
    "average": "average of all charts",
    "complete_average": "average of complete charts",
    "majority": "majority of complete charts",
}


def percent(fraction: float | None) -> str:
    """A fraction for a table."""
    return "-" if fraction is None else f"{100 * fraction:.2f}%"


def print_evaluation(evaluation: Evaluation, console: Console) -> None:
    """Print the paper's table by level, then every method's accuracy."""
    if levels := evaluation.levels():
        table = Table("level", "accuracy", "in the certain part", "certain part", title="The refined vote")
        for row in levels:
            shares = (row.get(key) for key in ("accuracy", "certain_accuracy", "coverage"))
            table.add_row(f"{row['level']:.4f}", *map(percent, shares))
        console.print(table)
    if accuracy := evaluation.accuracy():
        table = Table("method", "accuracy", title=f"{len(evaluation.vote):,} rows")
        for method, value in accuracy.items():
            table.add_row(METHODS.get(method, method), percent(value))
        console.print(table)
    if promise := evaluation.panel.rule.summary().get("promise"):
        console.print(promise["message"])
    if evaluation.panel.rule.accuracy is not None:
        console.print(f"Accepted: {percent(evaluation.scalars()['coverage'])} of the rows.")
