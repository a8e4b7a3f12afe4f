"""Every use of Lightning's private parts. Check this file before allowing a newer Lightning."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from lightning import LightningModule, Trainer

from logifold.errors import LogifoldError
from logifold.members.loaders import planned_rows, require_whole_pass
from logifold.training.either import Callback, either
from logifold.training.ranks import each_loader, from_every_rank


def ranks_end_with_each_call(trainer: Trainer) -> bool:
    """Whether they are processes that the Trainer starts anew, as under ddp_notebook and ddp_spawn."""
    return getattr(trainer.strategy, "_start_method", "popen") != "popen"


@contextmanager
def validating(trainer: Trainer) -> Iterator[Any]:
    """Have the Trainer say that it validates. Gives the fit's validation loop."""
    stage = trainer.state.stage
    trainer.validating = True
    try:
        yield trainer.fit_loop.epoch_loop.val_loop
    finally:
        trainer.state.stage = stage


def require_validation(trainer: Trainer, who: str) -> None:
    """Refuse a fit that cannot validate."""
    if not trainer.enable_validation:
        raise LogifoldError(
            f"{who} needs a validation loop, and this fit has none. Give the module a validation_step and "
            "the Trainer a validation loader, and check limit_val_batches."
        )


def whole_loader(trainer: Trainer, who: str) -> Any:
    """The first validation loader, once all ranks agree that together they see each of its rows."""
    with validating(trainer) as loop:
        # Lightning puts this off until the first epoch that validates, too late to warn anyone.
        loop.setup_data()
        loader = each_loader(trainer.val_dataloaders)[0]
        batches = (*loop.max_batches, 0)[0]
    rows = planned_rows(loader)
    if rows is not None and batches < len(loader):
        rows = list(islice(rows, int(batches) * (loader.batch_size or 1)))
    require_whole_pass(from_every_rank(trainer, rows), loader, who)
    return loader


def validation_is_due(trainer: Trainer, batch_idx: int) -> bool:
    """Whether a validation pass follows this training batch."""
    period = trainer.check_val_every_n_epoch
    interval = trainer.val_check_batch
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
    with validating(trainer) as loop:
        progress = loop.batch_progress.state_dict()
        restarting = loop.restarting
        loop.restarting = False
        loop.run()
        loop.batch_progress.load_state_dict(progress)
        loop.restarting = restarting


def ends_with_average(trainer: Trainer) -> bool:
    """Whether SWA has just put in its average. With batch norm it does so earlier, and validates it."""
    return any(
        trainer.max_epochs == -1 or trainer.current_epoch - 1 == callback.swa_end
        for callback in trainer.callbacks  # type: ignore[attr-defined]
        if isinstance(callback, either("callbacks", "StochasticWeightAveraging"))
    )


class LastPass(Callback):
    """Validates the weights that a fit ends with, for one listener, unseen by checkpoints and early stopping.

    It joins the Trainer's callbacks during ``on_train_end``, so it follows all that still change the weights.
    It validates only if that ``is_due``, and calls ``then`` in any case.
    """

    def __init__(self, listener: Callback, is_due: bool, then: Callable[[Trainer], None]) -> None:
        self.listener = listener
        self.is_due = is_due
        self.then = then

    def on_train_end(self, trainer: Any, pl_module: LightningModule) -> None:
        callbacks = [callback for callback in trainer.callbacks if callback is not self]
        deaf = (*either("callbacks", "Checkpoint", "EarlyStopping"), type(self.listener))
        trainer.callbacks = [*(c for c in callbacks if not isinstance(c, deaf)), self.listener]
        try:
            if self.is_due:
                validate_now(trainer)
        finally:
            # Lightning is going through the list that this joined, and goes on with any that joined later.
            trainer.callbacks = callbacks
        self.then(trainer)


def is_ending(trainer: Trainer) -> bool:
    """Whether a fit that resumed from here might train no more."""
    is_last_epoch = 0 < (trainer.max_epochs or 0) <= trainer.current_epoch + 1
    return trainer.should_stop or is_last_epoch or 0 < trainer.max_steps <= trainer.global_step


def passes_to_come(trainer: Any) -> int | None:
    """How many validation passes a fit has yet to make, if that is known."""
    batches = trainer.num_training_batches
    epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs - trainer.current_epoch
    if trainer.max_steps != -1:
        if not 0 < batches < math.inf:
            return None
        to_come = (trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches
        epochs = min(epochs, to_come / batches)
    is_by_batch = getattr(trainer, "val_check_batch", None) and batches < math.inf
    per_epoch = batches / trainer.val_check_batch if is_by_batch else 1
    passes = epochs * per_epoch / (trainer.check_val_every_n_epoch or 1)
    return max(math.ceil(passes), 0) if math.isfinite(passes) else None
