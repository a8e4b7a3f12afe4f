"""Trying means, views and heads on the validation set, and letting them join."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from logifold.members.feed import Feed
from logifold.members.member import Lineage, Member, Role, Weights
from logifold.members.runner import Runner
from logifold.society.admitting import Answers
from logifold.society.membership import Membership
from logifold.society.passes import Passes
from logifold.society.series import Series
from logifold.voting.labels import LabelReader


class Candidates(Passes):
    """The passes of the rank that has the society."""

    def __init__(
        self, society: Membership, runner: Runner, val: Feed, train: Any, is_shared: bool = False
    ) -> None:
        super().__init__(runner, val, train, is_shared)
        self.society = society

    def train_reader(self) -> LabelReader:
        """What reads the training labels. They count the classes as the validation labels do."""
        reader = self.society.label_reader(self._train)
        if self.society.class_history.former:
            known = self.society.label_reader(self.val.loader)
            known.known(self.val.labels(), self.society.labels)
            reader.count_as(known)
        return reader

    def logits(self, member: Member) -> Tensor | None:
        """(rows, targets) on the validation set, unless the outputs are not all numbers."""
        outputs = self.outputs(member)
        return member.logits(outputs) if are_numbers(outputs) else None

    def admit(self, member: Member, logits: Tensor, weights: Weights, parents: Sequence[Member]) -> Member:
        """Store a member. The same one again changes nothing, and another under its name gets a number."""
        assert self.society.labels is not None
        answers = Answers(logits, self.society.labels, is_trained=self.society.was_trained(parents))
        member = self.runner.proved(member, self.val.first_inputs(), weights)
        joined = Series.of(self.society, parents[0]).offer(member, answers, [weights])
        assert joined is not None
        return joined


def are_numbers(outputs: Tensor) -> bool:
    """Whether they hold no NaN and no infinity, but for the negative one of a mask."""
    return not (outputs.isnan().any() or outputs.isposinf().any())


def derive(parents: Sequence[Member], role: Role, tag: str, **settings: Any) -> Member:
    """The record of a member that runs as its first parent does, and belongs to that one's run."""
    first = parents[0]
    lineage = Lineage({"mean": "average"}.get(role, role), [parent.name for parent in parents], settings)
    name = f"{first.label or first.name}/{tag}"
    return replace(first, name=name, role=role, tag=tag, lineage=lineage, epoch=None, step=None)
