"""Choosing a cascade for a society, from measured costs and the stored validation outputs."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from numbers import Real
from os import PathLike
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from logifold.deploy.costs import measure_costs, total_cost
from logifold.errors import LogifoldError, listing
from logifold.members.chunk import Voters
from logifold.members.member import check_name
from logifold.members.runner import Build, Runner
from logifold.models.batches import count_inputs, tensors_in
from logifold.society.cascades import save_cascade
from logifold.society.membership import Committee
from logifold.society.society import Society
from logifold.voting.cascade.rule import Cascade
from logifold.voting.cascade.search import search
from logifold.voting.cascade.stage import Stage
from logifold.voting.cascade.trials import Cost, Option
from logifold.voting.cross_fitting import cross_fitted
from logifold.voting.decider import Decider, Opinion
from logifold.voting.evidence import Evidence
from logifold.voting.glued.rule import may_overfit, plain_glued
from logifold.voting.goal import Goal
from logifold.voting.metrics import mean_area
from logifold.voting.operating_point import OperatingPoint, find_operating_point
from logifold.voting.outputs import take_rows
from logifold.voting.rule import Rule
from logifold.voting.rules import DEFAULT_RULE, make_rule
from logifold.voting.scores import paired_metric_interval
from logifold.voting.tuning import fit_decision

DEFAULT_LOSS = 0.001
#: The rows that the search takes, at least and at most. Between these, as many as hold `SEARCH_VALUES`.
SEARCH_ROWS = (1000, 6000)
SEARCH_VALUES = 2**24
#: Fewer rows than this cannot tell one cascade from another.
MIN_ROWS = 20
#: The sets of labels on which an area under a curve is expected.
AREA_DRAWS = 8


@dataclass(frozen=True)
class Aim:
    """What a cascade is to meet, as `compress` takes it. One that makes no sense is refused at once."""

    loss: float | None = None
    budget: float | None = None
    batch: int = 1024

    def __post_init__(self) -> None:
        if self.loss is not None and self.budget is not None:
            raise LogifoldError(
                "Give `loss` or `budget`, not both. The result lists what the other comes to."
            )
        if self.loss is not None and not (isinstance(self.loss, Real) and 0 <= self.loss <= 0.1):
            raise LogifoldError(
                f"`loss` is a fraction from 0 to 0.1, such as 0.003 for 0.3 points, not {self.loss!r}."
            )
        if self.budget is not None and not (isinstance(self.budget, Real) and self.budget > 0):
            raise LogifoldError(f"`budget` must be a positive number of milliseconds, not {self.budget!r}.")
        if not isinstance(self.batch, int) or self.batch < 1:
            raise LogifoldError(f"`batch` must be a whole number from 1, not {self.batch!r}.")

    @property
    def allowed_loss(self) -> float:
        """The loss, or the default one."""
        return DEFAULT_LOSS if self.loss is None else self.loss

    def plain(self) -> dict[str, Any]:
        """As JSON can hold it, which it cannot NumPy's numbers."""
        limits = {"loss": self.loss, "budget": self.budget}
        return {key: float(value) for key, value in limits.items() if value is not None} | {
            "batch": self.batch
        }


@dataclass(frozen=True)
class Choice:
    """One cascade that was considered.

    Attributes:
        members: In the order of asking, each with the share of the inputs that it is asked about.
        milliseconds: What its networks take for an input, on average.
        loss: The accuracy that it is expected to lose against the whole society, as a fraction.
        accuracy: On the rows that chose it.
    """

    members: dict[str, float]
    milliseconds: float
    loss: float
    accuracy: float


@dataclass(frozen=True)
class Compression:
    """What `compress` found.

    Attributes:
        name: The committee that it saved.
        chosen: That committee's cascade.
        choices: The chosen one among cheaper and more accurate ones, cheapest first.
        milliseconds: What an input takes when every member answers it.
        accuracy: The whole society's on the same rows, cross-fitted.
        n_members: How many members there were to choose from.
        n_rows: How many rows chose.
        metric: What each ``accuracy`` here measures. A mean cost has its sign turned, a log loss has not.
    """

    name: str
    chosen: Choice
    choices: list[Choice]
    milliseconds: float
    accuracy: float
    n_members: int
    n_rows: int
    metric: str = "accuracy"


