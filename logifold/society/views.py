"""Members that share a network's weights, and see its inputs changed."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from logifold.errors import LogifoldError
from logifold.members.member import Member, check_name
from logifold.models.batches import copy_inputs, count_inputs, same_tensors
from logifold.models.state import same_random_state
from logifold.models.views import plan_views
from logifold.society.candidates import Candidates, derive
from logifold.society.membership import Membership


def viewed(society: Membership, parent: Member, views: Any) -> dict[str, Member]:
    """The records of a member's views, by their names. The society holds the user's functions for now."""
    plans, functions = plan_views(views)
    for name in functions.keys() & {member.run for member in (parent, *society.members.values())}:
        raise LogifoldError(f"The view {name!r} has the name of a run, and `build` holds both. Rename it.")
    society.functions.update(functions)
    return {
        name: derive([parent], "view", f"view-{check_name(name, 'view')}", view=name).with_body(
            steps=[*steps, *parent.body.steps]
        )
        for name, steps in plans.items()
    }


@torch.no_grad()
def require_sound(candidates: Candidates, views: Mapping[str, Member]) -> None:
    """Refuse a view that fails on a batch of raw inputs, or that would not give the same outputs again."""
    runner = candidates.runner
    given = candidates.val.first_inputs()
    for name, member in views.items():
        who = f"The view {name!r}"
        body = member.body
        inputs = body.call.pick(given)
        view = runner.transform(member)
        assert view is not None
        try:
            with same_random_state(), body.precision.applied(runner.device):
                once, twice = (view(copy_inputs(inputs)) for _ in range(2))
                if once is None or (body.call.by_rows and count_inputs(once) != count_inputs(inputs)):
                    raise LogifoldError(f"{who} must return the changed inputs, with the same rows.")
                if not same_tensors(once, twice):
                    raise LogifoldError(
                        f"{who} is random, so its member could not be run again. Fix its changes."
                    )
                body.run(candidates.network(member), inputs, view)
        except LogifoldError:
            raise
        except Exception as error:  # The user's own code runs here, and may raise anything.
            raise LogifoldError(
                f"{who} fails ({type(error).__name__}: {error}). It gets a batch of inputs as the loader "
                "gives them, and must return inputs that the network takes."
            ) from error


def add_views(candidates: Candidates, parent: Member, views: Any) -> list[Member]:
    """Let each view join. One that harms does no damage, since the vote gives it no weight."""
    members = viewed(candidates.society, parent, views)
    require_sound(candidates, members)
    weights = candidates.society.weights(parent)
    candidates.put(parent, [weights])
    joined = []
    for member in members.values():
        logits = candidates.logits(member)
        if logits is None:
            warnings.warn(f"{member.name!r} is left out: its outputs hold NaN or infinity.", stacklevel=1)
        else:
            joined.append(candidates.admit(member, logits, weights, [parent]))
    return joined
