"""What answers and probabilities are judged by. Higher is always better, so a loss has its sign turned."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logifold.errors import LogifoldError, suggestion
from logifold.voting.targets import ClassName, Targets, owners

ANSWER_METRICS = ("accuracy", "balanced_accuracy", "macro_f1")
PROBABILITY_METRICS = ("roc_auc", "average_precision", "log_loss")
METRICS = (*ANSWER_METRICS, *PROBABILITY_METRICS)
#: The least probability that `log_loss` counts, so that one exact zero does not make the mean infinite.
LEAST_PROBABILITY = 1e-12
#: A name, or ``function(labels, answers)`` of two arrays of class names, as in scikit-learn.
Metric = str | Callable[[Any, Any], float]


def check_metric(metric: Any) -> Metric:
    """Refuse anything but a known name or a function. ``None`` is accuracy."""
    if metric is None or callable(metric) or (isinstance(metric, str) and metric in METRICS):
        return metric or "accuracy"
    raise LogifoldError(
        f"There is no metric {metric!r}. {suggestion(str(metric), METRICS)} In Python it may also be a "
        "function of (labels, answers)."
    )


def metric_name(metric: Metric) -> str:
    """The name, or the function's."""
    return metric if isinstance(metric, str) else getattr(metric, "__name__", "metric")


def tallies(labels: Tensor, answers: Tensor, n_classes: int) -> Tensor:
    """Per class, the rows that are right, labelled and answered: two of (rows,) to (3, classes)."""
    parts = labels[labels == answers], labels, answers
    return torch.stack([part.cpu().bincount(minlength=n_classes) for part in parts]).double()


def class_scores(counts: Tensor) -> dict[str, Tensor]:
    """Each class's recall, precision and F1 from `tallies`, each (classes,); NaN where there is no row."""
    right, labelled, answered = counts
    return {
        "recall": right / labelled,
        "precision": right / answered,
        "f1": 2 * right / (labelled + answered),
    }


def from_tallies(metric: str, counts: Tensor) -> float:
    """A named metric. Like scikit-learn, it leaves out the classes for which it is not defined.

    >>> counts = tallies(torch.tensor([0, 0, 0, 1]), torch.tensor([0, 0, 0, 0]), 3)
    >>> [round(from_tallies(metric, counts), 3) for metric in ANSWER_METRICS]
    [0.75, 0.5, 0.429]
    """
    if metric == "accuracy":
        return float(counts[0].sum() / counts[1].sum().clamp(min=1e-9))
    return float(class_scores(counts)["f1" if metric == "macro_f1" else "recall"].nanmean().nan_to_num())


def log_loss(probabilities: Tensor, labels: Tensor) -> float:
    """The mean of minus the logarithm of the label's probability, from (rows, classes) and (rows,)."""
    # scikit-learn's would build a second (rows, classes) table, of the labels.
    truth = probabilities.gather(1, labels.to(probabilities.device)[:, None]).cpu().double()
    return float(-truth.clamp(min=LEAST_PROBABILITY).log().sum()) / max(len(labels), 1)


def mean_area(metric: str, probabilities: Tensor, labels: Tensor) -> float:
    """``roc_auc`` or ``average_precision`` of (rows, classes) probabilities, with (rows,) labels.

    Of two classes the second is the positive one. Of more, it is the mean over the classes that have rows,
    each against the rest. Rows of a single class rank nothing, and get 0.5.
    """
    # scikit-learn's refuse a class without rows, and are too slow for the hundreds of calls of an interval.
    truth = labels.cpu().numpy()
    present = np.unique(truth)
    if len(present) < 2:
        return 0.5
    columns = probabilities.detach().cpu().double().numpy().T
    areas = []
    for position in present[1:] if len(columns) == 2 else present:
        everyone = np.sort(columns[position])
        own = np.sort(columns[position][truth == position])
        under = everyone.searchsorted(own)
        if metric == "roc_auc":
            ranks = (under + everyone.searchsorted(own, "right")) / 2
            areas.append((ranks.mean() - len(own) / 2) / (len(everyone) - len(own)))
        else:
            areas.append(np.mean((len(own) - own.searchsorted(own)) / (len(everyone) - under)))
    return float(np.mean(areas))


def score(metric: Metric, labels: Tensor, answers: Tensor, classes: Sequence[ClassName]) -> float:
    """The metric of (rows,) answers, which like the labels are positions in ``classes``.

    For one of the `PROBABILITY_METRICS`, the answers are (rows, classes) probabilities.
    """
    if metric == "log_loss":
        return -log_loss(answers, labels)
    if metric in PROBABILITY_METRICS:
        return mean_area(metric, answers, labels)
    if isinstance(metric, str):
        return from_tallies(metric, tallies(labels, answers, len(classes)))
    names = np.asarray(classes)
    try:
        value = metric(names[labels.cpu().numpy()], names[answers.cpu().numpy()])
    except Exception as error:  # The user's own code runs here, and may raise anything.
        raise LogifoldError(
            f"The metric {metric_name(metric)} failed ({type(error).__name__}: {error}). It is called with "
            "two arrays of class names, the labels and then the answers."
        ) from error
    number = value.item() if getattr(value, "ndim", None) == 0 else value  # type: ignore[attr-defined]
    if not isinstance(number, Real) or math.isnan(number):
        raise LogifoldError(f"The metric {metric_name(metric)} must return one number, not {value!r:.80}.")
    return float(number)


def chart_score(
    metric: Metric, logits: Tensor, targets: Targets, labels: Tensor, classes: Sequence[ClassName]
) -> float:
    """The metric of (rows, targets) logits inside their flat target. A target goes by its first class."""
    if metric in PROBABILITY_METRICS:
        # In the order of the classes, so that two charts of the same two agree on the positive one.
        order = sorted(range(len(targets)), key=targets.__getitem__)
        targets = tuple(sorted(targets))
        answers = logits.double().softmax(1)[:, order]
    else:
        answers = logits.argmax(1)
    truth = owners(targets, len(classes)).to(labels.device)[labels]
    names = [classes[target[0]] for target in targets]
    return score(metric, truth[truth >= 0], answers[truth >= 0], names)


def row_weights(metric: Metric, labels: Tensor) -> Tensor:
    """How much each row's loss says about the metric, (rows,), with a mean of 1."""
    power = {"accuracy": 0.0, "log_loss": 0.0, "balanced_accuracy": 1.0}.get(metric_name(metric), 0.5)
    weights = labels.bincount()[labels].float() ** -power
    return weights / weights.mean()