def compress(
    society: Society | str | PathLike[str],
    inputs: Any = None,
    name: str = "fast",
    *,
    loss: float | None = None,
    budget: float | None = None,
    batch: int = 1024,
    committee: Committee = None,
    build: Build | None = None,
    device: str | torch.device | None = None,
    costs: Mapping[str, float] | None = None,
    seed: int = 0,
    rule: str | Rule = DEFAULT_RULE,
) -> Compression:
    """Choose a few members, their order and their exits, and save them as the committee ``name``.

    Args:
        society: A society, or its folder.
        inputs: A batch of raw inputs without labels, on which the members are timed.
        name: The committee, which replaces any of that name.
        loss: The accuracy that may be lost, as a fraction. The default is 0.001, unless there is a budget.
        budget: The milliseconds that an input may take on average.
        batch: How many inputs will be voted on at a time. Few inputs make a short cascade better.
        committee: The members to choose from, if not all the active ones.
        build: The networks that the society cannot rebuild, as for `LogifoldModule`.
        device: Where to time them, if not where the inputs are.
        costs: In place of ``inputs``: per member or run, the milliseconds that an input takes.
        seed: Draws the folds.
        rule: A `Glued` whose metric, costs or prior the cascade is to aim at. `loss` is then in those terms.
            Vote and export with the same rule.
    """
    society = society if isinstance(society, Society) else Society(society)
    check_name(name, "committee")
    aim = Aim(loss, budget, batch)
    result, stages = find_cascade(
        society,
        inputs,
        name,
        aim,
        rule,
        committee=committee,
        build=build,
        device=device,
        costs=costs,
        seed=seed,
    )
    if budget is None and result.chosen.loss > aim.allowed_loss:
        scale, unit = (1, "in log loss") if result.metric == "log_loss" else (100, "points")
        warnings.warn(
            f"No cascade found loses as little as {scale * aim.allowed_loss:g} {unit}. The most accurate is "
            f"kept, and is expected to lose {scale * result.chosen.loss:.2g}.",
            stacklevel=2,
        )
    save_cascade(society, name, stages, aim=aim.plain())
    return result


