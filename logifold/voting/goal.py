"""What the user wants of a vote, checked once as it is given and again against the classes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from logifold.errors import LogifoldError, listing
from logifold.voting.metrics import PROBABILITY_METRICS, Metric, check_metric, metric_name, score
from logifold.voting.targets import ClassName

#: A matrix of costs grows with the square of the classes.
MAX_COST_CLASSES = 4096
_COSTS = "`costs` must be a matrix of (label, answer), or a table such as {'sick': {'well': 10}}"
_PRIOR = "`prior` must be 'uniform', 'adapt', or a share of 0 or more for each class"


@dataclass(frozen=True)
class Goal:
    """The settings that `Glued` documents, with arrays and data frames as plain data."""

    metric: Metric | None = None
    costs: Any = None
    prior: Any = None
    per_class: bool = False
    strangers: float | None = None
    on_shift: str = "withhold"

    @classmethod
    def checked(
        cls, metric: Any, costs: Any, prior: Any, per_class: Any, strangers: Any, on_shift: Any = None
    ) -> "Goal":
        """Make every check that needs no classes."""
        metric = None if metric is None else check_metric(metric)
        goal = cls(
            metric, _plain_costs(costs), _plain_prior(prior), per_class, strangers, check_on_shift(on_shift)
        )
        if costs is not None and goal.judged_by != "accuracy":
            raise LogifoldError("Give `metric` or `costs`, not both: each says what the vote is judged by.")
        if not isinstance(per_class, bool):
            raise LogifoldError(f"`per_class` must be true or false, not {per_class!r}.")
        if strangers is not None and not (_is_number(strangers) and 0 < strangers <= 0.5):
            raise LogifoldError(
                "`strangers` is the share of ordinary rows that may be turned away, above 0 and at most 0.5, "
                f"such as 0.01, not {strangers!r}."
            )
        return goal

    @property
    def judged_by(self) -> Metric:
        """The metric, which is accuracy if none was given."""
        return "accuracy" if self.metric is None else self.metric

    @property
    def reads_probabilities(self) -> bool:
        """Whether the metric judges the probabilities, and so asks nothing of the answers."""
        return self.metric in PROBABILITY_METRICS

    @property
    def tunes_answers(self) -> bool:
        """Whether the metric is one for which the likeliest class is not the best answer."""
        return self.judged_by != "accuracy" and not self.reads_probabilities

    @property
    def sign(self) -> int:
        """-1 if lower is better, and else 1. Times what `judge` gives, it is the figure to show."""
        return -1 if self.costs is not None or self.metric == "log_loss" else 1

    @property
    def moves_answers(self) -> bool:
        """Whether it asks for answers other than the likeliest class under the validation set's mix."""
        return self.tunes_answers or self.costs is not None or self.prior is not None

    @property
    def keeps_operating_point(self) -> bool:
        """Whether nothing was asked of the answers, so that what training chose for them stands."""
        return (self.metric is None or self.reads_probabilities) and not self.moves_answers

    @property
    def adapts(self) -> bool:
        """Whether the mix of classes is estimated from a whole pass."""
        return self.prior == "adapt"

    def for_answers(self) -> "Goal":
        """Without the settings that only say which answers are accepted."""
        return Goal(self.metric, self.costs, self.prior)

    @property
    def name(self) -> str:
        """What answers are judged by."""
        return metric_name(self.judged_by) if self.costs is None else "cost"

    def signature(self) -> dict[str, Any] | None:
        """Plain data on all that shapes a fit, unless the metric is a function."""
        if callable(self.metric):
            return None
        return {key: value for key, value in asdict(self).items() if key != "on_shift"}

    def require_fit(self, classes: Sequence[ClassName]) -> None:
        """Refuse costs or a prior that do not suit the classes, before any long work."""
        self.cost_matrix(classes)
        self.shares(classes)

    def cost_matrix(self, classes: Sequence[ClassName]) -> Tensor | None:
        """(label, answer). What a table leaves out costs 0 if it is right and 1 if it is wrong."""
        if self.costs is None:
            return None
        if (size := len(classes)) > MAX_COST_CLASSES:
            raise LogifoldError(f"`costs` takes at most {MAX_COST_CLASSES:,} classes, not {size:,}.")
        if isinstance(self.costs, list):
            if (shape := (len(self.costs), len(self.costs[0]))) != (size, size):
                raise LogifoldError(
                    f"`costs` is shaped {shape}, but there are {size} classes. Give it a row for each label "
                    f"and a column for each answer, in the order {listing(classes)}."
                )
            return torch.tensor(self.costs, dtype=torch.float32)
        matrix = 1 - torch.eye(size, dtype=torch.float32)
        for label, row in zip(_positions(self.costs, classes, "costs"), self.costs.values(), strict=True):
            matrix[label, _positions(row, classes, "costs")] = matrix.new_tensor(list(row.values()))
        return matrix

    def shares(self, classes: Sequence[ClassName]) -> Tensor | None:
        """The (classes,) mix that was given, if one was."""
        if self.prior in (None, "adapt"):
            return None
        shares = [1.0] * len(classes) if self.prior == "uniform" else self.prior
        if isinstance(shares, dict):
            _positions(shares, classes, "prior")
            if missing := [name for name in classes if str(name) not in shares]:
                raise LogifoldError(f"`prior` has no share for {listing(missing)}. Give each class one.")
            shares = [shares[str(name)] for name in classes]
        if len(shares) != len(classes):
            raise LogifoldError(f"`prior` has {len(shares)} shares, but there are {len(classes)} classes.")
        return torch.tensor(shares, dtype=torch.float32) / sum(shares)

    def read(self, probabilities: Tensor, answers: Tensor | None = None) -> Tensor:
        """What `judge` takes: the (rows, classes) probabilities, or (rows,) answers, by default likeliest."""
        if self.reads_probabilities:
            return probabilities
        return probabilities.argmax(1) if answers is None else answers

    def judge(self, labels: Tensor, answers: Tensor, classes: Sequence[ClassName]) -> float:
        """The metric or mean cost of what `read` gives. Higher is better, so a loss has its sign turned."""
        if (costs := self.cost_matrix(classes)) is None:
            return score(self.judged_by, labels, answers, classes)
        return -float(costs[labels.cpu(), answers.cpu()].double().mean())


