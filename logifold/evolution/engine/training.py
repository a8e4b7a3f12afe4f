"""What every operation that trains is given: the data, the Trainer's arguments and the recipe."""

from collections.abc import Callable, Mapping
from copy import copy, deepcopy
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from lightning import LightningDataModule, LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader

from logifold.errors import LogifoldError, listing
from logifold.evolution.registry import EPOCHS
from logifold.members.feed import Feed
from logifold.members.loaders import (
    batch_size,
    is_numbered,
    like,
    planned_rows,
    require_whole_pass,
    rows_of,
    sample_ids,
)
from logifold.members.runner import Build
from logifold.models.layout import Unpack
from logifold.society.membership import Membership
from logifold.society.society import Society
from logifold.training.either import either
from logifold.training.lightning_internals import ranks_end_with_each_call
from logifold.training.ranks import each_loader, on_rank_zero
from logifold.training.recipe import Recipe
from logifold.voting.labels import LabelReader
from logifold.voting.metrics import Metric, check_metric
from logifold.voting.targets import ClassName

T = TypeVar("T")

KEEPS = ("best", "last", "coverage")
_SAME_PROCESSES = (
    "Operations need the same processes from start to end. Use strategy='ddp' in a script, or one device."
)
_QUIET = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}


@dataclass
class Training:
    """How operations train. One object serves any number of them.

    Args:
        train: The training loader, or a `LightningDataModule` that has both loaders.
        val: The loader of the society's validation set.
        epochs: If not the operation's own default.
        recipe: A `Recipe`, or the keys in which it differs from the operation's own.
        trainer: Arguments of Lightning's Trainer.
        keep: Which epoch joins: the most accurate (``best``), the ``last``, or that of most ``coverage``.
        emphasis: Per class, how much its inputs weigh in the loss, if not 1.
        build: Per run, the networks that the society cannot rebuild from settings.
        unpack: Gives a batch's ``(inputs, labels)``.
        metric: What parents, epochs and the children of `evolve` are judged by, as for `Glued`.
    """

    train: DataLoader[Any] | LightningDataModule
    val: DataLoader[Any] | None = None
    _: KW_ONLY
    epochs: int | None = None
    recipe: Recipe | Mapping[str, Any] | None = None
    trainer: Mapping[str, Any] = field(default_factory=dict)
    keep: str = "best"
    emphasis: Mapping[ClassName, float] | None = None
    build: Build | None = None
    unpack: Unpack | None = None
    seed: int = 0
    metric: Metric | None = None

    def __post_init__(self) -> None:
        self.epochs = self.trainer.get("max_epochs", self.epochs)
        EPOCHS.check("Training", "epochs", self.epochs or 0)
        check_metric(self.metric)
        if self.keep not in KEEPS:
            raise LogifoldError(f"`keep` must be one of {listing(KEEPS)}, not {self.keep!r}.")
        if any(word in str(self.trainer.get("strategy")) for word in ("spawn", "fork", "notebook")):
            raise LogifoldError(_SAME_PROCESSES)
        self.data_module: Any = (
            self.train if isinstance(self.train, either("core", "LightningDataModule")) else None
        )
        loaders: list[Any] = [self.train, self.val]
        if self.data_module is not None:
            self.data_module.prepare_data()
            self.data_module.setup("fit")
            own = self.val if self.val is not None else each_loader(self.data_module.val_dataloader())[0]
            loaders = [self.data_module.train_dataloader(), own]
        self.train_loader: Any = loaders[0]
        self.val_loader: Any = loaders[1]
        if not is_numbered(self.train_loader):
            raise LogifoldError(
                "Operations choose their own rows, so `train` must be one DataLoader over a data set with "
                "numbered rows, or a LightningDataModule that gives one."
            )
        require_whole_pass([planned_rows(self.val_loader)], self.val_loader, "Training")
        if self.train_loader.batch_sampler is None:
            raise LogifoldError("Operations make their own batches. Give the training loader a `batch_size`.")
        self.rows = rows_of(self.train_loader, may_draw=True)
        if not len(self.rows):
            raise LogifoldError("The training loader is empty.")
        # Set by `evolve`, whose children must fit a budget of time.
        self.time_limit: float | None = None
        #: Reads the training labels as `read_labels` last did.
        self.reader: LabelReader | None = None
        self._labels: dict[object, tuple[Tensor, Tensor, LabelReader]] = {}

    def changed(self, **changes: Any) -> "Training":
        """The same data, prepared and read only once, under other settings."""
        vars(other := copy(self)).update(changes)
        return other

    def recipe_over(self, default: Recipe) -> Recipe:
        if isinstance(self.recipe, Recipe):
            return self.recipe
        if unknown := set(self.recipe or {}) - set(asdict(default)):
            raise LogifoldError(f"A recipe has no {listing(unknown)}. It has {listing(asdict(default), 20)}.")
        return replace(default, **(self.recipe or {}))

    def read_labels(self, society: Society, optional: bool = False) -> Tensor:
        """The (rows,) class positions of the training rows, once the validation set is seen to line up.

        Where they are ``optional`` they are not read, and are all -1.
        """
        key = tuple(society.classes), optional
        if key not in self._labels:
            reader = society.label_reader(self.val_loader)
            val = reader.known(self.feed(society, self.val_loader).labels(), society.labels)
            self.reader = society.label_reader(self.train_loader)
            self.reader.count_as(reader)
            everything = self.feed(society, self.loader(torch.arange(len(self.rows))))
            train = torch.full_like(self.rows, -1) if optional else self.reader(everything.labels())
            self._labels[key] = train, val, self.reader
        train, val, self.reader = self._labels[key]
        if (validation := society.validation) is not None:
            validation.require_same(val, sample_ids(self.val_loader.dataset), "to be trained")
        return train

    def feed(self, society: Membership, loader: DataLoader[Any]) -> Feed:
        """A loader's batches as the society's members get them."""
        return Feed(loader, society.unpacker(self.unpack), self.data_module)

    def some_inputs(self, society: Membership) -> Any:
        """A few raw training inputs, which are the same at every call."""
        (inputs,) = self.feed(
            society, self.loader(torch.arange(min(8, batch_size(self.train_loader), len(self.rows))))
        ).kept_inputs()
        return inputs

    def loader(self, rows: Tensor, shuffle: bool = False) -> DataLoader[Any]:
        """A loader like the user's over some of its rows, which may repeat."""
        return like(self.train_loader, self.rows[rows].tolist(), **self.batching(len(rows), shuffle))

    def batching(self, n_rows: int, shuffle: bool) -> dict[str, Any]:
        size = batch_size(self.train_loader)
        # A last batch of a few rows would upset BatchNorm just before the child is stored.
        return {"batch_size": size, "shuffle": shuffle, "drop_last": shuffle and n_rows >= 16 * size}

    def make_trainer(self, fitting: bool = False, **fixed: Any) -> Trainer:
        """A new Trainer. Only one that is ``fitting`` gets the user's logger and callbacks."""
        given = {**_QUIET, "devices": 1, "num_sanity_val_steps": 0, **self.trainer}
        # A strategy belongs to one Trainer for good.
        given["strategy"] = deepcopy(given.get("strategy", "auto"))
        if not fitting:
            given |= {**_QUIET, "callbacks": [], "enable_progress_bar": False}
        whole = {"limit_val_batches": None, "fast_dev_run": False, "inference_mode": False}
        return Trainer(**{**given, **whole, **fixed})

    def on_rank_zero(self, action: Callable[[], T]) -> T:
        """Act once, however many ranks there are, and give all of them the result."""
        # Rank 0 must not write what another rank is still reading.
        self.ranks.strategy.barrier()
        return on_rank_zero(self.ranks, action)

    @cached_property
    def ranks(self) -> Trainer:
        if ranks_end_with_each_call(trainer := self.make_trainer()):
            raise LogifoldError(_SAME_PROCESSES)
        if trainer.world_size > 1:
            # The other ranks exist only after a Trainer has run something.
            trainer.test(_Idle(), DataLoader([0]), verbose=False)  # type: ignore[arg-type]
        return trainer


class _Idle(LightningModule):
    def test_step(self, batch: Any, batch_idx: int) -> None:
        pass
