"""Running an experiment's jobs resumably, and printing its tables."""

import json
import logging
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from experiments.speed.timing import machine


def record(out: Path, jobs: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
    """Each job's figures by its name. A job that the JSON file holds already is not run again."""
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
    done = json.loads(out.read_bytes()) if out.exists() else {"machine": machine()}
    for name, job in jobs.items():
        if name not in done:
            with warnings.catch_warnings(action="ignore"):
                done[name] = json.loads(
                    json.dumps(job()), parse_float=lambda text: float(f"{float(text):.5g}")
                )
            out.parent.mkdir(parents=True, exist_ok=True)
            lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in done.items())
            out.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
    return {name: done[name] for name in jobs}


def print_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, with two places after the point."""
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row), "|")
    print()
