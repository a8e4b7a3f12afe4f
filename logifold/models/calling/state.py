"""A network's weights and its mode."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn


@contextmanager
def evaluating(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Put these modules in evaluation mode, then give each its own mode back."""
    modes = {module: module.training for module in modules}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def plain_key(key: str) -> str:
    """A state dict's key without the segments that ``torch.compile`` adds.

    >>> plain_key("net._orig_mod.head.weight")
    'net.head.weight'
    """
    return re.sub(r"(^|(?<=\.))_orig_mod\.", "", key)


def weights_of(network: nn.Module) -> dict[str, Tensor]:
    """The live tensors of a network's state dict, under plain keys."""
    return {plain_key(key): value for key, value in network.state_dict().items() if isinstance(value, Tensor)}
