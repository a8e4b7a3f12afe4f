"""The callback that adds every epoch of a training run to a society."""

import logging
import warnings
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.files import local_path
from logifold.members.feed import Feed
from logifold.members.loaders import first_of_each, like, own_classes, planned_rows
from logifold.members.member import Member
from logifold.members.precision import Precision
from logifold.models.finding import Found, Outputs
from logifold.models.layout import Unpack
from logifold.models.state import drop_caches
from logifold.report.gain import closing_line
from logifold.society.folds import Fold
from logifold.society.run import Run, assist
from logifold.society.run_options import RunOptions
from logifold.society.society import Society
from logifold.training.catching import Catcher
from logifold.training.chart import Chart
from logifold.training.either import Callback, either
from logifold.training.growth import Growth
from logifold.training.lightning_internals import (
    LastPass,
    ends_with_average,
    is_ending,
    passes_to_come,
    require_validation,
    validate_now,
    validation_is_due,
    whole_loader,
)
from logifold.training.ranks import from_every_rank, from_rank_zero, on_rank_zero
from logifold.voting.metrics import Metric
from logifold.voting.targets import ClassName, NamedTargets, resolve_targets

#: Under Lightning's logger, so that whatever quiets a Trainer quiets this too.
_LOG = logging.getLogger("lightning.pytorch.logifold")
_STOPPING = ("EarlyStopping", "Timer")
_SHARDING = ("DeepSpeedStrategy", "FSDPStrategy", "ModelParallelStrategy")


