"""A whole pool: the evidence to fit a rule on, and the outputs to vote on."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from logifold.pools.formats.arrays import read_array
from logifold.pools.labels import label_positions
from logifold.pools.manifest import Manifest, read_manifest
from logifold.pools.output_cache import OutputCache, Reader
from logifold.pools.outputs import table_logits
from logifold.pools.rows import Rows, align
from logifold.voting.evidence import Evidence, mark_calibration
from logifold.voting.outputs import LazyLogits, Logits
from logifold.voting.promise.row_checks import require_home_rows, warn_if_chance, warn_of_rows
from logifold.voting.targets import name_targets


@dataclass(frozen=True)
class Pool:
    """The saved outputs of some charts.

    Attributes:
        evidence: The validation set as the charts saw it.
        test: Per chart, (rows, targets) logits of the rows to predict, read when they are asked for.
        test_labels: (rows,) class positions, if the pool has test labels.
        test_ids: The ids of the rows to predict, if a file has an id column.
    """

    evidence: Evidence
    test: Logits
    test_labels: Tensor | None
    test_ids: list[str] | None


def read_pool(path: str | Path, seed: int = 0) -> Pool:
    """Read and check the pool that a manifest describes. ``seed`` draws the calibration rows."""
    manifest = read_manifest(Path(path))
    atlas = manifest.atlas
    # A mistyped path should not have to wait for large files to be read.
    for files in (manifest.labels, *manifest.outputs.values()):
        for file in files.values():
            file.require()
    cache = OutputCache()
    logits, labels, _ = _read_split(manifest, "val", cache)
    assert labels is not None
    test, test_labels, test_ids = _read_split(manifest, "test", cache)
    atlas.require_cover()
    for name, targets in atlas.charts.items():
        require_home_rows(name, targets, labels, len(atlas.classes))
    for name, targets in atlas.charts.items():
        warn_if_chance(name, logits[name], targets, labels, len(atlas.classes))
    evidence = Evidence(atlas, logits, labels, mark_calibration(len(labels), seed=seed))
    warn_of_rows(evidence)
    return Pool(evidence, test, test_labels, test_ids)


def _read_split(
    manifest: Manifest, split: str, cache: OutputCache
) -> tuple[Logits, Tensor | None, list[str] | None]:
    files: list[Rows] = []
    labels = None
    if split in manifest.labels:
        labels, rows = label_positions(manifest.labels[split], manifest.atlas.classes)
        files.append(rows)
    readers: dict[str, Reader] = {}
    for name in manifest.atlas.charts:
        readers[name], rows = _read_chart(manifest, split, name, cache)
        files.append(rows)
    ids, orders = align(files, labelled=labels is not None)
    order_of = dict(zip(readers, orders[-len(readers) :], strict=True))

    def read(name: str, rows: slice) -> Tensor:
        order = order_of[name]
        return readers[name](rows if order is None else order[rows])

    return LazyLogits(readers, files[0].count, read), labels, ids


def _read_chart(manifest: Manifest, split: str, name: str, cache: OutputCache) -> tuple[Reader, Rows]:
    file, kind = manifest.outputs[split][name], manifest.kinds[name]
    classes, targets = manifest.atlas.classes, manifest.atlas.charts[name]
    if file.is_table:
        logits, rows = table_logits(file, name_targets(classes, targets), kind=kind, classes=classes)
        return cache.put(logits, file), rows
    array, rows = read_array(file)
    return cache.put_array(array, file, kind=kind, n_targets=len(targets)), rows
