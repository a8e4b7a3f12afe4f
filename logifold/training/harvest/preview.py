"""A fit's validation data as ``validation_step`` will get it, read once before training."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from logifold.models.calling.batches import Unpack, copy_inputs, labelled, same_tensors
from logifold.models.calling.hooks import changes_labels, describe_hooks, own_hooks, through_hooks
from logifold.models.calling.state import evaluating
from logifold.society.rows.loaders import first_of_each, planned_rows
from logifold.training.harvest.validating import validating
from logifold.training.ranks import from_every_rank
from logifold.voting.labels import LabelReader, as_column


@dataclass
class Preview:
    """What the batch hooks make of the validation loader.

    Attributes:
        labels: (rows,) all ranks' class positions, in data set order.
        hooks: The layout for the module's own batch hooks, if they change its inputs.
        datamodule: The data module's class name, if its hooks change the batches.
    """

    labels: Tensor
    hooks: dict[str, Any] | None
    datamodule: str | None


@torch.no_grad()
def preview(
    trainer: Trainer,
    module: LightningModule,
    loader: Any,
    reader: LabelReader,
    unpack: Unpack | None,
    who: str,
    expected: Tensor | None,
) -> Preview:
    """Read the loader without disturbing the run's random numbers. Call it on every rank."""
    source: Any = getattr(trainer, "datamodule", None)
    # Where both have a hook, Lightning calls the data module's.
    theirs, device = own_hooks(source), trainer.strategy.root_device
    names = [name for name in own_hooks(module) if name not in theirs]
    labels: list[Any] = []
    hooks = datamodule = None
    with isolate_rng(), validating(trainer), evaluating(module.modules()):
        for number, raw in enumerate(loader):
            batch = raw = trainer.precision_plugin.convert_input(raw)
            if names or theirs:
                batch = module._on_before_batch_transfer(copy_inputs(raw))
                batch = trainer.strategy.batch_to_device(batch)
            labels += as_column(labelled(batch, unpack)[1])
            if number or not (names or theirs):
                continue
            given = through_hooks(source, theirs, copy_inputs(raw), device) if theirs else raw
            datamodule = None if same_tensors(raw, given) else type(source).__name__
            hooks = describe_hooks(names, given, batch, unpack) if names else None
            if names and changes_labels(given, batch, unpack):
                warnings.warn(
                    f"{who}: the module's batch hooks change the labels, and the society records the changed "
                    "ones. To test it, pass LogifoldModule an `unpack` that changes them alike.",
                    stacklevel=1,
                )
    shares = from_every_rank(trainer, (torch.tensor(planned_rows(loader)), labels))
    order = first_of_each(torch.cat([rows for rows, _ in shares]))
    joined = [label for _, share in shares for label in share]
    return Preview(reader.known([joined[row] for row in order.tolist()], expected), hooks, datamodule)
