"""The body of a user's module, as it is recorded when the module joins."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from logifold.members.feed import Feed
from logifold.members.member import Body, Weights
from logifold.members.precision import Precision
from logifold.models import describe_network
from logifold.models.batches import same_tensors
from logifold.models.copying import bare_network, copy_network
from logifold.models.finding import Found
from logifold.models.hooks import own_hooks
from logifold.models.layout import Layout, Unpack, split_batch
from logifold.models.state import device_of, same_random_state, weights_of


@contextmanager
def stand_in(module: nn.Module, precision: Precision) -> Iterator[nn.Module]:
    """A copy with the same weights, which is evaluated so that the module itself keeps no trace."""
    with torch.inference_mode(False), torch.no_grad(), same_random_state():
        twin = copy_network(bare_network(module, whole=True), shares_weights=True).train().eval()
        with precision.applied(device_of(twin) or torch.device("cpu")):
            yield twin


def body_of(module: nn.Module, key: str, found: Found, feed: Feed) -> Body:
    """With no weights yet. A network that cannot be rebuilt from settings is to be ``build[key]``."""
    network = bare_network(module, found.is_whole)
    settings: dict[str, Any] = describe_network(network) or {"name": "custom", "run": key}
    if network is not bare_network(module):
        settings["whole"] = True
    return Body(settings, found.call, precision=Precision.of(network), data_hooks=_data_hooks(feed))


def network_for(module: nn.Module, body: Body) -> nn.Module:
    """The part of a module whose weights are its body's."""
    return bare_network(module, body.network.get("whole", False))


def weights_for(module: nn.Module, body: Body) -> Weights:
    """The live weights of that part."""
    return weights_of(network_for(module, body))


def _data_hooks(feed: Feed) -> str | None:
    """The data module's class, if its hooks change the batches."""
    if not own_hooks(feed.source):
        return None
    is_changed = not same_tensors(Feed(feed.loader).first(), feed.first())
    return type(feed.source).__name__ if is_changed else None


def unpacker(layout: Layout | None, unpack: Unpack | None) -> Unpack:
    """What gives the inputs and labels of a raw batch. The user's `unpack` may be for after the hooks."""
    return (
        unpack
        if unpack and (layout is None or layout.needs_unpack)
        else partial(split_batch, layouts=[layout])
    )
