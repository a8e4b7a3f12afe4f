"""Two-sample tests of a vote against that on the validation rows, and whether a shift endangers a promise.

An alarm alone withholds nothing. One of these must hold too:

- Reweighted to the new mix of classes, the accepted validation rows fall more than a point short of the
  promise.
- A change that no mix explains is far beyond chance, or lies within one answer, where rows of an unknown
  class show first. It must also be large enough to use up the accepted rows' lead over the promise, and a
  point more. Rows that are only more confident are let through.

A pass is judged on all its rows, on all ranks. A batch that is read before the pass has ended is judged on
its rank's rows so far.
"""

import math
import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from logifold.voting.evidence import Evidence
from logifold.voting.outputs import CHUNK_VALUES
from logifold.voting.rule import Rule
from logifold.voting.vote import Vote

#: How often rows that are drawn like the validation rows may raise the alarm.
FALSE_ALARMS = 0.02
#: With fewer rows on either side, nothing is tested.
FEWEST_ROWS = 30
#: The validation rows that are compared with, at least and at most.
REFERENCE_ROWS = (2000, 20_000)
#: A signal's mean that moves by fewer standard deviations raises no alarm, however many rows prove it.
LEAST_MOVE = 0.1
#: The same for the mix of answers, as the share of the rows that would have to move.
LEAST_MIX = 0.05
#: New rows get the average of the folds' models, whose signals differ from those of the one model that
#: answered each validation row.
LEAST_MOVE_OUT_OF_FOLD = 0.6
#: The key of the test that compares the strangeness within each answer.
BY_ANSWER = "strangeness by answer"
#: An answer with a smaller share of the rows must move that many times further to count.
LARGE_ANSWER = 0.1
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
#: The shares of out-of-scope rows under which the validation rows are compared with.
OUT_OF_SCOPE_SHARES = torch.linspace(0.001, 0.999, 51).tolist()


class Change(TypedDict):
    """How far one signal has moved, how likely that is by chance, and whether it counts."""

    size: float
    p_value: float
    differs: bool


#: By the signal's name.
Changes = dict[str, Change]


@dataclass(frozen=True)
class Shift:
    """Whether some rows differ from the validation rows.

    Attributes:
        kind: ``none``; ``mix``, if another mix of the same classes explains the change; or ``inputs``.
        rows: How many rows were compared.
        changes: Per signal, its ``size`` and ``p_value``, and whether it ``differs``.
        withheld: Whether no row is accepted, since the shift endangers the wanted accuracy.
    """

    kind: str
    rows: int
    changes: Changes = field(default_factory=dict)
    withheld: bool = False

    @property
    def alarm(self) -> bool:
        """Whether they differ."""
        return self.kind != "none"

    def is_unexpected(self, rule: Rule) -> bool:
        """Whether it deserves a warning. Whoever sets a prior expects another mix."""
        return self.withheld or self.kind == "inputs" or (self.alarm and rule.goal.prior is None)

    def applied(self, vote: Vote) -> Vote:
        """The same answers, with none accepted if it withholds."""
        return replace(vote, accepted=torch.zeros_like(vote.accepted)) if self.withheld else vote

    @property
    def message(self) -> str:
        """The finding in plain words."""
        if not self.alarm:
            return "No shift was found." if self.changes else "There are too few rows to look for a shift."
        if self.withheld:
            return (
                f"{self._finding()} That endangers the wanted accuracy, so no row is accepted. Label some "
                "such rows and revalidate, or set on_shift='accept' to accept rows all the same."
            )
        if self.kind == "mix":
            return (
                f"{self._finding()} What was measured on those no longer applies. Their inputs look as "
                "before: vote with prior=adapt."
            )
        return (
            f"{self._finding()} What was measured on those no longer applies, and confidences may mislead. "
            "Label some such rows and revalidate."
        )

    def _finding(self) -> str:
        if self.kind == "mix":
            return f"These {self.rows:,} rows have another mix of classes than the validation rows."
        moves = [_move_in_words(name, change) for name, change in self.changes.items() if change["differs"]]
        return f"These {self.rows:,} rows differ from the validation rows: {'; '.join(moves)}."

    def summary(self) -> dict[str, Any]:
        """Plain data for a report."""
        return {"alarm": self.alarm, "message": self.message, **vars(self)}


def _differ(changes: Changes) -> bool:
    return any(change["differs"] for change in changes.values())


def _likeness(changes: Changes) -> tuple[bool, float]:
    """Higher for rows that are more like those they were compared with."""
    return not _differ(changes), min(change["p_value"] for change in changes.values())


def _move_in_words(name: str, change: Change) -> str:
    if name == "answers":
        return f"{change['size']:.0%} of the answers have moved to other classes"
    subject = "strangeness of the rows with one answer" if name == BY_ANSWER else name
    direction = "higher" if change["size"] > 0 else "lower"
    return f"the {subject} is {abs(change['size']):.2f} standard deviations {direction}"


