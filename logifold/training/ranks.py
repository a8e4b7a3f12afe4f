"""Agreeing across DDP ranks, and counting every sample exactly once."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from lightning import Trainer
from torch import Tensor, distributed
from torch.utils.data import DistributedSampler

from logifold.errors import LogifoldError

T = TypeVar("T")


def from_every_rank(trainer: Trainer, value: T) -> list[T]:
    """Each rank's value, in rank order. Call it on every rank, with tensors on the CPU."""
    if trainer.world_size == 1:
        return [value]
    values: list[Any] = [None] * trainer.world_size
    distributed.all_gather_object(values, value)
    return values


def on_rank_zero(trainer: Trainer, action: Callable[[], T]) -> T:
    """Act on rank 0 while the others wait. All get its result, or all raise its refusal."""
    if trainer.world_size == 1:
        return action()
    outcome: Any = None
    if trainer.is_global_zero:
        try:
            outcome = action()
        except LogifoldError as error:
            outcome = error
    outcome = trainer.strategy.broadcast(outcome)
    if isinstance(outcome, LogifoldError):
        raise outcome
    return outcome


def from_rank_zero(trainer: Trainer, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Give live tensors rank 0's values. Returns copies of those that were overwritten."""
    theirs = on_rank_zero(trainer, lambda: {key: tensor.cpu() for key, tensor in tensors.items()})
    own = {
        key: tensor.clone()
        for key, tensor in tensors.items()
        if key in theirs and tensor.shape == theirs[key].shape and not tensor.cpu().equal(theirs[key])
    }
    for key in own:
        tensors[key].copy_(theirs[key])
    return own


def unpadded_rows(loader: Any) -> float:
    """How many of this rank's rows are its own. Those after are repeats that even out the ranks."""
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler):
        return float("inf")
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]


def each_loader(loaders: Any) -> list[Any]:
    """A Trainer's loaders as a list, however they were given."""
    if isinstance(loaders, dict):
        return list(loaders.values())
    return list(loaders) if isinstance(loaders, list | tuple) else [loaders]
