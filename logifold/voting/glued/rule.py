"""The glued vote: a fuzzy logifold whose weights are learned. docs/rules.md gives the formula."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from logifold.voting.baselines import average
from logifold.voting.cascade import Cascade
from logifold.voting.certified import CertifiedRule, Opinion
from logifold.voting.cross_fitting import cross_fitted
from logifold.voting.evidence import Evidence
from logifold.voting.glued import correction
from logifold.voting.glued.scarce import find_advocates
from logifold.voting.glued.terms import LONG_ROW, Reading
from logifold.voting.glued.trust import fit_trust
from logifold.voting.glued.witnesses import Testimony, Witness, choose_witnesses, signals
from logifold.voting.outputs import LazyLogits, Logits, count_rows, is_normalised
from logifold.voting.row_checks import scarce_classes
from logifold.voting.rule import Ask, Rule
from logifold.voting.targets import Targets, owners
from logifold.voting.vote import Reasons, Vote

#: Raised whenever the same evidence would give other buffers, so that saved fits go stale.
ALGORITHM = 7
#: Values that the correction's fit may hold. Rows beyond them are left out, at random.
CORRECTION_VALUES = 2**25
#: The rows that each fit takes at most, when a metric is tuned on rows that the fit has not seen.
TUNING_ROWS = 8000
#: Scores that are added up at a time. It is sized to stay in the cache.
BLOCK_VALUES = 2**16


class Glued(CertifiedRule, rival=True):
    """Trusts each chart by its certainty on the input, and glues the charts along the classes they share.

    It takes any mix of partial and coarse charts and gives calibrated probabilities. Without a wanted
    accuracy it fits on all rows. With one it fits on the rows that may choose, and certifies a threshold
    and conformal sets on the calibration rows.

    Args:
        confidence: How sure a promise of accuracy must be.
        coverage: How often `Vote.class_set` must hold the label.
        metric: What the answers aim at: ``accuracy``, ``balanced_accuracy``, ``macro_f1``, or a function of
            ``(labels, answers)``, two arrays of class names, that is higher for better answers.
            With no metric, costs or prior, a class that a network finds is answered as often as it does.
        costs: In place of a metric, a matrix of (label, answer), or ``{label: {answer: cost}}``.
        prior: The mix of classes to expect: ``uniform``, a share for each class, or ``adapt``, which
            estimates it from all the rows that are voted on together.
        per_class: The promise holds for each class that is answered, and the sets for each true class.
        strangers: Do not accept rows unlike the validation rows, at this rate of false rejections.
        on_shift: ``accept`` keeps accepting rows in a pass whose shift endangers the promise.

    Attributes:
        voters: The charts with any weight, or with a say on a silenced class. No other chart is read.
    """

    name = "glued"
    # Buffers. Charts go in the order of their names and outputs in the order of their classes, so that
    # the order in which either was declared changes nothing.
    scales: Tensor  # (charts,)
    weights: Tensor  # (charts, terms)
    bias: Tensor  # (classes,)
    correction: Tensor  # (classes, the voters' outputs), or (classes, 0) without one
    silenced: Tensor  # (classes,) mask, see `find_advocates`
    advocates: Tensor  # (charts,) mask
    normalised: Tensor  # (charts,) mask, see `is_normalised`
    _advocates: Sequence[str]
    _witnesses: Mapping[str, Witness]

    def signature(self) -> dict[str, Any] | None:
        goal = self.goal.signature()
        return goal and {
            "algorithm": ALGORITHM,
            "confidence": self.confidence,
            "coverage": self.coverage,
            **goal,
        }

    @torch.no_grad()
    def learn(self, evidence: Evidence) -> None:
        evidence = evidence.distinct()
        # Fitting runs on the CPU, so every device gets the same weights.
        fitting = self.fitting_rows(evidence)
        for key, tensor in vars(fit_trust(fitting)).items():
            self.register_buffer(key, tensor)
        self.register_buffer("correction", self.bias.new_zeros(len(self.bias), 0))
        names = sorted(self.atlas.charts)
        weighty = tuple(name for name, weights in zip(names, self.weights, strict=True) if weights.any())
        silenced, advocates = find_advocates(fitting, weighty)
        self.register_buffer("silenced", silenced)
        self.register_buffer("advocates", torch.tensor([name in advocates for name in names]))
        heard = [name in weighty and is_normalised(fitting.logits[name]) for name in names]
        self.register_buffer("normalised", torch.tensor(heard))
        self._arrange()
        self._correct(fitting)
        self.certify(self._opinion, evidence, lambda rows: cross_fitted(plain_glued, rows, most=TUNING_ROWS))

    def compressed(self, stages: Sequence[Any]) -> Rule | None:
        # The stages imitate this very rule, and know nothing of what a subclass has changed.
        return (
            Cascade(stages, self.confidence, self.coverage, **vars(self.goal))
            if type(self) is Glued
            else None
        )

    def exported(self) -> dict[str, Any]:
        if type(self) is not Glued:
            return super().exported()
        voters = [
            {"member": name, "scale": self._scale[name], "weights": self._weights[name]}
            | {"advocate": name in self._advocates, "witness": self._witnesses.get(name)}
            for name in self.voters
        ]
        correction = self.get_buffer("_declared_correction").tolist() if self.correction.numel() else None
        tables = {"bias": self.bias.tolist(), "correction": correction, "silenced": self.silenced.tolist()}
        return {"rule": self.name, "stages": voters, **tables, **self.exported_decision()}

    def _correct(self, evidence: Evidence) -> None:
        n_classes, n_outputs = len(self.atlas.classes), self.values_per_row() - len(self.atlas.classes)
        # A class with hardly a row is left out, or the correction would learn never to name it.
        if (scarce := scarce_classes(evidence.labels, n_classes).to(evidence.labels.device)).any():
            evidence = evidence.rows(~scarce[evidence.labels])
        if (
            n_classes > correction.MAX_CLASSES
            or not 0 < n_outputs <= correction.MAX_OUTPUTS
            or len(evidence.labels) < correction.MIN_ROWS
        ):
            return
        evidence = evidence.at_most(CORRECTION_VALUES // (n_outputs + 20 * n_classes))
        roots = torch.cat(
            [Reading.of(evidence.logits[name].cpu(), self._scale[name]).roots() for name in self.voters]
        )
        scores = torch.cat(self._scores(evidence.logits), dim=1)
        fitted = correction.fit_correction(
            roots[self._class_order()], scores, evidence.labels.cpu(), evidence.weights, evidence.groups
        )
        if fitted is not None:
            self.correction, self.bias = fitted[0], self.bias + fitted[1]
            self._arrange()

    def prepare(self) -> None:
        self._arrange()
        super().prepare()

    def _arrange(self) -> None:
        """Lay the buffers out for `_scores`."""
        names = sorted(self.atlas.charts)
        self._scale = dict(zip(names, self.scales.tolist(), strict=True))
        self._weights = dict(zip(names, self.weights.tolist(), strict=True))
        self._advocates = [
            name for name, is_one in zip(names, self.advocates.tolist(), strict=True) if is_one
        ]
        self.voters = tuple(name for name in names if any(self._weights[name]) or name in self._advocates)
        # Where a ballot goes: a run of classes, or else the name of a buffer of (class, output) pairs.
        self._places: dict[str, slice | str] = {}
        by_targets: dict[Targets, slice | str] = {}
        for name in self.voters:
            targets = self.atlas.charts[name]
            if targets not in by_targets:
                by_targets[targets] = self._place(targets, f"_place{len(by_targets)}")
            self._places[name] = by_targets[targets]
        trust = {name: sum(self._weights[name][:2]) + self._weights[name][2] / 4 for name in self.voters}
        flags = dict(zip(names, self.normalised.tolist(), strict=True))
        self._witnesses = choose_witnesses(self.atlas, trust, flags)
        if self.correction.numel():
            self._derive("_declared_correction", self.correction[:, self._class_order().argsort()])

    def _place(self, targets: Targets, key: str) -> slice | str:
        first = targets[0][0]
        if all(target == (first + output,) for output, target in enumerate(targets)):
            return slice(first, first + len(targets))
        pairs = [(position, output) for output, target in enumerate(targets) for position in target]
        self._derive(key, torch.tensor(sorted(pairs)).T.contiguous())
        return key

    def _derive(self, key: str, tensor: Tensor) -> None:
        self.register_buffer(key, tensor.to(self.device), persistent=False)

    def _class_order(self) -> Tensor:
        """The permutation of the voters' outputs, end to end, that sorts each voter's by class."""
        outputs = [(name, target) for name in self.voters for target in self.atlas.charts[name]]
        return torch.tensor(sorted(range(len(outputs)), key=outputs.__getitem__))

    def _scores(self, logits: Logits, testimonies: list[Testimony] | None = None) -> list[Tensor]:
        """The unnormalized log-probabilities, in (classes, rows) blocks. Each voter is read once.

        ``testimonies`` is given one for each block.
        """
        bias, n_rows = self.bias.float(), count_rows(logits)
        size = max(1, BLOCK_VALUES // len(bias) if bias.is_cpu else n_rows)
        sizes = [min(size, n_rows - start) for start in range(0, max(n_rows, 1), size)]
        long = len(bias) >= LONG_ROW
        blocks = [bias.repeat(rows, 1).T if long else bias[:, None].repeat(1, rows) for rows in sizes]
        column, witnesses = 0, {} if testimonies is None else self._witnesses
        heard = [Testimony() for _ in sizes]
        if testimonies is not None and witnesses:
            testimonies += heard
        for name in self.voters:
            values, place = logits[name].detach().to(bias.device), self._places[name]
            columns = slice(column, column := column + values.shape[1])
            for scores, testimony, part in zip(blocks, heard, values.split(sizes), strict=True):
                reading = Reading.of(part, self._scale[name])
                if name in witnesses:
                    testimony.add(
                        witnesses[name],
                        reading,
                        None if isinstance(place, slice) else self.get_buffer(place)[1],
                    )
                if isinstance(place, slice):
                    reading.cast(self._weights[name], scores[place])
                else:
                    (classes, outputs), ballot = self.get_buffer(place), reading.ballot(self._weights[name])
                    if long:
                        scores.T.index_add_(1, classes, ballot.T.gather(1, outputs.expand(len(part), -1)))
                    else:
                        scores.index_add_(0, classes, ballot.index_select(0, outputs))
                if self.correction.numel():
                    scores.addmm_(
                        self.get_buffer("_declared_correction")[:, columns].float(), reading.roots()
                    )
        return blocks

    def _opinion(self, logits: Logits) -> Opinion:
        testimonies: list[Testimony] = []
        return Opinion(self._probabilities(logits, self._scores(logits, testimonies)), *signals(testimonies))

    def _probabilities(self, logits: Logits, blocks: list[Tensor]) -> Tensor:
        long = len(self.bias) >= LONG_ROW
        if not self._advocates:
            return torch.cat([block.T.softmax(1) if long else block.softmax(0).T for block in blocks])
        # The advocates' mean decides how likely the silenced classes are, and that far it decides the rest.
        others = torch.cat(blocks, dim=1).T.masked_fill(self.silenced, -torch.inf).softmax(1)
        mean = average(self.atlas, logits, self._advocates).to(others)
        share = (mean * self.silenced).sum(1, keepdim=True).clamp(max=1)
        return torch.where(self.silenced, mean, share * mean + (1 - share) ** 2 * others)

    def values_per_row(self) -> int:
        return sum(len(self.atlas.charts[name]) for name in self.voters) + len(self.atlas.classes)

    def forward(self, logits: Logits) -> Vote:
        return self.decide(self._opinion(logits))

    def vote_lazily(self, ask: Ask, n_rows: int) -> Vote:
        rows = torch.arange(n_rows, device=self.device)
        answers = {name: ask(name, rows) for name in self.voters}
        return self.vote_on_part(LazyLogits(answers, n_rows, lambda name, part: answers[name][part]))

    @torch.no_grad()
    def reasons(self, logits: Logits) -> Reasons:
        """Weigh each chart by how far its ballot lifts its answer, times the chance that it is at home.

        A chart is at home when the label lies in its flat target, so a specialist abroad counts for little.
        """
        probabilities = self.vote_on_part(logits).probabilities
        said, certainty, weight = [], [], []
        for name, targets in self.atlas.charts.items():
            values = logits[name].to(self.device)
            ballot = Reading.of(values, self._scale[name]).ballot(self._weights[name])
            known = owners(targets, len(self.atlas.classes)).to(self.device) >= 0
            lift = (ballot.amax(0) - ballot.mean(0)).clamp(min=0)
            weight.append(lift * probabilities[:, known].sum(1))
            if name in self.voters or not self.voters:
                # Where no ballot lifts anything, the voters share the answer evenly.
                weight[-1] += 1e-30
            said.append(values.argmax(1))
            certainty.append(values.to(torch.promote_types(values.dtype, torch.float32)).softmax(1).amax(1))
        weights = torch.stack(weight, dim=1)
        shares = weights / weights.sum(1, keepdim=True)
        return Reasons(self.atlas, torch.stack(said, dim=1), torch.stack(certainty, dim=1).float(), shares)


def plain_glued() -> Glued:
    """The glued vote that names the likeliest class. It is the cheapest where only probabilities are read."""
    return Glued(metric="accuracy")
