"""The glued vote: a fuzzy logifold whose weights are learned. docs/rules.md gives the formula."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logifold.voting.baselines import average
from logifold.voting.cascade import Cascade
from logifold.voting.certified import CertifiedRule
from logifold.voting.cross_fitting import cross_fitted
from logifold.voting.decider import Opinion
from logifold.voting.evidence import Evidence
from logifold.voting.glued import correction
from logifold.voting.glued.scarce import find_fallbacks
from logifold.voting.glued.signals import MeanLogits, nearness_weights, signal_shares
from logifold.voting.glued.terms import LONG_ROW, Reading
from logifold.voting.glued.trust import fit_trust
from logifold.voting.outputs import LazyLogits, Logits, chunks, count_rows, is_normalised, read_once
from logifold.voting.routing import Ask, add_lines, is_traced
from logifold.voting.row_checks import scarce_classes
from logifold.voting.rule import Rule
from logifold.voting.targets import Atlas, Targets, owners
from logifold.voting.vote import Reasons, Vote

#: Raised whenever the same evidence would give other buffers, so that saved fits go stale.
ALGORITHM = 11
#: Values that the correction's fit may hold. Rows beyond them are left out, at random.
CORRECTION_VALUES = 2**25
#: The rows that each fit takes at most, when a metric is tuned on rows that the fit has not seen.
TUNING_ROWS = 8000
#: With so many rows for each chart, and too many classes for the correction, no cross-fitting is needed.
ROWS_PER_CHART = 500
#: Scores that are added up at a time. It is sized to stay in the cache.
BLOCK_VALUES = 2**16

#: Where a voter's ballot goes: a run of classes, or else the name of a buffer of (class, output) pairs.
Place = slice | str


class _Voter(NamedTuple):
    """Its ballot's ``place``, its ``columns`` of the correction, and whether it `is_normalised`."""

    place: Place
    columns: slice
    normalised: bool


