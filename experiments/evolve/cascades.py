"""Cascades for the societies of `compare` and of three configs, none of which shaped their design."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
from torch import Tensor

from experiments.evolve.cases import REPORTED, SEEDS, Start
from experiments.paper.measure import member_logits
from experiments.recording import print_table, record
from logifold import LogifoldModule, Society
from logifold.cli.building import Run
from logifold.cli.config import RunSettings
from logifold.cli.profiles import read_run
from logifold.data.images import ImageData
from logifold.deploy import compress
from logifold.deploy.costs import measure_costs, total_cost
from logifold.members.chunk import Voters
from logifold.members.runner import Runner
from logifold.voting.ranking import rank

#: The budget, in best members. It leaves a tenth of one for the vote itself.
BUDGET = 1.4
EXPERIMENTS = {"evolved": ["profile=long"], "migration": ["profile=long"], "fashion_mnist": []}
BATCH, ROWS, ROUNDS = 64, 1024, 3


def of_case(key: str, seed: int, images: Path, runs: Path) -> dict[str, Any]:
    start = Start(REPORTED[key], seed, images, runs / f"reported-{key}-{seed}")
    society = Society(start.folder / "evolve")
    return measure(society, start.data, partial(start.logits, society))


def of_experiment(name: str) -> dict[str, Any]:
    run = Run.checked(name, read_run(RunSettings, name, EXPERIMENTS[name]))
    society = run.build()
    return measure(
        society, run.data, member_logits(run, society, run.settings.folder.parent / "test-logits").__getitem__
    )


@torch.no_grad()
def measure(society: Society, data: ImageData, logits: Callable[[str], Tensor]) -> dict[str, Any]:
    """Compress within the budget, and test it with each member's (rows, targets) test logits."""
    networks, best = Runner(society), society.members[rank(society.evidence(), "score", all_rows=True)[0]]
    sample = data.val.images[:BATCH] / 255
    budget = BUDGET * total_cost(measure_costs(Voters(networks, {best.name: best}), sample), ROWS)
    chosen = compress(society, sample, budget=budget, batch=ROWS).chosen
    module, ratios = LogifoldModule(society, committee="fast"), []
    module._refresh(society.revision)
    for rows in (data.test.images / 255).split(ROWS)[: ROUNDS + 1]:
        stamps, batches = [time.process_time()], list(rows.split(BATCH))
        module._chunk(batches, keep=True).vote(module._placed_rule())
        stamps.append(time.process_time())
        networks.logits(best, batches)
        ratios.append((stamps[1] - stamps[0]) / (time.process_time() - stamps[1]))

    def accuracy(committee: str | None) -> float:
        rule = society.fit(committee=committee)
        vote = rule.vote_lazily(lambda name, rows: logits(name)[rows], len(data.test))
        return 100 * float((vote.prediction == data.test.labels).double().mean())

    return {
        "members": len(society.active),
        "stages": len(chosen.members),
        "expected": 100 * chosen.loss,
        "lost": accuracy(None) - accuracy("fast"),
        # The first round loads the networks.
        "cost": median(ratios[1:]),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.evolve.cascades", description=__doc__)
    parser.add_argument("images", type=Path, help="the folder of the .npz files")
    parser.add_argument("--runs", type=Path, default="runs/cases")
    parser.add_argument("--out", type=Path, default="results/cascades.json")
    given = parser.parse_args()
    pairs = [(key, seed) for key in REPORTED for seed in SEEDS]
    jobs = {f"{key}/{seed}": partial(of_case, key, seed, given.images, given.runs) for key, seed in pairs}
    done = record(given.out, jobs | {name: partial(of_experiment, name) for name in EXPERIMENTS})

    def row(key: str) -> list[object]:
        own = [figures for job, figures in done.items() if job.partition("/")[0] == key]
        each = (", ".join(f"{one[name]:.2f}" for one in own) for name in ("lost", "cost"))
        return [key, mean(one["expected"] for one in own), *each]

    head = ["society", "points expected", "points lost", "time over the best member"]
    print_table(head, map(row, (*EXPERIMENTS, *REPORTED)))


if __name__ == "__main__":
    main()
