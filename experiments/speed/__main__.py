"""Measure speed or memory, side by side with a yardstick: python -m experiments.speed BENCHMARK ..."""

import argparse
import json
import sys
from importlib import import_module
from pathlib import Path

import torch

from experiments.speed.timing import machine
from logifold import LogifoldError

BENCHMARKS = (
    "compression",
    "rules",
    "scaling",
    "memory",
    "training",
    "harvest",
    "fit",
    "heads",
    "request",
    "classes",
    "checks",
    "deciding",
    "tables",
    "gpu",
)


def main(arguments: list[str] | None = None) -> None:
    """Run one benchmark, print its figures, and write them as JSON."""
    parser = argparse.ArgumentParser("python -m experiments.speed", description=__doc__)
    choices = parser.add_subparsers(required=True)
    for name in BENCHMARKS:
        module = import_module(f"experiments.speed.{name}")
        own = choices.add_parser(name, help=module.__doc__, description=module.__doc__)
        own.add_argument(
            "--out", type=Path, default=f"results/speed/{name}.json", help="where the figures go"
        )
        own.set_defaults(measure=module.measure)
        module.add_arguments(own)
    settings = parser.parse_args(arguments)
    text = json.dumps({"machine": machine(), **settings.measure(settings)}, indent=1)
    settings.out.parent.mkdir(parents=True, exist_ok=True)
    settings.out.write_text(text + "\n", encoding="utf-8")
    print(text)


if __name__ == "__main__":
    torch.set_num_threads(1)
    try:
        main()
    except LogifoldError as error:
        sys.exit(str(error))
