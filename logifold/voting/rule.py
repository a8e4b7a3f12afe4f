"""The interface that every voting rule has."""

import inspect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from logifold.errors import LogifoldError
from logifold.voting.evidence import Evidence
from logifold.voting.goal import Goal, check_on_shift
from logifold.voting.outputs import Logits, chunks
from logifold.voting.routing import Ask, is_traced, without_autocast
from logifold.voting.targets import Atlas
from logifold.voting.vote import Reasons, Vote

#: The rules that can be asked for by name, and the names of those that every report shows.
RULES: dict[str, type["Rule"]] = {}
RIVALS: set[str] = set()


def is_built_in(kind: type) -> bool:
    """Whether a rule's class is one of this package's own."""
    return kind.__module__.startswith("logifold.voting.")


def check_accuracy(accuracy: float | None) -> float | None:
    """Refuse a wanted accuracy that is not a fraction."""
    if accuracy is not None and not (isinstance(accuracy, Real) and 0 <= accuracy <= 1):
        raise LogifoldError(f"`accuracy` must be a fraction from 0 to 1, such as 0.99, not {accuracy!r}.")
    return None if accuracy is None else float(accuracy)


@dataclass(frozen=True)
class Staged:
    """A vote that asks its charts in turn, in the pieces that an export traces. A state is (values, rows).

    Attributes:
        start: (values,) the state of a row that no chart has answered.
        charts: Each stage's.
        settings: Each stage's (numbers,) tensor.
        twins: For each stage, the first that differs from it only in its settings, and so has its graphs.
        gate: From a stage's number, its settings and the state, the (rows,) mask of the rows to ask about.
        update: From the same for those rows, and the chart's logits, their new state.
        finish: From the last state, the answers.
    """

    start: Tensor
    charts: Sequence[str]
    settings: Sequence[Tensor]
    twins: Sequence[int]
    gate: Callable[[int, Tensor, Tensor], Tensor]
    update: Callable[[int, Tensor, Tensor, Tensor], Tensor]
    finish: Callable[[Tensor], Vote]


