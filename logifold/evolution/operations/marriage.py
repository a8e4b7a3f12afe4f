"""Marriage: one child that hears several parents."""

from collections.abc import Sequence
from typing import Any

import torch

from logifold.errors import LogifoldError, listing
from logifold.evolution.engine.child_training import ChildTraining
from logifold.evolution.engine.heads import inheritance
from logifold.evolution.engine.parents import Child, choose_parent
from logifold.evolution.engine.training import Training
from logifold.models.calling.state import weights_of
from logifold.models.composite import MAX_PARENTS
from logifold.society.member import CUSTOM, Member
from logifold.society.society import Society
from logifold.training.recipe import Recipe
from logifold.voting.targets import NamedTargets, name_targets, resolve_targets


def marry(
    society: Society,
    training: Training,
    parents: Sequence[str],
    targets: NamedTargets | None = None,
    *,
    name: str | None = None,
) -> Member:
    """Join the parents' logits under a new linear layer without bias, and train it with copies of them.

    The layer starts as the mean of the parents that know each target. By default there is one target for
    each class that some parent knows.
    """
    if isinstance(parents, str) or not 2 <= len(parents) <= MAX_PARENTS:
        raise LogifoldError(f"A marriage needs a list of 2 to {MAX_PARENTS} parents, not {parents!r:.200}.")
    classes = society.classes
    named = None if targets is None else name_targets(classes, resolve_targets(classes, targets, "marry"))
    call = ChildTraining(society, training, "marry", parents, name, {"targets": named}, 3, Recipe(lr=1e-4))
    if call.done:
        return call.done
    members = [choose_parent(society, parent) for parent in parents]
    if len({str(m.transform) + (m.run if m.transform == CUSTOM else "") for m in members}) > 1:
        raise LogifoldError(
            f"{listing(member.name for member in members)} preprocess their inputs differently, and a child "
            "has one transform. Marry parents that share theirs."
        )
    known = {name for member in members for target in member.targets for name in target}
    named = named or [[name] for name in classes if name in known]
    described = [
        {"network": m.network, "targets": len(m.targets), "place": m.place, "kind": m.kind, "merge": m.merge}
        for m in members
    ]
    with call.seeded(), torch.no_grad():
        copies = [Child.of(society, member, training) for member in members]
        network = {"name": "married", "parents": described, "outputs": len(named)}
        child = copies[0].rebuilt(network, targets=named, kind="logits", place=None, merge=None)
        net: Any = child.net
        for slots, copy in zip(map(weights_of, net.parents), copies, strict=True):
            for key, tensor in weights_of(copy.net).items():
                slots[key].copy_(tensor)
        shares = torch.cat([inheritance(member.targets, named) for member in members], dim=1)
        net.head.weight.copy_(shares / shares.sum(1, keepdim=True).clamp(min=1))
    with call.seeded():
        return call.train(child, members)
