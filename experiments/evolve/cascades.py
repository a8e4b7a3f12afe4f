"""Cascades for the societies that `compare` grew, none of which had a part in their design."""

import argparse
import time
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch

from experiments.evolve.cases import REPORTED, SEEDS, Start
from experiments.recording import print_table, record
from logifold import LogifoldModule, Society
from logifold.deploy import compress
from logifold.deploy.costs import measure_costs, total_cost
from logifold.society.inference.loading import Networks
from logifold.voting.baselines import best_chart

#: The budget, in best members. It leaves a tenth of one for the vote itself.
BUDGET = 1.4
BATCH, ROWS, ROUNDS = 64, 1024, 3


@torch.no_grad()
def measure(key: str, seed: int, images: Path, runs: Path) -> dict[str, Any]:
    start = Start(REPORTED[key], seed, images, runs / f"reported-{key}-{seed}")
    society, sample = Society(start.folder / "evolve"), start.data.val.images[:BATCH] / 255
    networks, best = Networks(society), society.members[best_chart(society.evidence())]
    budget = BUDGET * total_cost(measure_costs(networks, {best.name: best}, sample), ROWS)
    chosen = compress(society, sample, budget=budget, batch=ROWS).chosen
    module, ratios = LogifoldModule(society, committee="fast"), []
    module._refresh()
    for rows in (start.data.test.images / 255).split(ROWS)[: ROUNDS + 1]:
        stamps, batches = [time.process_time()], list(rows.split(BATCH))
        module._vote(batches, keep=True)
        stamps.append(time.process_time())
        networks.logits(best, batches)
        ratios.append((stamps[1] - stamps[0]) / (time.process_time() - stamps[1]))
    whole = torch.load(start.folder / "evolve.pt").double().mean()
    return {
        "members": len(society.active),
        "stages": len(chosen.members),
        "expected": 100 * chosen.loss,
        "lost": 100 * float(whole - start.right(society, "fast").double().mean()),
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
    jobs = {f"{key}/{seed}": partial(measure, key, seed, given.images, given.runs) for key, seed in pairs}
    done = record(given.out, jobs)

    def row(key: str) -> list[object]:
        own = [done[f"{key}/{seed}"] for seed in SEEDS]
        each = (", ".join(f"{one[name]:.2f}" for one in own) for name in ("lost", "cost"))
        return [key, mean(one["expected"] for one in own), *each]

    print_table(["case", "points expected", "points lost", "time over the best member"], map(row, REPORTED))


if __name__ == "__main__":
    main()
