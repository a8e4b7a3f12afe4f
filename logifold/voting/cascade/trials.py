"""Trying a chart as a cascade's next stage, and keeping the best cascade seen at each cost.

Cascades learn from the whole society's probabilities, the *teacher*, and not from the labels. A few thousand
labels measure a difference in accuracy to about 0.2 points, so a search among thousands of cascades would
find mostly luck. If the teacher is calibrated, the probability that it gives to a cascade's answer has the
same mean as the label's verdict, with less noise.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from logifold.voting.cascade.stage import Stage, doubt, fit_weights, group_masses, read, revise, terms
from logifold.voting.decision import Decision
from logifold.voting.evidence import Evidence
from logifold.voting.metrics import LEAST_PROBABILITY
from logifold.voting.routing import take_last
from logifold.voting.targets import Targets, flat_target, groups_of

THRESHOLDS = (0.95 * 0.85 ** torch.arange(42, dtype=torch.float64)).flip(0).float()
#: Rows that fit one stage's few weights.
FIT_ROWS = 600
#: With many groups, each of those rows is fitted on a sample of so many.
SHORTLIST = 64
#: A stage must put this many rows right beyond its price, or it is more likely luck than worth.
MIN_GAIN = 0.5


@dataclass(frozen=True)
class Cost:
    """What a chart takes, in any one unit of time.

    Attributes:
        row: For each input, without its shared body.
        call: For each call, however few inputs it has.
        body: A name shared by the charts that compute one frozen body once.
        body_row: What that body takes for each input.
    """

    row: float
    call: float = 0.0
    body: str | None = None
    body_row: float = 0.0


@dataclass(frozen=True)
class Option:
    """A cascade, with its mean cost for an input and the accuracy that it is expected to lose.

    Attributes:
        shares: Per stage, the share of the inputs that it is asked about.
    """

    stages: tuple[Stage, ...]
    shares: tuple[float, ...]
    cost: float
    loss: float

    @property
    def order(self) -> tuple[str, ...]:
        """The charts' names."""
        return tuple(stage.chart for stage in self.stages)


@dataclass(frozen=True)
class State:
    """A cascade as it leaves the rows.

    Attributes:
        probabilities: (classes, rows).
        regret: (rows,) how much less likely the teacher finds its answer than the teacher's own.
        bodies: Per shared body, the (rows,) mask of where it has been computed.
    """

    option: Option
    probabilities: Tensor
    regret: Tensor
    bodies: Mapping[str | None, Tensor]


