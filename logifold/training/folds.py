"""Cross-validation in place of a held-out set."""

from collections.abc import Iterable, Iterator
from os import PathLike
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset

from logifold.errors import LogifoldError
from logifold.files import fingerprint, tensor_digest
from logifold.members.loaders import own_classes, sample_ids
from logifold.models.layout import Unpack, labelled
from logifold.models.state import same_random_state
from logifold.society.folds import Fold, record_folds
from logifold.society.membership import Validation
from logifold.society.sampling import content_key
from logifold.society.society import Society
from logifold.society.splitting import deal, numbered
from logifold.voting.copies import FEWEST, first_alike, has_many_copies
from logifold.voting.evidence import mark_groups
from logifold.voting.targets import ClassName


class Folds:
    """Splits a data set into folds, and makes all of it the society's validation set.

    Iterate over it, or index it to train each fold in a process of its own. The split is stored with the
    society, so the same arguments give the same folds again.

    Args:
        society: A new society or one that was made with the same folds, or its folder.
        dataset: All the labelled rows.
        k: How many folds. Each has about the same mix of classes.
        groups: Per row, its patient, site or the like. A group stays in one fold, and the promise goes by
            group.
        seed: Draws the folds.
        split: In place of ``k``, each row's fold, or a scikit-learn splitter.
        val: The same rows with the transforms for validation, if ``dataset`` augments.
        unpack: Gives an item's ``(inputs, label)``.
        classes: For a new society, if the data set lists none.
    """

    def __init__(
        self,
        society: Society | str | PathLike[str],
        dataset: Any,
        k: int = 5,
        groups: Any = None,
        seed: int = 0,
        *,
        split: Any = None,
        val: Any = None,
        unpack: Unpack | None = None,
        classes: Iterable[ClassName] | None = None,
    ) -> None:
        self._train, self._val = dataset, dataset if val is None else val
        if any(
            isinstance(each, DataLoader | IterableDataset) or not hasattr(each, "__len__")
            for each in (dataset, self._val)
        ):
            raise LogifoldError("Folds needs a data set with numbered rows, not a loader or an iterable one.")
        if len(self._val) != (n_rows := len(dataset)):
            raise LogifoldError(
                f"`val` has {len(self._val):,} rows and `dataset` {n_rows:,}. Give the same rows."
            )
        if not isinstance(society, Society):
            society = Society(society, own_classes(dataset) if classes is None else classes)
        self.society, groups = society, None if groups is None else numbered(groups, n_rows, "groups")
        if split is None or hasattr(split, "get_n_splits"):
            # A splitter's own description may hold an address or a generator, which differ from run to run.
            how: Any = (
                [k, seed]
                if split is None
                else sorted((key, value) for key, value in vars(split).items() if isinstance(value, int))
            )
        else:
            how = tensor_digest(numbered(split, n_rows, "split"))
        recipe = fingerprint([n_rows, str(how), None if groups is None else tensor_digest(groups)])
        if society.validation is None:
            labels, copies = self._read(unpack)
            together = copies if groups is None and split is None else groups
            folds = deal(labels, k, together, seed, split)
            units = next((each for each in (groups, copies) if each is not None), torch.arange(n_rows))
            marks = mark_groups(units, *society.calibration_settings)
            record_folds(society, Validation(labels, marks, sample_ids(self._val), groups, folds), recipe)
        stored = getattr(society.validation, "folds", None)
        if stored is None or len(stored) != n_rows or society.read_note("folds").get("recipe") != recipe:
            made = "has a held-out validation set" if stored is None else "was made with other rows or folds"
            raise LogifoldError(
                f"The society at {society.path} {made}. Give Folds the same data set, `k`, `groups` and "
                f"`seed` as before, or a new society."
            )
        self._folds: Tensor = stored

    def _read(self, unpack: Unpack | None) -> tuple[Tensor, Tensor | None]:
        """The (rows,) labels, and if many rows are copies, a number shared by each set of them."""
        labels, keys = [], []
        with same_random_state():
            for row in range(len(self._val)):
                item = self._val[row]
                inputs, label = labelled(item, unpack)
                labels.append(label.tolist() if hasattr(label, "tolist") else label)
                keys.append(content_key(inputs)[0])
        positions = self.society.label_reader(DataLoader(self._val))(labels)
        first = first_alike(torch.tensor(keys), positions)
        # Coarse inputs recur by chance, and are too few to deal out.
        if not has_many_copies(first) or len(first.unique()) < FEWEST * len(self.society.classes):
            return positions, None
        return positions, first.unique(return_inverse=True)[1]

    def __len__(self) -> int:
        return int(self._folds.max()) + 1

    def __getitem__(self, number: int) -> Fold:
        number = range(len(self))[number]
        train, val = (
            mask.nonzero()[:, 0].tolist() for mask in (self._folds != number, self._folds == number)
        )
        return Fold(self.society, number, Subset(self._train, train), Subset(self._val, val))

    def __iter__(self) -> Iterator[Fold]:
        return map(self.__getitem__, range(len(self)))
