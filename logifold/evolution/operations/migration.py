"""Migration: moving a copy of a chart towards the inputs that the society handles badly."""

from __future__ import annotations

from typing import TYPE_CHECKING

from logifold.evolution import engine
from logifold.evolution.registry import ACCURACY, WANTED_ACCURACY, Setting, register
from logifold.training.recipe import Recipe

if TYPE_CHECKING:
    from torch import Tensor

    from logifold.members.member import Member
    from logifold.society.society import Society
    from logifold.voting.evidence import Evidence

#: The bad training inputs are topped up with good ones to this share of the training set.
TRAINED_SHARE = 0.8
TIMES = Setting(int, "Migrations in a row.", lambda x: type(x) is int and x >= 1, "a whole number, 1 or more")


@register(
    "migrate",
    sentence="migrated from",
    settings={"accuracy": ACCURACY, "times": TIMES},
    names=lambda step: (f"{step.name}-{number}" for number in range(1, min(step.times or 1, 1000))),
)
def migrate(
    society: Society,
    training: engine.Training,
    parent: str | None = None,
    *,
    accuracy: float = WANTED_ACCURACY,
    times: int = 1,
    name: str | None = None,
) -> Member:
    """Train a copy of a chart on the inputs that it gets wrong or is not certain of at a wanted accuracy.

    The epoch that joins is the best on the validation inputs that the society handles badly. With ``times``
    above 1, each child is the next one's parent; all join, and the last is returned.
    """
    TIMES.check("migrate", "times", times)
    for number in range(1, times + 1):
        own = f"{name}-{number}" if name and number < times else name
        child = _migrate(society, training, parent, accuracy=accuracy, name=own)
        parent = child.name
    return child


def bad_rows(evidence: Evidence, accuracy: float) -> Tensor:
    """The (rows,) mask of the inputs that the refined vote gets wrong at level 0, or is not certain of."""
    import torch

    from logifold.voting.refined.rule import Refined

    atlas = evidence.atlas
    labels = evidence.labels
    if not any(map(atlas.is_full, atlas.charts)):
        # There is no refined vote yet, so an input is bad unless some chart covers it.
        covers = [
            engine.cover(evidence.logits[name], targets, labels, len(atlas.classes), accuracy)
            for name, targets in atlas.charts.items()
        ]
        return ~torch.stack(covers).any(0)
    rule = Refined().fit(evidence, accuracy)
    wrong = rule.by_level(evidence.logits).prediction[:, 0] != labels
    return wrong | ~rule.vote(evidence.logits).accepted


def _migrate(
    society: Society, training: engine.Training, parent: str | None, accuracy: float, name: str | None
) -> Member:
    import torch

    from logifold.voting.targets import owners

    job = engine.ChildTraining(
        society, training, "migrate", parents=[parent], name=name, recipe=Recipe(lr=1e-4), accuracy=accuracy
    )
    if job.done:
        return job.done
    source = engine.choose_parent(society, parent, training)
    n_classes = len(society.classes)
    evidence = society.evidence([*society.active, source.name]).for_choosing()
    targets = evidence.atlas.charts[source.name]
    owner = owners(targets, n_classes)
    judged = bad_rows(evidence, accuracy) & (owner[evidence.labels] >= 0)
    cutoff = engine.cutoffs(evidence.logits[source.name], targets, evidence.labels, n_classes, accuracy)
    with job.seeded():
        child = engine.Child.of(society, source, training)
        rows = job.home_rows(child)
        logits = job.answers(child.module(training), training.loader(rows))
        is_good = engine.certain_and_right(logits, owner[job.labels[rows]], cutoff)
        good, bad = rows[is_good], rows[~is_good]
        if (missing := int(TRAINED_SHARE * len(rows)) - len(bad)) > 0:
            rows = torch.cat([bad, good[torch.randint(len(good), (missing,))]])
        else:
            rows = bad
        job.settings["bad_rows"] = len(bad)
        return job.train(child, [source], rows, judged if judged.any() else None)
