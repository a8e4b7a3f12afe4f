"""Keeping the classes that training chose to find, as by class weights or a balanced sampler.

Calibration learns how rare a class is, so the likeliest class may never be one that the network often names.
Recalls here are those expected under the vote's own probabilities. They have far less noise than a few
labelled rows of a rare class have.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from logifold.errors import listing
from logifold.voting.decision import Decision, mix_of
from logifold.voting.evidence import Evidence
from logifold.voting.metrics import from_tallies, tallies
from logifold.voting.outputs import leaders
from logifold.voting.targets import ClassName

#: A class is rare with less than this share of the mean class's rows.
RARE = 0.75
#: The recall that must be lost, and by how many standard errors the loss must be above zero.
MUCH_RECALL = 0.1
DEVIATIONS = 3.0
_ROUNDS = 30
#: Differences of log-probabilities below this are ties.
_TIE = 1e-3
_MOST_LOG_LEAN = 40.0


@dataclass(frozen=True)
class OperatingPoint:
    """How a vote comes to answer some classes as often as one chart does. It is plain data.

    Attributes:
        chart: That chart's name.
        positions: The classes that the vote would otherwise give up.
        shares: For each of those, the share of the rows on which the chart names it.
        lean: For every class, the factor of its probability.
    """

    chart: str
    positions: list[int]
    shares: list[float]
    lean: list[float]

    @classmethod
    def matching(
        cls, chart: str, positions: list[int], shares: list[float], probabilities: Tensor
    ) -> "OperatingPoint":
        """With the factors under which (rows, classes) probabilities give those shares of the answers."""
        scores = probabilities.cpu().float().clamp(min=1e-30).log()
        columns = torch.tensor(positions)
        wanted = (torch.tensor(shares) * len(scores)).round().long().clamp(1, len(scores))
        lean = scores.new_zeros(scores.shape[1])
        # Raising one factor can only call for raising the others, so they settle from below.
        for _ in range(_ROUNDS):
            top, leaders = (scores + lean).topk(2, dim=1)
            rival = torch.where(leaders[:, :1] == columns, top[:, 1:], top[:, :1])
            gaps = rival - scores[:, columns]
            last = gaps.topk(int(wanted.max()), dim=0, largest=False).values.gather(0, wanted[None] - 1)[0]
            # Tied rows all get one answer, so they are taken or left, whichever comes nearer.
            excess = (gaps <= last + _TIE).sum(0) - wanted
            lack = wanted - (gaps < last - _TIE).sum(0)
            needed = torch.where(excess <= lack, last + _TIE, last - _TIE).clamp(0, _MOST_LOG_LEAN)
            step = float((needed - lean[columns]).abs().max())
            lean[columns] = needed
            if step < 10 * _TIE:
                break
        return cls(chart, positions, shares, lean.exp().tolist())

    def decision(self, probabilities: Tensor) -> Decision:
        """The decision that keeps it, for a rule with these (rows, classes) probabilities."""
        return Decision(mix_of(probabilities), lean=torch.tensor(self.lean, dtype=torch.float32))

    def summary(self, classes: Sequence[ClassName]) -> dict[str, Any]:
        """Plain data for a report."""
        names = [classes[position] for position in self.positions]
        message = (
            f"The vote keeps the operating point of {self.chart!r}: it answers {listing(names, 6)} as often "
            "as that network does, since the likeliest class alone would find far fewer of those rows. "
            "Set metric='accuracy' for plain accuracy."
        )
        return {"chart": self.chart, "classes": names, "message": message}


def find_operating_point(evidence: Evidence, probabilities: Tensor) -> OperatingPoint | None:
    """The point to keep, if the likeliest class by (rows, classes) probabilities gives up any class."""
    labels = evidence.labels.cpu()
    probabilities = probabilities.cpu().float()
    plain = leaders(probabilities)
    sizes = labels.bincount(minlength=probabilities.shape[1])
    present = sizes > 0
    mean_size = len(labels) / max(int(present.sum()), 1)
    # In a small set of even classes, some have few rows by chance.
    rare = present & (sizes < min(RARE * mean_size, mean_size - 2 * mean_size**0.5))
    vote = _Answers.of(plain, probabilities)
    if not rare.any() and not (present & (vote.recall < 0.5)).any():
        return None
    plain_score = _balanced_accuracy(labels, plain, len(sizes))
    for place, (score, name) in enumerate(_typical_charts(evidence)):
        chart = _Answers.of(_said(evidence, name), probabilities)
        loss = chart.recall - vote.recall
        differs = chart.said != plain
        variance = chart.variance(differs) + vote.variance(differs)
        # Naming a class at random raises its recall too, and is not finding it.
        found = loss - (chart.shares - vote.shares) > DEVIATIONS * variance.sqrt()
        lost = present & found & (loss >= MUCH_RECALL)
        halved = lost & (vote.recall < chart.recall / 2)
        # A chart that is worse than the vote over all classes may favour one by accident.
        given_up = bool(halved.any()) and score > 1.5 / int(present.sum())
        if score > plain_score:
            given_up = bool((halved | (lost & rare)).any())
        if place == 0 and rare.any():
            gain = float((loss - (chart.shares - vote.shares))[rare].sum())
            is_clear = gain > DEVIATIONS * float(variance[rare].sum().sqrt())
            given_up |= is_clear and float(loss[rare].mean()) >= MUCH_RECALL
        if given_up:
            kept = (halved | rare) & (chart.shares > vote.shares)
            positions = kept.nonzero()[:, 0].tolist()
            return OperatingPoint.matching(name, positions, chart.shares[kept].tolist(), probabilities)
    return None


@dataclass(frozen=True)
class _Answers:
    """Some answers as the vote's probabilities judge them.

    Attributes:
        said: (rows,) class positions.
        credit: (rows,) what each answer is expected to add to its class's recall.
        recall: (classes,).
        shares: (classes,) how often each is answered.
    """

    said: Tensor
    credit: Tensor
    recall: Tensor
    shares: Tensor

    @classmethod
    def of(cls, said: Tensor, probabilities: Tensor) -> "_Answers":
        n_rows, n_classes = probabilities.shape
        expected_rows = probabilities.sum(0).clamp(min=0.5)
        credit = (probabilities.gather(1, said[:, None])[:, 0] / expected_rows[said]).double()
        return cls(
            said, credit, said.bincount(credit, n_classes), said.bincount(minlength=n_classes) / n_rows
        )

    def variance(self, rows: Tensor) -> Tensor:
        """The (classes,) variance of the recall that the rows in a (rows,) mask add."""
        return self.said.bincount(self.credit.square() * rows, len(self.recall))


def _said(evidence: Evidence, chart: str) -> Tensor:
    """A complete chart's (rows,) answers as class positions."""
    positions = torch.tensor([target[0] for target in evidence.atlas.charts[chart]])
    return positions[leaders(evidence.logits[chart])]


def _balanced_accuracy(labels: Tensor, answers: Tensor, n_classes: int) -> float:
    return from_tallies("balanced_accuracy", tallies(labels, answers, n_classes))


def _typical_charts(evidence: Evidence) -> list[tuple[float, str]]:
    """Each run's median complete chart with its balanced accuracy, best first. One odd epoch is no choice."""
    atlas = evidence.atlas
    runs: dict[str, list[tuple[float, str]]] = defaultdict(list)
    for name in filter(atlas.is_complete, atlas.charts):
        score = _balanced_accuracy(evidence.labels.cpu(), _said(evidence, name), len(atlas.classes))
        runs[evidence.runs.get(name, name)].append((score, name))
    return sorted((sorted(charts)[(len(charts) - 1) // 2] for charts in runs.values()), reverse=True)
