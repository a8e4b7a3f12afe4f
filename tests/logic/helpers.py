import itertools

import pytest
import torch
from torch import nn

from logifold import logic


def seeds(quick):
    """A few seeds for every run, and more for the long one."""
    return [pytest.param(seed, marks=[pytest.mark.long] * (seed >= quick)) for seed in range(quick + 3)]


def network(sizes, activation=nn.ReLU, seed=0, whole=False):
    """A random float64 network. With whole weights, torch computes it exactly on `grid`."""
    generator, layers = torch.Generator().manual_seed(seed), []
    for inputs, outputs in itertools.pairwise(sizes):
        layer = nn.Linear(inputs, outputs).double().requires_grad_(False)
        for parameter in layer.parameters():
            parameter.normal_(generator=generator)
            if whole:
                parameter.round_()
        layers += [layer, activation()]
    return nn.Sequential(*layers[:-1])


def grid(dimension=2, reach=3):
    """Halves, many of which lie on the walls of whole-numbered guards."""
    axis = torch.arange(-2 * reach, 2 * reach + 1, dtype=torch.float64) / 2
    return torch.cartesian_prod(*[axis] * dimension).reshape(-1, dimension)


def cloud(rows, dimension=2, seed=0):
    return torch.randn(rows, dimension, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def whole_affine(random, functions, dimension=2):
    return logic.Affine(random.integers(-2, 3, (functions, dimension)), random.integers(-2, 3, functions))


def random_graph(random, values=2, depth=2):
    if depth == 0:
        return int(random.integers(values))
    functions = int(random.integers(1, 3))
    patterns = map("".join, itertools.product("+-", repeat=functions))
    arrows = {pattern: random_graph(random, values, depth - 1) for pattern in patterns}
    return logic.Graph(whole_affine(random, functions), arrows)
