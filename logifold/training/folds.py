"""Cross-validation in place of a held-out set.

After a class is renamed, merged or retired, the same data set, ``k`` and ``seed`` go on with the stored
split. After rows have joined, give ``ConcatDataset([dataset, new_rows])``: no fold trains on those, and all
answer them.
"""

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
from logifold.society.folds import Fold, answered_by, record_folds
from logifold.society.membership import Validation
from logifold.society.sampling import content_key
from logifold.society.society import Society
from logifold.society.splitting import deal, numbered
from logifold.voting.copies import FEWEST, first_alike, has_many_copies
from logifold.voting.evidence import mark_groups
from logifold.voting.labels import RETIRED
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
        self._train = dataset
        self._val = dataset if val is None else val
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
        self.society = society
        groups = None if groups is None else numbered(groups, n_rows, "groups")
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
            column, keys = self._read(unpack)
            labels = society.label_reader(DataLoader(self._val))(column)
            copies = self._copies(keys, labels)
            together = copies if groups is None and split is None else groups
            folds = deal(labels, k, together, seed, split)
            units = next((each for each in (groups, copies) if each is not None), torch.arange(n_rows))
            marks = mark_groups(units, *society.calibration_settings)
            record_folds(
                society, Validation(labels, marks, sample_ids(self._val), groups, folds), recipe, seed
            )
        validation = society.validation
        assert validation is not None
        if validation.folds is None:
            raise LogifoldError(
                f"The society at {society.path} has a held-out validation set. Give Folds a new society, or "
                "if this one was revalidated, call `restore_validation` first."
            )
        self._folds = validation.folds
        #: Where each validation row is in the data set.
        self._rows = torch.arange(n_rows)
        note = society.read_note("folds")
        if len(self._folds) == n_rows and note.get("recipe") == recipe:
            return
        is_alike = split is not None or (k, seed) == (note.get("k"), note.get("seed", seed))
        if not (is_alike and society._store.header.get("revalidations")):
            raise LogifoldError(
                f"The society at {society.path} was made with other rows or folds. Give Folds the same data "
                "set, `k`, `groups` and `seed` as before, or a new society."
            )
        self._rows = self._line_up(validation, unpack)

    def _line_up(self, validation: Validation, unpack: Unpack | None) -> Tensor:
        """The (rows,) places of a validation set that has changed since the folds were drawn."""
        labels = self.society.label_reader(DataLoader(self._val)).fresh(self._read(unpack)[0])
        rows = (labels != RETIRED).nonzero()[:, 0]
        n_later = int((self._folds < 0).sum())
        if n_later and len(rows) == len(self._folds) - n_later:
            raise LogifoldError(
                f"`revalidate` or `extend` has added {n_later:,} validation rows, which a new run must "
                "answer too. Give Folds ConcatDataset([dataset, those rows]). No fold trains on them."
            )
        ids = sample_ids(self._val)
        validation.require_same(labels[rows], ids and [ids[row] for row in rows.tolist()], "Folds")
        return rows

    def _read(self, unpack: Unpack | None) -> tuple[list[Any], list[int]]:
        """Each row's label, and a hash of its inputs."""
        labels = []
        keys = []
        with same_random_state():
            for row in range(len(self._val)):
                inputs, label = labelled(self._val[row], unpack)
                labels.append(label.tolist() if hasattr(label, "tolist") else label)
                keys.append(content_key(inputs)[0])
        return labels, keys

    def _copies(self, keys: list[int], positions: Tensor) -> Tensor | None:
        """If many rows are copies, (rows,) a number shared by each set of them."""
        first = first_alike(torch.tensor(keys), positions)
        # Coarse inputs recur by chance, and are too few to deal out.
        if not has_many_copies(first) or len(first.unique()) < FEWEST * len(self.society.classes):
            return None
        return first.unique(return_inverse=True)[1]

    def __len__(self) -> int:
        return int(self._folds.max()) + 1

    def __getitem__(self, number: int) -> Fold:
        number = range(len(self))[number]
        is_held_out = answered_by(self._folds, number)
        train = self._rows[~is_held_out].tolist()
        val = self._rows[is_held_out].tolist()
        return Fold(self.society, number, Subset(self._train, train), Subset(self._val, val))

    def __iter__(self) -> Iterator[Fold]:
        return map(self.__getitem__, range(len(self)))