def find_cascade(
    society: Society,
    inputs: Any,
    name: str,
    aim: Aim,
    rule: str | Rule,
    *,
    committee: Committee,
    build: Build | None,
    device: str | torch.device | None,
    costs: Mapping[str, float] | None = None,
    seed: int = 0,
    is_sparing: bool = False,
) -> tuple[Compression, list[Stage]]:
    """`compress`, with nothing saved. If it ``is_sparing``, the labels must bear out each further pass."""
    if (rule := make_rule(rule, society.metric)).compressed(()) is None:
        raise LogifoldError(
            "A cascade imitates the glued vote, and no other. Leave `rule` out, or pass a Glued."
        )
    # The mix of the rows to come is not known yet.
    goal = replace(rule.goal.for_answers(), prior=None if rule.goal.adapts else rule.goal.prior)
    goal.require_fit(society.classes)
    if (inputs is None) == (costs is None):
        raise LogifoldError("Give either a batch of `inputs` to time the members on, or their `costs`.")
    if costs is None:
        if (
            isinstance(inputs, DataLoader)
            or (not hasattr(inputs, "__len__") and not tensors_in(inputs))
            or not count_inputs(inputs)
        ):
            raise LogifoldError("`inputs` must be one batch of raw inputs, as `LogifoldModule` is called on.")
        evidence, measured = _timed(society, committee, inputs, build, check_device(device, inputs))
    else:
        evidence = society.evidence(society.candidates(committee)).sound()
        measured = _given_costs(society, list(evidence.atlas.charts), costs)
    sample, teacher = teacher_sample(evidence.distinct().for_choosing(), seed)
    decision = fit_decision(goal, sample, teacher, lambda: teacher)
    point = find_operating_point(sample, teacher)
    if point and goal.keeps_operating_point:
        decision = point.decision(teacher)
    options = search(sample, teacher, measured, aim.batch, decision, goal.reads_probabilities)
    if goal.metric in ("roc_auc", "average_precision"):
        options = _by_area(options, sample, teacher, goal.name)

    def read(probabilities: Tensor) -> Tensor:
        vote = Decider(sample.atlas, decision)(Opinion(probabilities))
        return goal.read(vote.probabilities, vote.prediction)

    def judge(probabilities: Tensor) -> float:
        judged = goal.judge(sample.labels, read(probabilities), society.classes)
        return -judged if goal.metric == "log_loss" else judged

    chosen = _choose(options, aim.allowed_loss, aim.budget)
    if is_sparing:
        # Plain accuracy would favour whichever cascade finds least of the rare classes.
        judged_by = (
            Goal("balanced_accuracy")
            if point and goal.metric is None and goal.keeps_operating_point
            else goal
        )
        chosen = _fewest_passes(
            options[: options.index(chosen) + 1],
            measured,
            lambda option: read(_probabilities(option, sample)),
            judged_by,
            sample,
        )

    def describe(option: Option) -> Choice:
        shares = dict(zip(option.order, option.shares, strict=True))
        accuracy = judge(_probabilities(option, sample))
        return Choice(shares, milliseconds=option.cost, loss=max(option.loss, 0.0), accuracy=accuracy)

    result = Compression(
        name=name,
        chosen=describe(chosen),
        choices=[describe(option) for option in _thin(options, chosen)],
        milliseconds=total_cost(measured, aim.batch),
        accuracy=judge(teacher),
        n_members=len(measured),
        n_rows=len(sample.labels),
        metric=goal.name,
    )
    return result, _stages_keeping(point, chosen, sample)


