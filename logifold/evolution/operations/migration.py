"""Migration: moving a copy of a chart towards the inputs that the society handles badly."""

import torch
from torch import Tensor

from logifold.evolution.checks import check_numbers
from logifold.evolution.engine.child_training import ChildTraining
from logifold.evolution.engine.domains import certain_and_right, cover, cutoffs
from logifold.evolution.engine.parents import Child, choose_parent
from logifold.evolution.engine.training import Training
from logifold.evolution.operations.selection import WANTED_ACCURACY
from logifold.society.member import Member
from logifold.society.society import Society
from logifold.training.recipe import Recipe
from logifold.voting.evidence import Evidence
from logifold.voting.refined.rule import Refined
from logifold.voting.targets import owners

#: The bad training inputs are topped up with good ones to this share of the training set.
TRAINED_SHARE = 0.8


def migrate(
    society: Society,
    training: Training,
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
    check_numbers("migrate", times=times)
    for number in range(1, times + 1):
        own = f"{name}-{number}" if name and number < times else name
        child = _migrate(society, training, parent, accuracy, own)
        parent = child.name
    return child


def bad_rows(evidence: Evidence, accuracy: float) -> Tensor:
    """The (rows,) mask of the inputs that the refined vote gets wrong at level 0, or is not certain of."""
    atlas, labels = evidence.atlas, evidence.labels
    if not any(map(atlas.is_full, atlas.charts)):
        # There is no refined vote yet, so an input is bad unless some chart covers it.
        covers = [
            cover(evidence.logits[name], targets, labels, len(atlas.classes), accuracy)
            for name, targets in atlas.charts.items()
        ]
        return ~torch.stack(covers).any(0)
    rule = Refined().fit(evidence, accuracy)
    wrong = rule.by_level(evidence.logits).prediction[:, 0] != labels
    return wrong | ~rule.vote(evidence.logits).accepted


def _migrate(
    society: Society, training: Training, parent: str | None, accuracy: float, name: str | None
) -> Member:
    call = ChildTraining(
        society, training, "migrate", [parent], name, {"accuracy": accuracy}, 3, Recipe(lr=1e-4)
    )
    if call.done:
        return call.done
    source, n_classes = choose_parent(society, parent), len(society.classes)
    evidence = society.evidence([*society.active, source.name]).for_choosing()
    targets = evidence.atlas.charts[source.name]
    owner = owners(targets, n_classes)
    judged = bad_rows(evidence, accuracy) & (owner[evidence.labels] >= 0)
    cutoff = cutoffs(evidence.logits[source.name], targets, evidence.labels, n_classes, accuracy)
    with call.seeded():
        child = Child.of(society, source, training)
        rows = call.home_rows(child)
        logits = call.answers(child.module(training), training._loader(rows))
        is_good = certain_and_right(logits, owner[call.labels[rows]], cutoff)
        good, bad = rows[is_good], rows[~is_good]
        if (missing := int(TRAINED_SHARE * len(rows)) - len(bad)) > 0:
            rows = torch.cat([bad, good[torch.randint(len(good), (missing,))]])
        else:
            rows = bad
        call.settings["bad_rows"] = len(bad)
        return call.train(child, [source], rows, judged if judged.any() else None)
