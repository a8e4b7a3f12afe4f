"""torchvision's classifiers: in logifold's frame, or bare as a user makes them."""

import warnings
from collections.abc import Callable
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from logifold.errors import LogifoldError, listing
from logifold.models.reference.classifier import Classifier
from logifold.models.structure import structure

PREFIX = "torchvision:"
_WITH_AUXILIARY_HEADS = ("googlenet", "inception_v3")


class Adapt(nn.Module):
    """Gives images the three channels, the size and the normalization that an ImageNet network expects."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, size: list[int] | None) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("deviation", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        if self.size is not None:
            images = functional.interpolate(images, self.size, mode="bilinear")
        return (images - self.mean) / self.deviation


def bare(name: str, outputs: int, **options: Any) -> nn.Module:
    """The classifier exactly as torchvision makes it, with fresh weights."""
    from torchvision import models

    names = models.list_models(module=models)
    if name not in names:
        close = get_close_matches(name, names) or names
        raise LogifoldError(f"torchvision has no classifier {name!r}. It has {listing(close)}.")
    if name in _WITH_AUXILIARY_HEADS:
        options["init_weights"] = False
    return models.get_model(name, weights=None, num_classes=outputs, **options)


def framed(name: str, outputs: int, shape: list[int]) -> Classifier:
    """The classifier for images in 0..1, which are enlarged if it cannot take them as they are."""
    from torchvision import models

    if shape[0] not in (1, 3):
        raise LogifoldError(f"torchvision's classifiers take 1 or 3 channels, not {shape[0]}.")
    body = bare(name, outputs, **({"aux_logits": False} if name in _WITH_AUXILIARY_HEADS else {}))
    if name.startswith(("vit_", "maxvit_")):
        size = [224, 224]
    else:
        least = models.get_model_weights(name).DEFAULT.meta["min_size"]
        size = [max(pair) for pair in zip(shape[1:], least, strict=True)]
    linear = [(key, layer) for key, layer in body.named_modules() if isinstance(layer, nn.Linear)]
    if linear:
        key, head = linear[-1]
        body.set_submodule(key, nn.Identity())
    else:
        head = nn.Linear(outputs, outputs)  # SqueezeNet ends in a convolution.
    return Classifier(nn.Sequential(Adapt(None if size == shape[1:] else size), body), head)


def recognise(module: nn.Module) -> dict[str, Any] | None:
    """The settings that rebuild a bare torchvision classifier, or ``None`` for any other module."""
    family = type(module).__module__
    if not family.startswith("torchvision.models."):
        return None
    from torchvision import models

    weighted = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    if not weighted:
        return None
    outputs, wanted = len(weighted[-1].weight), structure(module)
    for name in models.list_models(module=models):
        if models.get_model_builder(name).__module__ == family and _structure_of(name, outputs) == wanted:
            return {"name": PREFIX + name, "outputs": outputs, "bare": True}
    return None


@lru_cache(maxsize=64)
def _structure_of(name: str, outputs: int) -> list[Any]:
    with torch.random.fork_rng(devices=[]), _Weightless(), warnings.catch_warnings(action="ignore"):
        return structure(bare(name, outputs))


class _Weightless(TorchFunctionMode):
    """Puts weights on the meta device. ``torch.device("meta")`` would also move RegNet's width arithmetic."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return func(*args, **{**(kwargs or {}), **({"device": "meta"} if func is torch.empty else {})})
