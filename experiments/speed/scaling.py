"""How the time to fit and to vote grows with ten times the charts, the rows or the classes."""

import argparse
from functools import partial
from typing import Any

from experiments.speed import synthetic
from experiments.speed.timing import Record, in_turns, ratio, spread
from logifold.voting.rules import make_rule

BASE = {"n_charts": 20, "n_rows": 4000, "n_classes": 10}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=3)


def measure(settings: argparse.Namespace) -> Record:
    sizes = {"base": BASE} | {key: BASE | {key: 10 * value} for key, value in BASE.items()}
    pools = {key: synthetic.evidence(**size, seed=0) for key, size in sizes.items()}
    record: Record = {"base": BASE}
    for name in ("glued", "refined"):
        rules = {key: make_rule(name) for key in pools}
        fitting: dict[str, Any] = {key: partial(rules[key].fit, pool) for key, pool in pools.items()}
        voting: dict[str, Any] = {key: partial(rules[key].vote, pool.logits) for key, pool in pools.items()}
        fitting["base"]()
        for step, jobs in (("fit", fitting), ("vote", voting)):
            seconds = in_turns(jobs, settings.rounds)
            record[f"{name}_{step}"] = {"base_seconds": spread(seconds["base"])} | {
                f"ten_times_{key}": ratio(seconds[key], seconds["base"]) for key in BASE
            }
    return record
