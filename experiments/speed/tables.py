"""The time and peak memory of `logifold blend` on two models' tables with ids, at three sizes."""

import argparse
import os
import subprocess
import sys
import tempfile

import numpy as np
import pandas as pd

from experiments.speed.timing import Record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", type=int, default=1_000_000, help="in each out-of-fold table")


def measure(settings: argparse.Namespace) -> Record:
    return {str(rows): _blend(rows) for rows in (1000, settings.rows // 4, settings.rows)}


def _blend(n_rows: int) -> Record:
    draw, names = np.random.default_rng(0), []
    with tempfile.TemporaryDirectory() as folder:
        labels = draw.integers(3, size=n_rows + n_rows // 4)
        for model in "ab":
            table = pd.DataFrame(draw.normal(size=(len(labels), 3)) + 2 * np.eye(3)[labels]).add_prefix(
                "logit_"
            )
            table = table.assign(id=[f"row{n}" for n in range(len(labels))], label=labels).round(5)
            for split, part in (("oof", table[:n_rows]), ("test", table[n_rows:].drop(columns="label"))):
                names.append(f"{model}-{split}.csv")
                part.sample(frac=1, random_state=len(names)).to_csv(f"{folder}/{names[-1]}", index=False)
        command = [sys.executable, "-m", "logifold", "blend", *names, "kind=logits"]
        _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise RuntimeError("logifold blend failed.")
    return {
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_gb": round(usage.ru_maxrss / 2**20, 2),
    }