class Trials:
    """Takes the teacher's (rows, classes) probabilities, and how many inputs will share each call.

    With a ``decision``, answers are chosen and valued as it does, and not by their probability. With
    ``by_log_loss``, the probabilities themselves are valued.
    """

    def __init__(
        self,
        evidence: Evidence,
        teacher: Tensor,
        costs: Mapping[str, Cost],
        batch: int,
        decision: Decision | None = None,
        by_log_loss: bool = False,
    ) -> None:
        self.atlas = evidence.atlas
        self.costs = costs
        self.batch = batch
        self.decision = decision
        self._teacher = teacher.T.contiguous() if by_log_loss else None
        self.min_gain = MIN_GAIN / len(teacher)
        worth = self._worth(teacher.T)
        self._shortfall = (worth.amax(0) - worth).contiguous()
        self._said = {name: read(evidence.logits[name]) for name in self.atlas.charts}
        self._knows = {name: flat_target(targets) for name, targets in self.atlas.charts.items()}
        self._needed = frozenset(self.atlas.in_scope)
        families = set(self.atlas.charts.values())
        self._group = {each: groups_of(each, teacher.shape[1]) for each in families}
        self._wanted = {each: group_masses(teacher.T, self._group[each], len(each)) for each in families}
        # Each chart's latest weights, from which its next fit needs only a step or two.
        self._weights: dict[str, Tensor] = {}
        self._shortlists: dict[str, tuple[Tensor, Tensor]] = {}
        self._asked: tuple[State, Targets, tuple[Tensor, Tensor]] | None = None
        self._best: dict[int, Option] = {}
        uniform = torch.full_like(self._shortfall, 1 / teacher.shape[1])
        regret = self._regret(uniform, torch.arange(len(teacher))) if by_log_loss else self._shortfall.mean(0)
        self.empty = State(Option((), (), 0.0, float(regret.mean())), uniform, regret, {})

    def _worth(self, probabilities: Tensor) -> Tensor:
        """What each answer earns, (classes, rows). Under a prior, a row counts as often as it would occur."""
        if (decision := self.decision) is None:
            return probabilities
        return decision.worth(
            probabilities.T * (1 if decision.prior is None else decision.prior / decision.mix)
        ).T

    def _regret(self, probabilities: Tensor, rows: Tensor) -> Tensor:
        """What the teacher expects some rows' (classes, rows) probabilities to lose, (rows,)."""
        if self._teacher is not None:
            teacher = take_last(self._teacher, rows)
            return teacher.xlogy(teacher / probabilities.clamp(min=LEAST_PROBABILITY)).sum(0)
        worth = self._worth(probabilities)
        leading = torch.eq(worth, worth.amax(0), out=torch.empty_like(worth))
        return (leading * take_last(self._shortfall, rows)).sum(0) / leading.sum(0)

    def frontier(self) -> list[Option]:
        """The cascades tried that know every class and that no cheaper one equals, cheapest first.

        Each loss includes one standard error, since the best of many trials is also the luckiest.
        """
        kept: list[Option] = []
        for _, option in sorted(self._best.items()):
            if not kept or option.loss < kept[-1].loss - self.min_gain:
                kept.append(option)
        return kept

    def extend(self, state: State, name: str, price: float) -> State:
        """The state with one more stage at its best threshold, or the same state if no threshold pays."""
        targets = self.atlas.charts[name]
        cost = self.costs[name]
        before = state.option
        group = self._group[targets]
        n_rows = len(state.regret)
        opening = not before.stages
        masses, doubts = self._masses(state, targets)
        # A row gains hardly more than its doubt, so those with less doubt than the price are not tried.
        thresholds = torch.zeros(1) if opening else THRESHOLDS[price * cost.row <= THRESHOLDS]
        highest = torch.bucketize(doubts, thresholds, right=True) - 1
        if not len(rows := (highest >= 0).nonzero().squeeze(1)):
            return state
        masses = take_last(masses, rows)
        highest = highest[rows]
        old = state.regret[rows]
        table = terms(masses, take_last(self._said[name], rows), self.atlas.is_full(name))
        weights = self._fit(name, table, rows, doubts[rows], opening)
        revised = revise(take_last(state.probabilities, rows), masses, group, table, weights)
        regret = self._regret(revised, rows)
        computed = state.bodies.get(cost.body, torch.zeros(n_rows, dtype=torch.bool))

        def above(values: Tensor | None) -> Tensor:
            return highest.bincount(values, len(thresholds)).double().flip(0).cumsum(0).flip(0) / n_rows

        shares = above(None)
        losses = before.loss + above(regret - old)
        spent = cost.row * shares + cost.call / self.batch * (1 - (1 - shares) ** self.batch)
        if cost.body is not None:
            spent += cost.body_row * above((~computed[rows]).float())
        total, best = (losses + price * spent).min(0)
        if total >= before.loss - self.min_gain and not opening:
            return state

        def option(place: int) -> Option:
            stage = Stage(name, float(thresholds[place]), tuple(weights.tolist()))
            spend = before.cost + float(spent[place])
            loss = float(losses[place])
            return Option((*before.stages, stage), (*before.shares, float(shares[place])), spend, loss)

        if self._knows[name].union(*map(self._knows.__getitem__, before.order)) >= self._needed:
            squares = float(state.regret.square().mean()) + above(regret.square() - old.square())
            cautious = losses + ((squares - losses.square()).clamp(min=0) / n_rows).sqrt()
            # The stricter thresholds are kept too: they are the cheaper cascades that a budget may need.
            for place, (spend, loss) in enumerate(zip(spent.tolist(), cautious.tolist(), strict=True)):
                percent = round(100 * math.log(before.cost + spend))
                if place >= best and spend and loss < getattr(self._best.get(percent), "loss", math.inf):
                    self._best[percent] = replace(option(place), loss=loss)
        asked = (highest >= best).nonzero().squeeze(1)
        rows = rows[asked]
        return State(
            option(int(best)),
            state.probabilities.scatter(1, rows.expand(len(revised), -1), take_last(revised, asked)),
            state.regret.scatter(0, rows, regret[asked]),
            {**state.bodies, cost.body: computed.index_fill(0, rows, True)},
        )

    def _masses(self, state: State, targets: Targets) -> tuple[Tensor, Tensor]:
        """The (groups, rows) masses and the (rows,) doubts. Several charts in a row ask for the same."""
        if self._asked is None or self._asked[0] is not state or self._asked[1] != targets:
            masses = group_masses(state.probabilities, self._group[targets], len(targets))
            self._asked = state, targets, (masses, doubt(masses))
        return self._asked[2]

    def _shortlist(self, name: str, n_groups: int) -> tuple[Tensor, Tensor]:
        """(shortlist, rows) groups, the likelier ones drawn more often, and each one's chance of that."""
        if name not in self._shortlists:
            likely = self._wanted[self.atlas.charts[name]][:n_groups] + 0.2 / n_groups
            likely[: len(self._said[name])] += self._said[name]
            luck = 1 - torch.rand(
                likely.shape, dtype=likely.dtype, generator=torch.Generator().manual_seed(0)
            )
            priority, groups = (likely / luck).topk(SHORTLIST + 1, dim=0)
            chance = (likely.gather(0, groups[:-1]) / priority[-1]).clamp(max=1)
            self._shortlists[name] = groups[:-1].contiguous(), chance
        return self._shortlists[name]

    def _fit(self, name: str, table: Tensor, rows: Tensor, doubts: Tensor, opening: bool) -> Tensor:
        """Fit on the more doubtful rows, which are the likeliest to be asked about."""
        doubtful = doubts >= min(0.1, float(doubts.max()) / 2)
        sample = doubtful.nonzero()[: FIT_ROWS * (4 if opening else 1), 0]
        wanted = take_last(self._wanted[self.atlas.charts[name]], rows[sample])[: table.shape[1]]
        start = self._weights.get(name, torch.tensor([0.5, 0, 0.5, 0, 0, 1, 0, 0])[: len(table)])
        if len(wanted) <= 4 * SHORTLIST:
            weights = fit_weights(take_last(table, sample), wanted, start)
        else:
            groups, chance = (take_last(each, rows[sample]) for each in self._shortlist(name, len(wanted)))
            wanted = wanted.gather(0, groups) / chance
            weights = fit_weights(table[:, groups, sample], wanted / wanted.sum(0), start, -chance.log())
        if not opening:
            self._weights[name] = weights
        return weights
