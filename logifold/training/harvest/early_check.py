"""Seeing, in a fit, whether a member will give later the outputs that it gives now."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from logifold.models.calling.batches import Unpack, copy_inputs, same_tensors
from logifold.models.calling.copying import UncopyableError
from logifold.models.calling.hooks import own_hooks, through_hooks
from logifold.society.inference.checking import RANDOM_DATA, member_inputs, mismatch
from logifold.society.inference.loading import Networks
from logifold.society.inference.probe import layouts_like, take_probe
from logifold.society.inference.running import in_precision, probing, run_member
from logifold.society.member import Member
from logifold.society.society import Society
from logifold.training.harvest.validating import validating

_NOT_FORWARD = (
    "The outputs in validation_step differ when the module is called on the same inputs, so that step does "
    "more than `forward`. Move the rest into `forward` or a batch hook"
)
_NOT_STORED = (
    "A copy of the module with the stored weights computes something else, so it relies on state outside its "
    "state dict, or validation_step does more than `forward`. Keep such state in buffers"
)


class EarlyCheck:
    """Runs each epoch again on the first batch of the validation loader, and warns at most once."""

    def __init__(
        self, who: str, trainer: Trainer, loader: Any, template: Member, unpack: Unpack | None
    ) -> None:
        self.who, self.unpack, self.device = who, unpack, trainer.strategy.root_device
        source: Any = getattr(trainer, "datamodule", None)
        # Read now, since persistent workers serve one reader at a time, and twice, to tell random data.
        with isolate_rng(), validating(trainer):
            raw = [copy_inputs(next(iter(loader))) for _ in range(2)]
            batches = list(map(trainer.precision_plugin.convert_input, raw))
            if names := own_hooks(source):
                batches = [through_hooks(source, names, batch, self.device) for batch in batches]
        self._has_hooks = "hooks" in (template.network or {})
        self._inputs = self._again = None
        # `unpack` may be written for the batch that the module's own hooks make.
        with suppress(Exception):
            self._inputs, self._again = (member_inputs(template, batch, unpack) for batch in batches)
        self._is_random = not same_tensors(self._inputs, self._again)
        self._has_warned = self._has_copied = False
        self._copy_mismatch: str | None = None

    def see(self, template: Member, batch: Any) -> None:
        """Take the first batch of a pass, before ``validation_step`` can change it."""
        if not self._has_hooks:
            self._inputs = copy_inputs(member_inputs(template, batch, self.unpack))

    def live(self, template: Member, network: nn.Module, outputs: Tensor) -> Member:
        """The member with its probe, or with how the network fails to repeat that batch's (rows, outputs)."""
        self._outputs = outputs
        if self._is_random:
            self._warn(f"{RANDOM_DATA}, so the epochs are not measured on quite the same rows.")

        def run(inputs: Any) -> Tensor:
            with in_precision(template, self.device):
                return template.logits(run_member(template, network, inputs))

        buffers = {buffer: buffer.clone() for buffer in network.buffers()}
        fault = self._compare(template, run, _NOT_FORWARD)
        probe = take_probe(probing(template, network, None), layouts_like(self._inputs), template.kind)
        # A layer may keep statistics even while it is evaluated.
        for buffer, before in buffers.items():
            if buffer.layout is before.layout and buffer.shape == before.shape and not buffer.is_sparse:
                buffer.data.copy_(before)
        return replace(template, probes=[probe] if probe else [], mismatch=fault)

    def copied(
        self, society: Society, member: Member, weights: Mapping[str, Tensor], module: LightningModule
    ) -> Member:
        """The same for a copy of the module, as a `LogifoldModule` will make it. That is tried once."""
        if not self._has_copied and member.mismatch is None:
            self._has_copied = True
            networks = Networks(society, {member.run: module})
            networks.to(self.device)
            # Such a module is given in `build` as a function, which is not at hand here.
            with suppress(UncopyableError):
                self._copy_mismatch = self._compare(
                    member,
                    lambda inputs: member.logits(networks.outputs_with(member, weights, [inputs])),
                    _NOT_STORED,
                )
        return replace(member, mismatch=member.mismatch or self._copy_mismatch)

    def _compare(self, member: Member, run: Callable[[Any], Tensor], cause: str) -> str | None:
        if not self._outputs.isfinite().all() or (self._is_random and self._has_hooks):
            return None
        try:
            with isolate_rng():
                fault = mismatch(member, member.logits(self._outputs), run, self._inputs, cause)
        except UncopyableError:
            raise
        except Exception as error:  # The user's own code runs here. It will fail as loudly in a vote.
            self._warn(f"when it is run later, {member.name!r} will fail ({type(error).__name__}: {error}).")
            return None
        if fault:
            self._warn(f"{member.name!r} will not vote on inputs, since it {fault}")
        return fault

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{self.who}: {message}", stacklevel=1)
