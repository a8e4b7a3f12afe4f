"""The vote, its rivals and the plain baselines, answering the same rows."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.voting.baselines import (
    average,
    baseline_predictions,
    baseline_probabilities,
    class_probabilities,
)
from logifold.voting.copies import row_keys
from logifold.voting.cross_fitting import held_out
from logifold.voting.evidence import Evidence
from logifold.voting.glued.rule import Glued
from logifold.voting.outputs import LOG_ZERO, Logits, chunks, count_rows
from logifold.voting.ranking import rank
from logifold.voting.rule import RIVALS, Rule
from logifold.voting.rules import make_rule
from logifold.voting.targets import Atlas, resolve_targets
from logifold.voting.vote import Vote

#: How many of the best charts are followed row by row, and how many of each row's weightiest.
LEADERS = 3
SPEAKERS = 8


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
            Where the metric or the prior needs them, ``probabilities/METHOD`` is (rows, classes).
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


class Methods:
    """The chosen rule, its rivals and the baselines, all fitted to the same evidence."""

    def __init__(self, evidence: Evidence, rule: Rule, rivals: Sequence[Rule] = ()) -> None:
        evidence = rule.usable(evidence)
        self.evidence = evidence
        self.rule = rule
        self.rules = {each.name: each for each in (rule, *rivals)}
        # A baseline is the strongest that one could pick without logifold, and no promise rests on it.
        self.leaders = rank(evidence, "score", rule.goal, all_rows=True)[:LEADERS]
        self.best_chart = self.leaders[0]
        #: Where the vote aims at more than accuracy, the same calibration and tuning for each baseline.
        self.tuned: dict[str, Rule] = {}
        if rule.goal.moves_answers:
            atlas = Atlas(evidence.atlas.classes, {"": resolve_targets(evidence.atlas.classes, None, "")})
            for method, logits in self._baseline_logits(evidence.logits).items():
                alone = replace(evidence, atlas=atlas, logits={"": logits}, trained=frozenset())
                self.tuned[method] = Glued(**vars(rule.goal.for_answers())).fit(alone).to(rule.device)

    @classmethod
    def with_rivals(cls, evidence: Evidence, rule: Rule) -> "Methods":
        """A fitted rule beside every rival that can be fitted to the same evidence."""
        return cls(evidence, rule, fit_rivals(rule, lambda name: make_rule(name).fit(evidence)))

    def _baseline_logits(self, logits: Logits) -> dict[str, Tensor]:
        atlas = self.evidence.atlas
        best = class_probabilities(atlas, self.best_chart, logits[self.best_chart])
        found = {"best_chart": best, "average": average(atlas, logits)}
        return {
            method: probabilities.log().clamp(min=LOG_ZERO).float() for method, probabilities in found.items()
        }

    @property
    def levelled(self) -> Any:
        """The rule that gives the paper's table, if one has ``by_level`` and a ``tree`` as `Refined` does."""
        return next((rule for rule in reversed(self.rules.values()) if hasattr(rule, "by_level")), None)

    def to(self, device: torch.device | str) -> "Methods":
        """Move the rules."""
        for rule in (*self.rules.values(), *self.tuned.values()):
            rule.to(device)
        return self

    def observe(self, logits: Logits) -> Observations:
        """Let every method answer a whole pass. The result is on the CPU."""
        return self.conclude(self.observe_part(logits))

    def cross_fit(self, evidence: Evidence) -> Observations:
        """Let every method answer validation rows, each fitted and chosen without the row and its group."""
        # This only gives the tensors their shapes, and the signals that a fold's fit may lack.
        whole = self.observe(evidence.logits)
        whole = whole[torch.arange(len(whole.vote))]
        for held in held_out(evidence):
            placed = held.to(evidence.labels.device)
            others = evidence.rows(~placed)
            with warnings.catch_warnings(action="ignore"):
                rule, *rivals = (make_rule(each).fit(others, each.accuracy) for each in self.rules.values())
                methods = Methods(others, rule, rivals)
            methods.leaders = self.leaders
            part = methods.observe(evidence.rows(placed).logits)
            for key, values in part.columns.items():
                whole.columns[key][held] = values
            for key, values in vars(part.vote).items():
                if isinstance(values, Tensor) and getattr(whole.vote, key) is not None:
                    getattr(whole.vote, key)[held] = values
        return whole

    def conclude(self, observed: Observations) -> Observations:
        """Settle the answers that depend on the whole pass, once its parts are joined."""
        if self.rule.goal.prior != "adapt":
            return observed
        vote = self.rule.conclude(observed.vote)
        columns = dict(observed.columns)
        columns[f"prediction/{self.rule.name}"] = vote.prediction
        for method, rule in self.tuned.items():
            unsettled = replace(observed.vote, probabilities=columns.pop(f"probabilities/{method}"))
            settled = rule.conclude(unsettled)
            columns[f"prediction/{method}"] = settled.prediction
            if self.rule.goal.reads_probabilities:
                columns[f"probabilities/{method}"] = settled.probabilities
        return Observations(vote, columns)

    def observe_part(self, logits: Logits) -> Observations:
        """Let every method answer some rows, reading each chunk of the logits once."""
        width = sum(map(len, self.evidence.atlas.charts.values()))
        parts = ((rows, self._observe(dict(chunk))) for rows, chunk in chunks(logits, width))
        _, whole = next(parts)
        n_rows = count_rows(logits)
        if n_rows > len(whole.vote):
            # Parts kept for joining would lie among each chunk's freed memory and stop its reuse.
            whole = whole[torch.arange(n_rows).clamp_(max=len(whole.vote) - 1)]
        for rows, part in parts:
            for tensor, values in zip(whole._tensors(), part._tensors(), strict=True):
                tensor[rows] = values
        return whole

    def _observe(self, logits: Logits) -> Observations:
        votes = {name: rule.vote_on_part(logits) for name, rule in self.rules.items()}
        predictions = {name: vote.prediction for name, vote in votes.items()}
        predictions |= baseline_predictions(self.evidence.atlas, logits, self.best_chart)
        columns = {f"prediction/{method}": prediction for method, prediction in predictions.items()}
        if self.rule.goal.reads_probabilities:
            found = baseline_probabilities(self.evidence.atlas, logits, self.best_chart)
            found |= {name: vote.probabilities for name, vote in votes.items() if name != self.rule.name}
            columns |= {f"probabilities/{method}": values.float() for method, values in found.items()}
        for method, values in self._baseline_logits(logits).items() if self.tuned else ():
            tuned = self.tuned[method].vote_on_part({"": values})
            columns[f"prediction/{method}"] = tuned.prediction
            if self.rule.goal.adapts or self.rule.goal.reads_probabilities:
                columns[f"probabilities/{method}"] = tuned.probabilities
        if self.levelled is not None:
            levels = self.levelled.by_level(logits)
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
        try:
            with torch.autocast(self.rule.device.type, enabled=False):
                reasons = self.rule.reasons(logits)
        except LogifoldError:
            # That is how a rule says that it gives none.
            return {}
        weight, chart = reasons.weight.nan_to_num().sort(dim=1, descending=True, stable=True)
        chart = chart[:, :SPEAKERS]
        return {
            "speaker/chart": chart.int(),
            "speaker/said": reasons.said.gather(1, chart).int(),
            "speaker/certainty": reasons.certainty.gather(1, chart),
            # A copy, since a slice would keep every chart's weight alive.
            "speaker/weight": weight[:, :SPEAKERS].clone(),
        }
