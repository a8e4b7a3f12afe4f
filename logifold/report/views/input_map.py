"""A two-dimensional map of the inputs, coloured by the chart that answers for them."""

from collections import Counter

import torch
from torch import Tensor
from torch.nn import functional

from logifold.report.outcome import Outcome
from logifold.report.views.survey import run_of
from logifold.report.views.view import Plot, Row, View
from logifold.report.words import count

POINTS = 1000
COLOURS = 7
#: Inputs are read this many at a time, since images can be large, and long ones are pooled to this width.
BATCH, WIDTH = 100, 256


def map_view(outcome: Outcome) -> View | None:
    """A sample of the inputs on their first two principal components, if they are images or vectors."""
    vote = outcome.vote
    if outcome.read_inputs is None or len(vote) < 3 or (answerers := outcome.answerers()) is None:
        return None
    sample = torch.randperm(len(vote), generator=torch.Generator().manual_seed(0))[:POINTS].sort().values
    parts = []
    for rows in sample.split(BATCH):
        inputs = outcome.read_inputs(rows)
        # Other integers are token ids or categories, between which distance means nothing.
        if inputs is None or not (inputs.is_floating_point() or inputs.dtype == torch.uint8):
            return None
        parts.append(_vectors(inputs))
    if len({part.shape[1] for part in parts}) > 1 or (width := parts[0].shape[1]) < 2:
        return None
    places = torch.cat(parts) if width == 2 else _principal_plane(torch.cat(parts))
    names = list(outcome.methods.rule.atlas.charts)
    charts = [names[chart] for chart in answerers[sample].tolist()]
    run_by_chart = {name: run_of(outcome.methods.evidence, name) for name in names}
    runs = [run for run, _ in Counter(map(run_by_chart.get, charts)).most_common()]
    rank = {run: place for place, run in enumerate(runs)}
    points: list[Row] = [
        {
            "row": row,
            "x": x,
            "y": y,
            "chart": chart,
            "run": run_by_chart[chart] if rank[run_by_chart[chart]] < COLOURS else "(others)",
            "answer": str(vote.classes[int(vote.prediction[row])]),
            "wrong": outcome.labels is not None and bool(vote.prediction[row] != outcome.labels[row]),
        }
        for row, (x, y), chart in zip(sample.tolist(), places.tolist(), charts, strict=True)
    ]
    points.sort(key=lambda point: rank[run_by_chart[point["chart"]]])
    where = "in their own plane" if width == 2 else "on their first two principal components"
    note = (
        f"{count(len(sample), 'input')} {where}, coloured by the run of the chart that answers for each. "
        "A cross is a wrong answer."
    )
    return View("Who answers where", note, points, Plot("map", "x", "y", "run"))


def _vectors(inputs: Tensor) -> Tensor:
    """(rows, ...) inputs as finite (rows, numbers) vectors."""
    inputs = inputs.float().nan_to_num(0, 0, 0)
    if inputs.ndim == 4 and inputs.shape[1] <= 3:
        inputs = functional.adaptive_avg_pool2d(inputs, (min(inputs.shape[2], 9), min(inputs.shape[3], 9)))
    vectors = inputs.reshape(len(inputs), -1)
    return vectors if vectors.shape[1] <= 4 * WIDTH else functional.adaptive_avg_pool1d(vectors, WIDTH)


def _principal_plane(vectors: Tensor) -> Tensor:
    centred = vectors.double() - vectors.double().mean(0)
    return centred @ torch.linalg.eigh(centred.T @ centred).eigenvectors[:, [-1, -2]]
