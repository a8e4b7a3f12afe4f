"""Timing several jobs in turns, so that a busy moment of the machine falls on all of them."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

Record = dict[str, Any]


def machine() -> Record:
    """What the figures were measured on."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {"processor": next(names, platform.processor()), "threads": 1, "torch": torch.__version__}


def in_turns(jobs: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
    """Each job's CPU seconds in each round."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            start = time.process_time()
            job()
            seconds[name].append(time.process_time() - start)
    return seconds


def spread(values: Sequence[float]) -> Record:
    """The median, the least and the most, to three digits."""
    figures = {"median": statistics.median(values), "least": min(values), "most": max(values)}
    return {key: float(f"{value:.3g}") for key, value in figures.items()}


def ratio(above: Sequence[float], below: Sequence[float]) -> Record:
    """The `spread` of two jobs' ratio, round by round."""
    return spread([first / second for first, second in zip(above, below, strict=True)])
