"""How a command ends: write the results and print the tables."""

from collections.abc import Mapping, Sequence

from rich.console import Console

from logifold.cli.vote_settings import VoteSettings
from logifold.pools import Pool
from logifold.report.evaluation import Evaluation
from logifold.report.methods import Methods
from logifold.report.output_folder import fill_folder, require_free
from logifold.report.results import REPORT_FILES, result_files
from logifold.report.terminal import print_evaluation


def console() -> Console:
    """Prints users' names as they are, with no markup read in them."""
    return Console(markup=False, emoji=False, highlight=False)


def check_results(
    settings: VoteSettings, reports: Sequence[str] = REPORT_FILES, extra: Mapping[str, bytes] | None = None
) -> None:
    """Before any long work, refuse an ``out`` that cannot take the answers, ``reports`` and ``extra``."""
    names = ["predictions.csv", *reports]
    if settings.probabilities:
        names.append("probabilities.csv")
    if settings.prior is not None:
        names.append("prior.json")
    require_free(settings.folder, {**dict.fromkeys(names), **(extra or {})})


def deliver(
    evaluation: Evaluation,
    settings: VoteSettings,
    extra: Mapping[str, bytes] | None = None,
) -> None:
    """Write the results and any ``extra`` files under ``out``, then print the tables."""
    fill_folder(settings.folder, {**result_files(evaluation, settings.probabilities), **(extra or {})})
    print_evaluation(evaluation, console())
    console().print(f"The results are in {settings.out}", soft_wrap=True)
    console().print(f"The report is {settings.folder / 'report.html'}", soft_wrap=True)


def deliver_pool(pool: Pool, settings: VoteSettings) -> None:
    """Fit on a pool's validation rows, vote on its test rows, and `deliver`."""
    rule = settings.make_rule().fit(pool.evidence, settings.accuracy)
    methods = Methods.with_rivals(pool.evidence, rule)
    observed = methods.observe(pool.test)
    labels = pool.test_labels
    ids = pool.test_ids
    order = pool.test_order
    if order is not None and labels is not None and ids:
        observed = observed[order]
        labels = labels[order]
        ids = [ids[row] for row in order.tolist()]
    deliver(Evaluation(methods, observed, labels, ids, validation_ids=pool.val_ids), settings)
