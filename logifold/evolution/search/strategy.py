"""Choosing the next generation's operation, and sizing it to the budget.

The first move that suits the society and that the budget pays for is taken:

- complete, if no chart knows every class: a copy of each run's best gets an output for every class;
- train, if the best chart makes more than half as many errors on its training rows as on validation;
- clean, in its place, if the vote disagrees with many labels where it is surest;
- branch, otherwise: a copy goes through the whole schedule again, and spare time goes into width;
- view, for images, and specialize with what is left.

Migration, marriage, clones and students did not pay in `experiments.evolve.moves`, and are not used.
"""

import math
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

from logifold.errors import listing
from logifold.evolution.operations.variations import grows_throughout
from logifold.evolution.search.judging import confused_group
from logifold.evolution.search.situation import Situation
from logifold.models.views import plan_views

#: The share of the remaining budget that a move takes on its first try, and once it has proved the best.
TRIAL_SHARE = 0.3
LONG_SHARE = 0.92
#: The range of a training's epochs, and the fewest by which a move can be judged against its rival.
SHORTEST = 3
LONGEST = 30
SHORTEST_TRIAL = 8
#: Time for more epochs than this is better spent on a wider network, whose cost is taken as quadratic.
EPOCHS_BEFORE_WIDENING = 10
LEAST_WIDENING = 1.2
MOST_WIDENING = 2.0
#: Specialists start from a trained chart, at this share of its learning rates.
GENTLE = 0.2
GENTLE_EPOCHS = 3
#: Time is set aside for the views of the last leader, up to this share of what is left.
VIEWS_SHARE = 0.25
#: A move is given up after failing this many times in a row.
PATIENCE = 3


@dataclass
class Move:
    """One generation's plan, as plain data.

    Attributes:
        kind: The name under which its tries are counted.
        operation: The function that carries it out, with its ``options``.
        epochs: The most epochs over the child's own training rows.
        passes: The most that it may cost, in the parent's passes over all the training rows.
        rate: The multiple of the recipe's learning rates.
    """

    kind: str
    operation: str
    parent: str
    reason: str
    _: KW_ONLY
    epochs: int
    passes: float
    rate: float = 1.0
    options: dict[str, Any] = field(default_factory=dict)


def choose_move(situation: Situation) -> Move | None:
    """The first move that suits the situation and that the budget pays for, or ``None``."""

    def is_open(kind: str) -> bool:
        last = situation.tries(kind)[-PATIENCE:]
        return len(last) < PATIENCE or any(record["kept"] for record in last)

    def promise(kind: str) -> float:
        tries = situation.tries(kind)
        return tries[-1]["kept"] * tries[-1]["gain"] / max(tries[-1]["spent"], 1e-9) if tries else math.inf

    # Twice the cost of a child's answers and views, since judging takes time too.
    views = 2 * situation.images * (_views(situation)[1] + situation.answering)
    passes = situation.passes - min(views, VIEWS_SHARE * situation.passes)
    if not situation.history:
        # A budget that pays for just one short training is spent on that.
        passes = max(passes, min(situation.passes, SHORTEST))
    # Each of the rivals is tried once, and then the one whose last try bought most for its cost.
    rivals = sorted(["clean", "branch"], key=promise, reverse=True)
    makers = {"complete": _complete, "train": _train, "clean": _clean, "branch": _branch}
    moves = (makers[kind](situation, passes) for kind in ("complete", "train", *rivals) if is_open(kind))
    closing = (
        make(situation) for kind, make in [("view", _view), ("specialize", _specialize)] if is_open(kind)
    )
    return next(filter(None, moves), None) or next(filter(None, closing), None)


def rate_for(epochs: float, recipe_epochs: float) -> float:
    """A run that is longer than the one its recipe was chosen for wants somewhat lower rates."""
    return round(min(1, recipe_epochs / min(epochs, LONGEST)) ** 0.25, 2)


def _further(situation: Situation, kind: str, operation: str, reason: str, passes: float) -> Move:
    epochs = LONGEST if situation.timed else min(LONGEST, max(1, int(passes)))
    rate = rate_for(passes, situation.recipe_epochs)
    return Move(kind, operation, situation.leader.name, reason, epochs=epochs, passes=passes, rate=rate)


def _wider(situation: Situation, move: Move, epochs: float) -> Move:
    """The same move on a wider network, if the time pays for more than so many epochs."""
    factor = round(min(MOST_WIDENING, math.sqrt(move.passes / epochs)), 2)
    # Width that did not help last time will not help when there is more of it.
    failed = any(r["move"]["operation"] == "widen" and not r["kept"] for r in situation.history)
    if situation.timed and grows_throughout(situation.leader) and factor >= LEAST_WIDENING and not failed:
        move.operation = "widen"
        move.options = {"factor": factor}
        move.rate = rate_for(move.passes / factor**2, situation.recipe_epochs)
    return move


