"""Choosing the next generation's operation, and sizing it to the budget."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

from logifold.errors import listing
from logifold.evolution.operations.migration import bad_rows
from logifold.evolution.operations.variations import grows_throughout
from logifold.evolution.registry import WANTED_ACCURACY
from logifold.evolution.search.judging import Trial, confused_group
from logifold.society.member import Member
from logifold.voting.evidence import Evidence

#: The moves, in the order in which each is first tried. On a fixed budget one long training usually buys
#: more than many short ones, so that goes first, and the cheap moves get what it leaves.
MOVES = ("train", "specialize", "migrate", "clone")
#: The share of the remaining budget that a long training may take, and its range of epochs.
LONG_SHARE, SHORTEST, LONGEST = 0.92, 3, 30
#: Time for more epochs than this is better spent on a wider network, whose cost is taken as quadratic.
EPOCHS_BEFORE_WIDENING = 10
LEAST_WIDENING, MOST_WIDENING = 1.2, 2.0
#: Specialists and migrants start from a trained chart, at this share of its learning rates.
GENTLE, GENTLE_EPOCHS = 0.2, 3
#: A move is given up after failing this many times in a row.
PATIENCE = 3


@dataclass
class Move:
    """One generation's plan, as plain data.

    Attributes:
        kind: One of `MOVES`.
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


@dataclass(frozen=True)
class Situation:
    """What a move is chosen from.

    Attributes:
        evidence: The active charts on the rows that may choose.
        leader: The best of them that can be trained.
        labels: (rows,) the classes of the training rows.
        passes: The leader's passes over all the training rows that the budget still pays for.
        recipe_epochs: The length of the run that the leader's recipe was chosen for, or infinity.
        timed: Whether the budget is time. A budget of epochs would make width free.
        history: The earlier generations' records.
    """

    evidence: Evidence
    leader: Member
    labels: Tensor
    passes: float
    recipe_epochs: float
    timed: bool
    history: Sequence[dict[str, Any]]


def choose_move(situation: Situation) -> Move | None:
    """Try each move once, then the one whose last try bought most for its cost. ``None`` if none is left."""

    def tries(kind: str) -> list[dict[str, Any]]:
        return [record for record in situation.history if record["move"]["kind"] == kind]

    def promise(kind: str) -> tuple[float, int]:
        if not (own := tries(kind)):
            return math.inf, 0
        return own[-1]["kept"] * own[-1]["gain"] / max(own[-1]["spent"], 1e-9), -len(own)

    def exhausted(kind: str) -> bool:
        return len(tries(kind)) >= PATIENCE and not any(record["kept"] for record in tries(kind)[-PATIENCE:])

    makers = {"train": _train, "specialize": _specialize, "migrate": _migrate, "clone": _clone}
    kinds = sorted((kind for kind in MOVES if not exhausted(kind)), key=promise, reverse=True)
    return next(filter(None, (makers[kind](situation) for kind in kinds)), None)


def unknown_classes(evidence: Evidence) -> list[Any]:
    """The classes that no chart can name."""
    named = {
        target[0] for targets in evidence.atlas.charts.values() for target in targets if len(target) == 1
    }
    return [name for position, name in enumerate(evidence.atlas.classes) if position not in named]


def _rate(situation: Situation, epochs: float) -> float:
    """A run that is longer than the one its recipe was chosen for wants somewhat lower rates."""
    return round(min(1, situation.recipe_epochs / min(epochs, LONGEST)) ** 0.25, 2)


def _train(situation: Situation) -> Move | None:
    leader, passes = situation.leader, LONG_SHARE * situation.passes
    epochs = LONGEST if situation.timed else min(LONGEST, max(1, int(passes)))
    if (unknown := unknown_classes(situation.evidence)) and situation.passes >= 1:
        options = {"targets": list(situation.evidence.atlas.classes), "frozen": False}
        reason = f"no chart can name {listing(unknown)}"
        return Move("train", "specialize", leader.name, reason, epochs=epochs, passes=passes, options=options)
    if situation.passes < SHORTEST:
        return None
    factor = round(min(MOST_WIDENING, math.sqrt(passes / EPOCHS_BEFORE_WIDENING)), 2)
    # Width that did not help last time will not help when there is more of it.
    failed = any(r["move"]["operation"] == "widen" and not r["kept"] for r in situation.history)
    reason = f"the budget pays for {situation.passes:.0f} more of its epochs"
    move = Move("train", "fine_tune", leader.name, reason, epochs=epochs, passes=passes)
    if situation.timed and grows_throughout(leader) and factor >= LEAST_WIDENING and not failed:
        move.operation, move.options, passes = "widen", {"factor": factor}, passes / factor**2
    move.rate = _rate(situation, passes)
    return move


def _clone(situation: Situation) -> Move | None:
    passes = LONG_SHARE * situation.passes
    if passes < 2 * SHORTEST:
        return None
    parent, reason = situation.leader.name, "fresh weights make other mistakes"
    epochs = min(LONGEST, int(passes))
    return Move("clone", "clone", parent, reason, epochs=epochs, passes=passes, rate=_rate(situation, epochs))


def _specialize(situation: Situation) -> Move | None:
    evidence, classes = situation.evidence, situation.evidence.atlas.classes
    if unknown_classes(evidence):
        return None
    tried = [
        frozenset(map(classes.index, record["move"]["options"]["targets"]))
        for record in situation.history
        if record["move"]["kind"] == "specialize"
    ]
    trial = Trial.of(evidence, seed=len(situation.history))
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
    parent, passes, options = situation.leader.name, situation.passes, {"targets": targets, "frozen": False}
    return Move(
        "specialize", "specialize", parent, reason, epochs=epochs, passes=passes, rate=GENTLE, options=options
    )


def _migrate(situation: Situation) -> Move | None:
    # Finding the bad training rows costs part of a pass, and training covers less than a whole one.
    passes = situation.passes - 0.5
    if (epochs := min(GENTLE_EPOCHS, int(passes))) <= 0:
        return None
    if not (bad := int(bad_rows(situation.evidence, WANTED_ACCURACY).sum())):
        return None
    parent, reason = situation.leader.name, f"{bad} rows are wrong or uncertain"
    return Move("migrate", "migrate", parent, reason, epochs=epochs, passes=passes, rate=GENTLE)
