"""A member's probe: made-up inputs, and what the member gave on them when it joined.

Only a layout of the inputs is stored: their nesting, types and shapes, and a coarse range for each tensor.
The values are drawn again from a fixed seed, so none of them is the user's.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logifold.members.member import Probe
from logifold.models.batches import Record, count_inputs, has_rows, is_column, items_of
from logifold.voting.outputs import read_logits

ROWS = 4
#: Of wider outputs, so many evenly spaced columns are kept.
COLUMNS = 16
#: How far logits may move by rounding, as a share of the largest: in float32 or TF32, and in half precision.
TOLERANCE, HALF_TOLERANCE = 0.01, 0.08
#: A table of at most so many columns gets a range for each, if it has enough rows to hide any single one.
_TABLE_COLUMNS, _TABLE_ROWS = 64, 8
#: Logits further under the largest are masks. Probabilities underflow far sooner.
_WIDEST_GAP = {"logits": 500.0, "log-probs": 500.0, "probs": 15.0}
_WORDS = ("the", "blue", "river", "Paid", "not", "42", "my", "card,", "WHY", "good", "late!", "open")

#: Maps a batch of raw inputs to a network's (rows, outputs), with autocast off.
Answer = Callable[[Any], Tensor]


def layouts_like(inputs: Any) -> list[Any]:
    """The layouts to try for a batch of raw inputs, best first. Inputs of an unknown type have none."""
    try:
        # Random integers may break a network's assumptions, as an empty mask does, where equal ones do not.
        return [
            _layout(inputs, count_inputs(inputs) if has_rows(inputs) else None, is_level)
            for is_level in (False, True)
        ]
    except TypeError:
        return []


def take_probe(answer: Answer, layouts: list[Any], kind: str) -> Probe | None:
    """The probe of the first layout that gives numbers, and the same ones twice."""
    for layout in layouts:
        # The user's own code runs here, and need not take inputs that are made up.
        with suppress(Exception):
            outputs = answer(made_up(layout))
            gaps, size = _summary(outputs, kind)
            rounded = [[float(f"{gap:.6g}") for gap in row] for row in gaps.tolist()]
            probe = Probe(layout, rounded, size, is_half=outputs.itemsize == 2)
            if gaps.isfinite().all() and passes(probe, answer, kind):
                return probe
    return None


def passes(probe: Probe, answer: Answer, kind: str, is_half: bool = False) -> bool:
    """Whether a network gives the probe's outputs, but for rounding. ``is_half`` is about its weights."""
    outputs = answer(made_up(probe.inputs))
    gaps, expected = _summary(outputs, kind)[0], torch.tensor(probe.gaps, dtype=torch.float64)
    is_half = is_half or probe.is_half or outputs.itemsize == 2
    limit = (HALF_TOLERANCE if is_half else TOLERANCE) * max(probe.size, 0.1)
    if gaps.shape != expected.shape:
        return False
    # Rounding may send one row another way through a network that routes or thresholds.
    return int(((gaps - expected).abs().amax(1) <= limit).sum()) >= max(len(expected) - 1, 1)


def _summary(outputs: Tensor, kind: str) -> tuple[Tensor, float]:
    """How far each of some (rows, columns) logits lies under its row's largest, and the logits' size."""
    logits = read_logits(outputs.detach().cpu().double(), kind)
    gaps = (logits - logits.amax(1, keepdim=True)).clamp(min=-_WIDEST_GAP[kind])
    size = float(logits.where(gaps > -_WIDEST_GAP[kind], 0).abs().max())
    columns = torch.linspace(0, gaps.shape[1] - 1, min(COLUMNS, gaps.shape[1]), dtype=torch.float64)
    return gaps[:, columns.round().long()], size


