"""What a data loader tells about its rows: their order, their ids and their classes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from logifold.errors import LogifoldError
from logifold.models.state import same_random_state
from logifold.voting.labels import ClassHistory, LabelReader
from logifold.voting.targets import ClassName

_RANDOM = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def own_classes(dataset: Any) -> list[Any] | None:
    """The classes that a data set lists, if it does."""
    if isinstance(dataset, Subset):
        return own_classes(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        first, *rest = map(own_classes, dataset.datasets)
        return first if all(classes == first for classes in rest) else None
    classes = getattr(dataset, "classes", None)
    return list(classes) if hasattr(classes, "__len__") else None  # type: ignore[arg-type]


def label_reader(
    classes: Sequence[ClassName], loader: Any, history: ClassHistory | None = None
) -> LabelReader:
    """A reader for the labels that this loader yields."""
    dataset = getattr(loader, "dataset", None)
    # After a target transform the labels are no longer positions in the data set's own list.
    base = dataset
    while isinstance(base, Subset):
        base = base.dataset
    return LabelReader(
        classes, None if getattr(base, "target_transform", None) else own_classes(dataset), history
    )


def sample_ids(dataset: Any) -> list[str] | None:
    """An id per row, from the data set's ``sample_ids`` or an image folder's file names."""
    if isinstance(dataset, Subset):
        ids = sample_ids(dataset.dataset)
        return None if ids is None else [ids[row] for row in dataset.indices]
    if isinstance(dataset, ConcatDataset):
        parts = [sample_ids(part) for part in dataset.datasets]
        return None if None in parts else [name for part in parts for name in part or []]
    if getattr(dataset, "sample_ids", None) is not None:
        return [str(name) for name in dataset.sample_ids]
    if all(hasattr(dataset, attribute) for attribute in ("samples", "root", "class_to_idx")):
        # The folder's own name tells val/cat/0.png from test/cat/0.png; what lies above it may move.
        root = Path(dataset.root)
        split = Path(root.resolve().name)
        return [(split / Path(path).relative_to(root)).as_posix() for path, _ in dataset.samples]
    return None


def is_numbered(loader: Any) -> bool:
    """Whether it is a loader over a data set with numbered rows."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def _samplers(loader: DataLoader[Any]) -> tuple[Any, Any, Any]:
    """A loader's batch sampler, its sampler, and the user's own sampler under that."""
    # When predicting, Lightning wraps the batch sampler in one that remembers what it yields.
    batches = getattr(loader.batch_sampler, "_batch_sampler", loader.batch_sampler)
    sampler = loader.sampler if batches is None else getattr(batches, "sampler", batches)
    # Under DDP, Lightning's sampler shards whatever the user's sampler drew.
    return batches, sampler, getattr(getattr(sampler, "dataset", None), "_sampler", sampler)


def _drawn(sampler: Any) -> list[int]:
    return [int(row) for item in sampler for row in (item if hasattr(item, "__len__") else [item])]


def rows_of(loader: DataLoader[Any], may_draw: bool = False) -> Tensor:
    """The rows that a loader can give on any rank, since its sampler may be what holds the others out.

    An unknown sampler may be endless or keep a state, so it raises ``TypeError`` unless one ``may_draw``.
    """
    sampler = _samplers(loader)[2]
    if isinstance(sampler, WeightedRandomSampler):
        return sampler.weights.nonzero()[:, 0]
    if type(sampler) in (SequentialSampler, RandomSampler):
        return torch.arange(len(sampler.data_source))
    if type(sampler) is DistributedSampler:
        return torch.arange(len(sampler.dataset))  # type: ignore[arg-type]
    rows = getattr(sampler, "indices", sampler)
    with same_random_state():
        return torch.as_tensor(np.asarray(_drawn(rows) if may_draw else rows, int)).unique()


def like(loader: DataLoader[Any], rows: Sequence[int] | None = None, **changes: Any) -> DataLoader[Any]:
    """A loader that reads and joins items as this one does, over all its data set or some rows of it."""
    options = {
        key: getattr(loader, key) for key in ("collate_fn", "num_workers", "pin_memory", "worker_init_fn")
    }
    options["batch_size"] = None if loader.batch_sampler is None else batch_size(loader)
    return DataLoader(loader.dataset if rows is None else Subset(loader.dataset, rows), **options | changes)


def batch_size(loader: DataLoader[Any]) -> int:
    """Its own, or that of its batch sampler."""
    return loader.batch_size or getattr(loader.batch_sampler, "batch_size", 32)


def planned_rows(loader: Any) -> list[int] | None:
    """The data set positions that this process will see, in order; ``None`` if they cannot be known."""
    if not is_numbered(loader):
        return None
    batches, sampler, inner = _samplers(loader)
    if isinstance(inner, _RANDOM):
        return None
    source = sampler if batches is None else batches
    with same_random_state():
        rows = _drawn(source)
        is_repeatable = rows == _drawn(source) and (inner is sampler or _drawn(inner) == _drawn(inner))
    return rows if is_repeatable else None


def require_whole_pass(rows: Sequence[list[int] | None], loader: Any, who: str) -> None:
    """Refuse unless the processes' `planned_rows`, together, are every row of the data set."""
    if not is_numbered(loader):
        raise LogifoldError(
            f"{who} needs a validation DataLoader over a data set with numbered rows, so that every member "
            "answers the same rows in the same order. Replace the iterable data set with a map-style one."
        )
    if any(part is None for part in rows):
        raise LogifoldError(
            f"{who}: the validation loader reshuffles its rows, so members' answers would not line up. "
            "Use shuffle=False, and a Subset rather than a random sampler."
        )
    seen = {row for part in rows for row in part or []}
    total = len(loader.dataset)
    if len(seen) < total or not total:
        raise LogifoldError(
            f"{who}: the validation pass is partial, covering {len(seen):,} of {total:,} rows. Use "
            "drop_last=False and no limit_val_batches; to validate on fewer rows, use a Subset."
        )


def first_of_each(rows: Tensor) -> Tensor:
    """Positions that put answers in data set order, keeping one of any repeated row.

    >>> first_of_each(torch.tensor([0, 2, 1, 0]))
    tensor([0, 2, 1])
    """
    ordered, order = rows.sort(stable=True)
    return order[ordered.diff(prepend=ordered[:1] - 1) != 0]
