"""A small network that learns the most per CPU second, after Keller Jordan's CIFAR-10 airbench."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from logifold.errors import LogifoldError
from logifold.models.reference.classifier import (
    Classifier,
    Rescale,
    Residual,
    check_count,
    check_counts,
    check_size,
)

# Added to each variance, so that directions in which patches barely vary do not become noise.
_VARIANCE_FLOOR = 3e-4
_MOST_PIXELS = 2_000_000


class Whitening(nn.Module):
    """A fixed convolution onto the leading principal components of patches, whitened, with both signs."""

    weight: Tensor
    bias: Tensor

    def __init__(self, channels: int, components: int, patch: int, stride: int) -> None:
        super().__init__()
        self.patch, self.stride = patch, stride
        self.register_buffer("weight", torch.empty(2 * components, channels, patch, patch))
        self.register_buffer("bias", torch.empty(2 * components))
        # Until it is primed, it assumes what holds for most pictures: neighbours and colours are alike.
        neighbours = 0.9 ** (torch.arange(patch)[:, None] - torch.arange(patch)).abs()
        covariance = torch.kron(0.9 + 0.1 * torch.eye(channels), torch.kron(neighbours, neighbours)) / 16
        self._fit(torch.full((len(covariance),), 0.5), covariance)

    def prime(self, images: Tensor) -> None:
        """Fit to a sample of (rows, channels, height, width) images in 0..1, or of uint8."""
        channels = self.weight.shape[1]
        if images.ndim != 4 or not len(images) or images.shape[1] != channels:
            raise LogifoldError(
                f"Priming needs images shaped (rows, {channels}, height, width), not {tuple(images.shape)}."
            )
        rows = max(1, _MOST_PIXELS // (images.shape[2] * images.shape[3]))
        sample = images[:rows].detach().cpu().double() / (255 if images.dtype == torch.uint8 else 1)
        patches = functional.unfold(self._pad(sample), self.patch, stride=2).transpose(0, 1).flatten(1)
        self._fit(patches.mean(dim=1), patches.cov(correction=0))

    def _fit(self, mean: Tensor, covariance: Tensor) -> None:
        variances, directions = torch.linalg.eigh(covariance.double())
        filters = (directions / (variances + _VARIANCE_FLOOR).sqrt()).T[-len(self.weight) // 2 :]
        filters = torch.cat([filters, -filters])
        self.weight.copy_(filters.reshape(self.weight.shape))
        self.bias.copy_(-filters @ mean.double())

    def _pad(self, images: Tensor) -> Tensor:
        spare = self.patch - self.stride
        return functional.pad(images, (spare // 2, spare - spare // 2) * 2, "replicate") if spare else images

    def forward(self, images: Tensor) -> Tensor:
        return functional.conv2d(self._pad(images), self.weight, self.bias, self.stride)


class GlobalMaximum(nn.Module):
    """Maps (rows, channels, height, width) to (rows, channels)."""

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.max_pool2d(inputs, inputs.shape[2:]).flatten(1)


def fast(
    outputs: int,
    shape: list[int],
    *,
    widths: list[int],
    depths: list[int],
    pools: list[int],
    patch: int,
    stride: int,
    components: int,
) -> Classifier:
    """A whitening stem, then for each width a block of ``depth`` convolutions, pooled after the first."""
    check_counts("widths", widths, 4096, range(1, 9))
    check_counts("depths", depths, 16, range(len(widths), len(widths) + 1))
    check_counts("pools", pools, 4, range(len(widths), len(widths) + 1))
    check_count("patch", patch, 8, least=2)
    check_count("stride", stride, patch)
    check_count("components", components, 256)
    check_size(
        sum(9 * width**2 * depth for width, depth in zip(widths, depths, strict=True)) + widths[-1] * outputs
    )
    components = min(components, shape[0] * patch**2)
    layers: list[nn.Module] = [Whitening(shape[0], components, patch, stride), nn.SiLU()]
    before = 2 * components
    for width, depth, pool in zip(widths, depths, pools, strict=True):
        layers.append(_convolution(before, width))
        if pool > 1:
            layers.append(nn.MaxPool2d(pool, ceil_mode=True))
        layers += _activation(width)
        rest = [
            layer for _ in range(depth - 1) for layer in (_convolution(width, width), *_activation(width))
        ]
        layers += [Residual(rest)] if depth > 2 else rest
        before = width
    body = nn.Sequential(*layers, GlobalMaximum(), Rescale(0.0, 0.25))
    return Classifier(body, nn.Linear(before, outputs))


def _convolution(before: int, after: int) -> nn.Module:
    layer = nn.Conv2d(before, after, 3, padding=1, bias=False)
    # Starting near the identity lets the whitened signal reach every layer from the first step.
    nn.init.dirac_(layer.weight.data[:before])
    return layer


def _activation(width: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(width, momentum=0.3), nn.SiLU()]


def prime_network(net: nn.Module, images: Tensor) -> None:
    """Fit a fresh network's whitening stem, if it has one, to (rows, channels, height, width) images.

    The result is in the network's ``state_dict``. Priming a trained network spoils it.
    """
    for module in net.modules():
        if isinstance(module, Whitening):
            module.prime(images)