class Harvest(Callback):
    """Adds a member after every validation pass of a fit, and means and heads when the fit ends.

    Args:
        society: A society, or its folder. A new one takes the classes of the `Chart` or of the data set.
        name: The run's name. Its members are ``name/epoch-000`` and so on.
        targets: Per output, a class or a list of classes. The default is the `Chart`'s, or the classes.
        outputs: Where the scores are, if not where ``validation_step`` is seen to judge them. A string names
            a submodule, or a key of what the step returns. A function picks them out of that.
        unpack: Gives a batch's ``(inputs, labels)``, if not those that the step is seen to use.
        keep: A count of best epochs, the worst metric that will do, or a dict with any of ``best``,
            ``every`` and ``above``, or for a loss ``below``.
        weights: Whether to store the weights as well as the outputs. Without them there are only epochs.
        kind: What the outputs are, where the step does not show it: ``logits``, ``probs`` or ``log-probs``.
        classes: For a new society, if the data set lists none.
        average: When the fit ends, add the best means of its weights.
        views: Then add views of its best network: ``mirror`` and ``shift`` for images, or a dict from names
            to your own functions of a batch of inputs.
        heads: Then add simple classifiers on that network's embeddings, and on those of a pretrained start.
            ``neighbours`` adds one more, which stores every training row's embedding.
        fold: One of `Folds`. The run's members join when its last fold has finished.
        metric: What `keep` and the choice among means go by, as for `Glued`.
    """

    def __init__(
        self,
        society: Society | str | PathLike[str],
        name: str = "chart",
        targets: NamedTargets | None = None,
        outputs: Outputs = None,
        unpack: Unpack | None = None,
        keep: int | float | dict[str, Any] | None = None,
        weights: bool = True,
        *,
        kind: str | None = None,
        classes: Iterable[ClassName] | None = None,
        average: bool = True,
        views: Any = None,
        heads: bool | str = True,
        fold: Fold | None = None,
        metric: Metric | None = None,
    ) -> None:
        self.options = RunOptions(
            name,
            targets=targets,
            outputs=outputs,
            unpack=unpack,
            keep=keep,
            weights=weights,
            kind=kind,
            average=average,
            views=views,
            heads=heads,
            fold=fold,
            metric=metric,
        )
        self._path = (
            society.path if isinstance(society, Society) else local_path(society, "A society").absolute()
        )
        self.options.require_society(self._path)
        opened = None if classes is None else Society(self._path, classes)
        # The object that the user holds is the one that keeps their views.
        for known in (society, fold and fold.society, opened):
            if isinstance(known, Society):
                resolve_targets(known.classes, targets, name)
                self.society = known
                break
        #: The run's id, if it is fixed. A run that is started again then continues its own members.
        self.planned_run_id: str | None = None
        self._growth = Growth()
        self._state: dict[str, Any] = {}
        self._forget_fit()

    def _forget_fit(self) -> None:
        #: Only rank 0 has it.
        self._run: Run | None = None
        self._loader: Any = None
        self._catcher: Catcher | None = None
        #: Each as (epoch, step, whether it ends the epoch): the latest training step, the same until a
        #: validation pass has followed it, and the same if that pass is about to happen.
        self._latest: list[int] | None = None
        self._unseen: list[int] | None = None
        self._due: list[int] | None = None
        #: The same for the latest pass, whose member may still be on its way to the disk.
        self._offered: list[int] | None = None
        self._suffix = ""
        self._has_started = False
        self._buffers: dict[str, Tensor] = {}

    @cached_property
    def society(self) -> Society:
        """Where the members go."""
        return Society(self._path)

    @property
    def run_id(self) -> str | None:
        """Shared by the members of the latest fit."""
        return self.state_dict()["run_id"]

    @property
    def state_key(self) -> str:
        return self._generate_state_key(name=self.options.name)

    def state_dict(self) -> dict[str, Any]:
        state = self._state if self._run is None else self._run.state_dict()
        # With no step since, a checkpoint has that member's weights, and need not wait for it.
        is_repeatable = self._run is not None and self._run.is_writing and self._unseen is None
        return {
            "run_id": None,
            **state,
            "due": self._due,
            "writing": self._offered if is_repeatable else None,
        }

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Any) -> None:
        if self._unseen is not None or is_ending(trainer):
            self._collect(trainer)

    def _collect(self, trainer: Trainer) -> None:
        """Wait for the member that is being written."""
        self._log(trainer, None if self._run is None else self._run.collect())

    def _log(self, trainer: Trainer, joined: Member | None) -> None:
        if self._run is not None and joined is not None:
            self._growth.log(trainer, self._run.home, joined)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = state_dict
        self._due = state_dict["due"]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release()
        # A checkpoint's state is restored after this, so only a fresh fit starts a fresh run.
        if stage == "fit" and trainer.global_step == 0:
            self._state = {"run_id": self.planned_run_id}

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._catcher is not None:
            self._catcher.close()
        if self._run is not None:
            self._run.close()

    def _release(self) -> None:
        """Keep only what a later fit needs to go on with the run."""
        if self._run is not None:
            self._run.close()
        self._state = self.state_dict()
        self._forget_fit()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            warnings.warn(f"{self.options.who} saves nothing under fast_dev_run.", stacklevel=1)
            return
        self._prepare(trainer, pl_module)
        self._has_started = True
        on_rank_zero(trainer, lambda: None if self._run is None else self._run.begin())
        self._due = self._due or on_rank_zero(trainer, self._lost_in_writing)
        if self._due is not None:
            validate_now(trainer)

    def _lost_in_writing(self) -> list[int] | None:
        """The position of the checkpoint that the fit resumes from, if its member never reached the disk."""
        position = self._state.get("writing")
        return position if position and self._run and not self._run.has_stored(position[1]) else None

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._unseen = self._latest = _position(trainer)
        self._due = self._latest if validation_is_due(trainer, batch_idx) else None
        if self._run is not None:
            self._run.step(trainer.global_step)
            if not self._run.is_writing:
                self._collect(trainer)

    def on_train_end(self, trainer: Any, pl_module: LightningModule) -> None:
        if not self._has_started:
            return
        is_due = bool(self._latest and (self._unseen or ends_with_average(trainer)))
        if is_due:
            self._due = self._latest
            self._suffix = "-swa" if ends_with_average(trainer) else ""
        trainer.callbacks.append(LastPass(self, is_due, self._finish))

    def on_fit_end(self, trainer: Any, pl_module: LightningModule) -> None:
        # Resumed from its last checkpoint, a fit trains nothing, yet may have been killed while finishing.
        has_ended_before = trainer.global_step > 0 and not (self._has_started or trainer.fast_dev_run)
        has_more_to_do = self.options.has_extras or self.options.fold is not None
        if has_ended_before and has_more_to_do and trainer.strategy.broadcast(self.run_id):
            self._prepare(trainer, pl_module)
            self._finish(trainer)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._catcher = None
        if not self._has_started or trainer.sanity_checking:
            return
        self._collect(trainer)
        drop_caches(pl_module)
        loader = whole_loader(trainer, self.options.who)
        is_new = loader is not self._loader
        self._loader = loader

        def find() -> Found:
            assert self._run is not None
            if is_new:
                self._run.read_again(_feed(trainer, loader))
            elif self._run.found.may_change:
                self._run.watch_again()
            return replace(self._run.found, truth=None)

        self._catcher = Catcher(pl_module, on_rank_zero(trainer, find), self.options, _precision(trainer))

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._catcher is None or dataloader_idx:
            return
        if self.options.weights and trainer.world_size > 1 and not batch_idx:
            # Rank 0's statistics are stored, and DDP hands them round only under automatic optimization.
            stored = pl_module.state_dict().keys()
            buffers = {key: buffer for key, buffer in pl_module.named_buffers() if key in stored}
            self._buffers = from_rank_zero(trainer, buffers)
        self._catcher.before(batch)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._catcher is None or dataloader_idx:
            return
        self._catcher.after(outputs)
        # Now, and not when the pass has ended, since a callback that averages weights then swaps them back.
        if batch_idx + 1 == trainer.num_val_batches[0]:
            self._offer(trainer, self._catcher)
            self._catcher = None
            while self._buffers:
                key, own = self._buffers.popitem()
                pl_module.get_buffer(key).copy_(own)

    def _prepare(self, trainer: Any, module: LightningModule) -> None:
        """Make the run, and with it every check that needs no training."""
        if self._loader is not None:
            return
        who = self.options.who
        require_validation(trainer, who)
        is_sharded = isinstance(trainer.strategy, either("strategies", *_SHARDING))
        if self.options.weights and is_sharded:
            raise LogifoldError(f"{who} cannot store sharded weights. Use DDP, or pass weights=False.")
        loader = whole_loader(trainer, who)
        listed = module.classes if isinstance(module, Chart) else own_classes(loader.dataset)
        classes = on_rank_zero(trainer, lambda: self._classes(listed))
        if "society" not in vars(self):
            # A rank with a disk of its own gets an empty folder there.
            self.society = Society(self._path, classes)

        def make() -> None:
            feed = _feed(trainer, loader)
            self._run = Run(
                self.society,
                self.options,
                module,
                feed,
                trainer.train_dataloader,
                state=self._state,
                precision=_precision(trainer),
                trainer=trainer,
                epochs=passes_to_come(trainer),
                may_stop=any(isinstance(each, either("callbacks", *_STOPPING)) for each in trainer.callbacks),
            )

        on_rank_zero(trainer, make)
        self._loader = loader

    def _classes(self, listed: list[Any] | None) -> list[ClassName]:
        """The society's. A new society takes those listed."""
        if Path(self._path, "society.json").exists():
            return self.society.classes
        if listed is None:
            raise LogifoldError(
                f"{self.options.who}: there is no society at {self._path}, and the data set lists no "
                "classes. Pass classes=[...] to create one."
            )
        return Society(self._path, listed).classes

    def _offer(self, trainer: Trainer, catcher: Catcher) -> None:
        epoch, step, ends_epoch = self._offered = self._due or _position(trainer)
        self._due = self._unseen = None
        tag = f"epoch-{epoch:03d}" + ("" if ends_epoch else f"-step-{step}") + self._suffix
        shares = from_every_rank(trainer, (planned_rows(self._loader), catcher.outputs(), catcher.labels))

        def offer() -> None:
            assert self._run is not None
            outputs, labels = _in_order(shares)
            if outputs is None:
                self._run.watch_again()
            self._log(
                trainer, self._run.offer(epoch, step, outputs=outputs, labels=labels, tag=tag, wait=False)
            )

        on_rank_zero(trainer, offer)

    def _finish(self, trainer: Trainer) -> None:
        """Add the means, views and heads, join the folds, and say what the run has bought."""
        if self._run is None:
            feed = _feed(trainer, self._loader)
            assist(self.society, self.options, trainer.lightning_module, feed, trainer.train_dataloader)

        def finish() -> None:
            assert self._run is not None
            self._collect(trainer)
            self._run.finish(trainer.global_step, is_shared=trainer.world_size > 1)
            if _LOG.isEnabledFor(logging.INFO) and (line := closing_line(self.society, self._run)):
                _LOG.info(line)

        on_rank_zero(trainer, finish)


