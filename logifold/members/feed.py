"""One pass over a loader, as a member gets it: after a data module's hooks, and with no trace left."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from os import PathLike
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from logifold.errors import LogifoldError
from logifold.members.loaders import first_of_each, like, planned_rows, require_whole_pass, sample_ids
from logifold.models.batches import copy_inputs, same_tensors, tensors_in
from logifold.models.hooks import through_data_module
from logifold.models.layout import Unpack, labelled, split_batch
from logifold.models.state import same_random_state
from logifold.voting.labels import as_column
from logifold.voting.outputs import as_tensor

#: Inputs up to this size are read once and kept, where a feed is asked to keep them.
KEPT_BYTES = 2**29


class Feed:
    """A loader's batches. Reading them leaves the random generators as they were.

    Args:
        loader: Any iterable of batches.
        unpack: Gives a batch's inputs and labels.
        source: The data module whose batch hooks apply.
        device: Where those hooks put the batches.
    """

    def __init__(
        self,
        loader: Any,
        unpack: Unpack | None = None,
        source: Any = None,
        device: torch.device | None = None,
    ) -> None:
        self.loader = loader
        self.unpack = unpack
        self.source = source
        self.device = device or torch.device("cpu")
        self._kept: list[Any] = []

    @classmethod
    def of_validation(
        cls, val: Any, who: str, unpack: Unpack | None = None, unshards: bool = False
    ) -> "Feed":
        """The feed of a validation loader or of a data module, if it gives every row in a known order.

        With ``unshards``, one rank's share of a data set stands for all of it.
        """
        source = val if hasattr(val, "val_dataloader") else None
        if source is not None:
            source.prepare_data()
            source.setup("fit")
            val = source.val_dataloader()
            val = val[0] if isinstance(val, list | tuple) else val
        is_pair = isinstance(val, tuple) and any(hasattr(part, "__array__") for part in val)
        if val is None or is_pair or isinstance(val, str | PathLike | Dataset) or hasattr(val, "__array__"):
            raise LogifoldError(
                f"{who} runs a model, so `val` must be a loader of validation inputs and labels."
            )
        if isinstance(val, DataLoader):
            val = like(val) if unshards and isinstance(val.sampler, DistributedSampler) else val
            require_whole_pass([planned_rows(val)], val, who)
        return cls(val, unpack, source)

    @property
    def ids(self) -> list[str] | None:
        """One for each row, where the data set has them."""
        return sample_ids(getattr(self.loader, "dataset", None))

    def batches(self, seed: int | None = None) -> Generator[Any, None, None]:
        """Whole batches. With a ``seed``, random transforms are the same at each reading."""
        with same_random_state():
            if seed is not None:
                torch.default_generator.manual_seed(seed)
            for batch in self.loader:
                yield through_data_module(self.source, batch, self.device)

    def first(self) -> Any:
        """The first batch, in memory of its own."""
        with closing(self.batches()) as batches:
            for batch in batches:
                return copy_inputs(batch)
        raise LogifoldError("The validation loader is empty.")

    def first_inputs(self) -> Any:
        """Its inputs."""
        return split_batch(self.first(), self.unpack)[0]

    def is_random(self) -> bool:
        """Whether the first batch changes from one reading to the next."""
        with same_random_state():
            readings = [
                through_data_module(self.source, copy_inputs(next(iter(self.loader))), self.device)
                for _ in range(2)
            ]
        return not same_tensors(*(split_batch(batch, self.unpack)[0] for batch in readings))

    def inputs(self) -> Iterable[Any]:
        """Each batch's inputs."""
        return (split_batch(batch, self.unpack)[0] for batch in self.batches())

    def kept_inputs(self) -> Generator[Any, None, None]:
        """The same each time, and from memory after the first if they fit."""
        if self._kept:
            yield from self._kept
            return
        kept = []
        size = 0
        for batch in self.batches(seed=0):
            inputs = copy_inputs(split_batch(batch, self.unpack)[0])
            size += sum(tensor.numel() * tensor.itemsize for tensor in tensors_in(inputs))
            if size <= KEPT_BYTES:
                kept.append(inputs)
            yield inputs
        self._kept = kept if size <= KEPT_BYTES else []

    def labels(self) -> list[Any]:
        """As the loader gives them, in data set order."""
        return self._ordered([label for batch in self.batches() for label in self.labels_of(batch)])

    def labels_of(self, batch: Any) -> list[Any]:
        """Those of one batch."""
        return as_column(labelled(batch, self.unpack)[1])

    @torch.no_grad()
    def answers(self, answer: Callable[[Any], Any], who: str) -> tuple[Tensor, list[Any]]:
        """What a function makes of the inputs, (rows, outputs), and the labels, in data set order."""
        outputs = []
        labels = []
        for batch in self.batches():
            inputs, truth = labelled(batch, self.unpack)
            labels += as_column(truth)
            outputs.append(as_tensor(answer(inputs), who).to("cpu", copy=True))
        if not outputs:
            raise LogifoldError(f"{who}: the validation loader is empty.")
        return self.in_order(torch.cat(outputs)), self._ordered(labels)

    def in_order(self, values: Tensor) -> Tensor:
        """(rows, ...) values in the order of the batches, put in that of the data set with no row twice."""
        rows = planned_rows(self.loader)
        # Other numbers of rows are refused where the labels are at hand to say so.
        return (
            values if rows is None or len(rows) != len(values) else values[first_of_each(torch.tensor(rows))]
        )

    def _ordered(self, column: list[Any]) -> list[Any]:
        rows = planned_rows(self.loader)
        if rows is not None and len(rows) != len(column):
            raise LogifoldError(
                f"The data set has {len(rows):,} items with {len(column):,} labels among them. Each item "
                "must be one row with one class, where the nodes of a graph or the words of a text are many."
            )
        return [column[row] for row in self.in_order(torch.arange(len(column))).tolist()]
