"""Ways in which inputs change after deployment. Images come normalised, as the projects take them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from experiments.datasets import WORDS


def _blur(images: Tensor, size: int) -> Tensor:
    return functional.avg_pool2d(functional.pad(images, [size // 2] * 4, "replicate"), size, 1)


def _covered(images: Tensor) -> Tensor:
    images = images.clone()
    images[..., 10:20, 10:20] = 0
    return images


def _some(tokens: Tensor, share: float) -> Tensor:
    return (torch.rand(tokens.shape) < share) & (tokens > 0)


IMAGES: dict[str, Callable[[Tensor], Tensor]] = {
    "inverted": lambda x: 0.4 - x,
    "moved by 3": lambda x: x.roll((3, 3), (-2, -1)),
    "moved by 6": lambda x: x.roll((6, 6), (-2, -1)),
    "a little noise": lambda x: x + 0.2 * torch.randn_like(x),
    "much noise": lambda x: x + 0.5 * torch.randn_like(x),
    "blurred": lambda x: _blur(x, 3),
    "blurred more": lambda x: _blur(x, 5),
    "darker": lambda x: 0.6 * (x + 1.8) - 1.8,
    "brighter": lambda x: (x + 0.8).clamp(max=2.2),
    "low contrast": lambda x: 0.5 * x,
    "turned": lambda x: x.rot90(1, (-2, -1)),
    "upside down": lambda x: x.flip(-2),
    "partly covered": _covered,
}
TEXT: dict[str, Callable[[Tensor], Tensor]] = {
    "30% unknown words": lambda x: x.masked_fill(_some(x, 0.3), 1),
    "60% unknown words": lambda x: x.masked_fill(_some(x, 0.6), 1),
    "30% other words": lambda x: x.where(~_some(x, 0.3), torch.randint_like(x, 2, WORDS)),
    "cut to 6 words": lambda x: x * (torch.arange(x.shape[1]) < 6),
    "another vocabulary": lambda x: torch.cat([torch.arange(2), 2 + torch.randperm(WORDS - 2)])[x],
}
