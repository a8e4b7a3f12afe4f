"""Newton's method for a softmax model whose weights have Gaussian priors and may be held at zero or above."""

import torch
from torch import Tensor

#: Stop when a step promises to gain less than this many nats over all the rows together.
TOLERANCE = 0.005
#: Most weights that may leave zero in one step. The Hessian covers only the others, so it stays small.
ENTRANTS = 24
MAX_STEPS = 100
#: Values in one block of the Hessian's sum, sized to stay in the cache.
BLOCK_VALUES = 2**19


def fit_softmax(terms: Tensor, offset: Tensor, mean: Tensor, precision: Tensor, signed: Tensor) -> Tensor:
    """The most probable weights, given that each row's right choice has terms and an offset of zero.

    The problem is convex, so the answer does not depend on the path to it.

    Args:
        terms: (weights, choices, rows), each relative to the row's right choice.
        offset: (choices, rows) added to the scores.
        mean: (weights,) the prior's centre, in float64.
        precision: (weights,) one over the prior's variance.
        signed: (weights,) mask of the weights that may be negative.
    """
    flat = terms.flatten(1)

    def evaluate(weights: Tensor) -> tuple[float, Tensor]:
        scores = (weights.float() @ flat).view_as(offset) + offset
        normalizer = scores.logsumexp(0)
        loss = normalizer.double().sum() + precision @ (weights - mean).square() / 2
        # The floor keeps products clear of denormal numbers, which are a hundred times slower.
        return float(loss), (scores - normalizer).clamp_(min=-30).exp_()

    weights = torch.zeros_like(mean)
    loss, probabilities = evaluate(weights)
    for _ in range(MAX_STEPS):
        gradient = (flat @ probabilities.flatten()).double() + precision * (weights - mean)
        inside = signed | (weights > 0)
        pull = torch.where(inside, 0, -gradient).clamp(min=0)
        # Ties enter together, so that duplicate charts share their weight.
        least = pull.topk(min(max(ENTRANTS, int(inside.sum()) // 2), len(pull))).values[-1]
        moving = (inside | ((pull > 0) & (pull >= least))).nonzero().squeeze(1)
        hessian = _hessian(terms, moving, probabilities) + precision[moving].diag()
        linear = hessian @ weights[moving] - gradient[moving]
        step = -weights
        step[moving] += solve_bounded(hessian, linear, signed[moving], inside[moving])
        if -float(gradient @ step) < TOLERANCE:
            return weights + step
        for halvings in range(12):
            trial = weights + step / 2**halvings
            trial_loss, probabilities = evaluate(trial)
            if trial_loss < loss:
                break
        else:
            break
        weights, loss = trial, trial_loss
    return weights


def _hessian(terms: Tensor, moving: Tensor, probabilities: Tensor) -> Tensor:
    """The covariance of the moving terms under each row's probabilities, summed over the rows."""
    _, n_choices, n_rows = terms.shape
    hessian = torch.zeros(len(moving), len(moving), dtype=torch.float64)
    size = max(64, BLOCK_VALUES // (max(len(moving), 1) * n_choices))
    for start in range(0, n_rows, size):
        block = terms[:, :, start : start + size].index_select(0, moving)
        share = probabilities[:, start : start + size]
        block = block.sub_((block * share).sum(1, keepdim=True)).mul_(share.sqrt()).flatten(1)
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
    fewest, patience = len(linear) + 1, 3
    for _ in range(20 * len(linear) + 1):
        solution = torch.zeros_like(linear)
        solution[free] = torch.linalg.solve(hessian[free][:, free], linear[free])
        wrong = torch.where(free, (solution < 0) & ~signed, hessian @ solution - linear < -1e-7)
        count = int(wrong.sum())
        if not count:
            break
        fewest, patience = min(count, fewest), 3 if count < fewest else patience - 1
        if patience < 0:
            # Exchanging whole blocks can cycle; exchanging only the last wrong entry cannot.
            wrong[: int(wrong.nonzero()[-1])] = False
        free = free ^ wrong
    return torch.where(signed, solution, solution.clamp(min=0))
