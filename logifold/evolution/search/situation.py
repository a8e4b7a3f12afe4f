"""What a move is chosen from, and what the state of the society is found to be."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from logifold.evolution.search.judging import Trial
from logifold.members.member import Member
from logifold.voting.evidence import Evidence
from logifold.voting.targets import owners

#: A chart is unconverged while its error on the training rows is at least this share of that on validation.
UNCONVERGED = 0.5
#: Labels look wrong when the vote disagrees with this share of them on the quarter that it is surest of.
SUSPECT = 0.1


@dataclass(frozen=True)
class Situation:
    """The society before a generation.

    Attributes:
        evidence: The active charts on the rows that may choose.
        charts: The best member of each training that has weights, best first.
        labels: (rows,) the classes of the training rows.
        passes: The leader's passes over all the training rows that the budget still pays for.
        recipe_epochs: The length of the run that the leader's recipe was chosen for, or infinity.
        timed: Whether the budget is time. A budget of epochs would make width free.
        history: The earlier generations' records.
        training_error: The leader's, on a sample of the training rows.
        answering: What a chart's answers on the validation set cost, in passes.
        images: Whether the inputs are images, which have built-in views.
    """

    evidence: Evidence
    charts: Sequence[Member]
    labels: Tensor
    _: KW_ONLY
    passes: float
    recipe_epochs: float
    timed: bool
    history: Sequence[dict[str, Any]]
    training_error: float
    answering: float
    images: bool

    @property
    def leader(self) -> Member:
        return self.charts[0]

    def tries(self, kind: str) -> list[dict[str, Any]]:
        """The earlier generations that made this kind of move."""
        return [record for record in self.history if record["move"]["kind"] == kind]

    @cached_property
    def trial(self) -> Trial:
        return Trial.of(self.evidence, seed=len(self.history))

    @property
    def unknown_classes(self) -> list[Any]:
        """The classes that no chart can name."""
        atlas = self.evidence.atlas
        named = {target[0] for targets in atlas.charts.values() for target in targets if len(target) == 1}
        return [name for position, name in enumerate(atlas.classes) if position not in named]

    @property
    def validation_error(self) -> float:
        """The leader's, on the rows in its flat target."""
        atlas = self.evidence.atlas
        name = self.leader.name
        truth = owners(atlas.charts[name], len(atlas.classes))[self.evidence.labels]
        return float((self.evidence.logits[name].argmax(1) != truth)[truth >= 0].double().mean())

    @property
    def sure_error(self) -> float:
        """The vote's error on the quarter of the rows that it is surest of. Wrong labels keep that high."""
        surest = self.trial.confidence.argsort(descending=True, stable=True)
        return float((~self.trial.right)[surest[: -(-len(surest) // 4)]].double().mean())

    @property
    def has_suspect_labels(self) -> bool:
        return self.sure_error >= SUSPECT

    @property
    def is_unconverged(self) -> bool:
        """Whether the leader has yet to fit its own training rows, and not for their wrong labels."""
        return self.training_error > UNCONVERGED * self.validation_error and not self.has_suspect_labels
