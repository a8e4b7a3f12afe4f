"""What a data loader tells about its rows: their order, their ids and their classes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from logifold.errors import LogifoldError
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


def planned_rows(loader: Any) -> list[int] | None:
    """The data set positions that this process will see, in order; ``None`` if they cannot be known."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    # When predicting, Lightning wraps the batch sampler in one that remembers what it yields.
    batches = getattr(loader.batch_sampler, "_batch_sampler", loader.batch_sampler)
    sampler = batches.sampler if isinstance(batches, BatchSampler) else loader.sampler
    # Under DDP, Lightning's sampler shards whatever the user's sampler drew.
    inner = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)
    if isinstance(inner, _RANDOM):
        return None

    def draw() -> list[int]:
        items: Any = sampler if batches is None else batches
        return [int(row) for item in items for row in (item if hasattr(item, "__len__") else [item])]

    with torch.random.fork_rng(devices=[]):
        rows = draw()
        repeatable = rows == draw() and (inner is sampler or str(list(inner)) == str(list(inner)))
    return rows if repeatable else None


def require_whole_pass(rows: Sequence[list[int] | None], loader: Any, who: str) -> None:
    """Refuse unless the processes' `planned_rows`, together, are every row of the data set."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        raise LogifoldError(
            f"{who} needs a validation DataLoader over a data set with numbered rows, so that every member "
            "answers the same rows in the same order. Replace the iterable data set with a map-style one."
        )
    if any(part is None for part in rows):
        raise LogifoldError(
            f"{who}: the validation loader reshuffles its rows, so members' answers would not line up. "
            "Use shuffle=False, and a Subset rather than a random sampler."
        )
    seen, total = {row for part in rows for row in part or []}, len(loader.dataset)  # type: ignore[arg-type]
    if len(seen) < total or not total:
        raise LogifoldError(
            f"{who}: the validation pass is partial, covering {len(seen):,} of {total:,} rows. Use "
            "drop_last=False and no limit_val_batches; to validate on fewer rows, use a Subset."
        )


def first_of_each(rows: torch.Tensor) -> torch.Tensor:
    """Positions that put answers in data set order, keeping one of any repeated row.

    >>> first_of_each(torch.tensor([0, 2, 1, 0]))
    tensor([0, 2, 1])
    """
    ordered, order = rows.sort(stable=True)
    return order[ordered.diff(prepend=ordered[:1] - 1) != 0]
