"""Which chart is good where? The atlas, the target tree and each chart's part in the vote."""

import torch
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.report.methods import SPEAKERS, Methods
from logifold.report.outcome import Outcome
from logifold.report.views.images import heat_png
from logifold.report.views.survey import Survey, varied_first
from logifold.report.views.view import Cell, Column, Grid, Row, Table, View
from logifold.report.words import count, method_name, some
from logifold.voting.evidence import Evidence
from logifold.voting.outputs import CHUNK_VALUES
from logifold.voting.refined.tree import target_tree

MOST_CHARTS = 40
MOST_CLASSES = 32
MOST_ROWS = 1000


def atlas_view(evidence: Evidence, survey: Survey) -> View:
    """Charts against classes. A large atlas gives its best charts, its hardest classes and an overview."""
    atlas = evidence.atlas
    names = list(atlas.charts)
    chosen = set(varied_first(evidence, survey.accuracy)[:MOST_CHARTS])
    charts = [place for place, name in enumerate(names) if name in chosen]
    best = survey.recall.masked_fill(survey.thick, 0).nan_to_num().amax(0)
    best[survey.recall.isnan().all(0)] = 2
    classes = best.argsort(stable=True)[:MOST_CLASSES].sort().values.tolist()
    rows = list[Row]()
    cells = list[list[Cell | None]]()
    for chart in charts:
        cells.append([])
        recalls = survey.recall[chart, classes].tolist()
        thicks = survey.thick[chart, classes].tolist()
        for position, recall, thick in zip(classes, recalls, thicks, strict=True):
            known = recall >= 0
            cells[-1].append(
                Cell(f"{100 * recall:.0f}", recall**2, "amber" if thick else "blue") if known else None
            )
            if known:
                name = str(atlas.classes[position])
                rows.append({"chart": names[chart], "class": name, "accuracy": recall, "thick": thick})
    note = (
        "How often each chart is right on each class, in percent of its validation rows. An empty cell is a "
        "class that the chart does not know, or one with no row."
    )
    all_charts = len(charts) == len(names)
    all_classes = len(classes) == len(atlas.classes)
    if not (whole := all_charts and all_classes):
        listed = "every chart" if all_charts else f"the best {len(charts)} charts, of all kinds"
        headed = "every class" if all_classes else f"the {len(classes)} hardest classes"
        note += (
            f" The picture has all {count(len(names), 'chart')}, top to bottom, and all "
            f"{count(len(atlas.classes), 'class')}. The table has {listed}, and {headed}."
        )
    legend = {"blue": "names the class", "amber": "names a thick target that holds it"}
    grid = Grid(
        corner="Chart",
        row_names=[names[chart] for chart in charts],
        column_names=[str(atlas.classes[position]) for position in classes],
        cells=cells,
        legend=legend if survey.thick.any() else {},
        overview=None if whole else heat_png(survey.recall**2, survey.thick),
    )
    return View("The atlas", note, rows, grid)


def tree_view(methods: Methods, accuracy: dict[str, float]) -> View | None:
    """Flat targets by inclusion, with the share of the validation rows that enters each."""
    evidence = methods.evidence
    rule = methods.levelled
    classes = evidence.atlas.classes
    note = "Each node is a set of classes that some charts know. "
    if rule is not None:
        sample = evidence.at_most(max(CHUNK_VALUES // rule.values_per_row(), 400))
        tree = rule.tree
        shares = rule.by_level(sample.logits).entered.tolist()
        walked = count(len(sample.labels), "validation row")
        note += f"The bar is the share of {walked} that the {method_name(rule.name)} leads into it."
    else:
        try:
            tree = target_tree(evidence.atlas, sorted(accuracy, key=lambda name: -accuracy[name]))
        except LogifoldError:
            return None
        sizes = evidence.labels.cpu().bincount(minlength=len(classes))
        shares = [int(sizes[list(node.classes)].sum()) / len(evidence.labels) for node in tree[:MOST_ROWS]]
        note += "No chart is full, so the bar is the share of the validation rows whose label lies in it."
    rows: list[Row] = []
    for node, share in zip(tree[:MOST_ROWS], shares, strict=False):
        charts = some([name for page in node.pages for name in page], 2) or "no chart"
        inside = [classes[position] for position in node.classes]
        named = some(inside) if node.depth else f"all {len(classes):,} classes"
        rows.append({"depth": node.depth, "classes": named, "charts": charts, "share": share})
    columns = [
        Column("classes", "Flat target and its charts", remark="charts"),
        Column("share", "Rows", "bar"),
    ]
    return View("The target tree", note, rows, Table(columns, shown=10))


def contributions_view(outcome: Outcome, survey: Survey) -> View | None:
    """Each chart's weight in the vote, and what the vote gains on the rows that it answers for."""
    columns = outcome.observed.columns
    names = list(outcome.methods.rule.atlas.charts)
    if (answerers := outcome.answerers()) is None:
        return None
    n_rows = len(answerers)

    def total(charts: Tensor, values: Tensor) -> list[float]:
        return torch.bincount(charts.flatten(), values.flatten().double(), len(names)).tolist()

    weight = total(columns["speaker/chart"], columns["speaker/weight"])
    together = outcome.vote.prediction
    alone = outcome.predictions["best_chart"]
    gain = total(answerers, outcome.is_right(together).int() - outcome.is_right(alone).int())
    leads = total(answerers, torch.ones(n_rows))
    rows: list[Row] = [
        {
            "chart": names[chart],
            "weight": weight[chart] / n_rows,
            "answers": leads[chart] / n_rows,
            "gain": int(gain[chart]),
            "validation_accuracy": survey.accuracy[names[chart]],
        }
        for chart in sorted(range(len(names)), key=lambda chart: -weight[chart])[:MOST_ROWS]
    ]
    note = (
        "Of the charts that name the vote's answer, the weightiest answers for the row. Its gain is how many "
        "more of its rows the vote gets right than the best chart does."
    )
    if len(names) > SPEAKERS:
        note += f" Weight counts the {SPEAKERS} weightiest charts on each row."
    table = [
        Column("chart", "Chart"),
        Column("weight", "Weight", "bar"),
        Column("answers", "Answers for", "share"),
        Column("gain", "Gain", "signed"),
    ]
    return View("What each chart contributes", note, rows, Table(table))
