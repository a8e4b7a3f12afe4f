"""Calling a user's network on a user's batch."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from logifold.models.answering import call_network as call_network
from logifold.models.answering import find_outputs as find_outputs
from logifold.models.batches import Unpack as Unpack
from logifold.models.batches import count_inputs as count_inputs
from logifold.models.batches import labelled as labelled
from logifold.models.batches import map_tensors as map_tensors
from logifold.models.batches import split_batch as split_batch
from logifold.models.batches import take_inputs as take_inputs
from logifold.models.batches import tensors_in as tensors_in
from logifold.models.copying import bare_network as bare_network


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
