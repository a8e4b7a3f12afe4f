"""A LightningModule that trains any network as a chart."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics import MeanMetric

from logifold.errors import LogifoldError
from logifold.members.loaders import label_reader
from logifold.models.batches import take_inputs
from logifold.models.calling import call_network
from logifold.models.layout import Unpack, labelled, split_batch
from logifold.models.state import evaluating
from logifold.training.either import LightningModule
from logifold.training.ranks import each_loader, unpadded_rows
from logifold.training.recipe import Recipe, configure
from logifold.voting.labels import LabelReader
from logifold.voting.targets import (
    ClassName,
    NamedTargets,
    check_classes,
    name_targets,
    owners,
    resolve_targets,
)

#: On an accelerator, the training labels of so many steps are checked together.
_STEPS_BETWEEN_CHECKS = 64


class Chart(LightningModule):
    """Trains a network on the inputs in its flat target, relabelled by target, and answers on all.

    It logs ``train/loss``, and ``val/loss`` and ``val/accuracy`` inside its flat target (``test/`` likewise).

    Args:
        net: Maps a batch of inputs to logits, one per target.
        classes: All the society's classes.
        targets: Per output, a class or a list of classes. The default is one output per class.
        recipe: The optimizer and its schedule. Or override ``configure_optimizers``.
        emphasis: Per class, how much its inputs weigh in the loss, if not 1.
        unpack: Gives a batch's ``(inputs, labels)``.
    """

    def __init__(
        self,
        net: nn.Module,
        classes: Iterable[ClassName],
        targets: NamedTargets | None = None,
        *,
        recipe: Recipe | None = None,
        emphasis: Mapping[ClassName, float] | None = None,
        unpack: Unpack | None = None,
    ) -> None:
        super().__init__()
        self.net = net
        self.recipe = recipe or Recipe()
        self.unpack = unpack
        self.classes = list(check_classes(classes))
        positions = resolve_targets(self.classes, targets, type(net).__name__)
        self.targets = name_targets(self.classes, positions)
        # Not buffers, which a callback would average and a Trainer would cast.
        self.owner = owners(positions, len(self.classes))
        self._partial = bool((self.owner < 0).any())
        for name, weight in (emphasis or {}).items():
            if name not in self.classes or not weight > 0:
                raise LogifoldError(
                    f"`emphasis` maps classes to positive weights, not {name!r} to {weight!r}."
                )
        weights = [float((emphasis or {}).get(name, 1)) for name in self.classes]
        self.class_weight = torch.tensor(weights)
        self._loss, self._accuracy = MeanMetric("ignore"), MeanMetric("ignore")
        #: Reads the labels, if they are not to be read by `classes` and the loader alone.
        self.reader: LabelReader | None = None
        self._readers: dict[str, LabelReader] = {}
        self._unchecked: list[Tensor] = []
        self._rows_left = float("inf")

    @property
    def _charted_network(self) -> nn.Module:
        """What a society stores, so that ``build`` takes the plain network."""
        return self.net

    @property
    def _chart_unpack(self) -> Unpack | None:
        """What a society reads its batches with, unless it is given another."""
        return self.unpack

    def forward(self, inputs: Any) -> Tensor:
        """Logits, (rows, targets)."""
        logits = call_network(self.net, inputs)
        if len(self.targets) == 2 and logits.shape[1:] in ((), (1,)):
            return functional.pad(logits.reshape(-1, 1), (1, 0))
        if logits.shape[1:] != (len(self.targets),):
            raise LogifoldError(
                f"The chart has {len(self.targets)} targets, but its network gives outputs shaped "
                f"{tuple(logits.shape)}. Give it one output per target."
            )
        return logits

    def setup(self, stage: str) -> None:
        self._readers, self._unchecked = {}, []

    def configure_optimizers(self) -> Any:
        endless = self.trainer.max_epochs == -1 and self.trainer.max_steps == -1
        steps = None if endless else self.trainer.estimated_stepping_batches
        return configure(self.recipe, self.net, steps, self.trainer.precision)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        inputs, labels = labelled(batch, self.unpack)
        labels = self._training_positions(labels, batch_idx)
        if self._partial:
            # Dropped before the forward pass, so that they leave no trace in BatchNorm's statistics either.
            inside = (self.owner[labels] >= 0).nonzero().squeeze(1)
            inputs, labels = take_inputs(inputs, inside), labels[inside]
        synchronized = len(labels) < 2 and any(isinstance(part, nn.SyncBatchNorm) for part in self.modules())
        if not len(labels) and not synchronized:
            if self.trainer.world_size == 1:
                return None
            # The other ranks wait for this one's gradients, so it sends zeros.
            return (
                0 * torch.stack([w.reshape(-1)[:1].sum() for w in self.parameters() if w.requires_grad]).sum()
            )
        lone = self.modules() if len(labels) == 1 and not synchronized else ()
        with evaluating(part for part in lone if isinstance(part, nn.modules.batchnorm._BatchNorm)):
            losses = self._losses(self._training_logits(inputs, self.owner[labels]), self.owner[labels])
        weights = self.class_weight[labels]
        loss = (losses * weights).sum() / weights.sum().clamp(min=1e-12)
        return self._logged(loss, len(labels))

    def _logged(self, loss: Tensor, n_rows: int) -> Tensor:
        # Lightning reads a value for the bar after every step, which would make the host wait for a GPU.
        self.log("train/loss", loss, prog_bar=loss.is_cpu, batch_size=n_rows)
        return loss

    def _training_positions(self, labels: Any, batch_idx: int) -> Tensor:
        away = isinstance(labels, Tensor) and not labels.is_cpu and labels.ndim == 1
        if away and "train" in self._readers:
            self._unchecked.append(labels.clone())
            if batch_idx % _STEPS_BETWEEN_CHECKS == 0 or self.trainer.is_last_batch:
                self._check_labels()
            return self._readers["train"].unchecked(labels)
        return self._positions(labels, "train", self.trainer.train_dataloader)

    def _check_labels(self) -> None:
        if self._unchecked:
            self._readers["train"](torch.cat(self._unchecked))
            self._unchecked = []

    def on_train_end(self) -> None:
        self._check_labels()

    def on_validation_start(self) -> None:
        self._check_labels()

    def _training_logits(self, inputs: Any, truth: Tensor) -> Tensor:
        """A subclass may train on other inputs than the batch's, given their (rows,) targets."""
        return self(inputs)

    def _losses(self, logits: Tensor, truth: Tensor) -> Tensor:
        smoothing = self.recipe.label_smoothing if self.trainer.training else 0.0
        return functional.cross_entropy(logits.float(), truth, reduction="none", label_smoothing=smoothing)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Tensor]:
        return self._measure(batch, batch_idx, dataloader_idx, "val", self.trainer.val_dataloaders)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Tensor]:
        return self._measure(batch, batch_idx, dataloader_idx, "test", self.trainer.test_dataloaders)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self(split_batch(batch, self.unpack)[0])

    def on_validation_epoch_end(self) -> None:
        self._log_means("val")

    def on_test_epoch_end(self) -> None:
        self._log_means("test")

    def _positions(self, labels: Any, stage: str, loaders: Any) -> Tensor:
        if stage not in self._readers:
            self._readers[stage] = self.reader or label_reader(self.classes, each_loader(loaders)[0])
        if self.owner.device != self.device:
            self.owner, self.class_weight = self.owner.to(self.device), self.class_weight.to(self.device)
        return self._readers[stage](labels).to(self.device)

    def _measure(
        self, batch: Any, batch_idx: int, number: int, stage: str, loaders: Any
    ) -> dict[str, Tensor]:
        inputs, labels = labelled(batch, self.unpack)
        logits = self(inputs)
        if number == 0:
            if batch_idx == 0:
                self._rows_left = unpadded_rows(each_loader(loaders)[0])
                # True half precision casts the running sums too, which then stop growing at a few hundred.
                for mean in (self._loss, self._accuracy):
                    mean.set_dtype(torch.float32)
            labels = self._positions(labels, stage, loaders)
            truth = self.owner[labels]
            counted = (truth >= 0) & (torch.arange(len(truth), device=truth.device) < self._rows_left)
            self._rows_left -= len(truth)
            self._loss.update(self._losses(logits, truth.clamp(min=0)), counted.float())
            self._accuracy.update((logits.argmax(1) == truth).float(), counted.float())
        return {"logits": logits}

    def _log_means(self, stage: str) -> None:
        for key, mean in (("loss", self._loss), ("accuracy", self._accuracy)):
            # The means are already over all ranks; the maximum of equal values leaves them exact.
            self.log(
                f"{stage}/{key}", mean.compute(), prog_bar=key == "accuracy", sync_dist=True, reduce_fx="max"
            )
            mean.reset()
