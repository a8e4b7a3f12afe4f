"""What a run takes on the disk, and whether the disk has it."""

import math
import shutil
import warnings
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from logifold.errors import LogifoldError, WriteError, in_bytes
from logifold.files import tensor_digest
from logifold.members.member import Weights
from logifold.society.means import KEPT
from logifold.society.membership import Membership
from logifold.society.run_options import RunOptions

#: A run that takes this many bytes says so. One of unknown length is taken to have ten epochs.
LARGE = 2 * 10**9


class Room:
    """The sizes of a run, in bytes.

    Args:
        weights: The live tensors of ``model`` that each epoch stores.
        n_outputs: How many logits it stores with them.

    Attributes:
        each: What every epoch adds.
        reserve: What is left free, so that the loop can still save a checkpoint with Adam's state.
    """

    def __init__(
        self,
        society: Membership,
        options: RunOptions,
        model: nn.Module,
        weights: Weights,
        n_outputs: int,
        optimizers: Iterable[Optimizer] = (),
    ) -> None:
        self.society = society
        self.options = options
        stepped = [each for one in optimizers for group in one.param_groups for each in group["params"]]
        still = set(map(_address, model.parameters()))
        still |= {_address(each) for name, each in model.named_buffers() if "running_" not in name}
        still -= {_address(each) for each in stepped or model.parameters() if each.requires_grad}
        distinct = {_address(tensor): tensor for tensor in weights.values()}
        self._frozen = [tensor for place, tensor in distinct.items() if place in still]
        changing = _size(distinct.values()) - _size(self._frozen)
        self.each = changing + 4 * n_outputs
        self.reserve = 3 * changing + _size(self._frozen)

    @property
    def spare(self) -> int:
        """What the run may still take."""
        return max(shutil.disk_usage(self.society.path).free - self.reserve, 0)

    def announce(self, epochs: int | None, may_stop: bool) -> None:
        """Say what so many epochs will take if that is large, and refuse them if they cannot fit."""
        options = self.options
        is_sure = epochs is not None and not may_stop and options.keeping.admits(-1, -math.inf)
        total = self._total(10 if epochs is None else epochs)
        least = total if is_sure else self._total(1)
        if total < LARGE and total <= self.spare:
            return
        takes = f"{in_bytes(self.each)} for each epoch"
        if self._frozen:
            takes += f", and {in_bytes(_size(self._frozen))} once for its frozen layers"
        if epochs is not None:
            takes = f"{'about' if is_sure else 'up to'} {in_bytes(total)} for {epochs:,} epochs: {takes}"
        words = f"takes {takes}. The disk of {self.society.path} can spare {in_bytes(self.spare)}."
        if least > self.spare and least - self._stored_already() > self.spare:
            raise LogifoldError(
                f"{options.who} cannot fit. It {words} Store fewer epochs with `keep`, as in keep=3, pass "
                "weights=False, or free some space with society.prune()."
            )
        advice = "" if options.keeping.best else " To store only the best epochs, pass `keep`."
        warnings.warn(f"The run {options.name!r} {words}{advice}", stacklevel=1)

    def require_one_more(self) -> None:
        """Refuse an epoch that would take the room of the loop's own checkpoint."""
        if self.each > self.spare:
            raise WriteError(
                f"the disk of {self.society.path} is nearly full. Training goes on, and epochs join again "
                "when there is room. Free some with society.prune(), and next time pass `keep`."
            )

    def _total(self, epochs: int) -> int:
        """The most that is on the disk at one time."""
        options = self.options
        keep = options.keeping
        offered = epochs // (keep.every or 1)
        # Heads share their network's tensors, but the start that has some is one more network.
        extras = KEPT * options.average + bool(options.heads)
        # An epoch joins before the one that it displaces leaves.
        kept = min(offered, keep.best + 1) if keep.best else offered
        if options.fold is None:
            return (kept + extras) * self.each + _size(self._frozen)
        note = self.society.read_note("folds")
        to_come = max(note["k"] - len(note.get("waiting", {}).get(options.name, {})), 1)
        # Every epoch of every fold waits until the last fold ends, and those that stay are then copied.
        copies = to_come * (offered + extras) + note["k"] * (kept + extras)
        return copies * self.each + (to_come + 1) * _size(self._frozen)

    def _stored_already(self) -> int:
        seen = self.society._store.tensors.seen
        return _size(tensor for tensor in self._frozen if tensor_digest(tensor) in seen)


def _address(tensor: Tensor) -> int:
    """Tied tensors share it. A sparse one has no memory of its own, and a lazy one none yet."""
    return tensor.data_ptr() if tensor.layout == torch.strided and not is_lazy(tensor) else id(tensor)


def _size(tensors: Iterable[Tensor]) -> int:
    """At most, for a sparse one."""
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors if not is_lazy(tensor))
