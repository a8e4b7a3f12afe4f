"""Working only on the rows where it can matter, in code that an export can still trace."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import torch
from torch import Tensor

from logifold.voting.outputs import Logits

#: ``ask(chart, rows)`` gives that chart's logits, (rows, targets), on a (rows,) tensor of sorted positions.
Ask = Callable[[str, Tensor], Tensor]


_TRACING = ContextVar("tracing", default=False)


@contextmanager
def tracing() -> Iterator[None]:
    """In here, rules take every row through every step, as their graphs must. The answers are the same."""
    token = _TRACING.set(True)
    try:
        yield
    finally:
        _TRACING.reset(token)


def is_traced() -> bool:
    """Whether this is inside `tracing`. There, ``len`` of a tensor would fix the number of rows."""
    return _TRACING.get()


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Switch autocast off if it is on. A graph would record even a needless switch."""
    return (
        torch.autocast(device.type, enabled=False)
        if torch.is_autocast_enabled(device.type)
        else nullcontext()
    )


def rows_with(mask: Tensor) -> Tensor:
    """The sorted positions of the rows that are marked anywhere in a (..., rows) mask.

    A graph has no values to choose by, and gets every row. So the caller must still apply the mask.

    >>> rows_with(torch.tensor([[True, False, False], [False, False, True]]))
    tensor([0, 2])
    """
    if is_traced():
        return torch.arange(mask.shape[-1], device=mask.device)
    # Torch reduces bytes several times faster than booleans.
    marked = mask if mask.ndim == 1 else mask.view(torch.uint8).amax(0)
    return marked.nonzero().squeeze(1)


def take_last(values: Tensor, rows: Tensor) -> Tensor:
    """Sorted positions of the last axis, several times faster than indexing."""
    if rows.shape[0] == values.shape[-1]:
        return values
    return values.gather(-1, rows.expand(*values.shape[:-1], -1))


def put_last(values: Tensor, rows: Tensor, new: Tensor) -> Tensor:
    """The values with new ones at sorted positions of the last axis. The old tensor may be changed."""
    if rows.shape[0] == values.shape[-1]:
        return new
    return values.scatter_(-1, rows.expand_as(new), new)


def add_lines(total: Tensor, places: Tensor, lines: Tensor) -> Tensor:
    """Add (lines, rows) values to the (lines,) places of a (places, rows) total, in place."""
    if is_traced():
        # ONNX's optimizer turns an `index_add` that covers every place into a plain copy.
        return total.scatter_add_(0, places[:, None].expand_as(lines), lines)
    return total.index_add_(0, places, lines)


def asker(logits: Logits, device: torch.device) -> Ask:
    """A way to ask for logits that are at hand."""

    def ask(name: str, rows: Tensor) -> Tensor:
        values = logits[name].to(device)
        return values if rows.shape[0] == values.shape[0] else values.index_select(0, rows)

    return ask
