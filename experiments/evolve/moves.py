"""What each move buys by itself in the same few seconds, on the cases that `evolve` was tuned on."""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from experiments.evolve.cases import RECIPE, TUNED_ON, Start
from experiments.recording import print_table, record
from logifold import Harvest, Society, evolution
from logifold.evolution.engine.parents import choose_parent
from logifold.evolution.search.judging import Trial, confused_group
from logifold.training.recipe import Recipe

SECONDS, SEED = 10, 10
GENTLE = replace(RECIPE, lr=0.2 * RECIPE.lr, muon_lr=0.2 * RECIPE.muon_lr)


def moves(start: Start, society: Society) -> dict[str, Callable[[], Any]]:
    """Each adds to the society. A move that needs a complete parent is left out where there is none."""
    full = start.training(epochs=30, keep="last").changed(time_limit=SECONDS)
    gentle, classes = full.changed(recipe=GENTLE), society.classes
    evidence = society.evidence().for_choosing()
    best = sorted(evidence.atlas.charts, key=evidence.accuracy, reverse=True)
    best = (
        best
        if start.case.site_rows
        else [choose_parent(society, None, start.training()).name, best[len(best) // 2]]
    )

    def specialist() -> None:
        group = confused_group(Trial.of(evidence, 0), evidence.labels, range(len(classes)), [])
        evolution.specialize(society, gentle, [classes[position] for position in group], frozen=False)

    def other_network() -> None:
        net = start.fresh(name="simple_cnn", widths=[16, 32])
        start.fit(
            net,
            Harvest(society, "other", keep=1, average=False, heads=False),
            30_000 // start.case.rows,
            recipe=RECIPE,
        )

    common: dict[str, Callable[[], Any]] = {
        "views": partial(evolution.add_views, society, full, ["mirror", "shift"]),
        "specialist": specialist,
        "student": partial(evolution.distill, society, full, best),
        "marriage": partial(evolution.marry, society, full.changed(recipe=Recipe(lr=1e-3)), best),
        "other network": other_network,
    }
    if start.case.site_rows:
        return common | {"branch": partial(evolution.specialize, society, full, classes, frozen=False)}
    return common | {
        "branch": partial(evolution.fine_tune, society, full),
        "wider": partial(evolution.widen, society, full, factor=1.5),
        "clone": partial(evolution.clone, society, full),
        "clean": partial(evolution.clean, society, full),
        "migration": partial(evolution.migrate, society, gentle),
        "means": partial(evolution.average, society, full),
    }


def measure(start: Callable[[], Start], move: str) -> dict[str, float] | None:
    society = start().society("move")
    before, clock = float(start().right(society).double().mean()), time.monotonic()
    if (action := moves(start(), society).get(move)) is None:
        return None
    action()
    seconds = time.monotonic() - clock
    return {"before": before, "after": float(start().right(society).double().mean()), "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.evolve.moves", description=__doc__)
    parser.add_argument("images", type=Path, help="the folder of the .npz files")
    parser.add_argument("--runs", type=Path, default="runs/cases")
    parser.add_argument("--out", type=Path, default="results/moves.json")
    settings = parser.parse_args()
    names = ["branch", "wider", "clone", "other network", "clean", "student", "specialist", "migration"]
    names += ["marriage", "views", "means"]
    jobs: dict[str, Callable[[], Any]] = {}
    for key, case in TUNED_ON.items():
        start = cache(partial(Start, case, SEED, settings.images, settings.runs / f"tuned-{key}-{SEED}"))
        jobs |= {f"{key}/{move}": partial(measure, start, move) for move in names}
    done = record(settings.out, jobs)

    def removed(own: dict[str, float] | None) -> str:
        return f"{100 * (own['after'] - own['before']) / (1 - own['before']):.1f}" if own else "-"

    print_table(
        ["move", *TUNED_ON], ([move, *(removed(done[f"{key}/{move}"]) for key in TUNED_ON)] for move in names)
    )


if __name__ == "__main__":
    main()
