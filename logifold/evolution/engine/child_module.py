"""A child in training: a `Chart` that reads its network as its parent did, and remembers its best epoch."""

import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning import LightningDataModule, Trainer
from torch import Tensor, nn
from torch.nn import functional

from logifold.errors import LogifoldError
from logifold.members.loaders import first_of_each, planned_rows
from logifold.members.member import Member, Transform
from logifold.models.layout import labelled, split_batch
from logifold.models.state import evaluating, weights_of
from logifold.training.chart import Chart
from logifold.training.ranks import each_loader, from_every_rank
from logifold.training.recipe import rate_factor

#: The steps into which a schedule that follows the clock is cut.
_TICKS = 10_000


class ChildModule(Chart):
    """Trains a member's network.

    Attributes:
        read: Replaces `forward`, for a pass that wants features or a head that trains on them.
        source: The data module whose batch hooks apply.
        score: Maps (rows, targets) validation logits to how good the epoch is.
        teacher: Maps inputs to the (rows, targets) probabilities to learn, in place of the labels.
        adversarial: The step of the fast gradient sign method on half of each batch, or 0.
        limit: Seconds of training, over which the schedule is then spread.
        seed: Of dropout and augmentation under DDP, where Lightning seeds every child alike.
        answers: After a validation pass, its outputs in data set order.
        best: The ``score``, ``epoch``, ``logits`` and ``weights`` of the best epoch so far.
    """

    def __init__(self, net: nn.Module, member: Member, transform: Transform | None, **chart: Any) -> None:
        super().__init__(net, targets=member.targets, **chart)
        self.member = member
        # In a list, so that a transform that is a module does not count among the weights.
        self._transform = [transform]
        self.read: Callable[[Any], Tensor] | None = None
        self.source: LightningDataModule | None = None
        self.score: Callable[[Tensor], float] | None = None
        self.teacher: Callable[[Any], Tensor] | None = None
        self.adversarial = 0.0
        self.seconds = 0.0
        self.batches = 0
        self.limit: float | None = None
        self.seed: int | None = None
        self.answers = torch.empty(0)
        self.best: dict[str, Any] = {}
        self._pass: list[Tensor] = []

    def fit(self, trainer: Trainer, train: Any, val: Any = None, checkpoint: Path | None = None) -> None:
        """Train, without Lightning's warnings about what is meant: no validation, or a frozen body."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(no `val_dataloader`|in eval mode at the start)")
            trainer.fit(self, train, val, ckpt_path=checkpoint, weights_only=True)

    def forward(self, inputs: Any) -> Tensor:
        return self.logits(inputs) if self.read is None else self.read(inputs)

    def logits(self, inputs: Any) -> Tensor:
        """The member's (rows, targets) logits on raw inputs."""
        (transform,) = self._transform
        return self.member.head(self.member.body.run(self.net, inputs, transform).clone())

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        if self.teacher is None:
            return super().training_step(batch, batch_idx)
        inputs = split_batch(batch, self.unpack)[0]
        wanted = self.teacher(inputs)
        # Batch norm cannot train on one row.
        with evaluating(self.net.modules() if len(wanted) == 1 else ()):
            loss = functional.cross_entropy(self(inputs).float(), wanted)
        return self._logged(loss, len(wanted))

    def _training_logits(self, inputs: Any, truth: Tensor) -> Tensor:
        if self.adversarial:
            if not isinstance(inputs, Tensor) or not inputs.is_floating_point():
                raise LogifoldError("Adversarial training needs inputs that are one tensor of real numbers.")
            half = (len(inputs) + 1) // 2
            moved = inputs[:half].detach().requires_grad_()
            with evaluating(self.net.modules()):
                loss = functional.cross_entropy(self(moved).float(), truth[:half])
            (slope,) = torch.autograd.grad(loss, moved)
            inputs = torch.cat([moved.detach() + self.adversarial * slope.sign(), inputs[half:]])
        return self(inputs)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if self.source is None:
            return batch
        self.source.trainer = self.trainer
        return self.source.on_before_batch_transfer(batch, dataloader_idx)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if self.source is None:
            return super().transfer_batch_to_device(batch, device, dataloader_idx)
        return self.source.transfer_batch_to_device(batch, device, dataloader_idx)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return batch if self.source is None else self.source.on_after_batch_transfer(batch, dataloader_idx)

    def on_train_start(self) -> None:
        self._start = time.monotonic() - self.seconds
        if self.seed is not None:
            torch.manual_seed(self.seed + self.global_rank)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self.limit is not None:
            steps = self.trainer.global_step / self.trainer.estimated_stepping_batches
            factor = rate_factor(self.recipe, int(_TICKS * max(steps, self.seconds / self.limit)), _TICKS)
            for group in self.trainer.optimizers[0].param_groups:
                group["lr"] = group["initial_lr"] * factor

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.seconds = time.monotonic() - self._start
        self.batches = self.batches + 1
        if self.limit is not None:
            # All ranks must take the same rate and stop at the same step.
            self.seconds = self.trainer.strategy.broadcast(self.seconds)
            self.trainer.should_stop |= self.seconds >= self.limit

    def on_validation_epoch_start(self) -> None:
        self._pass = []

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        if not self._pass and self.score is not None:
            # Taken now, since a callback that averages weights swaps them back when the pass ends.
            self._weights = {key: x.to("cpu", copy=True) for key, x in weights_of(self.net).items()}
        self._pass.append(self(labelled(batch, self.unpack)[0]).detach())

    def on_validation_epoch_end(self) -> None:
        if self.trainer.sanity_checking:
            return
        rows = torch.tensor(planned_rows(each_loader(self.trainer.val_dataloaders)[0]))
        shares = from_every_rank(self.trainer, (rows, torch.cat(self._pass).cpu()))
        rows, answers = map(torch.cat, zip(*shares, strict=True))
        self.answers = answers[first_of_each(rows)]
        self._pass = []
        if self.score is None or not self.answers.isfinite().all():
            return
        # Unlike a Chart's own metrics, this leaves out the calibration rows, so a callback may watch it.
        score = self.score(self.answers)
        self.log("val/score", score, prog_bar=True, sync_dist=True, reduce_fx="max")
        # In a tie the later epoch, which has trained more, wins.
        if score >= self.best.get("score", score):
            self.best = {"score": score, "epoch": self.current_epoch, "logits": self.answers}
            self.best["weights"] = self._weights

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["child"] = [self.seconds, self.batches, self.best]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.seconds, self.batches, self.best = checkpoint["child"]
