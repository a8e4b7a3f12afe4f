"""The vote by order: the best chart that is certain answers alone."""

from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from logifold.voting.baselines import class_probabilities, overall_accuracy
from logifold.voting.domains import LEVELS, FuzzyDomain, answers, stacked_answers
from logifold.voting.evidence import Evidence
from logifold.voting.outputs import Logits, count_rows
from logifold.voting.routing import Ask, asker, rows_with
from logifold.voting.rule import Rule
from logifold.voting.targets import flat_target
from logifold.voting.vote import Reasons, Vote


class Order(Rule):
    """Asks the charts from best to worst, and stops at the first that is certain.

    With a wanted accuracy it accepts the inputs of which some chart is certain at that level, which is no
    promise. Without one, the chart that is certain at the highest level answers. Where none is, the best
    chart does. No tree routes the inputs here, so a partial chart's answers on other classes count
    against it.
    """

    name = "order"
    chart_accuracy: Tensor  # (charts,)
    # The charts' tables from `FuzzyDomain.at_levels` side by side, (levels, outputs).
    cutoff: Tensor
    precision: Tensor
    uncertain: Tensor  # (outputs,) the chance of being right without being certain

    def signature(self) -> list[str | int]:
        return [self.name, 1]

    def learn(self, evidence: Evidence) -> None:
        labels = evidence.labels
        n_classes = len(self.atlas.classes)
        levels = (LEVELS if self.accuracy is None else LEVELS.new_tensor([self.accuracy])).to(labels.device)
        tables = []
        for name, targets in self.atlas.charts.items():
            logits = evidence.logits[name]
            width = len(targets)
            if unknown := tuple(sorted(set(range(n_classes)) - flat_target(targets))):
                logits = functional.pad(logits, (0, 1), value=-torch.inf)
                targets = (*targets, unknown)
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
        starts = accumulate(map(len, self.atlas.charts.values()), initial=0)
        self._first_output = dict(zip(self.atlas.charts, starts, strict=False))

    def forward(self, logits: Logits) -> Vote:
        return self.vote_lazily(asker(logits, self.device), count_rows(logits))

    @torch.no_grad()
    def vote_lazily(self, ask: Ask, n_rows: int) -> Vote:
        """The same answers as `vote`, asking no chart about the inputs that a better one has settled."""
        return self._vote(ask, n_rows)[0]

    def reasons(self, logits: Logits) -> Reasons:
        """The chart that answered has all the weight."""
        _, speaker = self._vote(asker(logits, self.device), count_rows(logits))
        said, certainty = stacked_answers(logits, self.atlas.charts, self.device)
        weight = functional.one_hot(speaker, len(self.atlas.charts))
        return Reasons(self.atlas, said, certainty.float(), weight.float())

    def _vote(self, ask: Ask, n_rows: int) -> tuple[Vote, Tensor]:
        """The vote, and the (rows,) position in the atlas of the chart that gave each answer."""
        position = {name: number for number, name in enumerate(self.atlas.charts)}
        reached = torch.full((n_rows,), -1, device=self.device)
        speaker = torch.zeros_like(reached)
        confidence = self.cutoff.new_zeros(n_rows)
        probabilities = self.cutoff.new_zeros(n_rows, len(self.atlas.classes))
        numbers = torch.arange(len(self.cutoff), device=self.device)[:, None]
        for name in self._ranked:
            rows = rows_with(reached < len(self.cutoff) - 1)
            if not rows.shape[0]:
                break
            logits = ask(name, rows)
            said, certainty = answers(logits)
            output = self._first_output[name] + said
            level = torch.where(certainty > self.cutoff[:, output], numbers, -1).amax(0)
            chance = torch.where(
                level >= 0, self.precision[level.clamp(min=0), output], self.uncertain[output]
            )
            wins = (
                torch.ones_like(level, dtype=torch.bool) if name == self._ranked[0] else level > reached[rows]
            )
            spread = class_probabilities(self.atlas, name, logits)
            probabilities[rows] = spread.where(wins[:, None], probabilities[rows])
            confidence[rows] = chance.where(wins, confidence[rows])
            reached[rows] = level.where(wins, reached[rows])
            speaker[rows] = speaker[rows].masked_fill(wins, position[name])
        accepted = torch.ones_like(reached, dtype=torch.bool) if self.accuracy is None else reached >= 0
        vote = Vote(probabilities.argmax(1), confidence.float(), accepted, probabilities.float())
        vote.classes = self.atlas.classes
        return vote, speaker
