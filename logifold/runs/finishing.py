"""How a command ends: write the results and print the tables."""

from collections.abc import Mapping, Sequence

from rich.console import Console

from logifold.report.evaluation import Evaluation
from logifold.report.results import result_files, write_files
from logifold.report.terminal import print_evaluation
from logifold.runs.settings import VoteSettings


def console() -> Console:
    """Prints users' names as they are, with no markup read in them."""
    return Console(markup=False, emoji=False, highlight=False)


def deliver(
    evaluation: Evaluation,
    settings: VoteSettings,
    rows: Sequence[object] | None = None,
    extra: Mapping[str, bytes] | None = None,
) -> None:
    """Write the results and any ``extra`` files under ``out``, then print the tables."""
    write_files(settings.folder, {**result_files(evaluation, rows), **(extra or {})})
    print_evaluation(evaluation, console())
    console().print(f"The results are in {settings.out}", soft_wrap=True)
