"""What a model's outputs and its loader's labels stand for."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from logifold.errors import LogifoldError
from logifold.members.feed import Feed
from logifold.models.copying import bare_network
from logifold.models.finding import Found
from logifold.society.membership import Membership
from logifold.voting.targets import ClassName, NamedTargets, name_targets, resolve_targets


def listed_targets(model: nn.Module, classes: list[ClassName]) -> NamedTargets | None:
    """Those that a model itself lists: a `Chart`'s, or the labels in a Hugging Face config."""
    model = bare_network(model, whole=True)
    if bare_network(model) is not model:
        return model.targets  # type: ignore[return-value]
    labels = getattr(getattr(model, "config", None), "id2label", None) or {}
    named = {str(name): name for name in classes}
    listed = [named.get(str(labels[output])) for output in sorted(labels)]
    return listed if listed and None not in listed else None  # type: ignore[return-value]


class Labelling:
    """The targets of a model that is being trained, and the reader of its validation labels.

    Attributes:
        relabel: Pairs of a label and its class, where only the model's own step tells that.
    """

    def __init__(
        self, society: Membership, loader: Any, targets: NamedTargets | None, model: nn.Module
    ) -> None:
        self.classes = society.classes
        self.reader = society.label_reader(loader)
        self.relabel: list[list[Any]] = []
        targets = listed_targets(model, self.classes) if targets is None else targets
        self._are_given = targets is not None
        # A module trained on the data set's labels has its outputs in the data set's order.
        targets = self.reader.order() if targets is None else targets
        self.targets = name_targets(
            self.classes, resolve_targets(self.classes, targets, type(model).__name__)
        )

    def follow(self, labels: list[Any], outputs: list[int]) -> None:
        """Take it that the step counts each of some distinct labels as an output, as ``label - 1`` would."""
        if self._are_given or not all(0 <= output < len(self.targets) for output in outputs):
            return
        with suppress(LogifoldError):
            names = [self.classes[position] for position in self.reader(labels).tolist()]
            if [self.targets[output] for output in outputs] == [[name] for name in names]:
                return
            if self.reader.listed or isinstance(self.classes[0], int):
                # The labels have names of their own, so it is the outputs that are in another order.
                by_output = defaultdict(list)
                for name, output in zip(names, outputs, strict=True):
                    by_output[output].append(name)
                if len(by_output) == len(self.targets):
                    self.targets = [by_output[output] for output in range(len(by_output))]
                    return
        self.relabel = [
            [label, self.targets[output][0]] for label, output in zip(labels, outputs, strict=True)
        ]

    def applied(self, found: Found) -> Found:
        """The call with what has been learnt of its labels."""
        layout = found.call.layout
        if not self.relabel or layout is None:
            return found
        return replace(found, call=replace(found.call, layout=replace(layout, relabel=self.relabel)))


def read_labels(labelling: Labelling, val: Feed, found: Found, expected: Tensor | None) -> Tensor:
    """The (rows,) class positions of a validation set, which are ``expected`` if any are stored."""
    labels = val.labels()
    is_flat = all(isinstance(label, int | float) for label in labels)
    if found.truth is not None and is_flat and not found.call.layout.needs_unpack:  # type: ignore[union-attr]
        distinct = sorted(set(labels))
        labelling.follow(distinct, found.truth(distinct).tolist())
    names = dict(labelling.relabel)
    return labelling.reader.known([names[label] for label in labels] if names else labels, expected)
