"""What deciding by a goal, and the shift alarm with its scores, add to a vote on cached logits."""

import argparse
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch

from experiments.speed.timing import Record, in_turns, ratio
from logifold import Glued
from logifold.pools import Pool, read_pool
from logifold.voting.shift import Reference


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pools", type=Path, nargs="+", help="manifests")


def measure(settings: argparse.Namespace) -> Record:
    return {"pools": {path.stem: _pool(read_pool(path)) for path in settings.pools}}


def _pool(pool: Pool) -> Record:
    test, n_classes = (
        {name: logits.float() for name, logits in pool.test.items()},
        len(pool.evidence.atlas.classes),
    )
    goals: dict[str, dict[str, Any]] = {
        "plain": {},
        "metric": {"metric": "macro_f1"},
        "costs": {"costs": 1 - torch.eye(n_classes)},
        "prior": {"prior": "uniform"},
        "adapt": {"prior": "adapt"},
    }
    rules = {name: Glued(**goal).fit(pool.evidence) for name, goal in goals.items()}
    (bare := copy(rules["plain"]))._witnesses = {}
    reference, jobs = (
        Reference(rules["plain"], pool.evidence),
        {name: partial(rule.vote, test) for name, rule in rules.items()},
    )
    watched: dict[str, Any] = {
        "bare": partial(bare.vote, test),
        "watched": lambda: reference.compare(reference.totals(jobs["plain"]())),
    }
    in_turns(jobs | watched, 2)
    seconds = in_turns(jobs | watched, 15)
    figures = {f"{name}_over_plain": ratio(seconds[name], seconds["plain"]) for name in list(goals)[1:]}
    return figures | {"watched_over_bare": ratio(seconds["watched"], seconds["bare"])}
