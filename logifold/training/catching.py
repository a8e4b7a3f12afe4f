"""Getting a module's scores from the batches of a Trainer's own validation pass."""

from contextlib import ExitStack
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor

from logifold.members.describing import stand_in, unpacker
from logifold.members.precision import Precision
from logifold.models.batches import copy_inputs
from logifold.models.calling import call_on_batch, tapping
from logifold.models.copying import bare_network, is_compiled
from logifold.models.finding import Found, returned_scores
from logifold.models.hooks import own_hooks, replaying
from logifold.models.state import same_random_state
from logifold.society.run_options import RunOptions
from logifold.voting.labels import as_column


class Catcher:
    """One rank's share of one pass. The scores are those that the step makes, or else a copy's on its batch.

    Attributes:
        labels: Those of the batches so far, unless the module's hooks may have changed them.
    """

    def __init__(
        self, module: LightningModule, found: Found, options: RunOptions, precision: Precision
    ) -> None:
        self.module = module
        self.found = found
        self.options = options
        self.precision = precision
        self.labels: list[Any] | None = None if own_hooks(module) else []
        self._unpack = unpacker(found.call.layout, options.unpack or getattr(module, "_chart_unpack", None))
        # Listening would break a compiled graph.
        self._tap = None if found.is_returned or is_compiled(module) else found.tap
        self._listening = ExitStack()
        self._heard: list[Tensor] = []
        self._twin: Any = None
        self._outputs: list[Tensor] = []
        self._is_whole = True

    def before(self, batch: Any) -> None:
        """Call it before the step, which may change its batch."""
        self._heard = []
        try:
            if self.labels is not None:
                self.labels += as_column(self._unpack(batch)[1])
            if self._tap is not None:
                tapped = tapping(self.module, self._tap, lambda scores: self._heard.append(scores.clone()))
                self._listening.enter_context(tapped)
            elif not self.found.is_returned:
                self._heard.append(self._run(copy_inputs(batch)))
        except (
            Exception
        ):  # The user's own code runs here. The run then makes its own pass, and says why it fails.
            self.labels = None

    def _run(self, batch: Any) -> Tensor:
        if self._twin is None:
            with stand_in(self.module, self.precision) as twin:
                self._twin = bare_network(twin, self.found.is_whole)
        call = self.found.call
        with (
            same_random_state(),
            self.precision.applied(self.module.device),
            replaying(self._twin, moment=call.moment),
        ):
            return call_on_batch(self._twin, batch if call.needs_batch else (self._unpack(batch)[0],), call)

    def after(self, returned: Any) -> None:
        """Call it with what the step has returned."""
        self.close()
        if self.found.is_returned:
            self._heard = [returned_scores(returned, self.options.outputs)]  # type: ignore[list-item]
        if len(self._heard) == 1 and isinstance(self._heard[0], Tensor):
            # A copy, since a compiled module may give its next outputs in the same memory.
            self._outputs.append(self._heard[0].detach().clone())
        else:
            self._is_whole = False

    def close(self) -> None:
        """Stop listening to the module."""
        self._listening.close()

    def outputs(self) -> Tensor | None:
        """(rows, outputs) on the CPU, unless those of some batch were missed."""
        if not self._is_whole or not self._outputs:
            return None
        # A step may squeeze a last batch of one row into a number.
        return torch.cat([torch.atleast_1d(each) for each in self._outputs]).cpu()
