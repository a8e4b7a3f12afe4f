"""Anything with ``predict_proba`` and ``classes_`` as a member, of which only the outputs are stored."""

from typing import Any

import numpy as np
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.members.feed import Feed
from logifold.members.loaders import label_reader
from logifold.members.member import Transform
from logifold.models.batches import map_tensors
from logifold.models.layout import Unpack
from logifold.society.membership import Membership
from logifold.voting.targets import ClassName


def is_estimator(model: Any) -> bool:
    """Whether it is meant as one, fit for use or not."""
    return any(callable(getattr(model, method, None)) for method in ("predict_proba", "predict", "fit"))


def estimator_labels(estimator: Any, who: str) -> list[Any]:
    """Its ``classes_``, as built-in values."""
    if not hasattr(estimator, "predict_proba"):
        raise LogifoldError(
            f"{who}: {type(estimator).__name__} has no predict_proba. Wrap it in CalibratedClassifierCV."
        )
    labels = getattr(estimator, "classes_", None)
    if labels is None or any(np.ndim(label) for label in labels):
        raise LogifoldError(
            f"{who}: {type(estimator).__name__} lists no `classes_`. Fit it first, on one label per row."
        )
    return [label.item() if hasattr(label, "item") else label for label in labels]


def estimator_targets(labels: list[Any], society: Membership, val: Any, who: str) -> list[ClassName]:
    """The classes that an estimator's ``labels`` stand for, read as the validation labels are."""
    classes = society.classes
    reader = society.label_reader(val)
    if len(labels) == len(classes):
        # Only the classes as they are now give it one output for each.
        reader = label_reader(classes, val)
    try:
        return [classes[position] for position in reader(labels).tolist()]
    except LogifoldError as error:
        raise LogifoldError(f"{who}: {error} Say with `targets` what its `classes_` stand for.") from error


def estimator_outputs(
    estimator: Any,
    val: Any,
    transform: Transform | None,
    unpack: Unpack | None,
    who: str,
) -> tuple[Feed, Tensor, list[Any]]:
    """Its (rows, outputs) probabilities and the labels, on a loader or on a pair of all inputs and labels."""

    def answer(inputs: Any) -> Any:
        inputs = inputs if transform is None else transform(inputs)
        return estimator.predict_proba(map_tensors(inputs, lambda tensor: tensor.numpy(force=True)))

    if val is None or hasattr(val, "shape"):
        raise LogifoldError(
            f"{who} is an estimator, so `val` must be the pair (inputs, labels), or a loader."
        )
    feed = Feed.of_validation([val] if isinstance(val, tuple) else val, who, unpack)
    return feed, *feed.answers(answer, who)