def teacher_sample(evidence: Evidence, seed: int) -> tuple[Evidence, Tensor]:
    """Some rows in random order, with (rows, classes) probabilities by glued votes that never saw them."""
    evidence.atlas.require_cover()
    if (n_rows := len(evidence.labels)) < MIN_ROWS:
        raise LogifoldError(
            f"Compressing needs {MIN_ROWS} validation rows beside the calibration rows, and there are "
            f"{n_rows}. Use a larger validation set."
        )
    if evidence.groups is not None and len(evidence.groups.unique()) < 2:
        raise LogifoldError("Compressing needs 2 groups beside the calibration rows. Add more groups.")
    width = sum(map(len, evidence.atlas.charts.values()))
    order = torch.randperm(n_rows, generator=torch.Generator().manual_seed(seed))
    rows = order[: min(max(SEARCH_VALUES // width, SEARCH_ROWS[0]), SEARCH_ROWS[1])]
    sample = replace(
        evidence,
        logits=dict(take_rows(evidence.logits, rows)),
        labels=evidence.labels[rows],
        calibration=evidence.calibration[rows],
        groups=None if evidence.groups is None else evidence.groups[rows],
        weights=None,
    )
    if not may_overfit(evidence):
        with warnings.catch_warnings(action="ignore"):
            return sample, plain_glued().fit(evidence).vote(sample.logits).probabilities
    return sample, cross_fitted(plain_glued, evidence, seed=seed)[rows]


def _probabilities(option: Option, sample: Evidence) -> Tensor:
    """A cascade's (rows, classes) probabilities."""
    cascade = Cascade(option.stages, metric="accuracy").fit(sample.charts(option.order))
    return cascade.vote(sample.logits).probabilities


def _by_area(options: list[Option], sample: Evidence, teacher: Tensor, metric: str) -> list[Option]:
    """The options that no cheaper one equals, with the area that each loses on labels drawn by the teacher.

    An area is no sum over rows, so the search goes by the log loss in its place.
    """
    draws = teacher.multinomial(AREA_DRAWS, True, generator=torch.Generator().manual_seed(0)).T

    def area(probabilities: Tensor) -> float:
        return sum(mean_area(metric, probabilities, labels) for labels in draws) / len(draws)

    whole = area(teacher)
    kept: list[Option] = []
    for option in options:
        loss = whole - area(_probabilities(option, sample))
        if not kept or loss < kept[-1].loss:
            kept.append(replace(option, loss=loss))
    return kept


def _stages_keeping(point: OperatingPoint | None, option: Option, sample: Evidence) -> list[Stage]:
    """The option's stages, with the factors under which they answer as often as the whole society does."""
    plain = {}
    if point:
        probabilities = _probabilities(option, sample)
        plain = asdict(OperatingPoint.matching(point.chart, point.positions, point.shares, probabilities))
    first, *rest = option.stages
    return [replace(first, operating_point=plain), *rest]


def check_device(device: str | torch.device | None, inputs: Any = None) -> torch.device:
    """The device that is named, or else that of the inputs. One that this machine lacks is refused."""
    if device is None:
        return next((tensor.device for tensor in tensors_in(inputs)), torch.device("cpu"))
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError) as error:
        raise LogifoldError(f"There is no device {device!r} here. Use cpu, or one such as cuda:0.") from error


def _timed(
    society: Society, committee: Committee, inputs: Any, build: Build | None, device: torch.device
) -> tuple[Evidence, dict[str, Cost]]:
    """The evidence of the members that can be run, and what each takes."""
    runner = Runner(society, build, device=device)
    evidence = society.evidence(runner.runnable(society.candidates(committee))).sound()
    members = society.members
    return evidence, measure_costs(
        Voters(runner, {name: members[name] for name in evidence.atlas.charts}), inputs
    )


def _given_costs(society: Society, names: list[str], costs: Mapping[str, float]) -> dict[str, Cost]:
    members = society.members
    found: dict[str, Any] = {name: costs.get(name, costs.get(members[name].run)) for name in names}
    if wrong := [
        name for name, cost in found.items() if not (isinstance(cost, Real) and 0 < float(cost) < math.inf)
    ]:
        raise LogifoldError(f"`costs` needs a positive number for {listing(wrong)}, by member or by run.")
    return {name: Cost(float(cost)) for name, cost in found.items()}


def _choose(options: list[Option], loss: float, budget: float | None) -> Option:
    if not options:
        raise LogifoldError(
            "No cascade was found whose members know every class. Add a complete chart or a filter."
        )
    if budget is not None:
        if options[0].cost > budget:
            raise LogifoldError(
                f"The cheapest cascade takes {options[0].cost:.3g} ms for an input, which is over the budget "
                f"of {budget:g}. Raise `budget`, or add a cheaper member."
            )
        return [option for option in options if option.cost <= budget][-1]
    return next((option for option in options if option.loss <= loss), options[-1])


def _fewest_passes(
    options: list[Option],
    costs: Mapping[str, Cost],
    answers: Callable[[Option], Tensor],
    goal: Goal,
    sample: Evidence,
) -> Option:
    """The cascade of fewest passes over which the last one gains only noise. Heads add no pass."""
    by_passes = {len({costs[name].body or name for name in option.order}): option for option in options}
    last = answers(options[-1])

    def is_enough(option: Option) -> bool:
        least_gain = paired_metric_interval(goal, sample.labels, last, answers(option), sample.atlas.classes)[
            1
        ]
        return least_gain <= 0

    return next((option for _, option in sorted(by_passes.items()) if is_enough(option)), options[-1])


def _thin(options: list[Option], chosen: Option) -> list[Option]:
    """The cheapest, the chosen, the most accurate, and between them each that cuts the loss by a third."""
    kept = options[:1]
    for option in options[1:]:
        if option is chosen or option is options[-1] or option.loss < kept[-1].loss * 2 / 3:
            kept.append(option)
    return kept
