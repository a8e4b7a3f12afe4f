"""The vote beside its rivals and the plain baselines, on the same rows."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.society.society import Society
from logifold.voting.baselines import baseline_predictions, class_probabilities, overall_accuracy
from logifold.voting.domains import LEVELS
from logifold.voting.evidence import Evidence
from logifold.voting.outputs import Logits, chunks, count_rows
from logifold.voting.promise.certificate import disproves
from logifold.voting.promise.copies import TOLERATED, row_keys, shared_rows
from logifold.voting.rule import Rule
from logifold.voting.rules import RIVALS
from logifold.voting.vote import Vote

#: How many of the best charts are followed row by row, and how many of each row's weightiest.
LEADERS, SPEAKERS = 3, 8


def fit_rivals(rule: Rule, fit: Callable[[str], Rule]) -> list[Rule]:
    """The other rules that a report shows, where they apply."""
    rivals = []
    for name in sorted(RIVALS - {rule.name}):
        with suppress(LogifoldError):
            rivals.append(fit(name))
    return rivals


@dataclass
class Observations:
    """All that a report needs of each row, so that no chart's outputs have to be kept.

    Attributes:
        vote: The chosen rule's.
        columns: Tensors whose first axis is the rows: ``prediction/METHOD`` for each method, and the refined
            vote's ``level/prediction`` and ``level/certain``, each (rows, levels). The best charts'
            ``leader/prediction`` and ``leader/confidence`` are (rows, leaders). Where the rule gives reasons,
            ``speaker/chart``, ``said``, ``certainty`` and ``weight`` are (rows, speakers), weightiest first.
            ``row/key`` is a hash of the best charts' outputs.
    """

    vote: Vote
    columns: dict[str, Tensor]

    def __getitem__(self, rows: Tensor) -> "Observations":
        return Observations(self.vote[rows], {key: column[rows] for key, column in self.columns.items()})

    @staticmethod
    def concatenate(parts: Sequence["Observations"]) -> "Observations":
        """Join observations end to end."""
        columns = {key: torch.cat([part.columns[key] for part in parts]) for key in parts[0].columns}
        return Observations(Vote.concatenate([part.vote for part in parts]), columns)

    def _tensors(self) -> list[Tensor]:
        values = (*vars(self.vote).values(), *self.columns.values())
        return [value for value in values if isinstance(value, Tensor)]


class Panel:
    """The chosen rule, its rivals and the baselines, all fitted to the same evidence."""

    def __init__(self, evidence: Evidence, rule: Rule, rivals: Sequence[Rule]) -> None:
        self.evidence, self.rule = evidence, rule
        self.rules = {each.name: each for each in (rule, *rivals)}
        ranked = sorted(evidence.atlas.charts, key=lambda chart: -overall_accuracy(evidence, chart))
        self.best_chart, self.leaders = ranked[0], ranked[:LEADERS]

    @property
    def levelled(self) -> Any:
        """The rule that gives the paper's table, if one has ``by_level`` and a ``tree`` as `Refined` does."""
        return next((rule for rule in reversed(self.rules.values()) if hasattr(rule, "by_level")), None)

    def to(self, device: torch.device | str) -> "Panel":
        """Move the rules."""
        for rule in self.rules.values():
            rule.to(device)
        return self

    def observe(self, logits: Logits) -> Observations:
        """Let every method answer, reading each chunk of the logits once. The result is on the CPU."""
        width = sum(map(len, self.evidence.atlas.charts.values()))
        parts = ((rows, self._observe(dict(chunk))) for rows, chunk in chunks(logits, width))
        _, whole = next(parts)
        if (n_rows := count_rows(logits)) > len(whole.vote):
            # Parts kept for joining would lie among each chunk's freed memory and stop its reuse.
            whole = whole[torch.arange(n_rows).clamp_(max=len(whole.vote) - 1)]
        for rows, part in parts:
            for tensor, values in zip(whole._tensors(), part._tensors(), strict=True):
                tensor[rows] = values
        return whole

    def _observe(self, logits: Logits) -> Observations:
        votes = {name: rule.vote(logits) for name, rule in self.rules.items()}
        predictions = {name: vote.prediction for name, vote in votes.items()}
        predictions |= baseline_predictions(self.evidence.atlas, logits, self.best_chart)
        columns = {f"prediction/{method}": prediction for method, prediction in predictions.items()}
        if (levelled := self.levelled) is not None:
            levels = levelled.by_level(logits)
            columns |= {"level/prediction": levels.prediction, "level/certain": levels.certain}
        tops = [class_probabilities(self.evidence.atlas, name, logits[name]).max(1) for name in self.leaders]
        columns["leader/confidence"] = torch.stack([top.values for top in tops], dim=1).float()
        columns["leader/prediction"] = torch.stack([top.indices for top in tops], dim=1)
        columns |= {"row/key": self.keys(logits), **self._speakers(logits)}
        return Observations(
            votes[self.rule.name].to("cpu"), {key: value.cpu() for key, value in columns.items()}
        )

    def keys(self, logits: Logits) -> Tensor:
        """A (rows,) hash by which a row is known again."""
        return row_keys(torch.cat([logits[name].float() for name in self.leaders], dim=1))

    @torch.no_grad()
    def _speakers(self, logits: Logits) -> dict[str, Tensor]:
        if type(self.rule).reasons is Rule.reasons:
            return {}
        with torch.autocast(self.rule.device.type, enabled=False):
            reasons = self.rule.reasons(logits)
        weight, chart = reasons.weight.nan_to_num().sort(dim=1, descending=True, stable=True)
        chart = chart[:, :SPEAKERS]
        return {
            "speaker/chart": chart.int(),
            "speaker/said": reasons.said.gather(1, chart).int(),
            "speaker/certainty": reasons.certainty.gather(1, chart),
            # A copy, since a slice would keep every chart's weight alive.
            "speaker/weight": weight[:, :SPEAKERS].clone(),
        }


