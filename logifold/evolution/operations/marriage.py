"""Marriage: one child that hears several parents."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from logifold.errors import LogifoldError, listing
from logifold.evolution import engine
from logifold.evolution.registry import register
from logifold.training.recipe import Recipe

if TYPE_CHECKING:
    from logifold.members.member import Member
    from logifold.society.society import Society
    from logifold.voting.targets import NamedTargets


def _check(step: Any) -> None:
    if len(step.members) < 2:
        raise LogifoldError("marry needs two `members` or more.")


@register("marry", sentence="was born of the marriage of", check=_check)
def marry(
    society: Society,
    training: engine.Training,
    parents: Sequence[str],
    targets: NamedTargets | None = None,
    *,
    name: str | None = None,
) -> Member:
    """Join the parents' logits under a new linear layer without bias, and train it with copies of them.

    The layer starts as the mean of the parents that know each target. By default there is one target for
    each class that some parent knows.
    """
    import torch

    from logifold.members.member import Head
    from logifold.models.calling import Call
    from logifold.models.composite import MAX_PARENTS
    from logifold.models.state import Shell, weights_of
    from logifold.voting.targets import name_targets, resolve_targets

    if isinstance(parents, str) or not 2 <= len(parents) <= MAX_PARENTS:
        raise LogifoldError(f"A marriage needs a list of 2 to {MAX_PARENTS} parents, not {parents!r:.200}.")
    classes = society.classes
    named = None if targets is None else name_targets(classes, resolve_targets(classes, targets, "marry"))
    job = engine.ChildTraining(
        society, training, "marry", parents=parents, name=name, recipe=Recipe(lr=1e-4), targets=named
    )
    if job.done:
        return job.done
    members = [engine.choose_parent(society, parent, training) for parent in parents]
    if len({str(member.body.steps) for member in members}) > 1:
        raise LogifoldError(
            f"{listing(member.name for member in members)} preprocess their inputs differently, and a child "
            "has one transform. Marry parents that share theirs."
        )
    known = {name for member in members for target in member.targets for name in target}
    named = named or [[name] for name in classes if name in known]
    whole = [member.as_one_network() for member in members]
    described = [
        {
            "network": each.body.network,
            "call": asdict(each.body.call),
            "targets": len(each.targets),
            **asdict(each.head),
        }
        for each in whole
    ]
    calls = [each.body.call for each in whole]
    # Parents that take different inputs each pick their own from the batch.
    layout = calls[0].layout if len({repr(call.layout) for call in calls}) == 1 else None
    call = Call(layout, by_rows=all(call.by_rows for call in calls))
    with job.seeded(), torch.no_grad():
        copies = [engine.Child.of(society, member, training) for member in members]
        network = {"name": "married", "parents": described, "outputs": len(named)}
        child = copies[0].rebuilt(network, call, targets=named, head=Head())
        net: Any = child.net
        for inner, copy in zip(net.parents, copies, strict=True):
            Shell(inner).load(weights_of(copy.net))
        shares = torch.cat([engine.inheritance(member.targets, named) for member in members], dim=1)
        net.head.weight.copy_(shares / shares.sum(1, keepdim=True).clamp(min=1))
    with job.seeded():
        return job.train(child, members)
