"""Cleaning: training a copy of a chart without the rows whose labels the vote disbelieves."""

from __future__ import annotations

from typing import TYPE_CHECKING

from logifold.evolution import engine
from logifold.evolution.registry import register

if TYPE_CHECKING:
    from logifold.members.member import Member
    from logifold.society.society import Society


@register("clean", sentence="was trained on cleaner labels from")
def clean(
    society: Society, training: engine.Training, parent: str | None = None, *, name: str | None = None
) -> Member:
    """Train a copy of a chart further, without the rows whose labels are likely to be wrong.

    Those are the rows to whose label the vote gives less than an equal share of the probability. Each class
    keeps at least the likelier half of its rows, so a rare or hard one is not lost.
    """
    source = engine.choose_parent(society, parent, training)
    recipe = engine.inherited_recipe(source)
    job = engine.ChildTraining(society, training, "clean", parents=[parent], name=name, recipe=recipe)
    if job.done:
        return job.done
    with job.seeded():
        child = engine.Child.of(society, source, training)
        rows = job.home_rows(child)
        module = child.module(training)
        module.read = engine.Teacher(society, training, None).on(module)
        labels = job.labels[rows]
        believed = engine.believed(job.answers(module, training.loader(rows)), labels)
        job.settings["doubted_rows"] = int((~believed).sum())
        return job.train(child, [source], rows[believed])