def _share(situation: Situation, kind: str, passes: float) -> float:
    """A first try is short, if the move has a rival and the budget pays for a try that tells something."""
    is_trial = situation.has_suspect_labels and not situation.tries(kind)
    return passes * (TRIAL_SHARE if is_trial and TRIAL_SHARE * passes >= SHORTEST_TRIAL else LONG_SHARE)


def _complete(situation: Situation, passes: float) -> Move | None:
    """Where no chart knows every class, teach them all to a copy of each, since each has seen other data."""
    classes = list(situation.evidence.atlas.classes)
    done = {name for r in situation.tries("complete") for name in (r["child"], r["move"]["parent"])}
    waiting = [chart for chart in situation.charts if chart.name not in done]
    lacking = [chart for chart in waiting if len(chart.targets) < len(classes)]
    if not (lacking and passes >= 1 and (len(lacking) == len(waiting) or situation.unknown_classes)):
        return None
    # Too thin a share would teach none of them.
    passes = LONG_SHARE * passes / max(1, min(len(lacking), passes // EPOCHS_BEFORE_WIDENING))
    unknown = situation.unknown_classes
    reason = f"no chart can name {listing(unknown)}" if unknown else "it knows only some of the classes"
    move = _further(situation, "complete", "specialize", reason, passes)
    move.parent = lacking[0].name
    move.options = {"targets": classes, "frozen": False}
    return move


def _train(situation: Situation, passes: float) -> Move | None:
    if passes < SHORTEST or not situation.is_unconverged:
        return None
    reason = (
        f"it is unconverged, with {situation.training_error:.1%} errors on its training rows against "
        f"{situation.validation_error:.1%} on validation"
    )
    move = _further(situation, "train", "fine_tune", reason, LONG_SHARE * passes)
    return _wider(situation, move, EPOCHS_BEFORE_WIDENING)


def _clean(situation: Situation, passes: float) -> Move | None:
    # The vote first answers the training rows, which a budget of epochs does not count.
    passes -= situation.timed * min(len(situation.evidence.atlas.charts) / 3, passes / 4)
    if passes < SHORTEST or not situation.has_suspect_labels:
        return None
    reason = f"the vote disagrees with {situation.sure_error:.0%} of the labels even where it is surest"
    return _further(situation, "clean", "clean", reason, _share(situation, "clean", passes))


def _branch(situation: Situation, passes: float) -> Move | None:
    if passes < SHORTEST:
        return None
    reason = "another branch from it makes other mistakes"
    return _wider(
        situation,
        _further(situation, "branch", "fine_tune", reason, _share(situation, "branch", passes)),
        LONGEST,
    )


def _views(situation: Situation) -> tuple[list[str], float]:
    """The built-in views that could tell something new, and what a chart's cost in passes."""
    if not situation.images:
        return [], 0.0
    views = ["shift"] if situation.leader.body.network.get("mirror") else ["mirror", "shift"]
    return views, len(plan_views(views)[0]) * situation.answering


def _view(situation: Situation) -> Move | None:
    (views, passes) = _views(situation)
    tries = situation.tries("view")
    seen = {record["move"]["parent"] for record in tries}
    # The others follow the leader only as long as views help.
    charts = situation.charts if tries and tries[-1]["kept"] else situation.charts[:1]
    parent = next((chart.name for chart in charts if chart.name not in seen and not chart.n_folds), None)
    if not views or parent is None or passes > situation.passes:
        return None
    reason = "views need no training"
    return Move("view", "view", parent, reason, epochs=0, passes=passes, options={"views": views})


def _specialize(situation: Situation) -> Move | None:
    evidence = situation.evidence
    classes = situation.evidence.atlas.classes
    if situation.unknown_classes:
        return None
    tried = [
        frozenset(map(classes.index, record["move"]["options"]["targets"]))
        for record in situation.tries("specialize")
    ]
    trial = situation.trial
    group = confused_group(trial, evidence.labels, set(situation.labels.tolist()), tried)
    inside = torch.tensor(group, dtype=torch.long)
    share = float(torch.isin(situation.labels, inside).float().mean())
    if not group or not (epochs := min(GENTLE_EPOCHS, int(situation.passes / share))):
        return None
    mistakes = int(
        (~trial.right & torch.isin(evidence.labels, inside) & torch.isin(trial.rival, inside)).sum()
    )
    targets = [classes[position] for position in group]
    reason = f"{listing(targets)} are confused on {mistakes} of {int((~trial.right).sum())} wrong rows"
    parent = situation.leader.name
    passes = situation.passes
    options = {"targets": targets, "frozen": False}
    return Move(
        "specialize", "specialize", parent, reason, epochs=epochs, passes=passes, rate=GENTLE, options=options
    )
