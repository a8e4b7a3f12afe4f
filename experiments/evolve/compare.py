"""`evolve` against three controls that get the same seconds, recipe, means of weights and views."""

import argparse
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from torch import Tensor, nn

from experiments.evolve.cases import RECIPE, REPORTED, SEEDS, TUNED_ON, Start
from experiments.recording import print_table, record
from logifold import Harvest, Society, evolution
from logifold.evolution.engine.parents import choose_parent
from logifold.evolution.search.strategy import rate_for
from logifold.members.runner import Runner
from logifold.society.ranking import ranked
from logifold.voting.scores import paired_interval

SECONDS = 30
#: A control spends this share on training steps. Validation, means and views come on top.
STEPS_SHARE = 0.7
CONTROLS = ("longer", "wider", "fresh")
WIDENING = 1.5


def continued(start: Start, wider: bool) -> nn.Module:
    """The best chart, with an output for every class, and perhaps widened."""
    society = start.society("scratch")
    untrained, member = start.training(epochs=0), choose_parent(society, None, start.training())
    if len(member.targets) < len(society.classes):
        member = evolution.specialize(society, untrained, society.classes, member.name, frozen=False)
    if wider:
        member = evolution.widen(society, untrained, member.name, factor=WIDENING)
    return Runner(society).copy(member)


def control(start: Start, kind: str) -> tuple[Society, Tensor]:
    """The society that the control's members have joined, and its own (rows,) mask of right answers."""
    society = start.society(kind)
    first = [choose_parent(society, None, start.training()).run] * (
        kind == "fresh" and not start.case.site_rows
    )
    make = start.fresh if kind == "fresh" else partial(continued, start, kind == "wider")
    epochs = STEPS_SHARE * SECONDS / start.seconds_per_epoch(make())
    # Fresh charts are as long as the first, unless that would make more than four.
    count = min(4, max(2, round(epochs / start.case.epochs))) if kind == "fresh" else 1
    epochs, runs = round(epochs / count), [f"{kind}{number}" for number in range(count)]
    rate = rate_for(epochs, start.case.epochs)
    recipe = replace(RECIPE, lr=rate * RECIPE.lr, muon_lr=rate * RECIPE.muon_lr)
    nets, clock = [make() for _ in runs], time.monotonic()
    for run, net in zip(runs, nets, strict=True):
        start.fit(net, Harvest(society, run, heads=False), epochs, recipe=recipe)
    answers = [best_with_views(start, society, run) for run in (*first, *runs)]
    start.seconds = time.monotonic() - clock
    votes = sum(start.logits(society, name).softmax(1) / len(names) for names in answers for name in names)
    return society, torch.as_tensor(votes).argmax(1) == start.data.test.labels


def best_with_views(start: Start, society: Society, run: str) -> list[str]:
    """A run's best epoch or mean on validation, with whichever set of its views does best there."""
    best = ranked(society, (society.members[name] for name in society.select(run)))[0].name
    views = [view.name for view in evolution.add_views(society, start.training(), ["mirror", "shift"], best)]
    evidence = society.evidence([best, *views]).for_choosing()

    def loss(names: Sequence[str]) -> float:
        probabilities = torch.stack([evidence.logits[name].softmax(1) for name in names]).mean(0)
        return float(nn.functional.nll_loss(probabilities.log(), evidence.labels))

    return min([best], [best, *(name for name in views if "mirror" not in name)], [best, *views], key=loss)


def measure(make: Callable[[], Start], arm: str) -> dict[str, Any]:
    """Run one arm, and leave its masks of right answers in the start's folder."""
    start, figures = make(), dict[str, Any]()
    if arm in CONTROLS:
        society, right = control(start, arm)
        masks = {arm: right, f"{arm} in the vote": start.right(society)}
    else:
        society, said = start.society(arm), list[str]()
        masks = {"start": start.right(society)}
        training, clock = start.training(), time.monotonic()
        evolution.evolve(society, training, minutes=SECONDS / 60, say=said.append)
        start.seconds, figures["generations"] = time.monotonic() - clock, said
        masks["evolve"] = start.right(society)
    for name, mask in masks.items():
        torch.save(mask, start.folder / f"{name}.pt")
    return (
        {name: float(mask.double().mean()) for name, mask in masks.items()}
        | figures
        | {"seconds": start.seconds}
    )


def summary(folders: Sequence[Path]) -> dict[str, Any]:
    """`evolve` against the control that is best on the test rows, over all seeds' rows."""

    def right(name: str) -> Tensor:
        return torch.cat([torch.load(folder / f"{name}.pt") for folder in folders])

    def against(names: Sequence[str]) -> dict[str, Any]:
        best = max(names, key=lambda name: int(right(name).sum()))
        errors = 1 - float(right(best).double().mean())
        return {"best": best, "removed": [x / errors for x in paired_interval(right("evolve"), right(best))]}

    return {"alone": against(CONTROLS), "in the vote": against([f"{name} in the vote" for name in CONTROLS])}


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.evolve.compare", description=__doc__)
    parser.add_argument("images", type=Path, help="the folder of the .npz files")
    parser.add_argument("--runs", type=Path, default="runs/cases")
    parser.add_argument("--out", type=Path, default="results/compare.json")
    parser.add_argument("--tuning", action="store_true", help="the cases that `evolve` was tuned on")
    parser.add_argument("--arms", nargs="+", default=["evolve", *CONTROLS])
    settings = parser.parse_args()
    cases, seeds, label = (TUNED_ON, (10,), "tuned") if settings.tuning else (REPORTED, SEEDS, "reported")
    jobs: dict[str, Callable[[], Any]] = {}
    for key, case in cases.items():
        folders = [settings.runs / f"{label}-{key}-{seed}" for seed in seeds]
        for seed, folder in zip(seeds, folders, strict=True):
            start = cache(partial(Start, case, seed, settings.images, folder))
            jobs |= {f"{key}/{seed}/{arm}": partial(measure, start, arm) for arm in settings.arms}
        if len(settings.arms) > len(CONTROLS):
            jobs[key] = partial(summary, folders)
    done = record(settings.out, jobs)
    if len(settings.arms) <= len(CONTROLS):
        return

    def row(key: str) -> list[object]:
        arms = [("evolve", "start"), *((arm, arm) for arm in (*CONTROLS, "evolve"))]
        cells = [100 * mean(done[f"{key}/{seed}/{arm}"][name] for seed in seeds) for arm, name in arms]
        removed = (done[key][name]["removed"] for name in ("alone", "in the vote"))
        return [key, *cells, *("{:.1%} ({:.1%}, {:.1%})".format(*three) for three in removed)]

    print_table(
        ["case", "start", *CONTROLS, "evolve", "errors removed", "of a control in the vote"], map(row, cases)
    )


if __name__ == "__main__":
    main()
