"""What one would do without a logifold. Every report shows these beside the vote."""

from collections.abc import Iterable

import torch
from torch import Tensor

from logifold.voting.evidence import Evidence
from logifold.voting.outputs import Logits, chunks
from logifold.voting.targets import Atlas, spread


def class_probabilities(atlas: Atlas, chart: str, logits: Tensor) -> Tensor:
    """One chart's (rows, targets) logits as (rows, classes) probabilities, with unknown classes at zero."""
    return spread(logits.double().softmax(1), atlas.charts[chart], len(atlas.classes))


def overall_accuracy(evidence: Evidence, chart: str) -> float:
    """A chart's accuracy on all the rows and classes, including those that it does not know."""
    prediction = class_probabilities(evidence.atlas, chart, evidence.logits[chart]).argmax(1)
    return int((prediction == evidence.labels).sum()) / max(len(prediction), 1)


def average(atlas: Atlas, logits: Logits, charts: Iterable[str] | None = None) -> Tensor:
    """The mean of the charts' `class_probabilities`, (rows, classes)."""
    names = list(atlas.charts if charts is None else charts)
    # Epochs of one run share their targets, so they can be added up before being spread over the classes.
    totals: dict[tuple[tuple[int, ...], ...], Tensor] = {}
    for name in names:
        totals[atlas.charts[name]] = logits[name].double().softmax(1) + totals.get(atlas.charts[name], 0)
    spreads = (spread(total, targets, len(atlas.classes)) for targets, total in totals.items())
    return sum(spreads, next(spreads)) / len(names)


def majority(atlas: Atlas, logits: Logits, charts: Iterable[str]) -> Tensor:
    """The class that most of the given complete charts name, (rows,); ties go to the lowest."""
    named = []
    for name in charts:
        said = logits[name].argmax(1)
        named.append(said.new_tensor([target[0] for target in atlas.charts[name]])[said])
    ballots = torch.stack(named, dim=1)
    counts = ballots.new_zeros(len(ballots), len(atlas.classes))
    return counts.scatter_add_(1, ballots, torch.ones_like(ballots)).argmax(1)


def baseline_probabilities(atlas: Atlas, logits: Logits, best: str) -> dict[str, Tensor]:
    """The (rows, classes) probabilities of each baseline that applies and has any.

    ``best_chart`` and ``average`` take all the charts. ``complete_average`` is the paper's, of the complete
    charts alone.
    """
    complete = [name for name in atlas.charts if atlas.is_complete(name)]
    found = {"best_chart": class_probabilities(atlas, best, logits[best]), "average": average(atlas, logits)}
    if complete:
        alike = len(complete) == len(atlas.charts)
        found["complete_average"] = found["average"] if alike else average(atlas, logits, complete)
    return found


def baseline_predictions(atlas: Atlas, logits: Logits, best: str) -> dict[str, Tensor]:
    """The (rows,) predictions of the `baseline_probabilities`, and the complete charts' ``majority``."""
    complete = [name for name in atlas.charts if atlas.is_complete(name)]
    parts: dict[str, list[Tensor]] = {}
    for _, chunk in chunks(logits, 8 * len(atlas.classes)):
        for method, probabilities in baseline_probabilities(atlas, chunk, best).items():
            parts.setdefault(method, []).append(probabilities.argmax(1))
        if complete:
            parts.setdefault("majority", []).append(majority(atlas, chunk, complete))
    return {method: torch.cat(predictions) for method, predictions in parts.items()}
