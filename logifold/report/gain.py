"""What one run's vote has gained over its best checkpoint, on the rows that chose nothing."""

from dataclasses import dataclass

from logifold.report.words import count, percent
from logifold.society.derived.ranking import ranked
from logifold.society.society import Society
from logifold.voting.baselines import class_probabilities
from logifold.voting.glued.rule import Glued
from logifold.voting.goal import Goal
from logifold.voting.metrics import Metric, chart_score, metric_name, score
from logifold.voting.scores import paired_metric_interval

#: With a longer run, its best epochs stand in for it.
MOST_EPOCHS = 24
MOST_ROWS, FEWEST_ROWS = 5000, 20


@dataclass(frozen=True)
class Gain:
    """The metric of three ways to use a run.

    Attributes:
        checkpoint: The best epoch's name and metric.
        network: Those of the best single network, which may be a mean of weights.
        vote: The vote's.
        passes: How many networks it runs, where each of the others runs one.
        is_clear: Whether it leads the checkpoint by more than noise.
        operating_point: A sentence, if the vote keeps a network's. The metric is then balanced accuracy.
    """

    metric: str
    n_rows: int
    checkpoint: tuple[str, float]
    network: tuple[str, float]
    vote: float
    passes: int
    is_clear: bool
    operating_point: str | None = None

    def __str__(self) -> str:
        if self.vote > self.checkpoint[1]:
            verdict = f"The vote's gain is {'beyond' if self.is_clear else 'within'} noise."
        else:
            verdict = "The vote gained nothing."
        if self.operating_point:
            verdict += f" {self.operating_point}"
        return (
            f"{self.metric} on {count(self.n_rows, 'calibration row')}: best checkpoint "
            f"{percent(self.checkpoint[1])} ({self.checkpoint[0]}, 1 pass), best single network "
            f"{percent(self.network[1])} ({self.network[0]}, 1 pass), vote {percent(self.vote)} "
            f"({count(self.passes, 'pass')}). {verdict}"
        )


def measure_gain(society: Society, run_id: str | None, metric: Metric | None = None) -> Gain | None:
    """``None`` if the run does not tell all the classes apart, or there are too few rows to say.

    With no ``metric`` the vote is the default one.
    """
    classes = society.classes
    own = {name: member for name, member in society.members.items() if member.run_id == run_id}
    if not own or any(len(member.targets) < len(classes) for member in own.values()):
        return None
    evidence = society.evidence(list(own)).sound().distinct()
    choosing, held = (
        evidence.rows(mask).at_most(MOST_ROWS) for mask in (~evidence.calibration, evidence.calibration)
    )
    atlas = evidence.atlas
    epochs = [name for name in atlas.charts if not own[name].is_derived]
    if min(len(choosing.labels), len(held.labels)) < FEWEST_ROWS or not epochs or evidence.trained:
        return None
    has_weights = own[epochs[0]].weights is not None
    derived = [name for name in atlas.charts if own[name].is_derived]

    def best_first(by: Metric) -> list[str]:
        return sorted(
            epochs,
            key=lambda name: (
                -chart_score(by, choosing.logits[name], atlas.charts[name], choosing.labels, classes)
            ),
        )

    goal = Goal(metric)
    epochs = best_first(goal.judged_by)
    names = [*epochs[:MOST_EPOCHS], *derived]
    rule = Glued(metric=metric).fit(choosing.charts(names))
    point = rule.summary().get("operating_point")
    if point:
        # Plain accuracy would favour whichever network finds least of the rare classes.
        goal = Goal("balanced_accuracy")
        epochs = best_first(goal.judged_by)
    metric = goal.judged_by
    single = ranked(society, (own[name] for name in names), metric)[0].name if has_weights else epochs[0]
    answers = [class_probabilities(atlas, name, held.logits[name]).argmax(1) for name in (epochs[0], single)]
    answers.append(rule.vote(held.charts(names).logits).prediction)
    first, second, vote = (score(metric, held.labels, said, classes) for said in answers)
    low = paired_metric_interval(goal, held.labels, answers[2], answers[0], classes)[1]
    return Gain(
        metric_name(metric),
        len(held.labels),
        (epochs[0], first),
        (single, second),
        vote,
        len(rule.voters),
        low > 0,
        point["message"] if point else None,
    )
