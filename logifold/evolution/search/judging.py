"""Whether a child helps, and who is no longer needed. The evidence here never holds a calibration row."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from logifold.voting.cross_fitting import cross_fitted
from logifold.voting.evidence import Evidence
from logifold.voting.glued.rule import Glued
from logifold.voting.metrics import Metric, check_metric, row_weights
from logifold.voting.targets import flat_target

FOLDS = 3
#: Pruning leaves at least this many charts, so that a vote stays a vote.
FEWEST_CHARTS = 3
#: The most classes in a group that a specialist is trained on.
LARGEST_GROUP = 5
# One row that the vote all but rules out must not decide a child's fate.
_LEAST_PROBABILITY = 1e-4


@dataclass(frozen=True)
class Trial:
    """The glued vote on rows that it was not fitted on.

    Attributes:
        loss: (rows,) the cross-entropy, with rare classes weighing as much as the metric makes them.
        right: (rows,) mask.
        rival: (rows,) the likeliest wrong class.
        doubt: (rows,) its probability.
        confidence: (rows,) the probability of the likeliest class.
    """

    loss: Tensor
    right: Tensor
    rival: Tensor
    doubt: Tensor
    confidence: Tensor

    @classmethod
    def of(cls, evidence: Evidence, seed: int, metric: Metric | None = None) -> "Trial":
        """Cross-validate, with folds that the seed draws."""
        labels = evidence.labels
        probabilities = cross_fitted(Glued, evidence, FOLDS, seed)
        loss = -probabilities.gather(1, labels[:, None])[:, 0].clamp(min=_LEAST_PROBABILITY).log()
        loss *= row_weights(check_metric(metric), labels)
        confidence, answers = probabilities.max(1)
        doubt, rival = probabilities.scatter_(1, labels[:, None], -1).max(1)
        return cls(loss, answers == labels, rival, doubt, confidence)


def helps(before: Trial, after: Trial, failures: int) -> bool:
    """Whether the loss fell by more than luck would manage, after so many children that did not help.

    The best of n draws of noise is near sqrt(2 ln n) standard errors, so the bar rises as the same rows
    judge more useless children.
    """
    gains = (before.loss - after.loss).double()
    error = float(gains.std()) / math.sqrt(len(gains)) if len(gains) > 1 else math.inf
    return float(gains.mean()) > math.sqrt(2 * math.log(1 + failures)) * error


def has_cover(evidence: Evidence, names: Collection[str]) -> bool:
    """Whether every class is known to one of these charts."""
    known = frozenset[int]().union(*(flat_target(evidence.atlas.charts[name]) for name in names))
    return len(known) == len(evidence.atlas.classes)


def idle_charts(evidence: Evidence, spared: Collection[str]) -> list[str]:
    """The charts to which the glued vote gives no weight, worst first, as far as they can be done without."""
    atlas = evidence.atlas
    voters = Glued().fit(evidence).voters
    left = set(atlas.charts)
    idle: list[str] = []
    for name in sorted(left - {*voters, *spared}, key=lambda name: (evidence.accuracy(name), name)):
        others = left - {name}
        # The refined vote needs a full chart.
        last_full = atlas.is_full(name) and not any(map(atlas.is_full, others))
        if len(others) >= FEWEST_CHARTS and has_cover(evidence, others) and not last_full:
            left = others
            idle = [*idle, name]
    return idle


def confused_group(
    trial: Trial, labels: Tensor, allowed: Collection[int], tried: Collection[frozenset[int]]
) -> list[int]:
    """The classes that the vote mistakes or doubts most between them, in a group that was not tried yet."""
    links: Any = Counter()
    for label, rival, doubt in zip(labels.tolist(), trial.rival.tolist(), trial.doubt.tolist(), strict=True):
        if label in allowed and rival in allowed:
            links[frozenset((label, rival))] += doubt
    for group, strength in links.most_common():
        while len(group) < min(LARGEST_GROUP, len(allowed) // 2):
            pull = Counter[int]()
            for pair, link in links.items():
                if len(outside := pair - group) == 1:
                    pull[min(outside)] += link
            if not pull or pull.most_common(1)[0][1] < strength / 2:
                break
            group |= {pull.most_common(1)[0][0]}
        if group not in tried:
            return sorted(group)
    return []
