"""What harvesting needs of a Trainer's validation loop: a whole pass, in a known order."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.society.calling import call_network
from logifold.society.loaders import first_of_each, planned_rows, require_whole_pass
from logifold.society.member import Member
from logifold.training.ranks import each_loader, from_every_rank


@contextmanager
def _validating(trainer: Trainer) -> Iterator[Any]:
    stage = trainer.state.stage
    trainer.validating = True
    try:
        yield trainer.fit_loop.epoch_loop.val_loop
    finally:
        trainer.state.stage = stage


def require_validation(trainer: Trainer, who: str) -> None:
    """Refuse a fit that will never validate."""
    period, last = trainer.check_val_every_n_epoch or 1, trainer.max_epochs or -1
    if not trainer.enable_validation or 0 < last < period:
        raise LogifoldError(
            f"{who} needs a validation loop, and this fit has none. Give the module a validation_step and "
            "the Trainer a validation loader, and check limit_val_batches and check_val_every_n_epoch."
        )


def whole_loader(trainer: Trainer, who: str) -> Any:
    """The first validation loader, once all ranks agree that together they see each of its rows."""
    with _validating(trainer) as loop:
        # Lightning puts this off until the first epoch that validates, too late to warn anyone.
        loop.setup_data()
        loader, batches = each_loader(trainer.val_dataloaders)[0], (*loop.max_batches, 0)[0]
    rows = planned_rows(loader)
    if rows is not None and batches < len(loader):
        rows = list(islice(rows, int(batches) * (loader.batch_size or 1)))
    require_whole_pass(from_every_rank(trainer, rows), loader, who)
    return loader


def read_labels(trainer: Trainer, loader: Any, read: Callable[[Any], Tensor]) -> Tensor:
    """All ranks' labels in data set order, (rows,), without disturbing the run's random numbers."""
    with isolate_rng():
        labels = torch.cat([read(batch).cpu() for batch in loader])
    shares = from_every_rank(trainer, (torch.tensor(planned_rows(loader)), labels))
    rows, labels = map(torch.cat, zip(*shares, strict=True))
    return labels[first_of_each(rows)]


def warn_unless_repeatable(
    trainer: Trainer, module: LightningModule, inputs: Any, logits: Tensor, member: Member
) -> None:
    """A stored member answers new inputs through ``forward``, so that must give the harvested outputs."""
    try:
        with trainer.precision_plugin.forward_context():
            again = call_network(module, inputs, member.place)
        fault = (
            None
            if again.shape == logits.shape and again.float().allclose(logits.float(), 0.05, 0.05)
            else "differ"
        )
    except Exception as error:  # Whatever a user's forward raises, their training goes on.
        fault = f"cannot be repeated ({type(error).__name__}: {error})"
    if fault:
        warnings.warn(
            f"The outputs that {member.run!r} gives in validation_step {fault} when the module is called on "
            "the same inputs. To run its members on new inputs, pass in `build` a module whose forward does "
            "what validation_step does.",
            stacklevel=1,
        )


def validation_is_due(trainer: Trainer, batch_idx: int) -> bool:
    """Whether a validation pass follows this training batch."""
    period, interval = trainer.check_val_every_n_epoch, trainer.val_check_batch
    if interval is None or (trainer.current_epoch + 1) % (period or 1):
        return False
    if interval == float("inf"):
        return trainer.is_last_batch
    done = batch_idx if period else trainer.fit_loop.epoch_loop.total_batch_idx
    return (done + 1) % interval == 0


def validate_now(trainer: Trainer) -> None:
    """Run one validation pass, leaving the loop's counters as they were.

    Lightning skips the pass that was due when it resumes from a checkpoint written just before it.
    """
    with _validating(trainer) as loop:
        progress, restarting = loop.batch_progress.state_dict(), loop.restarting
        loop.restarting = False
        loop.run()
        loop.batch_progress.load_state_dict(progress)
        loop.restarting = restarting
