"""What one run's vote has gained over its best checkpoint, on the rows that chose nothing."""

import warnings
from contextlib import suppress
from dataclasses import dataclass

from torch import Tensor

from logifold.errors import LogifoldError
from logifold.members.sharing import count_passes
from logifold.report.words import count, figure
from logifold.society.ranking import ranked
from logifold.society.run import Run
from logifold.society.society import Society
from logifold.voting.baselines import class_probabilities
from logifold.voting.glued.rule import Glued
from logifold.voting.goal import Goal
from logifold.voting.metrics import Metric
from logifold.voting.ranking import rank
from logifold.voting.scores import paired_metric_interval

#: With a longer run, its best epochs stand in for it.
MOST_EPOCHS = 24
MOST_ROWS = 5000
FEWEST_ROWS = 20


@dataclass(frozen=True)
class Gain:
    """The metric of three ways to use a run. A loss is as it is shown, so lower is better.

    Attributes:
        checkpoint: The best epoch's name and metric.
        one_pass: Those of the best single network, which may be a mean of weights, voting with its heads.
        has_heads: Whether it has any.
        vote: The whole vote's.
        passes: How many networks it runs, where each of the others runs one.
        lead: How much better it is than the checkpoint.
        is_clear: Whether that is more than noise.
        operating_point: A sentence, if the vote keeps a network's. The default metric is then balanced
            accuracy.
    """

    metric: str
    n_rows: int
    checkpoint: tuple[str, float]
    one_pass: tuple[str, float]
    has_heads: bool
    vote: float
    passes: int
    lead: float
    is_clear: bool
    operating_point: str | None = None

    def __str__(self) -> str:
        if self.lead > 0:
            verdict = f"The vote's gain is {'beyond' if self.is_clear else 'within'} noise."
        else:
            verdict = "The vote gained nothing."
        if self.operating_point:
            verdict += f" {self.operating_point}"
        checkpoint = figure(self.metric, self.checkpoint[1])
        one_pass = figure(self.metric, self.one_pass[1])
        network = self.one_pass[0] + " and its heads" * self.has_heads
        vote = figure(self.metric, self.vote)
        return (
            f"{self.metric} on {count(self.n_rows, 'calibration row')}: best checkpoint "
            f"{checkpoint} ({self.checkpoint[0]}), one-pass vote {one_pass} ({network}), whole vote {vote} "
            f"({count(self.passes, 'pass')}). {verdict}"
        )


def closing_line(society: Society, run: Run) -> str | None:
    """What a finished run has bought, if that can be said."""
    # A summary is no reason to fail a fit that has ended. `check` names what is damaged.
    with suppress(LogifoldError), warnings.catch_warnings(action="ignore"):
        if run.joined and (gain := measure_gain(society, run.joined, run.options.metric)):
            return f"{run.options.who}: {gain}"
    return None


def measure_gain(society: Society, run_id: str | None, metric: Metric | None = None) -> Gain | None:
    """``None`` if the run does not tell all the classes apart, or there are too few rows to say.

    With no ``metric`` the vote is the default one.
    """
    classes = society.classes
    members = {name: member for name, member in society.members.items() if member.run_id == run_id}
    # A head leaves out the classes that have too few training rows.
    networks = [member for member in members.values() if member.role != "head"]
    if not networks or any(len(member.targets) < len(classes) for member in networks):
        return None
    evidence = society.evidence(list(members)).sound().distinct()
    choosing = evidence.for_choosing().at_most(MOST_ROWS)
    held = evidence.rows(evidence.calibration).at_most(MOST_ROWS)
    derived = [name for name in evidence.atlas.charts if members[name].is_derived]
    epochs = [name for name in evidence.atlas.charts if not members[name].is_derived]
    if min(len(choosing.labels), len(held.labels)) < FEWEST_ROWS or not epochs or evidence.trained:
        return None

    goal = Goal(metric)
    epochs = rank(choosing.charts(epochs), "score", goal)
    names = [*epochs[:MOST_EPOCHS], *derived]
    rule = Glued(metric=metric).fit(choosing.charts(names))
    point = rule.summary().get("operating_point")
    if point and metric is None:
        # Plain accuracy would favour whichever network finds least of the rare classes.
        goal = Goal("balanced_accuracy")
        epochs = rank(choosing.charts(epochs), "score", goal)
    checkpoint = network = epochs[0]
    if members[checkpoint].weights is not None:
        network = ranked(society, (members[name] for name in names), goal.judged_by)[0].name

    def answers_of(name: str) -> Tensor:
        return goal.read(class_probabilities(evidence.atlas, name, held.logits[name]))

    def score(answers: Tensor) -> float:
        return goal.sign * goal.judge(held.labels, answers, classes)

    def answers_by(fitted: Glued) -> Tensor:
        vote = fitted.vote(held.charts(fitted.atlas.charts).logits)
        return goal.read(vote.probabilities, vote.prediction)

    voted = answers_by(rule)
    heads = [name for name in derived if members[name].role == "head"]
    heads = [name for name in heads if count_passes([members[network], members[name]]) == 1]
    one_pass = answers_of(network)
    if heads:
        one_pass = answers_by(Glued(metric=metric).fit(choosing.charts([network, *heads])))
    lead, least_lead, _ = paired_metric_interval(goal, held.labels, voted, answers_of(checkpoint), classes)
    return Gain(
        metric=goal.name,
        n_rows=len(held.labels),
        checkpoint=(checkpoint, score(answers_of(checkpoint))),
        one_pass=(network, score(one_pass)),
        has_heads=bool(heads),
        vote=score(voted),
        passes=count_passes([members[name] for name in rule.voters]),
        lead=lead,
        is_clear=least_lead > 0,
        operating_point=point["message"] if point else None,
    )
