"""A LightningModule's batch hooks, which are part of its network when they change what it reads.

Hooks take a whole batch, and a member is given inputs alone. So a network's settings hold the batch's layout:

- ``names``: the hooks that ran.
- ``blanks``: each item of the batch, with its type and shape. Those that are no input are filled with zeros,
  so no label ever reaches a member.
- ``before`` and ``after``: where the inputs are on either side of the hooks. That is a key or position, a
  list or dict of those, or ``None`` for the whole batch.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from logifold.models.calling.batches import (
    Unpack,
    count_inputs,
    items_of,
    labelled,
    map_tensors,
    same_tensors,
    split_batch,
    tensors_in,
)

HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def own_hooks(holder: Any) -> list[str]:
    """The batch hooks that a LightningModule or a data module overrides."""
    homes = {name: getattr(getattr(holder, name, None), "__module__", "lightning") for name in HOOKS}
    return [
        name for name, home in homes.items() if home.split(".")[0] not in ("lightning", "pytorch_lightning")
    ]


def through_hooks(holder: Any, names: Iterable[str], batch: Any, device: torch.device) -> Any:
    """A batch as ``validation_step`` gets it. Outside a fit, hooks are shown a Trainer that validates."""
    before, transfer, after = (getattr(holder, name) if name in names else None for name in HOOKS)
    state, key = vars(holder), "_trainer" if isinstance(holder, nn.Module) else "trainer"
    trainer = state.get(key)
    if not getattr(trainer, "evaluating", False):
        stages = dict.fromkeys(("training", "testing", "predicting", "sanity_checking"), False)
        state[key] = SimpleNamespace(
            **stages, validating=True, evaluating=True, current_epoch=0, global_step=0
        )
    try:
        if before:
            batch = before(map_tensors(batch, Tensor.cpu), 0)
        batch = transfer(batch, device, 0) if transfer else map_tensors(batch, lambda x: x.to(device))
        return after(batch, 0) if after else batch
    finally:
        state[key] = trainer


def describe_hooks(names: list[str], raw: Any, hooked: Any, unpack: Unpack | None) -> dict[str, Any] | None:
    """The layout of a batch before and after these hooks, or ``None`` if they leave its inputs alone."""
    before, after = _locate(raw, unpack), _locate(hooked, unpack)
    items = items_of(raw)
    if before is ...:
        # Only the hooks make this batch readable, so all of it but the labels is input.
        labels = None if after is ... else _readable(hooked, unpack)[1]
        keys = [key for key, item in items.items() if labels is None or not same_tensors(item, labels)]
        several = {key: key for key in keys} if isinstance(raw, Mapping) else keys or None
        before = keys[0] if len(keys) == 1 else several
    elif after is not ... and same_tensors(_select(before, raw), _select(after, hooked)):
        return None
    blanks = [
        [key, str(item.dtype).removeprefix("torch."), list(item.shape[1:])]
        if isinstance(item, Tensor)
        else [key]
        for key, item in items.items()
    ]
    return {"names": names, "blanks": blanks, "before": before} | ({} if after is ... else {"after": after})


def changes_labels(raw: Any, hooked: Any, unpack: Unpack | None) -> bool:
    """Whether a batch has numbers for labels on both sides of the hooks, and they differ."""
    with suppress(ValueError):
        before, after = (_readable(batch, unpack)[1] for batch in (raw, hooked))
        if isinstance(before, Tensor) and isinstance(after, Tensor) and before.numel() == after.numel():
            return before.flatten().tolist() != after.flatten().tolist()
    return False


def raw_inputs(layout: Mapping[str, Any], batch: Any) -> Any:
    """The inputs in a batch that the hooks have not seen yet."""
    return _select(layout["before"], batch)


def hooked_inputs(module: nn.Module, layout: Mapping[str, Any], inputs: Any, device: torch.device) -> Any:
    """What the module's ``forward`` reads of raw inputs."""
    names = [name for name in own_hooks(module) if name in layout.get("names", HOOKS)]
    if not names:
        return inputs
    with torch.autocast(device.type, enabled=False):
        batch = through_hooks(module, names, _fill(layout, inputs), device)
    return _select(layout["after"], batch) if "after" in layout else split_batch(batch)[0]


def _readable(batch: Any, unpack: Unpack | None) -> tuple[Any, Any]:
    # `unpack` is written for one side of the hooks, and may raise anything on the other.
    with suppress(Exception):
        return labelled(batch, unpack)
    return labelled(batch, None)


def _locate(batch: Any, unpack: Unpack | None) -> Any:
    """Where a batch's inputs are, or ``...`` if they are not simply some of its items."""
    keys = {id(item): key for key, item in items_of(batch).items()}
    with suppress(KeyError, ValueError):
        inputs = _readable(batch, unpack)[0]
        if inputs is batch or id(inputs) in keys:
            return keys.get(id(inputs))
        if items_of(inputs):
            return _each(inputs, lambda item: keys[id(item)])
    return ...


def _each(group: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(group, Mapping):
        return {name: change(item) for name, item in group.items()}
    return [change(item) for item in group]


def _select(where: Any, batch: Any) -> Any:
    if isinstance(where, list | dict):
        return _each(where, batch.__getitem__)
    return batch if where is None else batch[where]


def _fill(layout: Mapping[str, Any], inputs: Any) -> Any:
    """A batch like the recorded one around these inputs."""
    where = layout["before"]
    if where is None:
        return inputs
    if isinstance(where, list | dict):
        given = {key: inputs[name] for name, key in items_of(where).items()}
    else:
        given = {where: inputs.get(where, inputs) if isinstance(inputs, Mapping) else inputs}
    tensors = tensors_in(inputs)
    # A traced graph keeps a shape free, where `len` would fix it.
    rows = tensors[0].shape[0] if tensors else count_inputs(inputs)

    def blank(dtype: str | None = None, shape: Iterable[int] = ()) -> Any:
        if dtype:
            return torch.zeros(rows, *shape, dtype=getattr(torch, dtype))
        return [""] * (rows if isinstance(rows, int) else 1)

    batch = {key: given[key] if key in given else blank(*kind) for key, *kind in layout["blanks"]}
    return list(batch.values()) if all(isinstance(key, int) for key in batch) else batch
