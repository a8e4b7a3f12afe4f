"""Seeing, early in a fit, that a member will give later the outputs that it gives now."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from logifold.models.calling.batches import Unpack, copy_inputs
from logifold.models.calling.copying import UncopyableError
from logifold.models.calling.hooks import own_hooks, through_hooks
from logifold.society.inference.checking import member_inputs, mismatch
from logifold.society.inference.loading import Networks
from logifold.society.inference.running import in_precision, run_member
from logifold.society.member import Member
from logifold.society.society import Society
from logifold.training.harvest.validating import validating

_NOT_FORWARD = (
    "The outputs in validation_step differ when the module is called on the same inputs, so that step does "
    "more than `forward`. Move the rest into `forward` or a batch hook, or give `build` a module that does it"
)
_NOT_STORED = (
    "A copy of the module with the stored weights computes something else, so it relies on state outside its "
    "state dict, or validation_step does more than `forward`. Keep such state in buffers"
)


class EarlyCheck:
    """Runs the first batch of a validation loader, if one is given, and warns at most once."""

    def __init__(self, who: str, trainer: Trainer, loader: Any, unpack: Unpack | None) -> None:
        self.who, self.unpack, self.device = who, unpack, trainer.strategy.root_device
        self.outputs: Tensor | None = None
        source: Any = getattr(trainer, "datamodule", None)
        # Read now, since persistent workers serve one reader at a time, and twice, to tell random data.
        with isolate_rng(), validating(trainer):
            raw = [copy_inputs(next(iter(loader))) for _ in range(0 if loader is None else 2)]
            self.batches = list(map(trainer.precision_plugin.convert_input, raw))
            if names := own_hooks(source):
                self.batches = [through_hooks(source, names, batch, self.device) for batch in self.batches]

    def live(self, member: Member, network: nn.Module, outputs: Tensor) -> None:
        """Take each pass's (rows, outputs) on that batch. The first time, the network must repeat them."""
        is_first, self.outputs = self.outputs is None, outputs

        def run(inputs: Any) -> Tensor:
            with in_precision(member, self.device):
                return member.logits(run_member(member, network, inputs))

        if is_first:
            self._compare(member, run, _NOT_FORWARD)

    def stored(self, society: Society, member: Member, module: LightningModule) -> None:
        """Run the first stored member as a `LogifoldModule` will, given the module in `build`."""
        networks = Networks(society, {member.run: module})
        networks.to(self.device)
        # Such a module is given in `build` as a function, which is not at hand here.
        with suppress(UncopyableError):
            self._compare(member, lambda inputs: networks.logits(member, [inputs]), _NOT_STORED)
        self.batches = []

    def _compare(self, member: Member, run: Callable[[Any], Tensor], cause: str) -> None:
        if not self.batches or self.outputs is None or not self.outputs.isfinite().all():
            return
        inputs = (member_inputs(member, batch, self.unpack) for batch in self.batches)
        with isolate_rng():
            fault = mismatch(member, member.logits(self.outputs), run, inputs.__next__, cause)
        if fault:
            warnings.warn(f"{self.who}: when it is run later, {member.name!r} {fault}", stacklevel=1)
            self.batches = []
