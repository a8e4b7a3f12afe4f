"""Networks without shortcuts: a multilayer perceptron, and the paper's simple CNN."""

from itertools import pairwise
from math import prod

from torch import nn

from logifold.models.reference.classifier import Classifier, Rescale, check_count, check_counts, check_size


def mlp(outputs: int, shape: list[int], *, widths: list[int]) -> Classifier:
    """Fully connected layers with ReLU."""
    check_counts("widths", widths, 65_536, range(17))
    sizes = [prod(shape), *widths]
    check_size(sum(a * b for a, b in pairwise([*sizes, outputs])))
    layers: list[nn.Module] = [Rescale(), nn.Flatten()]
    for before, after in pairwise(sizes):
        layers += [nn.Linear(before, after), nn.ReLU()]
    return Classifier(nn.Sequential(*layers), nn.Linear(sizes[-1], outputs))


def simple_cnn(outputs: int, shape: list[int], *, widths: list[int], hidden: int) -> Classifier:
    """A 3x3 convolution, ReLU and 2x2 pooling for each width, then one hidden layer."""
    check_counts("widths", widths, 4096, range(1, 9))
    check_count("hidden", hidden, 65_536)
    channels, height, width = shape
    shrink = 2 ** len(widths)
    flat = widths[-1] * -(-height // shrink) * -(-width // shrink)
    pairs = list(pairwise([channels, *widths]))
    check_size(sum(9 * a * b for a, b in pairs) + (flat + outputs) * hidden)
    layers: list[nn.Module] = [Rescale()]
    for before, after in pairs:
        # Pooling commutes with ReLU, and leaves it a quarter of the work.
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
    layers += [nn.Flatten(), nn.Linear(flat, hidden), nn.ReLU()]
    return Classifier(nn.Sequential(*layers), nn.Linear(hidden, outputs))
