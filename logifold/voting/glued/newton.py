"""Newton's method for a softmax model with a Gaussian prior, and weights that may be bounded at zero."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

#: Stop when a step promises to gain less than this many nats over all the rows together.
TOLERANCE = 0.005
#: Most weights that may leave zero in an early step. The Hessian leaves out the rest, so it stays small.
ENTRANTS = 24
MAX_STEPS = 100
#: Values in one block of the Hessian's sum, sized to stay in the cache.
BLOCK_VALUES = 2**19
#: The strengths of `Prior.tie` that are tried.
TIES = (10.0, 100.0, 1e3, 1e4, 1e5)
#: Choosing the tie takes the whole Hessian, so it is skipped for more weights than this.
MAX_TIED = 1536


@dataclass(frozen=True)
class Prior:
    """What is believed of the weights before any row is seen. Tensors are (weights,).

    Attributes:
        mean: The centre, in float64.
        precision: One over the variance, in float64.
        signed: Whether the weight may be negative.
        family: A number shared by weights that play the same part, and have the same precision.
        tie: How many times harder a weight is drawn to move with its family than to stay at the centre.
    """

    mean: Tensor
    precision: Tensor
    signed: Tensor
    family: Tensor
    tie: float = 0.0

    def gradient(self, weights: Tensor) -> Tensor:
        """The gradient of `loss`."""
        shift = weights - self.mean
        average = (self.family.bincount(shift) / self.family.bincount())[self.family]
        return self.precision * (shift + self.tie * (shift - average))

    def loss(self, weights: Tensor) -> float:
        """Minus the logarithm of the density, up to a constant."""
        return float(self.gradient(weights) @ (weights - self.mean)) / 2

    def hessian(self, places: Tensor) -> Tensor:
        """The Hessian of `loss` among the weights at some positions."""
        family = self.family[places]
        identity = torch.eye(len(places), dtype=torch.float64)
        averaging = (family[:, None] == family).double() / self.family.bincount()[family]
        return self.precision[places] * (identity + self.tie * (identity - averaging))


def fit_softmax(
    terms: Tensor, offset: Tensor, prior: Prior, groupings: list[Tensor], rows: Tensor | None = None
) -> Tensor:
    """The most probable (weights,), given that each row's right choice has terms and an offset of zero.

    ``terms`` is (weights, choices, rows), and ``offset`` (choices, rows) is added to the scores. ``rows``,
    (rows,), is how much each counts. The problem is convex, so the answer does not depend on the path to it.

    Free weights suit charts of unlike quality, but among equals they only fit noise and lose to the plain
    average. So Akaike's criterion then chooses one of the ``groupings`` for `Prior.family`, and its tie.
    """
    weights = _descend(terms, offset, rows, prior, torch.zeros_like(prior.mean))
    groupings = [family for family in groupings if len(family.unique()) < len(weights)]
    if len(weights) > MAX_TIED or not groupings:
        return weights
    _, probabilities = _evaluate(terms, offset, rows, weights)
    everything = torch.arange(len(weights))
    gradient = (terms.flatten(1) @ probabilities.flatten()).double()
    hessian = _hessian(terms, everything, probabilities)

    def criterion(tied: Prior) -> float:
        """The loss expected on new rows, by the quadratic model around the untied weights."""
        total = hessian + tied.hessian(everything)
        linear = total @ weights - gradient - tied.gradient(weights)
        moved = solve_bounded(total, linear, prior.signed, prior.signed | (weights > 0))
        step = moved - weights
        free = moved != 0
        freedom = torch.linalg.solve(total[free][:, free], hessian[free][:, free]).trace()
        return float(gradient @ step + step @ hessian @ step / 2 + freedom)

    # A tie gives every chart some weight, and so a forward pass; it must earn that with a nat.
    priors = [prior, *(replace(prior, family=family, tie=tie) for family in groupings for tie in TIES)]
    best = min(priors, key=lambda tied: criterion(tied) + bool(tied.tie))
    return _descend(terms, offset, rows, best, weights, hessian) if best.tie else weights


def _evaluate(terms: Tensor, offset: Tensor, rows: Tensor | None, weights: Tensor) -> tuple[float, Tensor]:
    """The cross-entropy summed over the rows, and the (choices, rows) probabilities, both weighted."""
    scores = (weights.float() @ terms.flatten(1)).view_as(offset) + offset
    normalizer = scores.logsumexp(0)
    # The floor keeps products clear of denormal numbers, which are far slower.
    probabilities = (scores - normalizer).clamp_(min=-30).exp_()
    if rows is not None:
        normalizer = normalizer * rows
        probabilities = probabilities * rows
    return float(normalizer.double().sum()), probabilities


def _descend(
    terms: Tensor,
    offset: Tensor,
    rows: Tensor | None,
    prior: Prior,
    weights: Tensor,
    known: Tensor | None = None,
) -> Tensor:
    """Take Newton steps from the weights. A ``known`` Hessian of the cross-entropy serves for every step."""
    loss, probabilities = _evaluate(terms, offset, rows, weights)
    loss += prior.loss(weights)
    for _ in range(MAX_STEPS):
        gradient = (terms.flatten(1) @ probabilities.flatten()).double() + prior.gradient(weights)
        inside = prior.signed | (weights > 0)
        if known is None:
            moving = (inside | _entrants(gradient, inside)).nonzero().squeeze(1)
            hessian = _hessian(terms, moving, probabilities) + prior.hessian(moving)
        else:
            moving = torch.arange(len(weights))
            hessian = known + prior.hessian(moving)
        linear = hessian @ weights[moving] - gradient[moving]
        step = -weights
        step[moving] += solve_bounded(hessian, linear, prior.signed[moving], inside[moving])
        if -float(gradient @ step) < TOLERANCE:
            return weights + step
        for halvings in range(12):
            trial = weights + step / 2**halvings
            trial_loss, probabilities = _evaluate(terms, offset, rows, trial)
            if (trial_loss := trial_loss + prior.loss(trial)) < loss:
                break
        else:
            break
        weights = trial
        loss = trial_loss
    return weights


def _entrants(gradient: Tensor, inside: Tensor) -> Tensor:
    """The mask of the weights at zero that gain most by leaving it."""
    pull = torch.where(inside, 0, -gradient).clamp(min=0)
    count = min(max(ENTRANTS, int(inside.sum()) // 2), len(pull))
    return (pull > 0) & (pull >= pull.topk(count).values[-1])


def _hessian(terms: Tensor, moving: Tensor, probabilities: Tensor) -> Tensor:
    """The covariance of the moving terms under each row's probabilities, summed over the rows."""
    _, n_choices, n_rows = terms.shape
    hessian = torch.zeros(len(moving), len(moving), dtype=torch.float64)
    size = max(64, BLOCK_VALUES // (max(len(moving), 1) * n_choices))
    for start in range(0, n_rows, size):
        block = terms[:, :, start : start + size].index_select(0, moving)
        share = probabilities[:, start : start + size]
        block = block.sub_((block * share).sum(1, keepdim=True) / share.sum(0)).mul_(share.sqrt()).flatten(1)
        hessian += block @ block.T
    # Rounding in float32 must not make the matrix of two equal charts indefinite.
    return hessian + 1e-5 * hessian.diag().diag()


def solve_bounded(hessian: Tensor, linear: Tensor, signed: Tensor, free: Tensor) -> Tensor:
    """Minimize ``x @ hessian @ x / 2 - linear @ x`` with ``x >= 0`` outside the mask ``signed``.

    This is block principal pivoting; ``free`` is a guess at which entries end above their bound.

    >>> no = torch.zeros(2, dtype=torch.bool)
    >>> solve_bounded(torch.eye(2), torch.tensor([3.0, -1.0]), no, no)
    tensor([3., 0.])
    """
    fewest = len(linear) + 1
    patience = 3
    for _ in range(20 * len(linear) + 1):
        solution = torch.zeros_like(linear)
        solution[free] = torch.linalg.solve(hessian[free][:, free], linear[free])
        wrong = torch.where(free, (solution < 0) & ~signed, hessian @ solution - linear < -1e-7)
        count = int(wrong.sum())
        if not count:
            break
        patience = 3 if count < fewest else patience - 1
        fewest = min(count, fewest)
        if patience < 0:
            # Exchanging whole blocks can cycle; exchanging only the last wrong entry cannot.
            wrong[: int(wrong.nonzero()[-1])] = False
        free = free ^ wrong
    return torch.where(signed, solution, solution.clamp(min=0))
