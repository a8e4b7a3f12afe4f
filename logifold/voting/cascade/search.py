"""The search for cascades that give most of a society's accuracy at each cost.

It puts a price on time, and minimizes the loss plus the price times the cost: greedily from several openings,
then by small edits. Each price gives one part of the trade between the two.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import chain, zip_longest

from torch import Tensor

from logifold.voting.cascade.trials import Cost, Option, State, Trials
from logifold.voting.decision import Decision
from logifold.voting.evidence import Evidence

MAX_STAGES = 16
MAX_OPENINGS = 8
#: How many times dearer time gets from one round of the search to the next.
PRICE_STEP = 3.0
#: Values that the remembered beginnings of cascades may hold.
CACHE_VALUES = 2**25

Order = tuple[str, ...]
#: Per chart, the merit that it had when it was last tried.
Gains = defaultdict[str, float]


def search(
    evidence: Evidence,
    teacher: Tensor,
    costs: Mapping[str, Cost],
    batch: int,
    decision: Decision | None = None,
    by_log_loss: bool = False,
) -> list[Option]:
    """The cascades found that no cheaper one equals, cheapest first.

    ``teacher`` is the society's (rows, classes) probabilities, for rows in random order. ``batch`` is how
    many inputs will share each call.
    """
    trials = Trials(evidence, teacher, costs, batch, decision, by_log_loss)
    alone = {name: cost.row + cost.body_row + cost.call / batch for name, cost in costs.items()}
    openings = _openings(evidence, alone)
    last_gains = {(name, thrifty): _untried() for name in openings for thrifty in (False, True)}
    # Time starts so cheap that the whole society costs a point, and ends too dear for a second chart.
    price = 0.01 / sum(alone.values())
    order: Order = (openings[0],)
    while price * min(alone.values()) < 0.3:
        round_ = _Round(trials, price)
        best = round_.build(order)
        for (name, thrifty), gains in last_gains.items():
            if price * alone[name] < round_.total(best):
                best = min(best, round_.prune(round_.grow((name,), thrifty, gains)), key=round_.total)
        best = min(best, *map(round_.build, _edits(best.option.order, openings)), key=round_.total)
        order = round_.prune(round_.grow(best.option.order, False, _untried())).option.order
        # The same order at prices nearby fills the gaps between the rounds.
        for power in (-0.6, -0.4, -0.2, 0.2, 0.4):
            state = trials.empty
            for name in order:
                state = trials.extend(state, name, price * PRICE_STEP**power)
        round_.build.cache_clear()
        price *= PRICE_STEP
    return trials.frontier()


def _untried() -> Gains:
    return defaultdict(lambda: math.inf)


def _openings(evidence: Evidence, alone: Mapping[str, float]) -> list[str]:
    """For each kind of targets, the most accurate chart and the best at ever lower costs."""
    atlas = evidence.atlas
    full = [name for name in atlas.charts if atlas.is_full(name)]
    families: dict[frozenset[tuple[int, ...]], list[str]] = {}
    for name in sorted(full or atlas.charts, key=lambda name: (-evidence.accuracy(name), name)):
        family = families.setdefault(frozenset(atlas.charts[name]), [])
        if not family or alone[name] < 0.7 * alone[family[-1]]:
            family.append(name)
    finest_first = (families[key] for key in sorted(families, key=len, reverse=True))
    return [name for name in chain(*zip_longest(*finest_first)) if name is not None][:MAX_OPENINGS]


def _edits(order: Order, openings: list[str]) -> Iterator[Order]:
    """A cheap chart can pay by sparing later ones their inputs, which greed does not see."""
    for name in openings:
        rest = tuple(other for other in order if other != name)
        yield (name, *rest[1:])
        yield from ((*rest[:place], name, *rest[place:])[:MAX_STAGES] for place in (0, 1))


class _Round:
    """The search at one price.

    Attributes:
        build: From an order of charts to its state, without the stages that do not pay.
    """

    def __init__(self, trials: Trials, price: float) -> None:
        self.trials = trials
        self.price = price
        self.build = lru_cache(max(2, CACHE_VALUES // trials.empty.probabilities.numel()))(self._build)

    def _build(self, order: Order) -> State:
        return (
            self.trials.extend(self.build(order[:-1]), order[-1], self.price) if order else self.trials.empty
        )

    def total(self, state: State) -> float:
        """What the search minimizes."""
        option = state.option
        return option.loss + self.price * option.cost + self.trials.min_gain * len(option.stages)

    def grow(self, order: Order, thrifty: bool, last_gains: Gains) -> State:
        """Append the chart that gains most, or if ``thrifty`` most for its cost, until none pays.

        Gains mostly shrink as charts join and as the price rises, so a chart is tried again only while its
        last gain would lead. ``last_gains`` is left as it stands after the first step, for the next round.
        """
        state = self.build(order)
        costs = self.trials.costs
        while len(order := state.option.order) < MAX_STAGES:
            best = state
            most = 0.0
            for name in sorted(
                (name for name in costs if name not in order), key=last_gains.__getitem__, reverse=True
            ):
                if last_gains[name] <= most:
                    break
                longer = self.build((*order, name))
                gain = self.total(state) - self.total(longer)
                spent = longer.option.cost - state.option.cost
                last_gains[name] = gain / spent if thrifty and spent else gain
                if last_gains[name] > most:
                    best = longer
                    most = last_gains[name]
            if best is state:
                break
            state = best
            last_gains = last_gains.copy()
            body = costs[best.option.order[-1]].body
            # The charts on the newcomer's body have just become cheaper.
            last_gains.update(
                (name, math.inf) for name in costs if body is not None and costs[name].body == body
            )
        return state

    def prune(self, state: State) -> State:
        """Drop each stage that later ones have made needless."""
        for name in state.option.order[-2::-1]:
            rest = tuple(other for other in state.option.order if other != name)
            state = min(state, self.build(rest), key=self.total) if rest else state
        return state