def check_on_shift(on_shift: Any) -> str:
    """Refuse anything but ``withhold`` or ``accept``. ``None`` is the first."""
    if on_shift is not None and not (isinstance(on_shift, str) and on_shift in ("withhold", "accept")):
        raise LogifoldError(f"`on_shift` must be 'withhold' or 'accept', not {on_shift!r}.")
    return on_shift or "withhold"


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _plain(value: Any) -> Any:
    """Lists, dicts keyed by text, and numbers. A data frame or a series goes by its labels."""
    if hasattr(value, "to_dict"):
        value = (value.T if value.ndim == 2 else value).to_dict()
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, Sequence) and not isinstance(value, str) else value


def _values(group: Any) -> list[Any]:
    return list(group.values()) if isinstance(group, dict) else group if isinstance(group, list) else []


def _plain_costs(costs: Any) -> Any:
    if (costs := _plain(costs)) is None:
        return None
    rows = _values(costs)
    sound = rows and all(
        type(row) is type(costs) and row and all(map(_is_number, _values(row))) for row in rows
    )
    if not sound or (isinstance(costs, list) and len(set(map(len, rows))) > 1):
        raise LogifoldError(f"{_COSTS}, of finite numbers, not {costs!r:.120}.")
    return costs


def _plain_prior(prior: Any) -> Any:
    if (prior := _plain(prior)) in (None, "uniform", "adapt"):
        return prior
    if not all(_is_number(share) and share >= 0 for share in _values(prior)) or not sum(_values(prior)):
        raise LogifoldError(f"{_PRIOR}, not {prior!r:.120}.")
    return prior


def _positions(names: Any, classes: Sequence[ClassName], key: str) -> list[int]:
    place = {str(name): position for position, name in enumerate(classes)}
    if unknown := [name for name in names if name not in place]:
        raise LogifoldError(
            f"`{key}` names the unknown class {listing(unknown)}. Choose from {listing(classes)}."
        )
    return [place[name] for name in names]
