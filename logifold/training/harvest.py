"""The callback that adds every epoch of a training run to a society."""

import time
import uuid
import warnings
from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.society.calling import Unpack, bare_network, call_network, find_outputs, labelled, weights_of
from logifold.society.joining import Answers, network_settings
from logifold.society.loaders import first_of_each, label_reader, own_classes, planned_rows, sample_ids
from logifold.society.member import Lineage, Member, check_name
from logifold.society.premises import check_run
from logifold.society.society import Society
from logifold.training.chart import Chart
from logifold.training.growth import Growth
from logifold.training.keep import Keep
from logifold.training.ranks import from_every_rank, on_rank_zero
from logifold.training.runs import claim_label, offer
from logifold.training.validating import (
    read_labels,
    require_validation,
    validate_now,
    validation_is_due,
    warn_unless_repeatable,
    whole_loader,
)
from logifold.voting.chance import require_home_rows
from logifold.voting.outputs import check_kind
from logifold.voting.targets import NamedTargets, name_targets, resolve_targets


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
    ) -> None:
        self._source, self.name, self.targets = society, check_name(name, "run"), targets
        self.outputs, self.unpack, self.keep, self.weights = outputs, unpack, Keep.parse(keep), weights
        self._who = f"Harvest {name!r}"
        self.kind = check_kind(kind, self._who)
        if isinstance(society, Society):
            self.society = society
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
        self._growth = Growth()

    def _as(self, run_id: str, lineage: Lineage) -> "Harvest":
        """Fix the run's id and lineage. With a fixed id, a run started again continues its own members."""
        self._planned_run_id, self._lineage = run_id, lineage
        return self

    @property
    def state_key(self) -> str:
        return self._generate_state_key(name=self.name)

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.run_id, "due": self._due, "seconds": self._seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.run_id, self._due, self._seconds = state_dict["run_id"], state_dict["due"], state_dict["seconds"]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._template = None
        # A checkpoint's state is restored after this, so only a fresh fit starts a fresh run.
        if stage == "fit" and trainer.global_step == 0:
            self.run_id, self._due, self._seconds = self._planned_run_id, None, 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            warnings.warn(f"{self._who} saves nothing under fast_dev_run.", stacklevel=1)
            return
        self._prepare(trainer, pl_module)
        self.run_id = trainer.strategy.broadcast(self.run_id or uuid.uuid4().hex)
        loaders = trainer.train_dataloader, whole_loader(trainer, self._who)
        on_rank_zero(trainer, lambda: check_run(self.society._store, self.name, str(self.run_id), *loaders))
        self._label = on_rank_zero(trainer, lambda: claim_label(self.society, self.name, str(self.run_id)))
        self._clock = time.monotonic()
        if self._due is not None:
            validate_now(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._due = self._position(trainer) if validation_is_due(trainer, batch_idx) else None

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pass = []

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if trainer.sanity_checking and batch_idx == dataloader_idx == 0:
            self._prepare(trainer, pl_module)
            self._rehearse(trainer, pl_module, outputs, batch)
        if self._template is None or trainer.sanity_checking or dataloader_idx:
            return
        inputs, labels = labelled(batch, self.unpack)
        logits = self._logits(trainer, pl_module, outputs, inputs)
        if not self._pass and self.weights and trainer.is_global_zero:
            # Taken now, since a callback that averages weights swaps them back when the pass ends.
            weights = weights_of(bare_network(pl_module))
            self._snapshot = {key: tensor.to("cpu", copy=True) for key, tensor in weights.items()}
        self._pass.append((logits.detach(), self._reader(labels)))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._template is None or trainer.sanity_checking or not self._pass:
            return
        loader = whole_loader(trainer, self._who)
        logits, labels = (torch.cat(parts).cpu() for parts in zip(*self._pass, strict=True))
        position, self._due, self._pass = self._due or self._position(trainer), None, []
        self._seconds += time.monotonic() - self._clock
        shares = from_every_rank(trainer, (torch.tensor(planned_rows(loader)), logits, labels))
        on_rank_zero(trainer, lambda: self._save(trainer, position, shares))
        self._snapshot, self._clock = None, time.monotonic()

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
        listed = own_classes(loader.dataset)
        if not isinstance(self._source, Society):
            created = (Path(self._source).expanduser() / "society.json").exists()
            self.society = Society(self._source, None if created else chart.classes if chart else listed)
        classes, targets = self.society.classes, self.targets
        self._reader, self._ids = label_reader(classes, loader), sample_ids(loader.dataset)
        if chart is not None:
            self.unpack = self.unpack or chart.unpack
        if targets is None:
            # A module trained on the data set's labels has its outputs in the data set's order.
            targets = chart.targets if chart else self._reader.order()
        positions = resolve_targets(classes, targets, self.name)
        labels = read_labels(trainer, loader, lambda batch: self._reader(labelled(batch, self.unpack)[1]))
        require_home_rows(self.name, positions, labels, len(classes))
        if (validation := self.society._store.validation) is not None:
            validation.require_same(labels, self._ids, self.name)
        self._template = Member(
            self.name,
            run=self.name,
            targets=name_targets(classes, positions),
            kind=self.kind,
            network=network_settings(bare_network(module), self.name) if self.weights else None,
            place=self.outputs if isinstance(self.outputs, str) else None,
        )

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

    def _rehearse(self, trainer: Trainer, module: LightningModule, returned: Any, batch: Any) -> None:
        """Try one batch of the sanity check, so that outputs of the wrong width stop the fit at once."""
        assert self._template is not None
        inputs, _ = labelled(batch, self.unpack)
        logits = self._logits(trainer, module, returned, inputs)
        self._template.logits(logits.nan_to_num())
        if self.weights and not isinstance(module, Chart):
            warn_unless_repeatable(trainer, module, inputs, logits, self._template)

    def _save(
        self, trainer: Trainer, position: list[int], shares: list[tuple[Tensor, Tensor, Tensor]]
    ) -> None:
        assert self._template is not None
        epoch, step, ends_epoch = position
        name = f"{self._label}/epoch-{epoch:03d}" + ("" if ends_epoch else f"-step-{step}")
        rows, logits, labels = map(torch.cat, zip(*shares, strict=True))
        if len(logits) != len(rows) or logits.isnan().any() or logits.isposinf().any():
            if name not in self.society.members:
                fault = (
                    "its outputs hold NaN or infinity" if len(logits) == len(rows) else "its pass was partial"
                )
                warnings.warn(f"{self._who} skips {name!r}: {fault}.", stacklevel=1)
            return
        lineage = replace(
            self._lineage,
            settings={"precision": trainer.precision, **self._lineage.settings},
            cost={"seconds": round(self._seconds, 3), "epochs": epoch + 1},
        )
        member = replace(
            self._template, name=name, run_id=self.run_id, epoch=epoch, step=step, lineage=lineage
        )
        order = first_of_each(rows)
        joined = offer(
            self.society, member, Answers(logits[order], labels[order], self._ids), self._snapshot, self.keep
        )
        if joined is not None:
            self._growth.log(trainer, self.society, joined)
