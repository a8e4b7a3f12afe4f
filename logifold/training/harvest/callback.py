"""The callback that adds every epoch of a training run to a society."""

import logging
import time
import uuid
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import Tensor

from logifold.errors import DamageError, LogifoldError
from logifold.files import local_path
from logifold.models.calling.batches import Unpack, labelled
from logifold.models.calling.call import call_network, find_outputs
from logifold.models.calling.copying import bare_network
from logifold.models.calling.state import weights_of
from logifold.report.gain import measure_gain
from logifold.society.admission.epochs import claim_label, offer
from logifold.society.admission.joining import Answers, network_settings
from logifold.society.admission.keep import Keep
from logifold.society.derived.bench import Bench
from logifold.society.derived.means import RunningMean
from logifold.society.folds import parts
from logifold.society.inference.running import precision_settings
from logifold.society.member import Lineage, Member, check_name
from logifold.society.rows.loaders import first_of_each, label_reader, own_classes, planned_rows, sample_ids
from logifold.society.rows.premises import check_run
from logifold.society.society import Society
from logifold.training.chart import Chart
from logifold.training.folds import Fold
from logifold.training.harvest.deriving import Deriving
from logifold.training.harvest.early_check import EarlyCheck
from logifold.training.harvest.growth import Growth
from logifold.training.harvest.preview import preview
from logifold.training.harvest.validating import (
    LastPass,
    ends_with_average,
    require_validation,
    validate_now,
    validation_is_due,
    whole_loader,
)
from logifold.training.ranks import from_every_rank, from_rank_zero, on_rank_zero
from logifold.voting.metrics import Metric
from logifold.voting.outputs import check_kind
from logifold.voting.row_checks import require_home_rows
from logifold.voting.targets import ClassName, NamedTargets, name_targets, resolve_targets

#: Under Lightning's logger, so that whatever quiets a Trainer quiets this too.
_LOG = logging.getLogger("lightning.pytorch.logifold")


