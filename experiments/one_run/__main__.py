"""The share of the best checkpoint's test errors that each way removes."""

import argparse
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from experiments.datasets import MLBENCH
from experiments.one_run.measure import measure
from experiments.one_run.projects import PROJECTS, TUNED_ON
from experiments.recording import print_table, record

WAYS = ("last", "best_three", "swa", "ema", "views", "ema_views", "network", "vote", "compressed")


def removed(runs: list[dict[str, Any]], way: str) -> float | str:
    shares = [1 - (1 - own[way]) / (1 - own["checkpoint"]) for run in runs if way in (own := run["accuracy"])]
    return f"{100 * mean(shares):.1f}" if shares else "-"


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.one_run", description=__doc__)
    parser.add_argument(
        "images", type=Path, help="the folder of cifar10.npz, fashion_mnist.npz and mnist.npz"
    )
    parser.add_argument("--tables", type=Path, default=MLBENCH, help="the folder of mlbench's .rda files")
    parser.add_argument("--projects", nargs="+", choices=PROJECTS, default=list(PROJECTS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default="results/one_run.json")
    settings = parser.parse_args()
    jobs = {
        f"{name}/{seed}": partial(measure, name, seed, settings.images, settings.tables)
        for seed in range(settings.seeds)
        for name in settings.projects
    }
    done = record(settings.out, jobs)
    images = [name for name in settings.projects if PROJECTS[name].has_images]
    groups = {name: [name] for name in settings.projects} | {
        "images, tuned on": [name for name in images if name in TUNED_ON],
        "images, held apart": [name for name in images if name not in TUNED_ON],
        "all images": images,
    }
    rows: list[list[Any]] = []
    for title, names in groups.items():
        if runs := [run for key, run in done.items() if key.partition("/")[0] in names]:
            added = mean(run["seconds"]["options"] / run["seconds"]["run"] for run in runs)
            start = 100 * mean(run["accuracy"]["checkpoint"] for run in runs)
            rows.append([title, start, *(removed(runs, way) for way in WAYS), f"{added:.0%}"])
    passes = [f"{mean([run['passes'].get(way, 0) for run in runs] or [0]):.1f}" for way in WAYS]
    print_table(["run", "checkpoint", *WAYS, "time added"], [*rows, ["passes", 1, *passes, ""]])
    print("Worse beyond noise:", [key for key, run in done.items() if run["vote_against_checkpoint"][2] < 0])


if __name__ == "__main__":
    main()