def share(mask: Tensor) -> float | None:
    """The fraction of a mask that is true; ``None`` if it is empty."""
    return int(mask.sum()) / mask.numel() if mask.numel() else None


@dataclass
class Outcome:
    """A panel's answers in input order, with their (rows,) labels if there are any.

    Attributes:
        ids: One per row, where the data has them.
        society: Where the charts come from, if not from a pool.
        read_inputs: Gives the inputs at some rows, stacked, or ``None`` if they are not one tensor.
    """

    panel: Panel = field(repr=False)
    observed: Observations = field(repr=False)
    labels: Tensor | None = field(repr=False)
    ids: Sequence[str] | None = field(default=None, repr=False)
    society: Society | None = None
    read_inputs: Callable[[Tensor], Tensor | None] | None = field(default=None, repr=False)

    @property
    def vote(self) -> Vote:
        """The chosen rule's answers."""
        return self.observed.vote

    @property
    def predictions(self) -> dict[str, Tensor]:
        """Each method's (rows,) predictions."""
        columns = {tuple(key.split("/", 1)): column for key, column in self.observed.columns.items()}
        return {method: column for (group, method), column in columns.items() if group == "prediction"}

    def answerers(self) -> Tensor | None:
        """Per row, the weightiest chart that named the answer itself, or else the weightiest of all.

        These are (rows,) positions among the rule's charts; ``None`` if the rule gives no reasons.
        """
        if "speaker/chart" not in self.observed.columns:
            return None
        charts, said = (self.observed.columns[f"speaker/{key}"].long() for key in ("chart", "said"))
        atlas = self.panel.rule.atlas.charts.values()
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
        evidence, keys = self.panel.evidence, self.observed.columns["row/key"] + self.labels
        fitted = self.panel.keys(evidence.logits) + evidence.labels.cpu()
        # Hard outputs tell no single row, but the whole sequence of their errors does.
        if keys.equal(fitted) and len(keys.unique()) > len(evidence.atlas.classes):
            return len(keys)
        shared = shared_rows(keys, fitted)
        return shared if shared > TOLERATED * len(keys) else 0

    def promise(self) -> dict[str, Any] | None:
        """The rule's promise, if it has one, and whether these labels have ``disproved`` it."""
        if not (promise := self.panel.rule.summary().get("promise")):
            return None
        right = None if self.labels is None else self.is_right(self.vote.prediction)[self.vote.accepted]
        if right is None or not promise.get("certified") or not disproves(right, promise["accuracy"]):
            return {**promise, "disproved": False}
        message = (
            f"The promise does not hold on these rows: {share(right):.2%} of the {len(right):,} accepted "
            f"answers are right, which falls short of {100 * promise['accuracy']:.10g}% by more than chance. "
            "They differ from the validation rows, or a chart was trained on those."
        )
        return {**promise, "disproved": True, "message": message}

    def alarms(self) -> list[str]:
        """A sentence for each reason not to take the figures, or the promise, at their word."""
        alarms = [promise["message"]] if (promise := self.promise()) and promise["disproved"] else []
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
        if self.labels is not None:
            scalars["accuracy"] = accuracy[self.panel.rule.name]
            if (accepted := share(self.is_right(self.vote.prediction)[self.vote.accepted])) is not None:
                scalars["accepted_accuracy"] = accepted
            if (promise := self.promise()) and promise.get("certified"):
                scalars["promise_disproved"] = float(promise["disproved"])
        return scalars

    def report(self) -> dict[str, Any]:
        """The contents of ``report.json``."""
        evidence, rule, scalars = self.panel.evidence, self.panel.rule, self.scalars()
        report: dict[str, Any] = {
            "rule": rule.name,
            "n_test": len(self.vote),
            "n_val": len(evidence.labels),
            "n_charts": len(evidence.atlas.charts),
            "classes": list(evidence.atlas.classes),
            "best_chart": self.panel.best_chart,
            "wanted_accuracy": rule.accuracy,
            "coverage": scalars["coverage"],
        }
        if self.labels is not None:
            accuracy = self.accuracy()
            report["complete_average"] = accuracy.pop("complete_average", None)
            report |= {"accuracy": accuracy, "accepted_accuracy": scalars.get("accepted_accuracy")}
        report["levels"] = self.levels()
        for each in reversed(self.panel.rules.values()):
            report |= each.summary()
        if promise := self.promise():
            report["promise"] = promise
        return report
