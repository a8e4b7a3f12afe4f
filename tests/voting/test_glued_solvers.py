"""The hand-written optimizers, against SciPy's and autograd."""

import pytest
import torch
from scipy.optimize import minimize, nnls

from logifold.voting.glued.correction import _Ridge
from logifold.voting.glued.newton import Prior, _descend, solve_bounded


def reference_minimum(objective, size, bounds=None):
    def value_and_gradient(x):
        x = torch.tensor(x, requires_grad=True)
        value = objective(x)
        return value.item(), torch.autograd.grad(value, x)[0].numpy()

    found = minimize(value_and_gradient, [0.0] * size, jac=True, bounds=bounds, tol=1e-12, method="L-BFGS-B")
    return torch.tensor(found.x)


@pytest.mark.parametrize("seed", range(10))
def test_the_bounded_solver_agrees_with_nonnegative_least_squares(seed):
    torch.manual_seed(seed)
    design = (torch.randn(30, 1) + 0.2 * torch.randn(30, 12)).double()
    response, no = torch.randn(30).double() + design[:, 0], torch.zeros(12, dtype=torch.bool)
    ours = solve_bounded(design.T @ design, design.T @ response, no, no)
    assert torch.allclose(ours, torch.tensor(nnls(design.numpy(), response.numpy())[0]), atol=1e-6)


@pytest.mark.parametrize("tie", [0.0, 30.0])
def test_newton_finds_the_constrained_optimum(tie):
    torch.manual_seed(0)
    terms = torch.randn(40, 4, 300)
    terms, offset = terms - terms[:, :1], torch.zeros(4, 300)
    signed, two = torch.arange(40) < 4, torch.full((40,), 2.0).double()
    prior = Prior(two / 20, two, signed, torch.arange(40) // 4, tie)

    def objective(x):
        spread = x.view(10, 4) - x.view(10, 4).mean(1, keepdim=True)
        penalty = (x - 0.1).square().sum() + tie * spread.square().sum()
        return torch.tensordot(x, terms.double(), 1).logsumexp(0).sum() + penalty

    expected = reference_minimum(objective, 40, [(None if free else 0, None) for free in signed])
    assert torch.allclose(_descend(terms, offset, None, prior, 0 * two), expected, atol=2e-3)


def test_each_ridge_model_finds_the_optimum_of_its_own_rows():
    torch.manual_seed(0)
    features, scores = torch.randn(5, 400), torch.randn(3, 400).log_softmax(0)
    labels = (features[:3] + torch.randn(3, 400)).argmax(0)
    training = torch.stack([torch.ones(400), (torch.arange(400) < 200).float()])
    ours = _Ridge(features, scores, labels, training).solve(torch.zeros(2, 3, 5), 2.0)
    for weights, rows in zip(ours, training.bool(), strict=True):

        def objective(x, rows=rows):
            logits = (x.view(3, 5) @ features.double() + scores).T[rows]
            return torch.nn.functional.cross_entropy(logits, labels[rows], reduction="sum") + x.square().sum()

        assert objective(weights.double()) < objective(reference_minimum(objective, 15)) + 0.1
