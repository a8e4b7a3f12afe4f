"""Choosing a parent, and taking a copy of it to change."""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor, nn

from logifold.errors import LogifoldError, listing
from logifold.evolution.engine.child_module import ChildModule
from logifold.evolution.engine.training import Training
from logifold.members.member import Member, Transform
from logifold.members.runner import Runner
from logifold.models.calling import Call
from logifold.society.society import Society
from logifold.training.recipe import Recipe
from logifold.voting.goal import Goal
from logifold.voting.metrics import check_metric
from logifold.voting.ranking import rank


def choose_parent(society: Society, name: str | None, training: Training) -> Member:
    """A member by its name, or the best that can be run of a run, a committee or the active ones."""
    members = society.members
    names = [name] if name in members else society.select(name)
    able = [name for name in names if name and members[name].weights is not None]
    if not able:
        raise LogifoldError(
            f"A parent needs stored weights, and {listing(names) or 'the society'} has none. "
            "Harvest with weights=True, or add the model itself."
        )
    # A view or a head has its parent's weights, so that is the one to train further.
    able = [name for name in able if members[name].is_own_network] or able
    ranked = rank(society.evidence(able).sound(), "loss", Goal(check_metric(training.metric)))
    return members[Runner(society, training.build).runnable(ranked or able, most=1)[0]]


def inherited_recipe(member: Member) -> Recipe:
    """The one with which its network was trained from fresh weights, if that was recorded."""
    return Recipe(
        **{field.name: member.recipe[field.name] for field in fields(Recipe) if field.name in member.recipe}
    )


@dataclass
class Child:
    """A network that is not a member yet. ``member`` says how it is rebuilt and read."""

    member: Member
    net: nn.Module
    transform: Transform | None
    society: Society
    runner: Runner
    adversarial: float = 0.0
    #: Whether its weights owe nothing to a parent's.
    is_fresh: bool = False

    @classmethod
    def of(cls, society: Society, parent: Member, training: Training) -> "Child":
        """An exact copy of a member."""
        runner = Runner(society, training.build)
        return cls(parent.as_one_network(), runner.copy(parent), runner.transform(parent), society, runner)

    def rebuilt(self, network: dict[str, Any], call: Call | None = None, **changes: Any) -> "Child":
        """A child with another network, whose weights are as its settings make them."""
        member = replace(self.member, **changes).with_body(
            network=network, call=call or self.member.body.call
        )
        return replace(self, member=member, net=self.runner.networks.make(member.body))

    def module(self, training: Training, recipe: Recipe | None = None) -> ChildModule:
        """A module that trains or runs this very network."""
        module = ChildModule(
            self.net,
            self.member,
            self.transform,
            classes=self.society.classes,
            recipe=recipe,
            emphasis=training.emphasis,
            unpack=self.society.unpacker(training.unpack),
        )
        module.source = training.data_module
        module.adversarial = self.adversarial
        module.reader = training.reader
        return module

    @torch.no_grad()
    def sample(self, training: Training) -> Tensor:
        """Its (rows, targets) logits on a few training inputs, which are the same at every call."""
        return self.module(training).eval().logits(training.some_inputs(self.society)).float()
