"""The peak memory of whole commands on large made-up pools and societies, which take up to 6 GB of disk."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from experiments.speed.synthetic import Charts
from experiments.speed.timing import Record
from logifold import Society
from logifold.data.load import load_data
from logifold.data.settings import DataSettings
from logifold.models import build_network

#: Charts, classes, validation rows and test rows.
POOLS = {"charts": (200, 10, 10_000, 10_000), "classes": (50, 1000, 5000, 50_000)}
CASES = (*POOLS, "members")
#: Runs a command and prints its own peak. The peak that a parent is told of includes the parent's.
MEASURED = """
import sys, time
from pathlib import Path
from logifold.cli import main
assert main(sys.argv[1:]) == 0
print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0], time.process_time())
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)


def measure(settings: argparse.Namespace) -> Record:
    record = {}
    for case in settings.cases:
        with tempfile.TemporaryDirectory() as folder:
            record[case] = _vote(Path(folder), *POOLS[case]) if case in POOLS else _evaluate(Path(folder))
    return record


def _peak(*arguments: object) -> Record:
    """Run a command of logifold in a process of its own. This needs Linux."""
    command = [sys.executable, "-c", MEASURED, *map(str, arguments)]
    kilobytes, seconds = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()[-2:]
    return {"peak_gb": round(int(kilobytes) * 1024 / 1e9, 2), "cpu_seconds": round(float(seconds), 1)}


def _vote(folder: Path, n_charts: int, n_classes: int, n_val: int, n_test: int) -> Record:
    def files(name: object) -> dict[str, str]:
        return {split: f"{name}.{split}.npy" for split in ("val", "test")}

    for seed, (split, n_rows) in enumerate((("val", n_val), ("test", n_test))):
        charts = Charts(n_rows, n_classes, seed)
        np.save(folder / files("labels")[split], charts.labels.numpy())
        for number in range(n_charts):
            np.save(folder / files(number)[split], charts.logits(number).half().numpy())
    entries = [{"name": f"chart{number}", "kind": "logits", **files(number)} for number in range(n_charts)]
    manifest = {"classes": list(range(n_classes)), "labels": files("labels"), "charts": entries}
    (folder / "pool.yaml").write_text(json.dumps(manifest))
    size = {"charts": n_charts, "classes": n_classes, "val_rows": n_val, "test_rows": n_test}
    return size | _peak("vote", folder / "pool.yaml", f"out={folder / 'results'}")


def _evaluate(folder: Path, n_val: int = 5000, n_test: int = 2000) -> Record:
    """Each member is a random body of 1.2 MB under a head that names the nearest class mean."""
    torch.manual_seed(0)
    labels = torch.randint(10, (2 * n_val + n_test,))
    images = (torch.rand(10, 8, 8)[labels] * 70 + torch.rand(len(labels), 8, 8) * 185).byte().numpy()
    parts = {"train": slice(n_test, None), "test": slice(n_test)}
    arrays: dict[str, Any] = {
        f"{key}_{split}": x[part]
        for key, x in (("x", images), ("y", labels))
        for split, part in parts.items()
    }
    np.savez(folder / "data.npz", **arrays)
    data = load_data(DataSettings(name=str(folder / "data.npz"), val=n_val))
    society, sample = Society(folder / "society", data.classes), data.train.select(range(500))
    for number in range(200):
        net = build_network({"name": "mlp", "outputs": 10, "shape": data.shape, "widths": [512, 512]})
        with torch.no_grad():
            features = net.get_submodule("body")(sample.images / 255)
            means = torch.stack([features[sample.labels == label].mean(0) for label in range(10)])
            net.load_state_dict(
                {"head.weight": 8 * means, "head.bias": -4 * means.square().sum(1)}, strict=False
            )
        society.add(f"member{number}", net, val=data.replace(batch_size=n_val).val_dataloader())
    record: Record = {"val_rows": n_val, "test_rows": n_test}
    for count in (20, 200):
        society.save_committee("some", list(society.members)[:count])
        options = (
            f"data={folder / 'data.npz'}",
            f"out={folder / 'results'}",
            "trainer.enable_progress_bar=false",
        )
        record[str(count)] = _peak("evaluate", society.path, "committee=some", *options)
    return record
