"""On a table and on networks trained from scratch, the default vote against that of the epochs alone."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L

from experiments.datasets import MLBENCH
from experiments.one_run.projects import PROJECTS, Model, loader, trainer
from experiments.recording import record
from logifold import Harvest, Society
from logifold.members.runner import Runner
from logifold.voting.scores import paired_interval

NAMES = ("table", "text", "fashion", "cifar")


def measure(name: str, seed: int, images: Path, tables: Path) -> dict[str, Any]:
    """Each vote's test accuracy, and the 95% interval of the default's lead over the epochs'."""
    project = PROJECTS[name]
    train, val, test = project.splits(images, tables, seed)
    L.seed_everything(seed, verbose=False)
    model = Model(project)
    with tempfile.TemporaryDirectory() as folder:
        society = Society(folder, range(int(train.labels.max()) + 1))
        trainer(Harvest(society, "run")).fit(model, loader(train, True), loader(val))
        members = society.members
        roles = {
            "epochs": ["epoch"],
            "epochs_and_means": ["epoch", "mean"],
            "vote": ["epoch", "mean", "head"],
        }
        committees = {way: [name for name in members if members[name].role in roles[way]] for way in roles}
        best = max(committees["epochs"], key=society.evidence().accuracy)
        rules: dict[str, Any] = {way: society.fit(committee=names) for way, names in committees.items()}
        runner = Runner(society, {"run": model})
        needed = {best, *(name for rule in rules.values() for name in rule.voters)}
        logits = {name: runner.logits(members[name], test.inputs.split(128)) for name in needed}
    answers = {way: rule.vote(logits).prediction for way, rule in rules.items()}
    right = {
        way: each == test.labels for way, each in (answers | {"checkpoint": logits[best].argmax(1)}).items()
    }
    return {
        "accuracy": {way: float(mask.double().mean()) for way, mask in right.items()},
        "vote_against_epochs": list(paired_interval(right["vote"], right["epochs"])),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.one_run.from_scratch", description=__doc__)
    parser.add_argument("images", type=Path, help="the folder of cifar10.npz and fashion_mnist.npz")
    parser.add_argument("--tables", type=Path, default=MLBENCH, help="the folder of mlbench's .rda files")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default="results/from_scratch.json")
    given = parser.parse_args()
    jobs = {
        f"{name}/{seed}": partial(measure, name, seed, given.images, given.tables)
        for seed in range(given.seeds)
        for name in NAMES
    }
    record(given.out, jobs)


if __name__ == "__main__":
    main()
