"""Choosing a parent, and taking a copy of it to change."""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor, nn

from logifold.errors import LogifoldError, listing
from logifold.evolution.engine.child_module import ChildModule
from logifold.evolution.engine.training import Training
from logifold.society.inference.loading import Networks
from logifold.society.inference.running import Transform
from logifold.society.member import Member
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
    # A view has its parent's weights, and a child of it would see all its inputs changed.
    able = [name for name in able if members[name].lineage.operation != "view"] or able
    ranked = rank(society.evidence(able).sound(), "loss", Goal(check_metric(training.metric)))
    return members[Networks(society, training.build).runnable(ranked or able, most=1)[0]]


def founder(society: Society, member: Member) -> Member:
    """The nearest of the member and its first parents that was trained from fresh weights."""
    members = society.members
    while member.lineage.parents and member.lineage.operation != "clone":
        parent = members.get(member.lineage.parents[0])
        # A later member may have taken the name of a parent that was removed.
        if parent is None or parent.number >= member.number:
            break
        member = parent
    return member


def inherited_recipe(society: Society, member: Member) -> Recipe:
    """The recipe of the member's `founder`, if it was recorded."""
    recorded = founder(society, member).lineage.settings.get("recipe") or {}
    return Recipe(**{field.name: recorded[field.name] for field in fields(Recipe) if field.name in recorded})


@dataclass
class Child:
    """A network that is not a member yet. ``member`` says how it is rebuilt and read."""

    member: Member
    net: nn.Module
    transform: Transform | None
    networks: Networks
    adversarial: float = 0.0

    @classmethod
    def of(cls, society: Society, parent: Member, training: Training) -> "Child":
        """An exact copy of a member."""
        networks = Networks(society, training.build)
        transform = networks.transform(parent)
        return cls(parent, networks.copy(parent), transform, networks)

    def rebuilt(self, network: dict[str, Any], **changes: Any) -> "Child":
        """A child with another network, whose weights are as its settings make them."""
        member = replace(self.member, network=network, **changes)
        return replace(self, member=member, net=self.networks._make(member))

    def module(self, training: Training, recipe: Recipe | None = None) -> ChildModule:
        """A module that trains or runs this very network."""
        module = ChildModule(
            self.net,
            self.member,
            self.transform,
            classes=self.networks.society.classes,
            recipe=recipe,
            emphasis=training.emphasis,
            unpack=training.unpack,
        )
        module.source, module.adversarial = training.data_module, self.adversarial
        module.reader = training.reader
        return module

    @torch.no_grad()
    def sample(self, training: Training) -> Tensor:
        """Its (rows, targets) logits on a few training inputs, which are the same at every call."""
        return self.module(training).eval().logits(training.some_inputs()).float()