class Glued(CertifiedRule, rival=True):
    """Trusts each chart by its certainty on the input, and glues the charts along the classes they share.

    It takes any mix of partial and coarse charts and gives calibrated probabilities. Without a wanted
    accuracy it fits on all rows. With one it fits on the rows that may choose, and certifies a threshold
    and conformal sets on the calibration rows.

    Args:
        confidence: How sure a promise of accuracy must be. With ``None`` nothing is promised, and the
            threshold for the wanted accuracy is only estimated.
        coverage: How often `Vote.class_set` must hold the label.
        metric: What the answers aim at: ``accuracy``, ``balanced_accuracy``, ``macro_f1``, or a function of
            ``(labels, answers)``, two arrays of class names, that is higher for better answers.
            ``roc_auc``, ``average_precision`` and ``log_loss`` judge the probabilities, and move no answer.
            With no metric, costs or prior, a class that a network finds is answered as often as it does.
        costs: In place of a metric, a matrix of (label, answer), or ``{label: {answer: cost}}``.
        prior: The mix of classes to expect: ``uniform``, a share for each class, or ``adapt``, which
            estimates it from all the rows that are voted on together.
        per_class: The promise holds for each class that is answered, and the sets for each true class.
        strangers: Do not accept rows unlike the validation rows, at this rate of false rejections.
        on_shift: ``accept`` keeps accepting rows in a pass whose shift endangers the promise.

    Attributes:
        voters: The charts with any weight, with a say on a class that the others would veto, or that
            tell strangers. No other chart is read.
    """

    name = "glued"
    # Buffers. Charts go in the order of their names and outputs in the order of their classes, so that
    # the order in which either was declared changes nothing.
    scales: Tensor  # (charts,)
    weights: Tensor  # (charts, terms)
    bias: Tensor  # (classes,)
    correction: Tensor  # (classes, the voters' outputs), or (classes, 0) without one
    flattery: Tensor  # () see `optimism`
    vetoed: Tensor  # (classes,) mask, see `find_fallbacks`
    fallback: Tensor  # (charts,) mask
    normalised: Tensor  # (charts,) mask, see `is_normalised`
    nearness: Tensor  # (charts,), see `nearness_weights`
    _declared_correction: Tensor  # the correction with the outputs in the order that they come in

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
        weighted = tuple(compress(names, self.weights.any(1).tolist()))
        vetoed, fallbacks = find_fallbacks(fitting, weighted)
        self.register_buffer("vetoed", vetoed)
        self.register_buffer("fallback", torch.tensor([name in fallbacks for name in names]))
        normalised = [name in weighted and is_normalised(fitting.logits[name]) for name in names]
        self.register_buffer("normalised", torch.tensor(normalised))
        nearness = nearness_weights(
            fitting, dict(zip(names, self.weights[:, :3].sum(1).tolist(), strict=True))
        )
        self.register_buffer("nearness", torch.tensor([nearness.get(name, 0.0) for name in names]))
        self._arrange()
        flattery = self._correct(fitting) / max(len(evidence.labels), 1)
        self.register_buffer("flattery", self.bias.new_tensor(flattery))
        self.certify(self._opinion, evidence, self._unseen)

    def _unseen(self, evidence: Evidence) -> Tensor | None:
        return cross_fitted(plain_glued, evidence, most=TUNING_ROWS) if may_overfit(evidence) else None

    def narrow(self, charts: Sequence[str]) -> None:
        """Forget all charts but these, among which are the `voters`. No vote changes."""
        stays = torch.tensor([name in charts for name in sorted(self.atlas.charts)], device=self.device)
        for key in ("scales", "weights", "fallback", "normalised", "nearness"):
            self.register_buffer(key, self.get_buffer(key)[stays])
        self.atlas = Atlas(self.atlas.classes, {name: self.atlas.charts[name] for name in charts})
        self._arrange()

    def compressed(self, stages: Sequence[Any]) -> Rule | None:
        # The stages imitate this very rule, and know nothing of what a subclass has changed.
        if type(self) is not Glued:
            return None
        return Cascade(stages, self.confidence, self.coverage, **vars(self.goal))

    def optimism(self) -> float:
        return float(self.flattery)

    def _correct(self, evidence: Evidence) -> float:
        """Fit the correction where it helps, and give its `optimism` summed over the rows."""
        n_classes = len(self.atlas.classes)
        n_outputs = self.values_per_row() - n_classes
        # A class with hardly a row is left out, or the correction would learn never to name it.
        scarce = scarce_classes(evidence.labels, n_classes).to(evidence.labels.device)
        if scarce.any():
            evidence = evidence.rows(~scarce[evidence.labels])
        if (
            n_classes > correction.MAX_CLASSES
            or not 0 < n_outputs <= correction.MAX_OUTPUTS
            or len(evidence.labels) < correction.MIN_ROWS
        ):
            return 0.0
        evidence = evidence.at_most(CORRECTION_VALUES // (n_outputs + 20 * n_classes))
        roots = torch.cat(
            [Reading.of(evidence.logits[name].cpu(), self._scale[name]).roots() for name in self.voters]
        )
        scores = self._scores(evidence.logits)[0].contiguous()
        fitted = correction.fit_correction(
            roots[self._class_order()], scores, evidence.labels.cpu(), evidence.weights, evidence.groups
        )
        if fitted is None:
            return 0.0
        self.correction = fitted.matrix
        self.bias = self.bias + fitted.bias
        self._arrange()
        return fitted.optimism

    def prepare(self) -> None:
        self._arrange()
        super().prepare()

    def _arrange(self) -> None:
        """Lay the buffers out for `_scores`."""
        names = sorted(self.atlas.charts)
        self._scale = dict(zip(names, self.scales.tolist(), strict=True))
        self._weights = dict(zip(names, self.weights.tolist(), strict=True))
        self._fallbacks = list(compress(names, self.fallback.tolist()))
        self._nearness = dict(zip(names, self.nearness.tolist(), strict=True))
        needed = {name for name in names if any(self._weights[name]) or self._nearness[name]}
        self.voters = tuple(sorted(needed.union(self._fallbacks)))
        normalised = set(compress(names, self.normalised.tolist()))
        places: dict[Targets, Place] = {}
        self._voters: dict[str, _Voter] = {}
        column = 0
        for name in self.voters:
            targets = self.atlas.charts[name]
            if targets not in places:
                places[targets] = self._place(targets, f"_place{len(places)}")
            columns = slice(column, column + len(targets))
            self._voters[name] = _Voter(places[targets], columns, name in normalised)
            column = columns.stop
        trust = {name: sum(self._weights[name][:2]) + self._weights[name][2] / 4 for name in self.voters}
        self._signal_shares = signal_shares(self.atlas, trust)
        if self.correction.numel():
            self._derive("_declared_correction", self.correction[:, self._class_order().argsort()])

    def _place(self, targets: Targets, key: str) -> Place:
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

    def _scores(self, logits: Logits) -> tuple[Tensor, MeanLogits]:
        """The (classes, rows) unnormalized log-probabilities, and the signals. Each voter is read once."""
        bias = self.bias.float()
        n_rows = count_rows(logits)
        scores = bias.repeat(n_rows, 1).T if len(bias) >= LONG_ROW else bias[:, None].repeat(1, n_rows)
        mean = MeanLogits()
        correction = self._declared_correction.float() if self.correction.numel() else None
        for name, voter in self._voters.items():
            reading = Reading.of(logits[name].detach().to(bias.device), self._scale[name])
            self._add_ballot(scores, reading, self._weights[name], voter.place)
            if correction is not None:
                scores.addmm_(correction[:, voter.columns], reading.roots())
            if self._nearness[name]:
                mean.add_nearness(reading.peak * (self._nearness[name] / self._scale[name]))
            if name in self._signal_shares:
                top = reading.lead if voter.normalised else reading.peak
                gap = self._by_class(reading.gap, voter.place) if self.atlas.is_complete(name) else None
                mean.add(self._signal_shares[name], top, gap)
        return scores, mean

    def _add_ballot(self, scores: Tensor, reading: Reading, weights: list[float], place: Place) -> None:
        if isinstance(place, slice):
            reading.cast(weights, scores if place.stop - place.start == len(scores) else scores[place])
            return
        classes, outputs = self.get_buffer(place)
        ballot = reading.ballot(weights)
        if len(scores) >= LONG_ROW and not is_traced():
            scores.T.index_add_(1, classes, ballot.T.gather(1, outputs.expand(scores.shape[1], -1)))
        else:
            add_lines(scores, classes, ballot.index_select(0, outputs))

    def _by_class(self, values: Tensor, place: Place) -> Tensor:
        """A complete voter's (targets, rows) values in the order of the classes."""
        return values if isinstance(place, slice) else values.index_select(0, self.get_buffer(place)[1])

    def _opinion(self, logits: Logits) -> Opinion:
        scores, mean = self._scores(logits)
        return Opinion(self._probabilities(logits, scores), mean.strangeness(), mean.disagreement())

    def _probabilities(self, logits: Logits, scores: Tensor) -> Tensor:
        """(rows, classes), from the (classes, rows) scores."""
        if not self._fallbacks:
            return scores.T.softmax(1) if len(scores) >= LONG_ROW else scores.softmax(0).T.contiguous()
        # The fallbacks' mean decides how likely the vetoed classes are, and that far it decides the rest.
        others = scores.T.masked_fill(self.vetoed, -torch.inf).softmax(1)
        mean = average(self.atlas, logits, self._fallbacks).to(others)
        share = (mean * self.vetoed).sum(1, keepdim=True).clamp(max=1)
        return torch.where(self.vetoed, mean, share * mean + (1 - share) ** 2 * others)

    def _chunks(self, logits: Logits) -> Iterator[Logits]:
        if count_rows(logits) * self.values_per_row() <= BLOCK_VALUES:
            yield logits
            return
        for chunk in super()._chunks(logits):
            if self.bias.is_cpu:
                yield from (block for _, block in chunks(read_once(chunk), len(self.bias), BLOCK_VALUES))
            else:
                yield chunk

    @property
    def device(self) -> torch.device:
        return self.bias.device if "bias" in self._buffers else super().device

    def values_per_row(self) -> int:
        return sum(len(self.atlas.charts[name]) for name in self.voters) + len(self.atlas.classes)

    def forward(self, logits: Logits) -> Vote:
        return self.decide(self._opinion(logits))

    def vote_lazily(self, ask: Ask, n_rows: int) -> Vote:
        rows = torch.arange(n_rows, device=self.device)
        answers = {name: ask(name, rows) for name in self.voters}
        return self.vote_on_part(answers or LazyLogits(answers, n_rows, lambda name, part: answers[name]))

    @torch.no_grad()
    def reasons(self, logits: Logits) -> Reasons:
        """Weigh each chart by how far its ballot lifts its answer, times the chance that it knows the label.

        So a specialist counts for little on the rows of other classes.
        """
        probabilities = self.vote_on_part(logits).probabilities
        said = []
        certainty = []
        weight = []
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


def may_overfit(evidence: Evidence) -> bool:
    """Whether a fit may do better on its own rows than on new ones, as one of a few weights cannot."""
    if len(evidence.atlas.classes) <= correction.MAX_CLASSES:
        return True
    return len(evidence.labels) < ROWS_PER_CHART * len(evidence.atlas.charts)


def plain_glued() -> Glued:
    """The glued vote that names the likeliest class. It is the cheapest where only probabilities are read."""
    return Glued(metric="accuracy")
