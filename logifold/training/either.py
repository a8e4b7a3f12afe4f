"""Lightning's classes under both of its import names, since a project may use either."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import lightning
import pytorch_lightning

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def either(module: str, *names: str) -> tuple[type[Any], ...]:
    """Some classes of one of Lightning's modules, from both packages, for ``isinstance``."""
    return tuple(
        getattr(import_module(f"{package}.{module}"), name) for package in _PACKAGES for name in names
    )


class _Default:
    """A hook as the Trainer's own package has it. The other's would be taken for one that we override."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        is_old = isinstance(getattr(module, "_trainer", None), pytorch_lightning.Trainer)
        base = pytorch_lightning.LightningModule if is_old else lightning.LightningModule
        return getattr(base, self.name).__get__(module, owner)


if TYPE_CHECKING:
    from lightning import Callback as Callback
    from lightning import LightningModule as LightningModule
else:

    class Callback(lightning.Callback, pytorch_lightning.Callback):
        """A callback of either package's Trainer."""

    class LightningModule(lightning.LightningModule, pytorch_lightning.LightningModule):
        """A module of either package's Trainer."""

        configure_model = _Default()
        configure_sharded_model = _Default()
        on_before_batch_transfer = _Default()
        transfer_batch_to_device = _Default()
        on_after_batch_transfer = _Default()
        optimizer_step = _Default()
        optimizer_zero_grad = _Default()