def _position(trainer: Trainer) -> list[int]:
    return [trainer.current_epoch, trainer.global_step, trainer.is_last_batch]


def _precision(trainer: Trainer) -> Precision:
    return Precision.on(trainer.strategy.root_device, trainer.precision)


def _feed(trainer: Trainer, loader: Any) -> Feed:
    """All the validation rows. Persistent workers serve one reader at a time, which is the Trainer."""
    is_busy = trainer.world_size > 1 or loader.persistent_workers
    source = getattr(trainer, "datamodule", None)
    return Feed(like(loader) if is_busy else loader, None, source, trainer.strategy.root_device)


def _in_order(
    shares: list[tuple[Any, Tensor | None, list[Any] | None]],
) -> tuple[Tensor | None, list[Any] | None]:
    """All ranks' (rows, outputs) and labels in data set order. Either is ``None`` if a rank lacks some."""
    order = first_of_each(torch.tensor([row for rows, *_ in shares for row in rows]))
    outputs = [own for rows, own, _ in shares if own is not None and len(own) == len(rows)]
    columns = [own for rows, _, own in shares if own is not None and len(own) == len(rows)]
    labels = [label for column in columns for label in column]
    return (
        torch.cat(outputs)[order] if len(outputs) == len(shares) else None,
        [labels[row] for row in order.tolist()] if len(columns) == len(shares) else None,
    )
