"""Which rows a loader draws from, known from a bounded sample of them and without running the loader."""

import hashlib
import random
from contextlib import suppress
from copy import copy, deepcopy
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from logifold.members.loaders import is_numbered, rows_of, sample_ids
from logifold.models.batches import items_of
from logifold.models.state import same_random_state
from logifold.voting.copies import TOLERATED, shared_rows
from logifold.voting.evidence import own_order

#: Reading a data set stops at either limit.
MOST_ROWS, MOST_BYTES = 2048, 2**25
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def content_key(item: Any) -> tuple[int, int]:
    """A hash of an item's values, and their size in bytes."""
    if isinstance(item, list | tuple) and all(map(np.isscalar, item)):
        item = str(item)
    if items := items_of(item):
        parts = [content_key(part) for part in items.values()]
        return content_key(str(parts))[0], sum(size for _, size in parts)
    array = np.asarray(
        item.detach().cpu().contiguous().view(-1).view(torch.uint8) if torch.is_tensor(item) else item
    )
    data = str(array.tolist()).encode() if array.dtype.kind in "OU" else array.tobytes()
    return int.from_bytes(hashlib.sha256(data).digest()[:6]), len(data)


class Sample:
    """The rows of a loader over a data set with numbered rows. Any other loader has none.

    Attributes:
        sources: The data sets under any `Subset` and `ConcatDataset`, by their ``id``.
        places: (rows, 2) each row's source, and its position there.
        ids: One per row, where the data has them.
        keys: The contents' hashes of a sample of the rows, which their number alone decides.
    """

    def __init__(self, loader: Any) -> None:
        self.sources: dict[int, Any] = {}
        self.places, self.ids, self.keys = np.zeros((0, 2), int), list[str](), list[int]()
        if is_numbered(loader):
            # A data set may be readable only in a worker, or by its sampler's own keys. It trains anyway.
            with suppress(Exception), same_random_state():
                rows = rows_of(loader).numpy()
                self.places, ids = self._locate(loader.dataset)[rows], sample_ids(loader.dataset)
                self.ids = [ids[row] for row in rows] if ids else []
                self._read()

    def _locate(self, dataset: Any) -> np.ndarray:
        if isinstance(dataset, Subset):
            return self._locate(dataset.dataset)[np.asarray(dataset.indices, int)]
        if isinstance(dataset, ConcatDataset):
            return np.concatenate([self._locate(part) for part in dataset.datasets])
        self.sources[id(dataset)] = dataset
        return np.stack([np.full(len(dataset), id(dataset)), np.arange(len(dataset))], axis=1)

    def _read(self) -> None:
        sources, room = {key: _stand_in(source) for key, source in self.sources.items()}, MOST_BYTES
        for source, row in self.places[own_order(len(self.places))[:MOST_ROWS].numpy()].tolist():
            key, size = content_key(sources[source][row])
            self.keys.append(key)
            if (room := room - size) < 0:
                break

    def share_in(self, other: "Sample") -> float:
        """The share of these rows that the other has too, as far as it shows; 0 for a few duplicates."""
        found = sum(
            np.isin(*(each.places[each.places[:, 0] == source, 1] for each in (self, other))).sum()
            for source in self.sources
        )
        # Two splits may each number their own rows.
        named = {name for name in other.ids if not name.isdigit()}
        found = max(found, sum(name in named for name in self.ids)) / max(len(self.places), 1)
        return min(max(float(found), other.share_of(self.keys)), 1.0)

    def share_of(self, keys: list[int]) -> float:
        """An estimate of the share of some hashes that are among all these rows."""
        return share_among(keys, self.keys, len(self.places))


def share_among(keys: list[int], sample: list[int], n_rows: int) -> float:
    """An estimate of the share of some hashes that are among so many rows, of which ``sample`` has some."""
    shared = shared_rows(torch.tensor(keys).long(), torch.tensor(sample).long())
    share = shared and shared / len(keys) * n_rows / len(sample)
    return share if share > TOLERATED else 0.0


def _stand_in(dataset: Any) -> Any:
    """What to read in a data set's place, so that its own generators and lazily opened files stay as is."""
    if type(dataset).__module__.startswith("torchvision") and hasattr(dataset, "data"):
        # The pixels before any augmentation.
        return dataset.data
    if hasattr(dataset, "__del__") or not hasattr(dataset, "__dict__"):
        return dataset
    own = {key: deepcopy(value) for key, value in vars(dataset).items() if isinstance(value, _GENERATORS)}
    vars(twin := copy(dataset)).update(own)
    return twin