class _Expected(NamedTuple):
    """The validation rows under some (rows,) ``weights`` that add up to 1.

    They have the signals' ``means`` and ``deviations``, the answers' ``shares``, and the worth of ``n_rows``.
    """

    weights: Tensor
    means: Tensor
    deviations: Tensor
    shares: Tensor
    n_rows: float


class Reference:
    """What a fitted rule makes of the validation rows.

    Attributes:
        vote: Its answers there, on the CPU.
        labels: (rows,).
    """

    def __init__(self, rule: Rule, evidence: Evidence) -> None:
        room = min(max(CHUNK_VALUES // len(evidence.atlas.classes), REFERENCE_ROWS[0]), REFERENCE_ROWS[1])
        evidence = evidence.distinct().at_most(room)
        self.rule = rule
        self.labels = evidence.labels.cpu()
        self.vote = rule.vote_on_part(evidence.logits).to("cpu")
        self._answers, signals = self._read(self.vote)
        self._names = list(signals)
        self._signals = torch.stack(list(signals.values()))
        # The tails are cut, so that a mean is near normal on a few dozen rows.
        self._bounds = self._signals.quantile(self._signals.new_tensor([0.02, 0.98]), dim=1, keepdim=True)
        self._signals = self._signals.clamp(*self._bounds).double()
        self._least_move = LEAST_MOVE_OUT_OF_FOLD if evidence.out_of_fold else LEAST_MOVE
        # A group's rows may be all alike, so it counts as one row. New rows are taken to come in such groups.
        self._group = len(self.labels) / max(int(evidence.independent().sum()), 1)
        self._plain = self._weighted(torch.ones(len(self.labels), dtype=torch.float64))
        self._danger = Danger(rule, self.vote, self.labels) if withholds(rule) else None
        # Rows of an unknown class crowd into a few answers, where they show long before they move a mean.
        self._by_answer = rule.accuracy is not None and "strangeness" in self._names

    @cached_property
    def _by_scope(self) -> list[_Expected]:
        """The validation rows under each of the `OUT_OF_SCOPE_SHARES`, if they are of both kinds."""
        inside = self.rule.atlas.is_in_scope(self.labels).double()
        outside = 1 - inside
        if not (inside.any() and outside.any()):
            return []
        return [
            self._weighted(torch.lerp(inside / inside.sum(), outside / outside.sum(), share))
            for share in OUT_OF_SCOPE_SHARES
        ]

    def _read(self, vote: Vote) -> tuple[Tensor, dict[str, Tensor]]:
        confidence = vote.confidence
        answers = vote.prediction
        if vote.prior is not None:
            confidence, answers = self.rule.plain_probabilities(vote).max(1)
        signals = {
            "confidence": confidence,
            "disagreement": vote.disagreement,
            "strangeness": vote.strangeness,
        }
        return answers.cpu(), {name: x.float().cpu() for name, x in signals.items() if x is not None}

    def totals(self, vote: Vote) -> Tensor:
        """All that `compare` needs of some rows. The totals of two sets of rows add up.

        They are (signals + 1, classes): per answer, each signal's sum and then the count.
        """
        answers, signals = self._read(vote)
        values = torch.stack([signals[name] for name in self._names]).clamp_(*self._bounds).double()
        values = torch.cat([values, torch.ones_like(values[:1])])
        return values.new_zeros(len(values), len(self.vote.classes)).index_add_(1, answers, values)

    def compare(self, totals: Tensor, rate: float = FALSE_ALARMS) -> Shift:
        """Test some rows' `totals`, with at most this ``rate`` of false alarms."""
        counts = totals[-1]
        if min(n_rows := int(counts.sum()), len(self.labels)) < FEWEST_ROWS:
            return Shift("none", n_rows)
        level = rate / (len(self._names) + 1 + self._by_answer)
        changes = self._test(totals, self._plain, level)
        if _differ(changes) and self._by_scope:
            # Any share of out-of-scope rows is as expected, so the share that fits best is the one to test.
            tried = (self._test(totals, expected, level) for expected in self._by_scope)
            changes = max(tried, key=_likeness)
        if not _differ(changes):
            return Shift("none", n_rows, changes)
        unexplained = changes
        withheld = False
        if changes["answers"]["differs"]:
            weights = self.weights_for(counts)
            unexplained = self._test(totals, self._weighted(weights), level)
            withheld = self._danger is not None and self._danger.of_mix(weights)
        if not _differ(unexplained):
            return Shift("mix", n_rows, changes, withheld)
        if self._danger is not None:
            withheld |= self._danger.of_inputs(changes, unexplained, level)
        return Shift("inputs", n_rows, changes, withheld)

    def guard(self, vote: Vote) -> Vote:
        """A whole pass's vote, with a warning and no row accepted if its shift endangers the accuracy."""
        if len(vote) < FEWEST_ROWS:
            return vote
        shift = self.compare(self.totals(vote))
        if shift.withheld:
            warnings.warn(shift.message, stacklevel=3)
        return shift.applied(vote)

    def weights_for(self, counts: Tensor) -> Tensor:
        """(rows,) weights, equal within a class, under which the answers come nearest (classes,) counts."""
        sizes = self.labels.bincount().clamp(min=1)
        weights = torch.ones(len(self.labels), dtype=torch.float64)
        for _ in range(100):
            ratios = counts / self._answers.bincount(weights, len(counts)).clamp(min=1e-300)
            weights = weights * (self.labels.bincount(ratios[self._answers]) / sizes)[self.labels]
        return weights + 1e-12

    def _weighted(self, weights: Tensor) -> _Expected:
        weights = weights / weights.sum()
        means = self._signals @ weights
        deviations = ((self._signals - means[:, None]).square() @ weights).sqrt().clamp(min=1e-4)
        shares = self._answers.bincount(weights, len(self.vote.classes))
        return _Expected(weights, means, deviations, shares, 1 / float(weights.square().sum()))

    def _test(self, totals: Tensor, expected: _Expected, level: float) -> Changes:
        from scipy.special import chdtrc

        _, means, deviations, shares, n_known = expected
        counts = totals[-1]
        n_rows = float(counts.sum())
        noise = self._group * (1 / n_rows + 1 / n_known)
        moves = ((totals[:-1].sum(1) / n_rows - means) / deviations).tolist()
        found = {
            name: (move, math.erfc(abs(move) / math.sqrt(2 * noise)), self._least_move)
            for name, move in zip(self._names, moves, strict=True)
        }
        pooled = (counts + n_known * shares) / (n_rows + n_known)
        change = counts / n_rows - shares
        # Answers too rare for the test to hold are counted as one.
        rare = pooled * min(n_rows, n_known) < 5
        pooled, change = (torch.cat([x[~rare], x[rare].sum(0, keepdim=True)]) for x in (pooled, change))
        pooled = pooled.clamp(min=5 / min(n_rows, n_known))
        freedom = max(len(pooled) - 1 - (not rare.any()), 1)
        chance = float(chdtrc(freedom, float((change.square() / pooled).sum()) / noise))
        found["answers"] = float(change.abs().sum()) / 2, chance, LEAST_MIX
        if self._by_answer:
            found[BY_ANSWER] = *self._strangest_answer(totals, expected), 2 * self._least_move
        return {
            name: {"size": size, "p_value": chance, "differs": chance < level and abs(size) >= least}
            for name, (size, chance, least) in found.items()
        }

    def _strangest_answer(self, totals: Tensor, expected: _Expected) -> tuple[float, float]:
        """The clearest rise of the strangeness within one answer, in standard deviations, and its p-value."""
        signal = self._names.index("strangeness")
        values = self._signals[signal]
        counts = totals[-1]

        def means_of(column: Tensor) -> Tensor:
            return self._answers.bincount(expected.weights * column, len(counts)) / expected.shares

        means = means_of(values)
        deviations = means_of((values - means[self._answers]).square()).sqrt().clamp(min=1e-4)
        n_known = expected.shares / means_of(expected.weights)
        tested = torch.minimum(counts, n_known) >= FEWEST_ROWS * self._group
        if not tested.any():
            return 0.0, 1.0
        moves = ((totals[signal] / counts - means) / deviations)[tested]
        if not self.rule.goal.per_class:
            # An answer that few rows get can cost the accuracy of them all only a little.
            reach = (counts[tested] / counts.sum() / LARGE_ANSWER).clamp(max=1)
            moves = moves.where((reach == 1) | (moves * reach >= 2 * self._least_move), 0)
        noise = self._group * (1 / counts + 1 / n_known)[tested]
        score, place = (moves / noise.sqrt()).max(0)
        return float(moves[place]), min(len(moves) * math.erfc(float(score) / math.sqrt(2)) / 2, 1.0)


def withholds(rule: Rule) -> bool:
    """Whether a fitted rule accepts nothing under a shift that endangers its accuracy."""
    return rule.accuracy is not None and rule.goal.on_shift != "accept"


class Danger:
    """Judges shifts by a rule's vote on the validation rows, and their (rows,) labels."""

    def __init__(self, rule: Rule, vote: Vote, labels: Tensor) -> None:
        assert rule.accuracy is not None
        self._wanted = rule.accuracy
        self._accepted = vote.accepted & rule.atlas.is_in_scope(labels)
        self._right = (vote.prediction == labels)[self._accepted]
        answers = vote.prediction[self._accepted]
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
