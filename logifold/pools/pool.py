"""A whole pool: the evidence to fit a rule on, and the outputs to vote on."""

from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from logifold.pools.arrays import read_array
from logifold.pools.labels import label_positions
from logifold.pools.manifest import Manifest, read_manifest
from logifold.pools.output_cache import OutputCache, Reader
from logifold.pools.outputs import file_logits
from logifold.pools.rows import FileRows, align, require_order_of_labels, stacked
from logifold.voting.evidence import Evidence, mark_groups
from logifold.voting.outputs import LazyLogits, Logits, mean_of_folds, require_same_kind
from logifold.voting.row_checks import (
    require_home_rows,
    warn_if_chance,
    warn_if_probabilities,
    warn_of_rows,
)
from logifold.voting.targets import name_targets, owners


@dataclass(frozen=True)
class Pool:
    """The saved outputs of some charts.

    Attributes:
        evidence: The validation set as the charts saw it.
        test: Per chart, (rows, targets) logits of the rows to predict, read when they are asked for.
        test_labels: (rows,) class positions, if the pool has test labels.
        test_ids: The ids of the rows to predict, if a file has an id column.
        val_ids: Those of the validation rows.
        test_order: (rows,) positions that put the test rows in the order of the first chart's file, if the
            labels' file has put them in another.
    """

    evidence: Evidence
    test: Logits
    test_labels: Tensor | None
    test_ids: list[str] | None
    val_ids: list[str] | None = None
    test_order: Tensor | None = None


def read_pool(path: str | Path, seed: int = 0) -> Pool:
    """Read and check the pool that a manifest describes. ``seed`` draws the calibration rows."""
    return load_pool(read_manifest(Path(path)), seed)


def load_pool(manifest: Manifest, seed: int = 0, out_of_fold: bool = False) -> Pool:
    """The same for a manifest at hand. A column of folds, or a file for each, implies ``out_of_fold``."""
    atlas = manifest.atlas
    # A mistyped path should not have to wait for large files to be read.
    for files in (manifest.labels, *manifest.outputs.values()):
        for file in chain.from_iterable(files.values()):
            file.require()
    cache = OutputCache()
    logits, labels, rows, _ = _read_split(manifest, "val", cache)
    assert labels is not None
    test, test_labels, test_rows, order = _read_split(manifest, "test", cache)
    atlas.require_cover()
    for name, targets in atlas.charts.items():
        require_home_rows(name, targets, labels, len(atlas.classes))
    for name, targets in atlas.charts.items():
        if manifest.kinds[name] == "logits":
            known, new = (each.read(name, slice(0, 1000)) for each in (logits, test))
            require_same_kind(name, known, new)
            warn_if_probabilities(name, known)
        warn_if_chance(name, logits[name], targets, labels, len(atlas.classes))
    groups = None if rows.groups is None else torch.from_numpy(np.unique(rows.groups, return_inverse=True)[1])
    marks = mark_groups(torch.arange(len(labels)) if groups is None else groups, seed=seed)
    evidence = Evidence(
        atlas, logits, labels, marks, groups=groups, out_of_fold=out_of_fold or rows.has_folds
    )
    warn_of_rows(evidence)
    return Pool(evidence, test, test_labels, test_rows.ids, rows.ids, order)


def _read_split(
    manifest: Manifest, split: str, cache: OutputCache
) -> tuple[LazyLogits, Tensor | None, FileRows, Tensor | None]:
    """The logits, the labels and the rows, and the positions that give the first chart's order."""
    files: list[FileRows] = []
    labels = None
    if split in manifest.labels:
        parts, label_rows = zip(
            *(label_positions(file, manifest.atlas.classes) for file in manifest.labels[split]), strict=True
        )
        labels = torch.cat(parts)
        files.append(stacked(label_rows) if len(label_rows) > 1 else label_rows[0])
        if files[0].file.groups is not None and files[0].groups is None:
            raise files[0].file.refusal("`groups` names a column, so the labels must be a table.")
    readers: dict[str, Reader] = {}
    for name in manifest.atlas.charts:
        readers[name], rows = _read_chart(manifest, split, name, cache)
        files.append(rows)
    ids, orders = align(files, labelled=labels is not None)
    order_of = dict(zip(readers, orders[-len(readers) :], strict=True))

    def read(name: str, rows: slice) -> Tensor:
        order = order_of[name]
        return readers[name](rows if order is None else order[rows])

    moved = {str(rows.file): order for rows, order in zip(files, orders, strict=True) if order is not None}
    for name, rows in zip(readers, files[-len(readers) :], strict=True):
        if moved and rows.ids is None and labels is not None:
            said = read(name, slice(0, rows.count)).argmax(1)
            truth = owners(manifest.atlas.charts[name], len(manifest.atlas.classes))[labels]
            require_order_of_labels(rows.file, said, truth, moved)

    whole = replace(files[0], ids=ids, has_folds=any(rows.has_folds for rows in files))
    first = orders[-len(readers)]
    is_identified = all(rows.ids is not None for rows in files)
    back = first.argsort() if first is not None and is_identified else None
    return LazyLogits(readers, whole.count, read), labels, whole, back


def _read_chart(manifest: Manifest, split: str, name: str, cache: OutputCache) -> tuple[Reader, FileRows]:
    files = manifest.outputs[split][name]
    kind = manifest.kinds[name]
    classes = manifest.atlas.classes
    targets = manifest.atlas.charts[name]
    if len(files) == 1 and not files[0].is_table:
        array, rows = read_array(files[0])
        return cache.put_array(array, files[0], kind=kind, n_targets=len(targets)), rows
    named = name_targets(classes, targets)
    folds, fold_rows = zip(
        *(file_logits(file, named, kind=kind, classes=classes) for file in files), strict=True
    )
    if len(files) == 1:
        return cache.put(folds[0], files[0]), fold_rows[0]
    first, second = fold_rows[:2]
    answer_other_rows = first.ids and second.ids and set(first.ids).isdisjoint(second.ids)
    if split == "val" or answer_other_rows:
        return cache.put(torch.cat(folds), files[0]), stacked(fold_rows)
    # Every fold has answered all the test rows.
    ids, orders = align(fold_rows, labelled=False)
    ordered = [fold if order is None else fold[order] for fold, order in zip(folds, orders, strict=True)]
    mean = mean_of_folds([fold.double() for fold in ordered], kind)
    return cache.put(mean, files[0]), replace(first, ids=ids)
