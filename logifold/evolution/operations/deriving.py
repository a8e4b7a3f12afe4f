"""Means of weights, views and heads, for a run that is stored already."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from logifold.errors import LogifoldError
from logifold.evolution import engine
from logifold.evolution.registry import Setting, register

if TYPE_CHECKING:
    from logifold.members.member import Member
    from logifold.society.candidates import Candidates
    from logifold.society.society import Society


@register("average", sentence="is a mean of the weights of", training_settings=["training"])
def average(
    society: Society, training: engine.Training, members: Sequence[str] | None = None
) -> list[Member]:
    """Add the best means of some members' weights, as `Harvest` does. Nothing is trained.

    Args:
        members: A run, or members that are the same network. By default the run of the best active one.
    """
    from logifold.society.means import add_means, require_alike

    def add() -> list[Member]:
        everyone = society.members
        best = engine.choose_parent(society, None, training) if members is None else None
        names = (
            [n for n, m in everyone.items() if m.run_id == best.run_id and m.run == best.run]
            if best
            else society.select(members)
        )
        epochs = [
            everyone[name] for name in names if not (everyone[name].is_derived or everyone[name].is_pruned)
        ]
        if len(epochs) < 2:
            raise LogifoldError(
                "A mean needs two members or more. Name a run with several epochs as `members`."
            )
        if all(member.bodies for member in epochs):
            require_alike(society, epochs)
        return add_means(_candidates(society, training, epochs), epochs, training.metric or "accuracy")

    return training.on_rank_zero(add)


def _check(step: Any) -> None:
    from logifold.models.views import plan_views

    plan_views(step.views)


@register(
    "view",
    sentence="is a view of",
    settings={"views": Setting(list[str], "mirror, shift or both.")},
    training_settings=["training"],
    check=_check,
)
def add_views(
    society: Society, training: engine.Training, views: Any, parent: str | None = None
) -> list[Member]:
    """Add views of a run's best network, as ``Harvest(views=...)`` does. Nothing is trained.

    Args:
        views: ``mirror``, ``shift``, or a dict from names to your own functions of a batch of inputs.
        parent: A member or a run. By default the run of the best active member.
    """
    from logifold.models.views import plan_views
    from logifold.society import views as viewing
    from logifold.society.ranking import ranked

    def add() -> list[Member]:
        everyone = society.members
        asked = parent or engine.choose_parent(society, None, training).run
        best = ranked(
            society, (everyone[name] for name in society.select([asked])), training.metric or "accuracy"
        )
        return viewing.add_views(_candidates(society, training, best[:1]), best[0], views)

    society.functions.update(plan_views(views)[1])
    return training.on_rank_zero(add)


@register("head", sentence="is a head on the embeddings of", training_settings=["training"])
def add_heads(society: Society, training: engine.Training, parent: str | None = None) -> list[Member]:
    """Add heads on a run's best network, as `Harvest` does. Nothing is trained.

    Args:
        parent: A member or a run. By default the best active network.
    """
    from logifold.society import heads

    def add() -> list[Member]:
        best = engine.choose_parent(society, parent, training)
        joined = heads.add_heads(_candidates(society, training, [best]), best)
        if not joined:
            raise LogifoldError(
                f"{best.name!r} has no embeddings that tell its classes apart, so it gets no head."
            )
        return joined

    return training.on_rank_zero(add)


def _candidates(society: Society, training: engine.Training, members: Sequence[Member]) -> Candidates:
    from logifold.members.runner import Runner
    from logifold.society.candidates import Candidates

    for member in members:
        if member.n_folds or member.weights is None:
            reason = "is the mean of folds, each with rows of its own" if member.n_folds else "has no weights"
            raise LogifoldError(
                f"{member.name!r} {reason}. Give `average`, `views` or `heads` to Harvest instead."
            )
    training.read_labels(society, optional=True)
    runner = Runner(society, training.build, device=training.ranks.strategy.root_device)
    for member in members:
        runner.require_proof(member)
    return Candidates(society, runner, training.feed(society, training.val_loader), training.train_loader)
