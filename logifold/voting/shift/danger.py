"""Whether a shift is large enough to endanger the accuracy of the accepted answers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from logifold.voting.rule import Rule
from logifold.voting.vote import Vote

#: The key of the test that compares the strangeness within each answer.
BY_ANSWER = "strangeness by answer"
#: How far under the wanted accuracy the accepted answers may be expected to fall, as a fraction.
TOLERANCE = 0.01
#: The accuracy that may be lost for each standard deviation that a signal moves, and for the share of the
#: answers that move. Rows of unknown classes cost nearly this much.
SIGNAL_COST = 1.0
ANSWER_COST = 2.5
#: Withholding takes a p-value this many times smaller than an alarm does.
STRICTER = 10
#: A class with fewer accepted validation rows says too little about its own accuracy.
FEWEST_ACCEPTED = 20

#: As in `Shift.changes`.
Changes = Mapping[str, Mapping[str, Any]]


def withholds(rule: Rule) -> bool:
    """Whether a fitted rule accepts nothing under a shift that endangers its accuracy."""
    return rule.accuracy is not None and rule.goal.on_shift != "accept"


class Danger:
    """Judges shifts by a rule's vote on the validation rows, and their (rows,) labels."""

    def __init__(self, rule: Rule, vote: Vote, labels: Tensor) -> None:
        assert rule.accuracy is not None
        self._wanted = rule.accuracy
        self._accepted = vote.accepted
        self._right = (vote.prediction == labels)[vote.accepted]
        answers = vote.prediction[vote.accepted]
        # The accepted rows, numbered by the part within which the accuracy must hold.
        self._parts = answers if rule.goal.per_class else torch.zeros_like(answers)
        self._usual = self._accuracies(torch.ones(len(labels), dtype=torch.float64))

    def _accuracies(self, weights: Tensor) -> Tensor:
        """The (parts,) accuracies of the accepted answers under (rows,) weights."""
        weights = weights[self._accepted]
        accuracies = self._parts.bincount(weights * self._right) / self._parts.bincount(weights)
        sizes = self._parts.bincount()
        return accuracies[sizes >= min(FEWEST_ACCEPTED, int(sizes.max()))] if len(sizes) else accuracies

    def of_mix(self, weights: Tensor) -> bool:
        """Whether the accuracy fails under the mix of classes that (rows,) weights give."""
        return bool((self._accuracies(weights) < self._usual.clamp(max=self._wanted) - TOLERANCE).any())

    def of_inputs(self, changes: Changes, unexplained: Changes, level: float) -> bool:
        """Whether changed inputs could use up the lead over the wanted accuracy.

        Args:
            changes: Against the validation rows.
            unexplained: Against those rows in the mix of classes that comes nearest.
            level: The p-value under which a change was said to differ.
        """
        is_certain = any(
            change["differs"] and (name == BY_ANSWER or change["p_value"] < level / STRICTER)
            for name, change in unexplained.items()
        )
        if not is_certain or _are_easier(changes):
            return False
        lead = float(self._usual.min()) - self._wanted if len(self._usual) else 0.0
        loss = max(
            abs(change["size"]) * (ANSWER_COST if name == "answers" else SIGNAL_COST)
            for name, change in changes.items()
            if name != BY_ANSWER
        )
        return loss > lead + TOLERANCE


def _are_easier(changes: Changes) -> bool:
    """Whether the rows are only clearer. Logits that merely grow move the strangeness by more."""
    if "strangeness" not in changes or changes["answers"]["differs"]:
        return False
    disagreement = changes.get("disagreement")
    if disagreement and disagreement["differs"] and disagreement["size"] > 0:
        return False
    surer = changes["confidence"]["size"]
    return -surer < changes["strangeness"]["size"] < 2 * surer
