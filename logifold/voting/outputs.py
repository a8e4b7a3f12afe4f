"""Charts' outputs: checked, turned into logits, and read a few rows at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logifold.errors import LogifoldError

KINDS = ("logits", "probs", "log-probs")
#: Stands in for the logarithm of zero. Its exponential is zero in float64, and it fits in float16.
LOG_ZERO = -1000.0
_FOLD_FLOOR = -14.0
#: Values that one chunk of all the charts' outputs may hold.
CHUNK_VALUES = 2**23

#: Logits by chart name, each (rows, targets).
Logits = Mapping[str, Tensor]


def check_kind(kind: Any, source: str) -> str:
    """Refuse anything but a declared kind of output."""
    if kind not in KINDS:
        raise LogifoldError(f"{source}: `kind` must be logits, probs or log-probs, not {kind!r}.")
    return kind


def as_tensor(values: Any, source: str) -> Tensor:
    """Any array of numbers as a floating tensor, keeping its precision."""
    if not isinstance(values, Tensor):
        try:
            array = np.asarray(values)
            exact = array.dtype.kind == "f" and array.itemsize <= 8
            values = torch.from_numpy(np.array(array, dtype=array.dtype.type if exact else np.float64))
        except (TypeError, ValueError) as error:
            raise LogifoldError(f"{source}: outputs must be a table of numbers ({error}).") from error
    # Apple's GPUs have no float64, in which probabilities are checked and certainties compared.
    values = values.cpu() if values.is_mps else values
    return values.detach() if values.is_floating_point() else values.double()


def to_logits(values: Any, kind: str, n_targets: int, source: str, first_row: int = 0) -> Tensor:
    """Check outputs of a declared kind, and return finite logits shaped (rows, targets).

    One column stands for the second of two targets. ``source`` names the chart, and its file if it has one.

    >>> to_logits([0.25], "probs", 2, "Chart 'a'").softmax(1)
    tensor([[0.7500, 0.2500]], dtype=torch.float64)
    """
    check_kind(kind, source)
    values = as_tensor(values, source)
    if n_targets == 2 and values.shape[1:] in ((), (1,)) and values.ndim:
        values = _both_columns(values.reshape(-1).double(), kind)
    if values.ndim != 2 or values.shape[1] != n_targets:
        raise LogifoldError(
            f"{source} has {n_targets} targets, so its outputs must be shaped (rows, {n_targets}), "
            f"not {tuple(values.shape)}. Declare one target per output."
        )

    def refuse(rows: Tensor, fault: str) -> None:
        if rows.any():
            raise LogifoldError(f"{source}: row {first_row + int(rows.nonzero()[0])} {fault}")

    # One sum finds any NaN or infinity, so clean outputs cost a single pass.
    if not math.isfinite(values.sum(dtype=torch.promote_types(values.dtype, torch.float32))):
        refuse(~values.amax(1).isfinite(), "holds NaN or infinity. Compute these outputs again.")
        if kind != "probs":
            values = without_minus_infinity(values)
    if kind == "logits":
        return values
    probabilities = values.double() if kind == "probs" else values.double().exp()
    # Rounding to three places moves each entry by up to 0.0005.
    slack = min(0.02 + 0.0005 * n_targets, 0.6)
    refuse(
        (probabilities.amin(1) < -1e-6)
        | (probabilities.amax(1) > 1.01)
        | ((probabilities.sum(1) - 1).abs() > slack),
        f"is declared as {kind}, but its probabilities do not lie between 0 and 1 and add up to 1. "
        "If these are raw scores, declare them as logits.",
    )
    return read_logits(values.double(), kind)


def read_logits(outputs: Tensor, kind: str, merge: Mapping[str, Any] | None = None) -> Tensor:
    """The formula of `to_logits` with no check, so that gradients pass and a graph can be traced.

    With ``merge``, each target's logit adds up the probabilities of its ``columns``.
    """
    if kind != "logits" and outputs.itemsize < 4:
        outputs = outputs.float()
    if outputs.ndim == 1 or outputs.shape[1] == 1:
        outputs = _both_columns(outputs.reshape(-1), kind)
    if kind == "probs":
        # The logarithm of zero would spoil the gradient even where it is not taken.
        is_possible = outputs > 0
        outputs = outputs.where(is_possible, 1).log().where(is_possible, LOG_ZERO)
    elif kind == "log-probs":
        outputs = outputs.clamp(min=LOG_ZERO)
    if merge is None:
        return outputs
    return torch.stack([outputs[:, columns].logsumexp(1) for columns in merge["columns"]], dim=1)


def without_minus_infinity(logits: Tensor) -> Tensor:
    """(rows, targets) logits in which a masked target lies `LOG_ZERO` under the largest."""
    return torch.where(logits == -torch.inf, logits.amax(1, keepdim=True) + LOG_ZERO, logits)


def mean_of_folds(logits: Sequence[Tensor], kind: str) -> Tensor:
    """The mean of some folds' (rows, targets) logits, which came from outputs of this kind.

    It keeps one fold's scale, where a mean of probabilities would flatten.
    """
    stacked = torch.stack(list(logits))
    # One fold's exact zero must not veto what the others are sure of.
    return (stacked if kind == "logits" else stacked.clamp(min=_FOLD_FLOOR)).mean(0)


def look_like_probabilities(logits: Tensor) -> bool:
    """Whether (rows, targets) logits are in fact probabilities, where there are enough rows to tell."""
    head = logits[:1000].float()
    if len(head) < 10 or head.min() < 0 or head.max() > 1:
        return False
    # One column of two targets has been given a column of zeros.
    return bool(
        ((head.sum(1) - 1).abs() < 0.02).all()
        or (head.shape[1] == 2 and len(head) >= 30 and not head[:, 0].any())
    )


def require_same_kind(name: str, known: Tensor, new: Tensor) -> None:
    """Refuse two sets of (rows, targets) logits of which just one looks like probabilities."""
    is_known = look_like_probabilities(known)
    is_new = look_like_probabilities(new)
    if is_known != is_new and min(len(known), len(new)) >= (30 if known.shape[1] == 2 else 10):
        plain, odd = ("validation", "new") if is_new else ("new", "validation")
        raise LogifoldError(
            f"Chart {name!r} is declared as logits, as its {plain} outputs are, but its {odd} outputs look "
            f"like probabilities. Save both in the same way."
        )


def is_normalised(logits: Tensor) -> bool:
    """Whether (rows, targets) logits are log-probabilities, whose size says nothing beyond their gaps."""
    return bool((logits[:256].float().logsumexp(1).abs() < 0.1).all())


def _both_columns(second: Tensor, kind: str) -> Tensor:
    if kind == "logits":
        first = torch.zeros_like(second)
    elif kind == "probs":
        first = 1 - second
    else:
        first = (-second.expm1()).clamp(min=0).log()
    return torch.stack([first, second], dim=1)


class LazyLogits(Mapping[str, Tensor]):
    """Logits that are read when asked for and not kept, so that memory does not grow with the charts.

    ``read(name, rows)`` returns one chart's logits on a slice of the rows.
    """

    def __init__(self, names: Iterable[str], n_rows: int, read: Callable[[str, slice], Tensor]) -> None:
        self.names = dict.fromkeys(names)
        self.n_rows = n_rows
        self.read = read

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.names:
            raise KeyError(name)
        return self.read(name, slice(0, self.n_rows))

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def count_rows(logits: Logits) -> int:
    """How many inputs the charts answered."""
    return logits.n_rows if isinstance(logits, LazyLogits) else next(iter(logits.values())).shape[0]


class _TakenLogits(LazyLogits):
    def __init__(self, names: Iterable[str], whole: Logits, rows: Tensor) -> None:
        super().__init__(names, len(rows), lambda name, part: whole[name][rows[part]])
        self.whole = whole
        self.rows = rows


def take_rows(logits: Logits, rows: Tensor) -> LazyLogits:
    """A view of the rows at the given positions. A view of a view reads only its own rows."""
    if isinstance(logits, _TakenLogits):
        return _TakenLogits(logits, logits.whole, logits.rows[rows.to(logits.rows.device)])
    return _TakenLogits(logits, logits, rows)


def take_charts(logits: Logits, names: Iterable[str], n_rows: int) -> LazyLogits:
    """A view of some of the charts."""
    if isinstance(logits, _TakenLogits):
        return _TakenLogits(names, logits.whole, logits.rows)
    return LazyLogits(names, n_rows, lambda name, part: logits[name][part])


def leaders(values: Tensor) -> Tensor:
    """The (rows,) positions of the largest of (rows, classes) values, on the CPU."""
    values = values.detach().cpu()
    # NumPy's is several times as fast as torch's.
    return torch.from_numpy(values.to(torch.promote_types(values.dtype, torch.float32)).numpy().argmax(1))


def chunks(
    logits: Logits, values_per_row: int, most: int | None = None
) -> Iterator[tuple[slice, LazyLogits]]:
    """Cut the rows into views of about ``most`` values, or `CHUNK_VALUES`. No rows give one empty view."""
    total = count_rows(logits)
    size = max(1, (most or CHUNK_VALUES) // values_per_row)
    read = logits.read if isinstance(logits, LazyLogits) else lambda name, part: logits[name][part]
    for start in range(0, max(total, 1), size):
        stop = min(start + size, total)

        def read_chunk(name: str, part: slice, start: int = start) -> Tensor:
            return read(name, slice(start + part.start, start + part.stop))

        yield slice(start, stop), LazyLogits(logits, stop - start, read_chunk)


def read_once(logits: Logits) -> LazyLogits:
    """A view that keeps each chart's logits from the first time that any of its rows are read."""
    whole = cache(logits.__getitem__)
    return LazyLogits(logits, count_rows(logits), lambda name, part: whole(name)[part])