class Rule(nn.Module, ABC):
    """Fits on validation outputs, then maps outputs to a `Vote`.

    A rule of your own implements `learn` and `forward`. Call `vote` rather than the module itself: it
    reads the rows in chunks and switches autocast off. An export traces `forward`, so write it in tensor
    operations that do not branch on the logits' values.

    A class that sets `name` and needs no arguments can be asked for as ``rule="name"``, unless a built-in
    rule has that name. With ``class Mine(Rule, rival=True)`` every report shows it beside the chosen rule.

    Args:
        on_shift: ``accept`` keeps accepting rows in a pass whose shift endangers the wanted accuracy.
    """

    #: The rule's key in a report.
    name: ClassVar[str] = "custom"
    atlas: Atlas
    accuracy: float | None
    #: What its answers aim at, and so what a report judges every method by.
    goal: Goal = Goal()

    def __init__(self, *, on_shift: str | None = None) -> None:
        super().__init__()
        if on_shift is not None:
            self.goal = replace(self.goal, on_shift=check_on_shift(on_shift))

    def __init_subclass__(cls, rival: bool = False, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" in vars(cls) and not is_built_in(RULES.get(cls.name, object)):
            with suppress(TypeError):
                inspect.signature(cls).bind()
                RULES[cls.name] = cls
                (RIVALS.add if rival else RIVALS.discard)(cls.name)

    @abstractmethod
    def learn(self, evidence: Evidence) -> None:
        """Fit to the evidence. ``self.atlas`` and ``self.accuracy`` are already set."""

    @abstractmethod
    def forward(self, logits: Logits) -> Vote:
        """Vote on logits given by chart name, each (rows, targets)."""

    def reasons(self, logits: Logits) -> Reasons:
        """Explain the vote on the same logits."""
        raise LogifoldError(f"The rule {type(self).__name__} gives no reasons. Implement `reasons` on it.")

    def summary(self) -> dict[str, Any]:
        """Plain data about the fit, which joins the top level of ``report.json``."""
        return {}

    def optimism(self) -> float:
        """By how much its accuracy less its confidence is higher on the validation rows than on new ones."""
        return 0.0

    def signature(self) -> Any:
        """Plain data that tells this rule's settings and algorithm from any other's.

        A society saves the buffers and parameters of a rule whose own class defines a signature, provided
        that `restore` rebuilds the whole fit from them. Any other rule is fitted afresh each time.
        """
        return None

    def compressed(self, stages: Sequence[Any]) -> "Rule | None":
        """The rule that votes in this one's place on a compressed committee with these stages, if any."""
        return None

    def prepare(self) -> None:
        """Derive whatever `forward` needs from ``self.atlas`` and the buffers, after fitting or restoring."""

    def usable(self, evidence: Evidence) -> Evidence:
        """The charts that may vote. One that was trained on the rows would be trusted too much."""
        return evidence.sound()

    def fit(self, evidence: Evidence, accuracy: float | None = None) -> Self:
        """Fit to the evidence, at a wanted accuracy if one is given."""
        evidence = self.usable(evidence)
        evidence.atlas.require_cover()
        self.atlas = evidence.atlas
        self.accuracy = check_accuracy(accuracy)
        # A Trainer evaluates in inference mode and perhaps under autocast; fitting must feel neither.
        with torch.inference_mode(False), without_autocast(evidence.labels.device):
            self.learn(evidence)
        self.prepare()
        return self

    def restore(self, atlas: Atlas, accuracy: float | None, buffers: Mapping[str, Tensor]) -> Self:
        """Take the buffers and parameters of an earlier fit."""
        self.atlas = atlas
        self.accuracy = accuracy
        for key, tensor in buffers.items():
            path, _, name = key.rpartition(".")
            owner = self.get_submodule(path)
            slot = getattr(owner, name, None)
            if isinstance(slot, nn.Parameter):
                slot.data = tensor
            else:
                owner.register_buffer(name, tensor)
        self.prepare()
        return self

    @property
    def device(self) -> torch.device:
        """Where the fitted state is."""
        tensor = next(itertools.chain(self.buffers(), self.parameters()), None)
        return torch.device("cpu") if tensor is None else tensor.device

    def values_per_row(self) -> int:
        """Roughly how many values a vote holds for each row, which sets the size of a chunk."""
        return sum(map(len, self.atlas.charts.values())) + len(self.atlas.classes)

    def _chunks(self, logits: Logits) -> Iterator[Logits]:
        """The rows in the portions that `forward` is given."""
        return (chunk for _, chunk in chunks(logits, self.values_per_row()))

    @torch.no_grad()
    def _vote_in_chunks(self, logits: Logits) -> Vote:
        portions = [logits] if is_traced() else self._chunks(logits)
        with without_autocast(self.device):
            vote = Vote.concatenate([self(portion) for portion in portions])
        vote.classes = self.atlas.classes
        return vote

    def vote(self, logits: Logits) -> Vote:
        """Vote on any number of rows, a chunk at a time."""
        return self.conclude(self._vote_in_chunks(logits))

    def vote_on_part(self, logits: Logits) -> Vote:
        """Vote on some rows of a pass. The parts, joined, go through `conclude`."""
        return self._vote_in_chunks(logits) if self.goal.adapts else self.vote(logits)

    def conclude(self, vote: Vote) -> Vote:
        """The final answers of a whole pass, for a rule whose `goal` estimates the mix of classes from it."""
        return vote

    def plain_probabilities(self, vote: Vote) -> Tensor:
        """A vote's (rows, classes) probabilities under the validation set's mix of classes."""
        return vote.probabilities

    def exported(self) -> Callable[[Logits], Vote] | Staged:
        """The code that an export traces. It is `vote`, unless another form suits a graph better."""
        return self.vote

    def vote_lazily(self, ask: Ask, n_rows: int) -> Vote:
        """Vote, asking each chart only about the rows where it can matter. By default that is all of them."""
        rows = torch.arange(n_rows, device=self.device)
        return self.vote_on_part({name: ask(name, rows) for name in self.atlas.charts})
