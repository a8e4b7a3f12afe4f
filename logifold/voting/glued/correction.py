"""The second stage of the glued vote: a linear correction, as strong as cross-validation allows."""

from typing import NamedTuple

import torch
from torch import Tensor

from logifold.voting.cross_fitting import draw_folds

#: The correction has a weight for each class and output, so it is skipped past either size.
MAX_CLASSES = 100
MAX_OUTPUTS = 1024
#: Fewer rows than this cannot show that a correction helps.
MIN_ROWS = 50
#: Ridge penalties, tried from the strongest until the held-out loss is `PATIENCE` nats above its least.
PENALTIES = (50.0, 15.0, 5.0, 1.5, 0.5, 0.15, 0.05)
PATIENCE = 3.0
#: Nats that the correction must gain, over all the held-out rows together.
MIN_GAIN = 0.25
FOLDS = 4
#: The directions of the outputs that are kept, by variance. The penalty would silence the others.
RANK = 96
#: The constant feature that carries each class's bias, beside features whose variances add up to 1.
INTERCEPT = 0.5


class Correction(NamedTuple):
    """The (classes, outputs) ``matrix``, the (classes,) ``bias``, and `Rule.optimism` summed over rows."""

    matrix: Tensor
    bias: Tensor
    optimism: float


def fit_correction(
    roots: Tensor, scores: Tensor, labels: Tensor, rows: Tensor | None = None, groups: Tensor | None = None
) -> Correction | None:
    """Fit ``scores + matrix @ roots + bias`` to the labels, or return ``None`` if it does not help.

    ``roots`` is (outputs, rows) and ``scores`` (classes, rows). ``rows``, (rows,), is how much each counts,
    and ``groups``, (rows,), keeps rows in one fold.
    """
    matrix = scores.new_zeros(len(scores), len(roots))
    bias = scores.new_zeros(len(scores))
    seen, labels = labels.unique(return_inverse=True)
    scores = scores[seen].log_softmax(0).contiguous()
    centre = roots.mean(1, keepdim=True)
    roots = roots - centre
    variances, directions = torch.linalg.eigh((roots @ roots.T).double() / len(labels))
    basis = (directions[:, -RANK:].T / variances.sum().clamp(min=1e-3).sqrt()).float()
    features = torch.cat([basis @ roots, roots.new_full((1, len(labels)), INTERCEPT)])

    # Model 0 sees every row, and each of the others all but one fold. They are fitted side by side.
    units = torch.arange(len(labels)) if groups is None else groups.cpu().unique(return_inverse=True)[1]
    fold = draw_folds(units, FOLDS, seed=3)
    training = (fold != torch.arange(-1, FOLDS)[:, None]).float() * (1 if rows is None else rows)
    problem = _Ridge(features, scores, labels, training)
    weights = scores.new_zeros(FOLDS + 1, len(seen), len(features))
    path = [weights]
    losses = [problem.held_out_loss(weights)]
    for penalty in PENALTIES:
        weights = problem.solve(weights, penalty)
        path.append(weights)
        losses.append(problem.held_out_loss(weights))
        if losses[-1] > min(losses) + PATIENCE:
            break
    if min(losses) > losses[0] - MIN_GAIN:
        return None
    # On few rows the best penalty is mostly luck, so each counts by its held-out likelihood.
    likelihood = (-torch.tensor(losses, dtype=torch.float64)).softmax(0).float()
    best = torch.tensordot(likelihood, torch.stack(path), 1)
    matrix[seen] = best[0, :, :-1] @ basis
    bias[seen] = best[0, :, -1] * INTERCEPT
    return Correction(matrix, bias - matrix @ centre[:, 0], problem.optimism(best))


class _Ridge:
    """Several ridge-penalized softmax regressions on top of fixed scores, each on its own rows.

    Weights are (models, classes, features), and ``training`` is (models, rows): how much each row counts, or
    0 outside a model's own. The first model has every row.
    """

    def __init__(self, features: Tensor, scores: Tensor, labels: Tensor, training: Tensor) -> None:
        self.features = features
        self.scores = scores
        self.training = training
        self.labels = labels.expand(len(training), 1, -1)
        # Each class's own block of the Hessian at zero preconditions the descent.
        probabilities = scores.clamp(min=-30).exp()
        curvature = probabilities * (1 - probabilities)
        blocks = []
        for weight in curvature:
            rows = weight > 1e-3
            weighted = features[:, rows] * weight[rows].sqrt()
            blocks.append(weighted @ weighted.T)
        self.blocks = torch.stack(blocks)

    def _losses(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Each model's loss on each row, and its probabilities."""
        shifted = scores - scores.amax(1, keepdim=True)
        truth = shifted.gather(1, self.labels)
        odds = shifted.clamp_(min=-30).exp_()
        total = odds.sum(1, keepdim=True)
        return (total.log() - truth).squeeze(1), odds.div_(total)

    def held_out_loss(self, weights: Tensor) -> float:
        """The cross-entropy of every row under the model that did not see it, summed."""
        losses, _ = self._losses(weights @ self.features + self.scores)
        return float((losses * (self.training[0] - self.training)).double().sum())

    def optimism(self, weights: Tensor) -> float:
        """Right answers less their confidence, summed: under the first model, less that when held out."""
        confidence, answers = (weights @ self.features + self.scores).softmax(1).max(1)
        excess = (answers == self.labels[:, 0]).float() - confidence
        held_out = (excess * (self.training == 0)).sum(0)
        return float((excess[0] - held_out).sum())

    def solve(self, weights: Tensor, penalty: float, max_steps: int = 40) -> Tensor:
        """Descend from the weights by preconditioned conjugate gradients, each model with its own steps."""
        inverse = torch.linalg.inv(self.blocks + penalty * torch.eye(len(self.features)).float())

        def dot(left: Tensor, right: Tensor) -> Tensor:
            return (left * right).sum((1, 2), keepdim=True)

        def objective(weights: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
            losses, probabilities = self._losses(scores)
            data = (losses * self.training).double().sum(1)[:, None, None]
            return data + penalty * dot(weights, weights) / 2, probabilities

        scores = weights @ self.features + self.scores
        loss, probabilities = objective(weights, scores)
        direction = last_gradient = torch.zeros_like(weights)
        last_slope = weights.new_ones(len(weights), 1, 1)
        mask = self.training[:, None]
        for _ in range(max_steps):
            residual = (probabilities * mask).scatter_add_(1, self.labels, -mask)
            gradient = residual @ self.features.T + penalty * weights
            descent = -(gradient.transpose(0, 1) @ inverse).transpose(0, 1)
            # Raising every class alike changes no probability, so the optimum has no such part.
            descent = descent - descent.mean(1, keepdim=True)
            slope = -dot(descent, gradient)
            if float(slope.max()) < 0.05:
                break
            direction = (
                descent + (dot(descent, last_gradient - gradient) / last_slope).clamp(min=0) * direction
            )
            last_gradient = gradient
            last_slope = slope.clamp(min=1e-12)
            change = direction @ self.features
            weighted = probabilities * change
            variance = (weighted * change).sum(1, keepdim=True) - weighted.sum(1, keepdim=True).square()
            curvature = dot(variance, mask) + penalty * dot(direction, direction)
            length = -dot(direction, gradient) / curvature.clamp(min=1e-12)
            for _ in range(12):
                trial = weights + length * direction, scores.addcmul(length, change)
                trial_loss, probabilities = objective(*trial)
                worse = trial_loss > loss + 1e-2
                if not worse.any():
                    break
                length = torch.where(worse, length / 2, length)
            (weights, scores) = trial
            loss = trial_loss
        return weights
