"""Can the vote be trusted? Its confidence against its accuracy."""

from collections.abc import Iterator

import torch
from torch import Tensor

from logifold.report.outcome import Outcome
from logifold.report.views.view import Column, Mark, Plot, Row, Table, View
from logifold.report.words import count, method_name, percent
from logifold.voting.scores import accuracy_interval, calibration_error, risk_coverage

CURVE_POINTS = 50
BINS = 10
#: A bin with fewer rows is mostly noise, and its interval would stretch the whole picture.
FEWEST_IN_BIN = 5
MOST_CLASSES = 200


def _contenders(outcome: Outcome) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The vote, then the best charts: a name, (rows,) confidences and the (rows,) mask of right answers."""
    vote = outcome.vote
    columns = outcome.observed.columns
    rule_name = method_name(outcome.methods.rule.name)
    yield rule_name, vote.confidence, outcome.is_right(vote.prediction)
    for place, name in enumerate(outcome.methods.leaders):
        right = outcome.is_right(columns["leader/prediction"][:, place])
        yield f"{name} (chart)" if name == rule_name else name, columns["leader/confidence"][:, place], right


def coverage_view(outcome: Outcome) -> View:
    """Accuracy among the accepted rows, as more are accepted from the most confident down."""
    sizes = (torch.arange(1, CURVE_POINTS + 1) * len(outcome.vote) // CURVE_POINTS).clamp(min=1).unique()
    rows: list[Row] = []
    for name, confidence, right in _contenders(outcome):
        shares, risks = (values[sizes - 1].tolist() for values in risk_coverage(confidence, right))
        rows += [
            {"method": name, "coverage": share, "accuracy": 1 - risk}
            for share, risk in zip(shares, risks, strict=True)
        ]
    marks = []
    rule = outcome.methods.rule
    scalars = outcome.scalars()
    if rule.accuracy is not None:
        word = "promised" if rule.summary().get("promise", {}).get("certified") else "wanted"
        marks.append(Mark(f"{word}: {100 * rule.accuracy:.10g}%", None, rule.accuracy))
        if (reached := scalars.get("accepted_accuracy")) is not None:
            label = f"accepted: {percent(scalars['coverage'], 1)} of the rows, {percent(reached)} right"
            marks.append(Mark(label, scalars["coverage"], reached))
    note = (
        "The vote and its best charts, each answering only the rows that it is surest of. Higher is better."
    )
    plot = Plot(
        "curve",
        "coverage",
        "accuracy",
        by="method",
        x_label="Rows answered",
        y_label="Accuracy among them",
        marks=marks,
    )
    return View("Accuracy against coverage", note, rows, plot)


def reliability_view(outcome: Outcome) -> View:
    """Accuracy in each band of confidence, for the vote and its best chart."""
    rows = list[Row]()
    errors = []
    for name, confidence, right in list(_contenders(outcome))[:2]:
        errors.append(calibration_error(confidence, right, BINS))
        bands = (confidence.double() * BINS).long().clamp(0, BINS - 1)
        sizes = bands.bincount()
        for band in (sizes >= min(FEWEST_IN_BIN, int(sizes.max()))).nonzero()[:, 0]:
            inside = bands == band
            size = int(sizes[band])
            low, high = accuracy_interval(right[inside])
            means = {
                "confidence": float(confidence[inside].mean()),
                "accuracy": int(right[inside].sum()) / size,
            }
            rows.append({"method": name, **means, "low": low, "high": high, "rows": size})
    note = (
        "On the diagonal, confidence is the chance of being right; below it, too high. The mean distance is "
        f"{100 * errors[0]:.1f} points for the vote and {100 * errors[1]:.1f} for the best chart. "
        "Whiskers are 95% intervals."
    )
    plot = Plot(
        "reliability", "confidence", "accuracy", by="method", x_label="Confidence", y_label="Accuracy"
    )
    return View("Reliability", note, rows, plot)


def answers_view(outcome: Outcome, validation: Outcome) -> View:
    """What was answered on rows without labels, beside the validation rows, so that a shift shows."""
    vote = outcome.vote
    n_classes = len(outcome.vote.classes)
    sizes, usual = (each.vote.prediction.bincount(minlength=n_classes) for each in (outcome, validation))
    confidence = torch.zeros(n_classes).double().index_add_(0, vote.prediction, vote.confidence.double())
    rows: list[Row] = [
        {
            "class": str(vote.classes[position]),
            "share": int(sizes[position]) / len(vote),
            "validation_share": int(usual[position]) / len(validation.vote),
            "confidence": float(confidence[position] / sizes[position]) if sizes[position] else None,
        }
        for position in sizes.argsort(descending=True, stable=True)[:MOST_CLASSES].tolist()
    ]
    columns = [
        Column("class", "Answer"),
        Column("share", "Share", "bar"),
        Column("validation_share", "Validation share", "share"),
        Column("confidence", "Confidence", "share"),
    ]
    here, there = (percent(float(each.vote.confidence.mean()), 1) for each in (outcome, validation))
    note = (
        f"The mean confidence on these {count(len(vote), 'row')} is {here}, against {there} on validation. A "
        "large change in it or in the shares suggests that these inputs differ from the validation set."
    )
    return View("The answers", note, rows, Table(columns))
