"""Running a LightningModule's hooks and steps with no Trainer, and with no trace left in the module."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import MagicMock

import torch
from torch import Tensor, nn

from logifold.models.batches import map_tensors, to_device
from logifold.models.state import attributes_of

HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def overrides(holder: Any, name: str) -> bool:
    """Whether a module or a data module has a method of this name that is not Lightning's own."""
    home = getattr(getattr(holder, name, None), "__module__", None) or "lightning"
    return home.split(".")[0] not in ("lightning", "pytorch_lightning")


def own_hooks(holder: Any) -> list[str]:
    """The batch hooks that a LightningModule or a data module overrides."""
    return [name for name in HOOKS if overrides(holder, name)]


class Validating:
    """What a module is shown of a Trainer: one process that validates, and whose loggers keep nothing."""

    validating = evaluating = is_global_zero = True
    training = testing = predicting = sanity_checking = False
    global_rank = local_rank = 0
    world_size = 1
    loggers = ()

    def __init__(self, trainer: Any, moment: Sequence[int]) -> None:
        self._trainer = trainer
        self._moment = dict(zip(("current_epoch", "global_step"), moment, strict=True))
        self.was_asked_the_time = False

    def __getattr__(self, name: str) -> Any:
        if name in self._moment:
            self.was_asked_the_time = True
            return self._moment[name]
        if name in ("logger", "strategy"):
            return MagicMock()
        if self._trainer is None:
            raise AttributeError(f"A member runs with no Trainer, so it has no `trainer.{name}`.")
        return getattr(self._trainer, name)


def _ignore(*_: Any, **__: Any) -> None:
    pass


@contextmanager
def replaying(holder: Any, trainer: Any = None, moment: Sequence[int] = (0, 0)) -> Iterator[Validating]:
    """Show a module or a data module a Trainer that validates. Afterwards its attributes are as they were.

    It is at the epoch and step of ``moment``, and ``trainer`` answers for whatever else is asked of one.
    """
    state = vars(holder)
    # The copies take what a step appends.
    scratch = attributes_of(holder)
    before = {name: state[name] for name in scratch}
    state.update(scratch)
    shown = Validating(trainer, moment)
    state["_trainer" if isinstance(holder, nn.Module) else "trainer"] = shown
    state.update(log=_ignore, log_dict=_ignore, print=_ignore, all_gather=lambda data, *_, **__: data)
    try:
        yield shown
    finally:
        for name in attributes_of(holder).keys() - before.keys():
            del state[name]
        state.update(before)


def through_hooks(holder: Any, names: Iterable[str], batch: Any, device: torch.device) -> Any:
    """A batch as ``validation_step`` gets it. Call it while `replaying`."""
    before, transfer, after = (getattr(holder, name) if name in names else None for name in HOOKS)
    with torch.autocast(device.type, enabled=False):
        if before:
            batch = before(map_tensors(batch, Tensor.cpu), 0)
        batch = transfer(batch, device, 0) if transfer else to_device(batch, device)
        return after(batch, 0) if after else batch


def through_data_module(source: Any, batch: Any, device: torch.device) -> Any:
    """A batch after a data module's own hooks, if there is one and it has any."""
    names = own_hooks(source)
    if not names:
        return batch
    with replaying(source, getattr(source, "trainer", None)):
        return through_hooks(source, names, batch, device)
