"""The vote by order: the best chart that is certain answers alone."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from logifold.voting.baselines import class_probabilities, overall_accuracy
from logifold.voting.domains import LEVELS, FuzzyDomain, answers
from logifold.voting.evidence import Evidence
from logifold.voting.outputs import Logits, asker, count_rows
from logifold.voting.rule import Ask, Rule
from logifold.voting.targets import flat_target
from logifold.voting.vote import Reasons, Vote


class Order(Rule):
    """Asks the charts from best to worst, and stops at the first that is certain.

    With a wanted accuracy it accepts the inputs of which some chart is certain at that level, which is no
    promise. Without one, the chart that is certain at the highest level answers. Where none is, the best
    chart does. No tree keeps a partial chart at home here, so its answers abroad count against it.
    """

    name = "order"
    chart_accuracy: Tensor  # (charts,)
    # The charts' tables from `FuzzyDomain.at_levels` side by side, (levels, outputs).
    cutoff: Tensor
    precision: Tensor
    uncertain: Tensor  # (outputs,) the chance of being right without being certain

    def signature(self) -> Any:
        return [self.name, 1]

    def learn(self, evidence: Evidence) -> None:
        labels, n_classes = evidence.labels, len(self.atlas.classes)
        levels = (LEVELS if self.accuracy is None else LEVELS.new_tensor([self.accuracy])).to(labels.device)
        tables = []
        for name, targets in self.atlas.charts.items():
            logits, width = evidence.logits[name], len(targets)
            if abroad := tuple(sorted(set(range(n_classes)) - flat_target(targets))):
                logits, targets = functional.pad(logits, (0, 1), value=-torch.inf), (*targets, abroad)
            domain = FuzzyDomain.measure(logits, targets, labels, n_classes)
            uncertain = domain.uncertain_weights() / levels.new_tensor([len(target) for target in targets])
            tables.append([table[..., :width] for table in (*domain.at_levels(levels), uncertain)])
        for key, parts in zip(("cutoff", "precision", "uncertain"), zip(*tables, strict=True), strict=True):
            self.register_buffer(key, torch.cat(parts, dim=-1))
        accuracies = [overall_accuracy(evidence, name) for name in self.atlas.charts]
        self.register_buffer("chart_accuracy", levels.new_tensor(accuracies))

    def prepare(self) -> None:
        accuracy = dict(zip(self.atlas.charts, self.chart_accuracy.tolist(), strict=True))
        self._ranked = sorted(accuracy, key=lambda name: (-accuracy[name], name))
        self._columns, start = dict[str, slice](), 0
        for name, targets in self.atlas.charts.items():
            self._columns[name], start = slice(start, start + len(targets)), start + len(targets)

    def forward(self, logits: Logits) -> Vote:
        return self.vote_lazily(asker(logits, self.device), count_rows(logits))

    @torch.no_grad()
    def vote_lazily(self, ask: Ask, n_rows: int) -> Vote:
        """The same answers as `vote`, asking no chart about the inputs that a better one has settled."""
        return self._vote(ask, n_rows)[0]

    def reasons(self, logits: Logits) -> Reasons:
        """The chart that answered has all the weight."""
        _, speaker = self._vote(asker(logits, self.device), count_rows(logits))
        heard = [answers(logits[name].to(self.device)) for name in self.atlas.charts]
        said, certainty = (torch.stack(parts, dim=1) for parts in zip(*heard, strict=True))
        return Reasons(self.atlas, said, certainty.float(), functional.one_hot(speaker, len(heard)).float())

    def _vote(self, ask: Ask, n_rows: int) -> tuple[Vote, Tensor]:
        """The vote, and the (rows,) position in the atlas of the chart that gave each answer."""
        position = {name: number for number, name in enumerate(self.atlas.charts)}
        reached = torch.full((n_rows,), -1, device=self.device)
        speaker, confidence = torch.zeros_like(reached), self.cutoff.new_zeros(n_rows)
        probabilities = self.cutoff.new_zeros(n_rows, len(self.atlas.classes))
        numbers = torch.arange(len(self.cutoff), device=self.device)[:, None]
        for name in self._ranked:
            if not len(rows := (reached < len(self.cutoff) - 1).nonzero().squeeze(1)):
                break
            logits, columns = ask(name, rows), self._columns[name]
            said, certainty = answers(logits)
            level = torch.where(certainty > self.cutoff[:, columns][:, said], numbers, -1).amax(0)
            certain = self.precision[:, columns][level.clamp(min=0), said]
            wins = (level > reached[rows]) | (name == self._ranked[0])
            won = rows[wins]
            confidence[won] = torch.where(level >= 0, certain, self.uncertain[columns][said])[wins]
            probabilities[won] = class_probabilities(self.atlas, name, logits[wins])
            reached[won], speaker[won] = level[wins], position[name]
        accepted = (reached >= 0) | (self.accuracy is None)
        vote = Vote(probabilities.argmax(1), confidence.float(), accepted, probabilities.float())
        vote.classes = self.atlas.classes
        return vote, speaker
