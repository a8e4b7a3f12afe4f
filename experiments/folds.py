"""Five folds against holding a fifth out, on three small tables of R's mlbench. It needs rdata."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import lightning as L
import torch
from sklearn.model_selection import GroupShuffleSplit, StratifiedShuffleSplit
from torch.utils.data import Subset

from experiments import datasets
from experiments.one_run.projects import Model, Project, Rows, loader, mlp, trainer
from experiments.recording import print_table, record
from logifold import Folds, Harvest, LogifoldModule, Society
from logifold.members.runner import Runner

#: By name, the epochs, and the accuracy that is to be promised.
TABLES = {"Vehicle": (40, 0.85), "Vowel": (40, 0.7), "DNA": (10, 0.95)}


def measure(name: str, seed: int, tables: Path) -> dict[str, Any]:
    (inputs, labels, groups), (epochs, wanted) = datasets.table(name, tables), TABLES[name]
    splitter = (StratifiedShuffleSplit if groups is None else GroupShuffleSplit)(
        1, test_size=0.3, random_state=seed
    )
    known, new = next(splitter.split(inputs, labels, groups))
    classes, rows, folder = (
        range(int(labels.max()) + 1),
        Rows(inputs[known], labels[known]),
        tempfile.TemporaryDirectory(),
    )
    make = partial(Model, Project(name, partial(mlp, inputs.shape[1], len(classes)), 3e-3, False))
    folded, held_out = (Society(f"{folder.name}/{key}", classes) for key in ("folded", "held"))
    L.seed_everything(seed, verbose=False)
    folds = Folds(folded, rows, 5, None if groups is None else groups[known], seed)
    for fold in folds:
        for society, run, own in ((folded, "run", fold), (held_out, f"run{fold.number}", None)):
            # The control trains five times too, always on the first fold's split.
            split = own or folds[0]
            train, val = (Subset(rows, part.indices) for part in (split.train, split.val))
            trainer(Harvest(society, run, fold=own, average=False, heads=False), epochs=epochs).fit(
                make(), loader(train, True), loader(val)
            )

    build = dict.fromkeys(["run", *(f"run{number}" for number in range(5))], make)
    ways = {
        "folds": (folded, None),
        "held out, one run": (held_out, "run0"),
        "held out, five runs": (held_out, None),
    }
    votes = {
        way: LogifoldModule(own, committee=named, build=build)(inputs[new])
        for way, (own, named) in ways.items()
    }
    answers = {way: vote.prediction for way, vote in votes.items()}
    evidence, networks, total = folded.evidence(), Runner(folded, build), torch.zeros(())
    for fold in folds:
        own_rows = torch.isin(torch.arange(len(rows)), torch.tensor(fold.val.indices))
        best = folded.members[max(folded.members, key=evidence.rows(own_rows).accuracy)]
        total = total + networks.logits(best.fold(fold.number), [inputs[new]]).softmax(1)
    answers["mean of the best checkpoints"] = total.argmax(1)
    promised = LogifoldModule(folded, accuracy=wanted, build=build)(inputs[new])
    right = (promised.prediction == labels[new])[promised.accepted]
    return {way: float((said == labels[new]).double().mean()) for way, said in answers.items()} | {
        "confidence of the folds": float(votes["folds"].confidence.mean()),
        "promise": [wanted, len(right), int(right.sum())],
        "alarm": folded.monitor(window=len(new)).update(votes["folds"]).alarm,
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.folds", description=__doc__)
    parser.add_argument(
        "--tables", type=Path, default=datasets.MLBENCH, help="the folder of mlbench's .rda files"
    )
    parser.add_argument("--out", type=Path, default="results/folds.json")
    settings = parser.parse_args()
    jobs = {
        f"{name}/{seed}": partial(measure, name, seed, settings.tables)
        for seed in range(5)
        for name in TABLES
    }
    done = record(settings.out, jobs)
    ways = [way for way in next(iter(done.values())) if way not in ("promise", "alarm")]
    groups = {name: [own for key, own in done.items() if key.startswith(name)] for name in (*TABLES, "")}
    print_table(
        ["table", *ways],
        (
            [name or "mean", *(100 * mean(own[way] for own in runs) for way in ways)]
            for name, runs in groups.items()
        ),
    )
    print("Wanted, accepted and right:", [own["promise"] for own in done.values()])
    print("Shift alarms:", [key for key, own in done.items() if own["alarm"]])


if __name__ == "__main__":
    main()
