"""The ResNets for small images of He, Zhang, Ren and Sun, in the two versions that the paper trains."""

from torch import nn

from logifold.errors import LogifoldError
from logifold.models.reference.classifier import Classifier, Rescale, Residual, check_count


def resnet_v1(outputs: int, shape: list[int], *, depth: int) -> Classifier:
    """Three stages of two-layer blocks, 16, 32 and 64 wide; ``depth`` is 6n + 2."""
    blocks = _blocks_per_stage(depth, 6)
    layers = [Rescale(), _convolution(shape[0], 16, 3), *_activation(16)]
    before = 16
    for stage, width in enumerate((16, 32, 64)):
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            branch = [
                _convolution(before, width, 3, stride),
                *_activation(width),
                _convolution(width, width, 3),
                nn.BatchNorm2d(width),
            ]
            shortcut = _convolution(before, width, 1, stride) if before != width else None
            layers += [Residual(branch, shortcut), nn.ReLU(inplace=True)]
            before = width
    return _pooled(layers, before, outputs)


def resnet_v2(outputs: int, shape: list[int], *, depth: int) -> Classifier:
    """Three stages of pre-activation bottlenecks, 64, 128 and 256 wide; ``depth`` is 9n + 2."""
    blocks = _blocks_per_stage(depth, 9)
    layers = [Rescale(), _convolution(shape[0], 16, 3), *_activation(16)]
    before = 16
    for stage, (neck, width) in enumerate(((16, 64), (64, 128), (128, 256))):
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            branch = [
                *(_activation(before) if stage or block else []),
                _convolution(before, neck, 1, stride),
                *_activation(neck),
                _convolution(neck, neck, 3),
                *_activation(neck),
                _convolution(neck, width, 1),
            ]
            layers.append(Residual(branch, None if block else _convolution(before, width, 1, stride)))
            before = width
    return _pooled([*layers, *_activation(before)], before, outputs)


def _blocks_per_stage(depth: int, step: int) -> int:
    check_count("depth", depth, 1202, least=step + 2)
    blocks, spare = divmod(depth - 2, step)
    if spare:
        raise LogifoldError(
            f"This ResNet's `depth` must be {step}n + 2, such as {depth - spare} or {depth - spare + step}, "
            f"not {depth}."
        )
    return blocks


def _convolution(before: int, after: int, side: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(before, after, side, stride, side // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return layer


def _activation(width: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]


def _pooled(layers: list[nn.Module], width: int, outputs: int) -> Classifier:
    body = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return Classifier(body, nn.Linear(width, outputs))
