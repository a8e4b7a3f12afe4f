"""Members that share a network's weights, and see its inputs changed."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from logifold.errors import LogifoldError
from logifold.models.calling.batches import copy_inputs, count_inputs, same_tensors
from logifold.models.views import plan_views
from logifold.society.derived.bench import Bench, derive
from logifold.society.inference.loading import Networks
from logifold.society.inference.running import in_precision, run_member
from logifold.society.member import Member, check_name
from logifold.society.rows.sampling import same_random_state


def viewed(networks: Networks, parent: Member, views: Any) -> list[Member]:
    """The records of a member's views. The society holds the user's functions for now."""
    plans, own = plan_views(views)
    for name in own.keys() & {member.run for member in (parent, *networks.society.members.values())}:
        raise LogifoldError(f"The view {name!r} has the name of a run, and `build` holds both. Rename it.")
    networks.society._views.update(own)
    members = []
    for name, steps in plans.items():
        member = derive([parent], f"view-{check_name(name, 'view')}", "view", view=name)
        members.append(replace(member, transform=[*steps, *parent.steps]))
    return members


def require_sound(networks: Networks, views: Sequence[Member], inputs: Any) -> None:
    """Refuse a view that fails on a batch of raw inputs, or that would not give the same outputs again."""
    for member in views:
        who, view = f"The view {member.lineage.settings['view']!r}", networks.transform(member)
        assert view is not None
        try:
            with same_random_state(), in_precision(member, networks.device):
                once, twice = (view(copy_inputs(inputs)) for _ in range(2))
                if once is None or count_inputs(once) != count_inputs(inputs):
                    raise LogifoldError(f"{who} must return the changed inputs, with the same rows.")
                if not same_tensors(once, twice):
                    raise LogifoldError(
                        f"{who} is random, so its member could not be run again. Fix its changes."
                    )
                run_member(member, networks.module(member), once).detach()
        except LogifoldError:
            raise
        except Exception as error:  # The user's own code runs here, and may raise anything.
            raise LogifoldError(
                f"{who} fails ({type(error).__name__}: {error}). It gets a batch of inputs as the loader "
                "gives them, and must return inputs that the network takes."
            ) from error


def add_views(bench: Bench, parent: Member, views: Any) -> list[Member]:
    """Let each view join. One that harms does no damage, since the vote gives it no weight."""
    members, joined = viewed(bench.networks, parent, views), []
    require_sound(bench.networks, members, bench.first_val_inputs(parent))
    for member in members:
        weights = bench.society.weights(member)
        if (outputs := bench.outputs(member, weights)) is None:
            warnings.warn(f"{member.name!r} is left out: its outputs hold NaN or infinity.", stacklevel=1)
        else:
            joined.append(bench.admit(member, outputs, weights))
    return joined
