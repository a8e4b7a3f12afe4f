"""A small pool whose files each test saves again in its own way."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from logifold.errors import LogifoldError
from logifold.pools import read_pool
from logifold.pools.files import File
from logifold.pools.outputs import file_logits

CLASSES = ["fox", "cat", "dog"]
N_ROWS = 40
_random = np.random.default_rng(0)
LABELS = _random.integers(3, size=N_ROWS)
NAMES = np.array(CLASSES)[LABELS]
ONE_HOT = np.eye(3, dtype=int)[LABELS]
LOGITS = _random.normal(size=(N_ROWS, 3)) + 3 * ONE_HOT
PROBS = torch.tensor(LOGITS).softmax(1).numpy()
IDS = [f"img_{row:03}.png" for row in range(N_ROWS)]
SHUFFLE = _random.permutation(N_ROWS)
FRAME = pd.DataFrame(LOGITS, columns=CLASSES)


def outputs(path, targets=CLASSES, kind="logits", name="net", classes=(), **settings):
    """The logits and ids in one file."""
    groups = [target if isinstance(target, list) else [target] for target in targets]
    file = File(Path(path), f"Chart {name!r}", **settings)
    file.require()
    logits, rows = file_logits(file, groups, kind=kind, classes=classes)
    return logits, rows.ids


def chart(name="net", file="net.npy", **settings):
    """A manifest's entry, with one file for both splits."""
    return {"name": name, "kind": "logits", "val": file, "test": file} | settings


def write_pool(folder, **changes):
    """Write the clean pool's files and its manifest, with some keys changed."""
    np.save(folder / "net.npy", LOGITS)
    np.save(folder / "labels.npy", LABELS)
    manifest = {"classes": CLASSES, "labels": {"val": "labels.npy"}, "charts": [chart()]} | changes
    path = folder / "pool.yaml"
    path.write_text(yaml.safe_dump(manifest, allow_unicode=True), encoding="utf-8")
    return path


def pool(folder, **changes):
    """The clean pool with some keys changed."""
    return read_pool(write_pool(folder, **changes))


def refusal(function, *arguments, **keywords):
    """The one-line message with which a call is refused."""
    with pytest.raises(LogifoldError) as caught:
        function(*arguments, **keywords)
    assert "\n" not in str(caught.value)
    return str(caught.value)
