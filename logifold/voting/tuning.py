"""Tuning a decision for a metric, on probabilities from fits that never saw their rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from logifold.voting.decision import Decision, mix_of
from logifold.voting.evidence import Evidence
from logifold.voting.goal import Goal
from logifold.voting.metrics import Metric, from_tallies, score, tallies
from logifold.voting.outputs import leaders
from logifold.voting.targets import ClassName

POWERS = torch.linspace(-0.25, 1.25, 31)
#: The logarithms of the factors that are tried for one class.
LEANS = torch.linspace(-5, 5, 101)
#: A function's classes get factors of their own only if they are this few, and each needs this many rows.
MOST_CLASSES = 10
FEWEST_ROWS = 50
#: For a named metric, a row counts this much as the vote expects it to be, and otherwise as it is labelled.
#: The expectation has less noise, so a class with five rows cannot pull the decision about.
EXPECTED = 0.5
#: Probabilities that are weighed at a time. It is sized to stay in the cache.
BLOCK_VALUES = 2**19

Judge = Callable[[Decision], float]


def fit_decision(
    goal: Goal, evidence: Evidence, probabilities: Tensor, unseen: Callable[[], Tensor | None]
) -> Decision | None:
    """The decision for a goal, from a rule's (rows, classes) probabilities, unless it is the plain one.

    ``unseen`` gives the same rows' probabilities from fits that never saw them, if they would differ. Only
    a metric needs those.
    """
    if not goal.moves_answers:
        return None
    classes = evidence.atlas.classes
    decision = Decision(mix_of(probabilities), goal.shares(classes), costs=goal.cost_matrix(classes))
    if not goal.tunes_answers:
        return decision
    others = unseen()
    tried = probabilities.cpu() if others is None else others
    return tune(decision, goal.judged_by, tried, evidence.labels.cpu(), classes, evidence.groups)


def tune(
    decision: Decision,
    metric: Metric,
    probabilities: Tensor,
    labels: Tensor,
    classes: Sequence[ClassName],
    groups: Tensor | None = None,
) -> Decision:
    """Choose the power, or for two classes the threshold, from (rows, classes) and (rows,) on the CPU."""
    units = torch.arange(len(labels)) if groups is None else groups.cpu().unique(return_inverse=True)[1]
    if decision.prior is not None:
        weights = (decision.prior / decision.mix)[labels] + 1e-12
        rows = weights.multinomial(max(len(labels), 5000), True, generator=torch.Generator().manual_seed(0))
        probabilities = probabilities[rows]
        labels = labels[rows]
        units = units[rows]
    shifted = decision.shifted(probabilities)

    def judge_on(rows: slice | Tensor) -> Judge:
        return lambda tried: _judge(tried, metric, shifted[rows], labels[rows], classes)

    if len(classes) == 2:
        return _lean(decision, judge_on(slice(None)), [1])
    decision = _best([replace(decision, power=float(power)) for power in POWERS], judge_on(slice(None)), 5)
    if isinstance(metric, str) or len(classes) > MOST_CLASSES or len((units % 2).unique()) < 2:
        return decision
    # A function may care for single classes. Their factors stay only if each half's help the other half.
    common = (labels.bincount() >= FEWEST_ROWS).nonzero()[:, 0].tolist()
    halves = [judge_on(units % 2 == half) for half in (0, 1)]
    if all(other(_lean(decision, one, common, 4)) > other(decision) for one, other in (halves, halves[::-1])):
        return _lean(decision, judge_on(slice(None)), common, 4)
    return decision


def _judge(
    decision: Decision, metric: Metric, shifted: Tensor, labels: Tensor, classes: Sequence[ClassName]
) -> float:
    blocks = shifted.split(max(BLOCK_VALUES // shifted.shape[1], 1))
    answers = torch.cat([leaders(decision.worth(block)) for block in blocks])
    if not isinstance(metric, str):
        return score(metric, labels, answers, classes)
    counts = tallies(labels, answers, len(classes))
    right = answers.bincount(shifted.gather(1, answers[:, None])[:, 0].double(), len(classes))
    counts[:2] = counts[:2].lerp(torch.stack([right, shifted.sum(0).double()]), EXPECTED)
    return from_tallies(metric, counts)


def _lean(decision: Decision, judge: Judge, positions: list[int], step: int = 1) -> Decision:
    """Tune the factors of some classes, one after another."""
    for position in positions:
        lean = torch.ones_like(decision.mix) if decision.lean is None else decision.lean
        factors = LEANS[len(LEANS) // 2 % step :: step].exp()
        tried = [lean.index_fill(0, torch.tensor(position), float(factor)) for factor in factors]
        decision = _best([replace(decision, lean=each) for each in tried], judge, len(tried) // 2)
    return decision


def _best(line: list[Decision], judge: Judge, neutral: int) -> Decision:
    """The top of the scores along a line, smoothed so that no lucky row decides. Ties go to the neutral."""
    scores = functional.pad(torch.tensor([[judge(each) for each in line]]).double(), (2, 2), "replicate")
    smooth = functional.conv1d(scores, scores.new_tensor([[[1, 2, 3, 2, 1]]]))[0]
    return line[int((smooth - 1e-9 * (torch.arange(len(line)) - neutral).abs()).argmax())]
