"""The figures of the methods' answers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.report.methods import Methods, Observations
from logifold.society.society import Society
from logifold.voting.baselines import class_probabilities
from logifold.voting.certificate import disproves
from logifold.voting.copies import TOLERATED, shared_rows
from logifold.voting.domains import LEVELS
from logifold.voting.estimate import Estimate, estimate_accuracy
from logifold.voting.evidence import Evidence
from logifold.voting.metrics import ANSWER_METRICS, class_scores, from_tallies, log_loss, tallies
from logifold.voting.outputs import CHUNK_VALUES, Logits
from logifold.voting.scores import binary_auroc
from logifold.voting.shift import Reference, Shift, withholds
from logifold.voting.vote import Vote
from logifold.voting.wrong_labels import Suspects

#: The validation rows that stand in for rows without labels: at least, and at most.
STAND_INS = (1000, 10_000)
#: The most rows that are listed as wrongly labelled, and the fewest rows or groups that can tell.
MOST_SUSPECTS = 1000
FEWEST_JUDGES = 8


def share(mask: Tensor) -> float | None:
    """The fraction of a mask that is true; ``None`` if it is empty."""
    return int(mask.sum()) / mask.numel() if mask.numel() else None


@dataclass
class Outcome:
    """The methods' answers in input order, with their (rows,) labels if there are any.

    Attributes:
        ids: One per row, where the data has them.
        society: Where the charts come from, if not from a pool.
        read_inputs: Gives the inputs at some rows, stacked, or ``None`` if they are not one tensor.
        validation_ids: Those of the validation rows, if the charts come from a pool.
        read_validation: Like ``read_inputs``, for the validation rows.
    """

    methods: Methods = field(repr=False)
    observed: Observations = field(repr=False)
    labels: Tensor | None = field(repr=False)
    ids: Sequence[str] | None = field(default=None, repr=False)
    society: Society | None = None
    read_inputs: Callable[[Tensor], Tensor | None] | None = field(default=None, repr=False)
    validation_ids: list[str] | None = field(default=None, repr=False)
    read_validation: Callable[[Tensor], Tensor | None] | None = field(default=None, repr=False)

    @classmethod
    def of(cls, methods: Methods, logits: Logits, labels: Tensor | None) -> Self:
        """Let the methods answer a whole pass, given as each chart's (rows, targets) logits."""
        return cls(methods, methods.observe(logits), labels)

    @cached_property
    def vote(self) -> Vote:
        """The chosen rule's answers. None is accepted if their shift endangers the wanted accuracy."""
        return self.shift.applied(self.observed.vote) if withholds(self.methods.rule) else self.observed.vote

    @property
    def predictions(self) -> dict[str, Tensor]:
        """Each method's (rows,) predictions."""
        columns = {tuple(key.split("/", 1)): column for key, column in self.observed.columns.items()}
        return {method: column for (group, method), column in columns.items() if group == "prediction"}

    def probabilities(self, method: str) -> Tensor | None:
        """A method's (rows, classes) probabilities. The others' are kept only if the metric reads them."""
        if method == self.methods.rule.name:
            return self.observed.vote.probabilities
        return self.observed.columns.get(f"probabilities/{method}")

    def answerers(self) -> Tensor | None:
        """Per row, the weightiest chart that named the answer itself, or else the weightiest of all.

        These are (rows,) positions among the rule's charts; ``None`` if the rule gives no reasons.
        """
        if "speaker/chart" not in self.observed.columns:
            return None
        charts, said = (self.observed.columns[f"speaker/{key}"].long() for key in ("chart", "said"))
        atlas = self.methods.rule.atlas.charts.values()
        named = torch.tensor([target[0] if len(target) == 1 else -1 for each in atlas for target in each])
        starts = torch.tensor([0, *map(len, atlas)]).cumsum(0)
        agrees = named[starts[charts] + said] == self.vote.prediction[:, None]
        agrees &= self.observed.columns["speaker/weight"] > 0
        return charts.gather(1, agrees.byte().argmax(1, keepdim=True))[:, 0]

    def is_right(self, prediction: Tensor) -> Tensor:
        """The (rows,) mask of the (rows,) predictions that equal the labels, which there must be."""
        assert self.labels is not None
        return prediction == self.labels

    def accuracy(self) -> dict[str, float]:
        """Each method's accuracy on all the rows; empty without labels."""
        if self.labels is None:
            return {}
        return {method: share(self.is_right(said)) or 0.0 for method, said in self.predictions.items()}

    @cached_property
    def scores(self) -> dict[str, dict[str, float]]:
        """Per method, each metric of answers, and the goal's own. A majority has none of probabilities."""
        if self.labels is None:
            return {}
        return {
            method: self._scores(said, self.probabilities(method))
            for method, said in self.predictions.items()
        }

    def _scores(self, said: Tensor, probabilities: Tensor | None) -> dict[str, float]:
        """The scores of (rows,) answers, and of their (rows, classes) probabilities."""
        assert self.labels is not None
        goal = self.methods.rule.goal
        counts = tallies(self.labels, said, len(self.vote.classes))
        scores = {metric: from_tallies(metric, counts) for metric in ANSWER_METRICS}
        judged = probabilities if goal.reads_probabilities else said
        if judged is not None and (goal.name not in scores or callable(goal.metric)):
            scores[goal.name] = goal.sign * goal.judge(self.labels, judged, self.vote.classes)
        return scores

    @cached_property
    def _stand_ins(self) -> Evidence:
        evidence = self.methods.evidence
        room = CHUNK_VALUES // sum(map(len, evidence.atlas.charts.values()))
        return evidence.at_most(min(max(room, STAND_INS[0]), STAND_INS[1]))

    @cached_property
    def cross_fitted(self) -> "Outcome | None":
        """The outcome on validation rows, each answered by fits that never saw it, if they can be split."""
        if not self._stand_ins.units().any():
            return None
        return Outcome(self.methods, self.methods.cross_fit(self._stand_ins), self._stand_ins.labels.cpu())

    def validation_scores(self) -> dict[str, Any] | None:
        """How many ``rows`` are `cross_fitted`, and the scores of the ``methods`` and the ``charts``."""
        if (outcome := self.cross_fitted) is None:
            return None
        atlas = self._stand_ins.atlas
        charts = {}
        for name in atlas.charts:
            probabilities = class_probabilities(atlas, name, self._stand_ins.logits[name]).cpu()
            charts[name] = outcome._scores(probabilities.argmax(1), probabilities)
        return {"rows": len(outcome.vote), "methods": outcome.scores, "charts": charts}

    def per_class(self) -> list[dict[str, Any]]:
        """Each class's rows, and the vote's recall, precision and F1 on it. There must be labels."""
        assert self.labels is not None
        n_classes = len(self.vote.classes)
        voted = tallies(self.labels, self.vote.prediction, n_classes)
        best = tallies(self.labels, self.predictions["best_chart"], n_classes)
        columns = class_scores(voted) | {"best_chart_recall": class_scores(best)["recall"]}
        values = {key: [None if x != x else x for x in column.tolist()] for key, column in columns.items()}
        return [
            {"class": name, "rows": int(size), **{key: column[place] for key, column in values.items()}}
            for place, (name, size) in enumerate(zip(self.vote.classes, voted[1].tolist(), strict=True))
        ]

    def operating_point(self) -> dict[str, Any] | None:
        """The ``chart`` whose operating point the vote keeps, for which ``classes``, and a ``message``."""
        return self.methods.rule.summary().get("operating_point")

    @cached_property
    def _reference(self) -> Reference:
        return Reference(self.methods.rule, self.methods.evidence)

    @cached_property
    def shift(self) -> Shift:
        """Whether these rows differ from the validation rows. It needs no labels."""
        return self._reference.compare(self._reference.totals(self.observed.vote))

    @cached_property
    def estimate(self) -> Estimate:
        """The accuracy, as far as it can be told without labels."""
        return estimate_accuracy(self._reference, self.vote, self.shift)

    @cached_property
    def wrong_labels(self) -> list[dict[str, Any]]:
        """The validation rows that a vote, not fitted on them, gives to another class, surest first."""
        evidence = self.methods.evidence
        if int(evidence.independent().sum()) < FEWEST_JUDGES:
            return []
        # The voters were chosen on these rows, but leave little to a chart with no weight, and cost far less.
        voters = evidence.charts(getattr(self.methods.rules.get("glued"), "voters", evidence.atlas.charts))
        with suppress(LogifoldError):
            voters.atlas.require_cover()
            evidence = voters
        ids = self.validation_ids or getattr(self.society and self.society.validation, "sample_ids", None)
        table: list[dict[str, Any]] = Suspects.of(evidence).table(evidence.atlas.classes, ids, MOST_SUSPECTS)
        return [row for row in table if row["likelier_probability"] > row["label_probability"]]

    def levels(self) -> list[dict[str, float | None]]:
        """The paper's table: a row per level after the refined vote's last step, if that rule applies."""
        if "level/certain" not in self.observed.columns:
            return []
        table = []
        for column, level in enumerate(LEVELS.tolist()):
            certain = self.observed.columns["level/certain"][:, column]
            row = {"level": level, "coverage": share(certain)}
            if self.labels is not None:
                right = self.is_right(self.observed.columns["level/prediction"][:, column])
                row |= {"accuracy": share(right), "certain_accuracy": share(right[certain])}
            table.append(row)
        return table

    @cached_property
    def fitted_rows(self) -> int:
        """How many of the labelled rows are seen to be validation rows, unless it is a few duplicates."""
        if self.labels is None or "row/key" not in self.observed.columns:
            return 0
        evidence = self.methods.evidence
        keys = self.observed.columns["row/key"] + self.labels
        fitted = self.methods.keys(evidence.logits) + evidence.labels.cpu()
        # Hard outputs tell no single row, but the whole sequence of their errors does.
        if keys.equal(fitted) and len(keys.unique()) > len(evidence.atlas.classes):
            return len(keys)
        shared = shared_rows(keys, fitted)
        return shared if shared > TOLERATED * len(keys) else 0

    def promise(self) -> dict[str, Any] | None:
        """The rule's promise, if it has one, and whether these labels have ``disproved`` it.

        It is judged on the rows in scope that pass its threshold, whether or not a shift has withheld them.
        """
        promise = self.methods.rule.summary().get("promise")
        if not promise:
            return None
        vote = self.observed.vote
        if self.labels is None or not promise.get("certified"):
            return {**promise, "disproved": False}
        covered = vote.accepted & self.methods.rule.atlas.is_in_scope(self.labels)
        scopes = {"": covered}
        if promise.get("classes"):
            answered = vote.prediction[covered].unique().tolist()
            scopes = {f" of {vote.classes[c]!r}": covered & (vote.prediction == c) for c in answered}
        for scope, rows in scopes.items():
            right = self.is_right(vote.prediction)[rows]
            if disproves(right, promise["accuracy"], len(scopes)):
                answers = (
                    "answers that would have been accepted" if self.shift.withheld else "accepted answers"
                )
                message = (
                    f"The promise does not hold on these rows: {share(right):.2%} of the {len(right):,} "
                    f"{answers}{scope} are right, which falls short of "
                    f"{100 * promise['accuracy']:.10g}% by more than chance. They differ from the "
                    f"validation rows, or a chart was trained on those."
                )
                return {**promise, "disproved": True, "message": message}
        return {**promise, "disproved": False}

    def estimated_threshold(self) -> dict[str, Any] | None:
        """What the rule has in place of a promise, if it was given no confidence."""
        return self.methods.rule.summary().get("estimated_threshold")

    def alarms(self) -> list[str]:
        """A sentence for each reason not to take the figures, or the promise, at their word."""
        promise = self.promise()
        alarms = [promise["message"]] if promise and promise["disproved"] else []
        if self.shift.is_unexpected(self.methods.rule):
            alarms.append(self.shift.message)
        if self.fitted_rows:
            alarms.append(
                f"{self.fitted_rows:,} of these {len(self.vote):,} rows are validation rows, on which the "
                "vote was fitted, so the figures flatter it. Test on other rows."
            )
        return alarms

    def scalars(self) -> dict[str, float]:
        """What goes to a logger."""
        accuracy = self.accuracy()
        scalars = {f"accuracy_{method}": value for method, value in accuracy.items()}
        scalars["coverage"] = share(self.vote.accepted) or 0.0
        scalars |= {"shift_alarm": float(self.shift.alarm), "estimated_accuracy": self.estimate.accuracy}
        if self.labels is not None:
            scalars |= self.scores[self.methods.rule.name]
            scalars["log_loss"] = log_loss(self.vote.probabilities, self.labels)
            is_binary = len(self.vote.classes) == 2
            area = binary_auroc(self.vote.probabilities[:, 1], self.labels) if is_binary else None
            if area is not None:
                scalars["auroc"] = area
            accepted = share(self.is_right(self.vote.prediction)[self.vote.accepted])
            if accepted is not None:
                scalars["accepted_accuracy"] = accepted
            promise = self.promise()
            if promise and promise.get("certified"):
                scalars["promise_disproved"] = float(promise["disproved"])
        return scalars

    def report(self) -> dict[str, Any]:
        """The contents of ``report.json``."""
        evidence = self.methods.evidence
        rule = self.methods.rule
        scalars = self.scalars()
        report: dict[str, Any] = {
            "rule": rule.name,
            "n_test": len(self.vote),
            "n_val": len(evidence.labels),
            "n_charts": len(evidence.atlas.charts),
            "classes": list(evidence.atlas.classes),
            "best_chart": self.methods.best_chart,
            "wanted_accuracy": rule.accuracy,
            "coverage": scalars["coverage"],
        }
        if self.labels is not None:
            accuracy = self.accuracy()
            report["complete_average"] = accuracy.pop("complete_average", None)
            report |= {"accuracy": accuracy, "accepted_accuracy": scalars.get("accepted_accuracy")}
            report |= {"scores": self.scores, "log_loss": scalars["log_loss"], "auroc": scalars.get("auroc")}
            report |= {"per_class": self.per_class()}
        else:
            report["cross_fitted"] = self.validation_scores()
        report |= {"metric": rule.goal.name, "prior": self.vote.prior}
        report |= {"shift": self.shift.summary(), "estimate": self.estimate.summary()}
        report["levels"] = self.levels()
        for each in reversed(self.methods.rules.values()):
            report |= each.summary()
        report["operating_point"] = self.operating_point()
        if promise := self.promise():
            report["promise"] = promise
        return report
