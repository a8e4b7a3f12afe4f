"""Feed-forward networks as logical graphs (2.2, 2.3) and as fuzzy ones (2.12, 2.13)."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from logifold.errors import LogifoldError
from logifold.logic.fuzzy import Arrow, FuzzyGraph, unchanged
from logifold.logic.graph import Graph, Value
from logifold.logic.guards import Affine, signs_of
from logifold.logic.states import Space

#: The last guard compares every pair of outputs.
MAX_OUTPUTS = 100


class Step(nn.Module):
    """The step activation: 1 from zero up, and 0 below."""

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs >= 0).to(inputs.dtype)


#: A linear layer's map, or an activation's class.
Layer = Affine | type[nn.Module]


def _is(module: Any, *kinds: type[nn.Module]) -> bool:
    """Whether the module computes what one of the kinds does; a subclass with its own `forward` may not."""
    return any(isinstance(module, kind) and type(module).forward is kind.forward for kind in kinds)


def _leaves(module: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(module, nn.Module) and (module._forward_hooks or module._forward_pre_hooks):
        raise LogifoldError(
            f"{name} has a forward hook, which may change what it computes. Remove the hook; "
            "after pruning, call torch.nn.utils.prune.remove."
        )
    if _is(module, nn.Sequential) or isinstance(module, list | tuple | nn.ModuleList):
        for position, child in enumerate(module):
            yield from _leaves(child, f"{name}[{position}]")
    elif not _is(module, nn.Identity, nn.Dropout):
        yield name, module


def _read(
    net: Any, activations: tuple[type[nn.Module], ...], endings: tuple[type[nn.Module], ...]
) -> list[Layer]:
    """Copy the layers, leaving out a last one among ``endings`` that acts on each row's outputs."""
    leaves = list(_leaves(net, "net"))
    if leaves and _is(leaves[-1][1], *endings) and getattr(leaves[-1][1], "dim", None) in (None, 1, -1):
        leaves.pop()
    layers: list[Layer] = []
    width = None
    for name, module in leaves:
        if _is(module, nn.Linear):
            if width not in (None, module.in_features):
                raise LogifoldError(f"{name} takes {module.in_features} inputs, but is given {width}.")
            layers.append(Affine(module.weight, 0 if module.bias is None else module.bias))
            width = module.out_features
        elif _is(module, *activations):
            layers.append(next(kind for kind in activations if _is(module, kind)))
        elif not (_is(module, nn.Flatten) and (module.start_dim, module.end_dim) == (1, -1)):
            raise LogifoldError(
                f"{name} is the unsupported layer {type(module).__name__}. Pass an nn.Sequential or a list "
                f"of Linear, {', '.join(kind.__name__ for kind in activations)}, Flatten, Dropout and "
                "Identity, which may end in a softmax over the outputs."
                + (" `fuzzy_from_network` takes Sigmoid." if _is(module, nn.Sigmoid) else "")
            )
    if width is None:
        raise LogifoldError("The network needs at least one Linear layer.")
    return layers


def _ends(layers: list[Layer]) -> tuple[int, int]:
    """How many inputs and outputs there are."""
    linear = [layer for layer in layers if isinstance(layer, Affine)]
    return linear[0].dimension, len(linear[-1])


def _advance(layers: list[Layer], so_far: Affine | None, dimension: int) -> tuple[Affine, list[Layer]]:
    """Compose the leading linear layers after ``so_far``; ``None`` is the identity."""
    while layers and isinstance(layer := layers[0], Affine):
        so_far = layer if so_far is None else so_far._then(layer)
        layers = layers[1:]
    return Affine(torch.eye(dimension)) if so_far is None else so_far, layers


def _activate(kind: Layer, guard: Affine, pattern: str) -> Affine:
    """What a ReLU or a step makes of the guard inside one of its chambers."""
    active = signs_of(pattern)
    return guard._masked(active) if kind is nn.ReLU else Affine(torch.zeros_like(guard.weight), active)


def from_network(net: nn.Module | list[nn.Module]) -> Graph:
    """The graph of the position of a network's largest output, ties going to the first.

    It is exactly the function that the present weights define over the real numbers. A single output is the
    logit of the second of two classes.

    >>> net = nn.Sequential(nn.Linear(2, 300), nn.ReLU(), nn.Linear(300, 3)).double()
    >>> points = torch.randn(5, 2, dtype=torch.float64)
    >>> torch.equal(from_network(net)(points), net(points).argmax(1))
    True
    """
    layers = _read(net, (nn.ReLU, Step), (nn.Softmax, nn.LogSoftmax, nn.Sigmoid))
    dimension, outputs = _ends(layers)
    if outputs > MAX_OUTPUTS:
        raise LogifoldError(f"The network has {outputs:,} outputs; the limit is {MAX_OUTPUTS}.")
    if outputs == 1:
        layers = [*layers, Affine([[0], [1]])]
        outputs = 2
    first, second = torch.triu_indices(outputs, outputs, 1)
    layers.append(Affine(torch.eye(outputs)[first] - torch.eye(outputs)[second]))

    def vertex(layers: list[Layer], so_far: Affine | None) -> Graph:
        guard, rest = _advance(layers, so_far, dimension)

        def head(pattern: str) -> Graph | Value:
            if not rest:
                return int(first.where(signs_of(pattern), second).bincount().argmax())
            following = vertex(rest[1:], _activate(rest[0], guard, pattern))
            # Past a step nothing depends on the input, so any point shows the way to the sink.
            return int(following(torch.zeros(1, dimension))) if rest[0] is Step else following

        return Graph._lazy(guard, head, range(outputs))

    return vertex(layers, None)


def fuzzy_from_network(net: nn.Module | list[nn.Module]) -> FuzzyGraph:
    """The fuzzy graph of the softmax of a network's outputs, or of the outputs if a sigmoid ends it.

    A ReLU or step branches, and a sigmoid moves the state into a cube. A single output is the logit of the
    second of two classes.
    """
    layers = _read(net, (nn.ReLU, Step, nn.Sigmoid), (nn.Softmax, nn.LogSoftmax))
    dimension, outputs = _ends(layers)
    if outputs == 1 and layers[-1] is not nn.Sigmoid:
        layers.append(nn.Sigmoid)
    sink = FuzzyGraph((1,) * outputs if layers[-1] is nn.Sigmoid else (outputs - 1,))

    def vertex(space: Space, layers: list[Layer], so_far: Affine | None) -> FuzzyGraph:
        affine, rest = _advance(layers, so_far, len(space))
        branches = bool(rest) and rest[0] is not nn.Sigmoid

        def arrow(pattern: str) -> Arrow:
            if branches:
                return unchanged, vertex(space, rest[1:], _activate(rest[0], affine, pattern))
            if not rest:
                return lambda x: affine(x).softmax(1)[:, 1:], sink
            return lambda x: affine(x).sigmoid(), vertex((1,) * len(affine), rest[1:], None) if rest[
                1:
            ] else sink

        return FuzzyGraph._lazy(space, affine if branches else None, arrow, [sink])

    return vertex((None,) * dimension, layers, None)
