"""Pools on disk for the tests of the refined vote and of the promise."""

import json

import numpy as np

from tests.conftest import SHARED
from tests.voting.glued_helpers import MIXED, simulate


def with_real_pools(made, *real):
    """The cases of a test: that of the made pool, and those of the real pools where they are at hand."""
    return [made, *real] if (SHARED / "pools").is_dir() else [made]


def manifest_of(name, folder, n_val=6000, n_test=10_000):
    """A real pool's manifest, or for ``made`` one that is written into the folder.

    The made charts are twice as sure as they should be, as trained networks tend to be.
    """
    if name != "made":
        return SHARED / "pools" / f"{name}.yaml"
    evidence, _ = simulate(MIXED, n_rows=n_val + n_test, sharpness=6.0)

    def save(stem, values):
        files = {"val": f"{stem}.val.npy", "test": f"{stem}.test.npy"}
        for file, part in zip(files.values(), values.split([n_val, n_test]), strict=True):
            np.save(folder / file, part.numpy())
        return files

    charts = [
        {"name": chart, "kind": "logits", "targets": targets, **save(chart, 2 * evidence.logits[chart])}
        for chart, targets in evidence.atlas.charts.items()
    ]
    manifest = {
        "classes": evidence.atlas.classes,
        "labels": save("labels", evidence.labels),
        "charts": charts,
    }
    (folder / "made.yaml").write_text(json.dumps(manifest))
    return folder / "made.yaml"
