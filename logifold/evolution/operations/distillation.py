"""Distillation: one network that imitates the vote (Hinton, Vinyals and Dean)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from logifold.evolution import engine
from logifold.evolution.registry import HEAD, register

if TYPE_CHECKING:
    from logifold.members.member import Member
    from logifold.society.society import Society


@register(
    "distill",
    sentence="was distilled from",
    settings={"head": HEAD},
    targets=lambda classes, _: list(classes),
    training_settings=("epochs", "recipe", "keep", "training"),
)
def distill(
    society: Society,
    training: engine.Training,
    members: Sequence[str] | None = None,
    parent: str | None = None,
    *,
    head: str | None = None,
    name: str | None = None,
) -> Member:
    """Train a copy of one chart, with an output for every class, to give the glued vote's probabilities.

    The training inputs need no labels, and any that they have are not read. The vote runs on each batch as it
    is drawn, so it sees the same augmentation as the student.

    Args:
        members: Those who teach, if not all the active ones.
        parent: The member whose network the student starts from. By default the best active one.
        head: Its last layer, as ``named_modules()`` names it, if it is not found by itself.
    """
    import torch

    source = engine.choose_parent(society, parent, training)
    options: dict[str, Any] = {"epochs": 10, "recipe": engine.inherited_recipe(source), "head": head}
    options["teachers"] = None if members is None else list(members)
    job = engine.ChildTraining(
        society, training, "distill", parents=[parent], name=name, needs_labels=False, **options
    )
    if job.done:
        return job.done
    teacher = engine.Teacher(society, training, members)

    def teach(module: Any) -> None:
        module.teacher = teacher.on(module)

    with job.seeded():
        child = engine.Child.of(society, source, training)
        complete = [[name] for name in society.classes]
        if source.targets != complete:
            child = engine.with_head(child, training, complete, head)[0]
        parents = [
            source,
            *(member for member in teacher.voters.members.values() if member.name != source.name),
        ]
        return job.train(child, parents, torch.arange(len(training.rows)), adjust=teach)