class Harvest(Callback):
    """Adds a member, with its weights and validation logits, after every validation pass of a fit.

    Args:
        society: A society, or its folder. A new one takes the classes of the `Chart` or of the data set.
        name: The run's name. Its members are ``name/epoch-000`` and so on.
        targets: Per output, a class or a list of classes. The default is the `Chart`'s, or the classes.
        outputs: Where the logits are. By default under ``logits`` in what ``validation_step`` returns, else
            the module is called on the inputs. A string names another key, or a submodule. A function
            picks them out of what ``validation_step`` returns.
        unpack: Gives a batch's ``(inputs, labels)``. The default takes a pair, or a dict with ``labels``.
        keep: A count of best epochs, a least accuracy, or a dict with any of ``best``, ``every``, ``above``.
        weights: Whether to store the weights as well as the outputs.
        kind: What the outputs are: ``logits``, ``probs`` or ``log-probs``.
        classes: For a new society, if the data set lists none.
        average: When the fit ends, add the best means of its weights.
        views: Then add views of its best network: ``mirror`` and ``shift`` for images, or a dict from names
            to your own functions of a batch of inputs.
        fold: One of `Folds`. The run's members join when its last fold has finished.
        metric: What `keep` and the choice among means go by, as for `Glued`.
    """

    def __init__(
        self,
        society: Society | str | PathLike[str],
        name: str = "chart",
        targets: NamedTargets | None = None,
        outputs: str | Callable[[Any], Tensor] | None = None,
        unpack: Unpack | None = None,
        keep: int | float | dict[str, Any] | None = None,
        weights: bool = True,
        *,
        kind: str = "logits",
        classes: Iterable[ClassName] | None = None,
        average: bool = False,
        views: Any = None,
        fold: Fold | None = None,
        metric: Metric | None = None,
    ) -> None:
        path = society.path if isinstance(society, Society) else local_path(society, "A society").absolute()
        if fold is not None:
            if not isinstance(fold, Fold) or fold.society.path != path:
                raise LogifoldError(
                    f"Harvest {name!r}: `fold` must come from Folds(...) of the same society."
                )
            society = society if isinstance(society, Society) else fold.society
        if classes is not None:
            opened = Society(society.path if isinstance(society, Society) else society, classes)
            society = society if isinstance(society, Society) else opened
        self._source, self.name, self.targets = society, check_name(name, "run"), targets
        self.outputs, self.unpack, self.keep, self.weights = (
            outputs,
            unpack,
            Keep.parse(keep, metric),
            weights,
        )
        self._who = f"Harvest {name!r}"
        self.kind, self.fold = check_kind(kind, self._who), fold
        self._deriving = Deriving(self._who, average, views)
        if self._deriving and not weights:
            raise LogifoldError(f"{self._who}: means and views need the weights. Leave out weights=False.")
        if isinstance(society, Society):
            resolve_targets(society.classes, targets, name)
        self.run_id: str | None = None
        self._lineage = Lineage("harvest")
        self._planned_run_id: str | None = None
        # The validation pass that is about to happen, as (epoch, step, whether it ends the epoch).
        self._due: list[int] | None = None
        self._seconds = 0.0
        self._template: Member | None = None
        self._pass: list[tuple[Tensor, Tensor]] = []
        self._snapshot: dict[str, Tensor] | None = None
        self._buffers: dict[str, Tensor] = {}
        self._growth = Growth()
        self._given_metric = metric
        self._check: EarlyCheck | None = None

    @cached_property
    def society(self) -> Society:
        """Where the members go."""
        return self._source if isinstance(self._source, Society) else Society(self._source)

    @cached_property
    def _home(self) -> Society:
        """Where the epochs go first."""
        return self.society if self.fold is None else parts.part_of(self.society, self.fold.number)

    def _as(self, run_id: str, lineage: Lineage) -> "Harvest":
        """Fix the run's id and lineage. With a fixed id, a run started again continues its own members."""
        self._planned_run_id, self._lineage = run_id, lineage
        return self

    @property
    def state_key(self) -> str:
        return self._generate_state_key(name=self.name)

    def state_dict(self) -> dict[str, Any]:
        state = {"run_id": self.run_id, "due": self._due, "seconds": self._seconds}
        return state | ({"mean": vars(self._deriving.running).copy()} if self._deriving.average else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.run_id, self._due, self._seconds = state_dict["run_id"], state_dict["due"], state_dict["seconds"]
        self._deriving.running = RunningMean(**state_dict.get("mean", {}))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._template = None
        # The position of the latest training step, until a validation pass has followed it.
        self._unseen: list[int] | None = None
        self._latest: list[int] | None = None
        self._suffix, self._has_started = "", False
        # A checkpoint's state is restored after this, so only a fresh fit starts a fresh run.
        if stage == "fit" and trainer.global_step == 0:
            self.run_id, self._due, self._seconds = self._planned_run_id, None, 0.0
            self._deriving.running = RunningMean()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            warnings.warn(f"{self._who} saves nothing under fast_dev_run.", stacklevel=1)
            return
        self._prepare(trainer, pl_module)
        self._has_started = True
        self.run_id = trainer.strategy.broadcast(self.run_id or uuid.uuid4().hex)
        loaders = trainer.train_dataloader, whole_loader(trainer, self._who)
        self._is_trained = on_rank_zero(
            trainer, lambda: check_run(self._home, self.name, str(self.run_id), *loaders)
        )
        self._label = on_rank_zero(trainer, lambda: claim_label(self._home, self.name, str(self.run_id)))
        if self._deriving and self._template is not None:
            on_rank_zero(
                trainer, partial(self._deriving.check, trainer, self._bench(trainer), self._template)
            )
        if self.fold is not None:
            on_rank_zero(trainer, partial(parts.begin, self.society, self.name, self.fold.number))
        self._clock = time.monotonic()
        if self._due is not None:
            validate_now(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._unseen = self._latest = self._position(trainer)
        self._due = self._latest if validation_is_due(trainer, batch_idx) else None
        if self._template is not None:
            self._deriving.follow(trainer, pl_module, self._template)

    def on_train_end(self, trainer: Any, pl_module: LightningModule) -> None:
        if self._template is None:
            return
        if is_due := bool(self._latest and (self._unseen or ends_with_average(trainer))):
            self._due, self._suffix = self._latest, "-swa" if ends_with_average(trainer) else ""
        trainer.callbacks.append(LastPass(self, is_due, self._finish))

    def on_fit_end(self, trainer: Any, pl_module: LightningModule) -> None:
        # Resumed from its last checkpoint, a fit trains nothing, yet may have been killed while finishing.
        is_over = self.run_id and not (self._has_started or trainer.fast_dev_run)
        if is_over and (self._deriving or self.fold):
            self._prepare(trainer, pl_module)
            self._finish(trainer)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pass = []

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        is_first = batch_idx == dataloader_idx == 0
        if trainer.sanity_checking and is_first:
            self._prepare(trainer, pl_module)
        if self._template is not None and self._check is not None and is_first:
            self._check.see(self._template, batch)
        harvesting = self._template is not None and not trainer.sanity_checking
        if harvesting and self.weights and trainer.world_size > 1 and not self._pass and not dataloader_idx:
            # Rank 0's statistics are stored, and DDP hands them round only under automatic optimization.
            stored = pl_module.state_dict().keys()
            buffers = {key: buffer for key, buffer in pl_module.named_buffers() if key in stored}
            self._buffers = from_rank_zero(trainer, buffers)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._template is None or dataloader_idx or (trainer.sanity_checking and batch_idx):
            return
        inputs, labels = labelled(batch, self.unpack)
        # A copy, since a compiled module may give its next outputs in the same memory.
        logits = self._logits(trainer, pl_module, outputs, inputs).detach().clone()
        network = bare_network(pl_module, "hooks" in (self._template.network or {}))
        if trainer.sanity_checking:
            # Outputs of the wrong width stop the fit at once.
            self._template.logits(logits.nan_to_num())
        if batch_idx == 0:
            self._checked = self._template
            if self._check is not None:
                self._checked = self._check.live(self._template, network, logits)
        if trainer.sanity_checking:
            return
        if not self._pass and self.weights and trainer.is_global_zero:
            # Taken now, since a callback that averages weights swaps them back when the pass ends.
            self._snapshot = {key: x.to("cpu", copy=True) for key, x in weights_of(network).items()}
        self._pass.append((logits, self._reader(labels)))
        if batch_idx + 1 == trainer.num_val_batches[0]:
            while self._buffers:
                key, own = self._buffers.popitem()
                pl_module.get_buffer(key).copy_(own)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._template is None or trainer.sanity_checking or not self._pass:
            return
        loader = whole_loader(trainer, self._who)
        logits, labels = (torch.cat(each).cpu() for each in zip(*self._pass, strict=True))
        position, self._due, self._unseen, self._pass = self._due or self._position(trainer), None, None, []
        self._seconds += time.monotonic() - self._clock
        shares = from_every_rank(trainer, (torch.tensor(planned_rows(loader)), logits, labels))
        on_rank_zero(trainer, lambda: self._save(trainer, position, shares))
        self._snapshot, self._clock = None, time.monotonic()

    def _bench(self, trainer: Trainer) -> Bench:
        return self._deriving.bench(
            trainer, self._home, self.name, whole_loader(trainer, self._who), self.unpack
        )

    def _finish(self, trainer: Trainer) -> None:
        """Add the means and views, join the folds, and say what the run has bought."""
        bench, run_id, step = (
            self._bench(trainer) if self._deriving else None,
            str(self.run_id),
            trainer.global_step,
        )

        def finish() -> None:
            if self.fold is not None and parts.has_finished(self.society, run_id, step):
                return
            if bench is not None:
                self._deriving.finish(trainer, bench, run_id, self.keep.metric)
            joined = run_id
            if self.fold is not None:
                joined = (
                    parts.finish(self.society, self.name, self.fold.number, run_id, step, self.keep) or ""
                )
            if joined and _LOG.isEnabledFor(logging.INFO):
                # A summary is no reason to fail a fit that has ended. `check` names what is damaged.
                with suppress(DamageError), warnings.catch_warnings(action="ignore"):
                    if gain := measure_gain(self.society, joined, self._given_metric):
                        _LOG.info(f"{self._who}: {gain}")

        on_rank_zero(trainer, finish)

    def _position(self, trainer: Trainer) -> list[int]:
        return [trainer.current_epoch, trainer.global_step, trainer.is_last_batch]

    def _prepare(self, trainer: Trainer, module: LightningModule) -> None:
        """Make every check that needs no training."""
        if self._template is not None:
            return
        require_validation(trainer, self._who)
        if self.weights and isinstance(
            trainer.strategy, DeepSpeedStrategy | FSDPStrategy | ModelParallelStrategy
        ):
            raise LogifoldError(f"{self._who} cannot store sharded weights. Use DDP, or pass weights=False.")
        loader, chart = whole_loader(trainer, self._who), module if isinstance(module, Chart) else None
        classes = on_rank_zero(
            trainer, lambda: self._open(chart.classes if chart else own_classes(loader.dataset))
        )
        if not isinstance(self._source, Society):
            # A rank with a disk of its own gets an empty folder there.
            self.society = Society(self._source, classes)
        history, expected = on_rank_zero(trainer, lambda: (self.society.class_history, self._home.labels))
        self._reader, self._ids = label_reader(classes, loader, history), sample_ids(loader.dataset)
        if chart is not None:
            self.unpack = self.unpack or chart.unpack
        # A module trained on the data set's labels has its outputs in the data set's order.
        targets = (
            self.targets if self.targets is not None else chart.targets if chart else self._reader.order()
        )
        positions = resolve_targets(classes, targets, self.name)
        seen = preview(trainer, module, loader, self._reader, self.unpack, self._who, expected)
        require_home_rows(self.name, positions, seen.labels, len(classes))
        on_rank_zero(trainer, lambda: self._require_same_rows(seen.labels))
        settings: dict[str, Any] = precision_settings(trainer.precision, trainer.strategy.root_device)
        settings |= {"datamodule": seen.datamodule} if seen.datamodule else {}
        network = bare_network(module, bool(seen.hooks))
        self._template = Member(
            self.name,
            run=self.name,
            targets=name_targets(classes, positions),
            kind=self.kind,
            lineage=replace(self._lineage, settings=settings | self._lineage.settings),
            network=network_settings(network, self.name, seen.hooks) if self.weights else None,
            place=self.outputs if isinstance(self.outputs, str) else None,
        )
        self._check = None
        if self.weights:
            # State that cannot be stored is refused before any training.
            weights_of(network)
            self._check = EarlyCheck(self._who, trainer, loader, self._template, self.unpack)

    def _open(self, listed: list[Any] | None) -> list[ClassName]:
        """The society's classes. A new society takes those listed."""
        if isinstance(self._source, Society) or (Path(self._source).expanduser() / "society.json").exists():
            return self._home.classes
        if listed is None:
            raise LogifoldError(
                f"{self._who}: there is no society at {self._source}, and the data set lists no classes. "
                "Pass classes=[...] to create one."
            )
        return Society(self._source, listed).classes

    def _require_same_rows(self, labels: Tensor) -> None:
        if (validation := self._home.validation) is not None:
            if validation.folds is not None and len(labels) != len(validation.labels):
                raise LogifoldError(f"{self._who}: the society was made with Folds. Pass fold=fold too.")
            validation.require_same(labels, self._ids, self.name)

    def _logits(self, trainer: Trainer, module: LightningModule, returned: Any, inputs: Any) -> Tensor:
        if callable(self.outputs):
            return self.outputs(returned)
        found = find_outputs(returned, self.outputs)
        if found is not None:
            return found
        if type(module).forward is LightningModule.forward:
            raise LogifoldError(
                f"{self._who} cannot find the logits. Return {{'logits': logits}} from validation_step, "
                "or give the module a forward method."
            )
        with trainer.precision_plugin.forward_context():
            return call_network(module, inputs, self.outputs)

    def _save(
        self, trainer: Trainer, position: list[int], shares: list[tuple[Tensor, Tensor, Tensor]]
    ) -> None:
        assert self._template is not None
        epoch, step, ends_epoch = position
        name = f"{self._label}/epoch-{epoch:03d}" + ("" if ends_epoch else f"-step-{step}") + self._suffix
        rows, logits, labels = map(torch.cat, zip(*shares, strict=True))
        if len(logits) != len(rows) or logits.isnan().any() or logits.isposinf().any():
            if name not in self._home.members:
                fault = (
                    "its outputs hold NaN or infinity" if len(logits) == len(rows) else "its pass was partial"
                )
                warnings.warn(f"{self._who} skips {name!r}: {fault}.", stacklevel=1)
            return
        cost = {"seconds": round(self._seconds, 3), "epochs": epoch + 1}
        lineage = replace(self._template.lineage, cost=cost)
        member = replace(
            self._checked, name=name, run_id=self.run_id, epoch=epoch, step=step, lineage=lineage
        )
        if self._check is not None and self._snapshot is not None:
            member = self._check.copied(self._home, member, self._snapshot, trainer.lightning_module)
        order = first_of_each(rows)
        # Which epochs are best is known only once all the folds have answered.
        keep = self.keep if self.fold is None else Keep(every=self.keep.every)
        answers = Answers(logits[order], labels[order], self._ids, self._is_trained)
        if (joined := offer(self._home, member, answers, self._snapshot, keep)) is not None:
            self._growth.log(trainer, self._home, joined)