def _layout(inputs: Any, n_rows: int | None, is_level: bool) -> Any:
    """Without ``n_rows``, as for graphs, each tensor keeps its own length."""
    if isinstance(inputs, np.ndarray):
        return {"array": _layout(torch.tensor(inputs), n_rows, is_level)}
    if isinstance(inputs, Tensor) and inputs.layout is torch.strided and inputs.ndim:
        low, high = _range(inputs.detach().cpu())
        low = high if is_level and not inputs.is_floating_point() else low
        dtype = str(inputs.dtype).removeprefix("torch.")
        layout = {"tensor": dtype, "shape": list(inputs.shape[1:]), "low": low, "high": high}
        return layout if n_rows else layout | {"rows": len(inputs)}
    parts = items_of(inputs)
    if parts and all(isinstance(key, str) for key in parts):
        kind = "dict" if type(inputs) is dict else "record"
        return {kind: {key: _layout(item, n_rows, is_level) for key, item in parts.items()}}
    if is_column(inputs) and isinstance(inputs[0], str):
        return "text"
    if isinstance(inputs, list | tuple) and parts:
        items = [_layout(item, n_rows, is_level) for item in inputs]
        return {"list" if isinstance(inputs, list) else "tuple": items}
    if inputs is None:
        return None
    raise TypeError(f"A {type(inputs).__name__} cannot be made up.")


def _range(batch: Tensor) -> tuple[list[float], list[float]]:
    """Round bounds inside a batch's values: one pair, or one for each column of a narrow table."""
    values = batch.float().nan_to_num(0, 0, 0)
    if not values.numel() or batch.is_complex():
        raise TypeError("The tensor has no range.")
    if not batch.is_floating_point():
        # Each column may index a table of its own, and on a GPU an index out of bounds ends the process.
        tops = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1).amax(0)
        top = tops[tops > 0].min() if (tops > 0).any() else tops.max()
        low, high = _round_inwards(float(values.min()), float(top))
        return [math.ceil(low)], [max(math.floor(high), math.ceil(low))]
    is_table = values.ndim == 2 and values.shape[1] <= _TABLE_COLUMNS and len(values) >= _TABLE_ROWS
    columns = values if is_table else values.reshape(-1, 1)
    bounds = list(map(_round_inwards, columns.amin(0).tolist(), columns.amax(0).tolist()))
    return [low for low, _ in bounds], [high for _, high in bounds]


def _round_inwards(low: float, high: float) -> tuple[float, float]:
    """Bounds on a grid so coarse that they give no value away.

    >>> _round_inwards(-2.7, 3.1), _round_inwards(1990.0, 2019.0), _round_inwards(77.0, 77.0)
    ((-2.0, 2.0), (1992.0, 2016.0), (64.0, 64.0))
    """
    if low >= high:
        level = math.copysign(2.0 ** math.floor(math.log2(abs(low))), low) if low else 0.0
        return level, level
    step = 2.0 ** math.floor(math.log2(high - low)) / 2
    return math.ceil(low / step) * step, math.floor(high / step) * step


def made_up(layout: Any) -> Any:
    """The batch of `ROWS` inputs that a layout stands for. NumPy's old generator never changes its stream."""
    generator = np.random.RandomState(0)

    def make(part: Any) -> Any:
        if part is None:
            return None
        if part == "text":
            return [" ".join(generator.choice(_WORDS, 6)) for _ in range(ROWS)]
        if "tensor" in part:
            return _tensor(part, generator)
        if "array" in part:
            return make(part["array"]).numpy()
        if "dict" in part:
            return {key: make(item) for key, item in part["dict"].items()}
        if "record" in part:
            return Record(make({"dict": part["record"]}))
        return list(map(make, part["list"])) if "list" in part else tuple(map(make, part["tuple"]))

    return make(layout)


def _tensor(layout: Mapping[str, Any], generator: np.random.RandomState) -> Tensor:
    shape = layout.get("rows", ROWS), *layout["shape"]
    dtype = getattr(torch, layout["tensor"])
    shares = generator.random_sample(shape)
    # A network that pools gives one answer to all noise, so each axis gets stripes too.
    for axis in range(1, len(shape)) if len(shape) > 2 else ():
        stripes = [size if place in (0, axis) else 1 for place, size in enumerate(shape)]
        shares += generator.random_sample(stripes)
    low, high = np.array(layout["low"]), np.array(layout["high"])
    width = high - low + (not dtype.is_floating_point)
    values = low + width * shares / (len(shape) if len(shape) > 2 else 1)
    return torch.tensor(values if dtype.is_floating_point else np.floor(values)).to(dtype)
