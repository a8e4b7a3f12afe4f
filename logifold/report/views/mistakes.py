"""Where does the vote fail? Its confusions, and single inputs with their reasons."""

import torch
from torch import Tensor

from logifold.report.outcome import Outcome
from logifold.report.views.images import thumbnails
from logifold.report.views.view import Cell, Gallery, Grid, Row, View
from logifold.report.words import count, percent, some

MOST_CLASSES = 32
MOST_PAIRS = 2000
CARDS = 12
REASONS = 3


def confusion_view(outcome: Outcome) -> View:
    """Labels against accepted answers. Rows that were not accepted have a column of their own."""
    assert outcome.labels is not None
    vote = outcome.vote
    names = [str(name) for name in outcome.vote.classes]
    abstained = len(names)
    other = len(names) + 1
    answers = vote.prediction.masked_fill(~vote.accepted, abstained)
    # Counted by pair, since the whole matrix of many classes would be large and nearly empty.
    codes, sizes = (outcome.labels * other + answers).unique(return_counts=True)
    order = sizes.argsort(descending=True, stable=True)
    pairs = {divmod(code, other): size for code, size in torch.stack([codes, sizes], 1)[order].tolist()}
    rows: list[Row] = [
        {"label": names[label], "answer": None if answer == abstained else names[answer], "rows": size}
        for (label, answer), size in list(pairs.items())[:MOST_PAIRS]
    ]
    involved = (
        position for pair in pairs if pair[0] != pair[1] for position in pair if position != abstained
    )
    shown = sorted(list(dict.fromkeys([*involved, *range(len(names))]))[:MOST_CLASSES])
    counts = {label: dict.fromkeys([*shown, other, abstained], 0) for label in shown}
    for (label, answer), size in pairs.items():
        if label in counts:
            counts[label][answer if answer in counts[label] else other] += size
    headings = {position: names[position] for position in shown}
    note = "Labels run down and answers across."
    if len(shown) < len(names):
        headings[other] = "(another class)"
        note += f" These are the {len(shown)} of the {len(names):,} classes that are most often confused."
    if not vote.accepted.all():
        headings[abstained] = "(not accepted)"
        note += (
            f" The {count(int((~vote.accepted).sum()), 'row')} not accepted count as neither right nor wrong."
        )
    # One stray row among many should not be drawn as an alarm.
    errors = (counts[label][answer] for label in shown for answer in shown if answer != label)
    worst = max([0.1 * len(vote) / len(names), *errors])

    def cell(label: int, answer: int) -> Cell | None:
        if not (size := counts[label][answer]):
            return None
        if answer in (label, abstained):
            return Cell(str(size), size / sum(counts[label].values()), "blue" if answer == label else "amber")
        return Cell(str(size), 0.9 * min(size / worst, 1), "red")

    cells = [[cell(label, answer) for answer in headings] for label in shown]
    legend = {"blue": "right", "red": "wrong"} | ({"amber": "not accepted"} if abstained in headings else {})
    grid = Grid("Label", [names[label] for label in shown], list(headings.values()), cells, legend)
    return View("Confusion", note, rows, grid)


def gallery_view(outcome: Outcome) -> View | None:
    """The most confident mistakes, then the least confident of the rows that were not accepted."""
    vote = outcome.vote
    labels = outcome.labels
    order = vote.confidence.argsort(descending=True, stable=True)
    wrong = order[:0] if labels is None else order[((vote.prediction != labels) & vote.accepted)[order]]
    unsure = order[~vote.accepted[order]].flip(0)
    if labels is None and not len(unsure):
        unsure = order.flip(0)
    wrong = wrong[: CARDS - min(len(unsure), CARDS // 2)]
    unsure = unsure[: CARDS - len(wrong)]
    if not len(chosen := torch.cat([wrong, unsure])):
        return None
    images = thumbnails(outcome.read_inputs(chosen)) if outcome.read_inputs else None
    rows: list[Row] = [
        {
            "row": row,
            "id": None if outcome.ids is None else outcome.ids[row],
            **({"image": images[place]} if images else {}),
            "label": None if labels is None else str(vote.classes[int(labels[row])]),
            "answer": str(vote.classes[int(vote.prediction[row])]),
            "confidence": float(vote.confidence[row]),
            "accepted": bool(vote.accepted[row]),
            "reasons": "\n".join(_reasons(outcome, row)),
        }
        for place, row in enumerate(chosen.tolist())
    ]
    parts = {"the most confident mistakes": wrong, "the least confident answers": unsure}
    note = ", then ".join(words for words, part in parts.items() if len(part)).capitalize() + "."
    if "speaker/chart" in outcome.observed.columns:
        note += " Under each are the charts that weighed most, what they said and how certain they were."
    return View("Inputs to look at", note, rows, Gallery())


def wrong_labels_view(outcome: Outcome) -> View | None:
    """The validation rows whose labels are likeliest to be wrong."""
    if not (suspects := outcome.wrong_labels[:CARDS]):
        return None
    read = outcome.read_validation
    images = thumbnails(read(torch.tensor([suspect["row"] for suspect in suspects]))) if read else None
    rows: list[Row] = [
        {"row": suspect["row"], "id": suspect["id"] if isinstance(suspect["id"], str) else None}
        | ({"image": images[place]} if images else {})
        | {"label": str(suspect["label"]), "answer": str(suspect["likelier"]), "accepted": True}
        | {"confidence": suspect["likelier_probability"]}
        | {"reasons": f"The label has a probability of {percent(suspect['label_probability'])}."}
        for place, suspect in enumerate(suspects)
    ]
    note = "Validation rows, each judged by a vote that was not fitted on it. Some are merely hard."
    return View("Likely wrong labels", note, rows, Gallery())


def _reasons(outcome: Outcome, row: int) -> list[str]:
    atlas = outcome.methods.rule.atlas
    columns = outcome.observed.columns
    if "speaker/chart" not in columns:
        return []
    names = list(atlas.charts)
    reasons = list[str]()
    parts: list[Tensor] = [
        columns[f"speaker/{key}"][row, :REASONS] for key in ("chart", "said", "certainty", "weight")
    ]
    for chart, said, certainty, weight in zip(*(part.tolist() for part in parts), strict=True):
        if weight >= 0.005 or not reasons:
            target = [atlas.classes[position] for position in atlas.charts[names[chart]][said]]
            words = target[0] if len(target) == 1 else f"one of {some(target, 2)}"
            reasons.append(f"{names[chart]}: {words} ({percent(certainty, 0)}), weight {percent(weight, 0)}")
    return reasons
