"""Each fitted rule on a pool's cached logits, against a softmax and mean, and against the plain oracle."""

import argparse
import runpy
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from experiments.speed.timing import Record, in_turns, ratio, spread
from logifold.pools import Pool, read_pool
from logifold.voting.outputs import count_rows
from logifold.voting.rules import make_rule

ROUNDS = 7
ORACLE_ROWS = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pools", type=Path, nargs="+", help="manifests")
    parser.add_argument("--oracle", type=Path, help="oracle.py, the refined vote one input at a time")


def measure(settings: argparse.Namespace) -> Record:
    oracle = settings.oracle and runpy.run_path(str(settings.oracle))
    return {"pools": {path.stem: _pool(read_pool(path), oracle) for path in settings.pools}}


def _pool(pool: Pool, oracle: dict[str, Any] | None) -> Record:
    atlas, test = pool.evidence.atlas, {name: logits.float() for name, logits in pool.test.items()}
    by_width = defaultdict(list)
    for logits in test.values():
        by_width[logits.shape[1]].append(logits)
    stacks = [torch.stack(group) for group in by_width.values()]
    names = ["glued", "refined"] if any(map(atlas.is_full, atlas.charts)) else ["glued"]
    jobs: dict[str, Any] = {"softmax": lambda: [stack.softmax(-1).mean(0) for stack in stacks]}
    jobs |= {name: partial(make_rule(name).fit(pool.evidence).vote, test) for name in names}
    in_turns(jobs, 1)
    seconds = in_turns(jobs, ROUNDS)
    record: Record = {
        "charts": len(test),
        "rows": count_rows(test),
        "softmax_seconds": spread(seconds["softmax"]),
    }
    record |= {f"{name}_over_softmax": ratio(seconds[name], seconds["softmax"]) for name in names}
    if oracle and "refined" in names:
        labels = pool.evidence.labels.numpy()
        charts = [
            oracle["Chart"](name, targets, pool.evidence.logits[name].double().softmax(1).numpy(), labels)
            for name, targets in atlas.charts.items()
        ]
        # The oracle takes one input at a time, so a few rows tell its time for all of them.
        step = count_rows(test) // ORACLE_ROWS or 1
        few = {name: logits[::step].double().softmax(1).numpy() for name, logits in test.items()}
        slow = partial(oracle["refined_vote"], charts, few, len(atlas.classes))
        seconds = in_turns({"oracle": slow, "refined": jobs["refined"]}, 3)
        scale = count_rows(test) / len(next(iter(few.values())))
        record["oracle_over_refined"] = ratio(
            [scale * each for each in seconds["oracle"]], seconds["refined"]
        )
    return record
