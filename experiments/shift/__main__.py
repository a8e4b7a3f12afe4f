"""Train three societies, change their inputs, and see what is noticed without labels."""

import argparse
import json
import subprocess
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import lightning as L
import numpy as np
import torch
from torch import Tensor, nn

from experiments import datasets
from experiments.one_run.projects import PROJECTS, Model, Rows, cnn, loader, trainer
from experiments.recording import print_table, record
from experiments.shift.changes import IMAGES, TEXT
from logifold import Evidence, Glued, Harvest, Society
from logifold.society.inference.loading import Networks
from logifold.voting.baselines import average, best_chart
from logifold.voting.outputs import take_rows
from logifold.voting.scores import binary_auroc
from logifold.voting.shift.alarm import Reference
from logifold.voting.shift.estimate import estimate_accuracy
from logifold.voting.shift.monitor import Monitor

ROWS, SHIFTED_ROWS, DRAWS = 500, 2000, 200
#: Fashion-MNIST's first six classes are known, and the others are held out.
KNOWN = 6


def six_classes() -> nn.Module:
    return nn.Sequential(*list(cnn(1, True).children())[:-1], nn.Linear(576, KNOWN))


def train(name: str, images: Path, folder: str) -> tuple[Society, Networks, Rows, Tensor]:
    """A society of two runs with their means, its test rows, and inputs of unknown classes."""
    project = PROJECTS[name]
    if name == "fashion":
        project = replace(project, network=six_classes, rows=(10_000, 3500, 10_000))
    splits = project.splits(images, datasets.MLBENCH, 0)
    if name == "fashion":
        strangers = splits[2].inputs[splits[2].labels >= KNOWN]
        splits = [Rows(own.inputs[own.labels < KNOWN], own.labels[own.labels < KNOWN]) for own in splits]
    elif name == "cifar":
        strangers = (datasets.images(images / "cifar100_sample.npz")[0] / 255 - 0.45) / 0.25
    else:
        strangers = datasets.fortunes(("art", "law", "linux", "men-women", "work"))[0]
    society = Society(folder, range(int(splits[0].labels.max()) + 1))
    L.seed_everything(0, verbose=False)
    for run in "ab":
        harvest = Harvest(society, run, keep=2, average=True)
        trainer(harvest, epochs=15).fit(Model(project), loader(splits[0], True), loader(splits[1]))
    networks = Networks(society, dict.fromkeys("ab", partial(Model, project)))
    return society, networks, splits[2], strangers[torch.randperm(len(strangers))[:SHIFTED_ROWS]]


def false_alarms(evidence: Evidence, test: dict[str, Tensor], labels: Tensor) -> dict[str, float]:
    """Each draw deals the held-out rows anew into a validation set, a sample, and a stream of the rest."""
    logits = {name: torch.cat([evidence.logits[name], values]) for name, values in test.items()}
    labels, n_known, once, streams = torch.cat([evidence.labels, labels]), len(evidence.labels), 0, 0
    for _ in range(DRAWS):
        known, fresh = torch.randperm(len(labels)).tensor_split([n_known])
        own = replace(evidence, logits=dict(take_rows(logits, known)), labels=labels[known])
        rule = Glued().fit(own)
        vote, reference, monitor = (
            rule.vote(take_rows(logits, fresh)),
            Reference(rule, own),
            Monitor(rule, own),
        )
        once += reference.compare(reference.totals(vote[:ROWS])).alarm
        streams += any(monitor.update(vote[start : start + 64]).alarm for start in range(0, len(vote), 64))
    return {"draws": once / DRAWS, "streams": streams / DRAWS, "stream_rows": len(vote)}


def cbpe(python: Path, arrays: dict[str, Any]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        np.savez(file := Path(folder, "arrays.npz"), **arrays)
        worker = Path(__file__).with_name("cbpe_worker.py")
        done = subprocess.run([python, "-I", worker, file], capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def measure(name: str, images: Path, nannyml: Path | None) -> dict[str, Any]:
    folder = tempfile.TemporaryDirectory()
    society, networks, test, strangers = train(name, images, folder.name)
    evidence, rule = society.evidence(), society.fit()
    reference = Reference(rule, evidence)

    def outputs(inputs: Tensor) -> dict[str, Tensor]:
        return {key: networks.logits(member, inputs.split(128)) for key, member in society.members.items()}

    inputs, labels = test.inputs[:SHIFTED_ROWS], test.labels[:SHIFTED_ROWS]
    shifts = {key: (change(inputs), labels) for key, change in (TEXT if name == "text" else IMAGES).items()}
    for share in (0.1, 0.3):
        n_new = int(share * len(labels))
        shifts[f"{share:.0%} unknown classes"] = (
            torch.cat([strangers[:n_new], inputs[n_new:]]),
            labels.index_fill(0, torch.arange(n_new), -1),
        )
    tail = torch.rand(len(test)) < 0.1 ** (test.labels / test.labels.max())
    shifts |= {"another mix": (test.inputs[tail], test.labels[tail]), "none": (inputs, labels)}
    found, arrays = {}, {"labels": reference.labels, "reference": reference.vote.probabilities}
    for key, (changed, truth) in shifts.items():
        vote = rule.vote(outputs(changed))
        shift, samples = (
            reference.compare(reference.totals(vote)),
            (torch.randperm(len(vote))[:ROWS] for _ in range(20)),
        )
        arrays[key] = vote.probabilities
        found[key] = {
            "accuracy": float((vote.prediction == truth).double().mean()),
            "caught": mean(float(reference.compare(reference.totals(vote[rows])).alarm) for rows in samples),
            "kind": shift.kind,
            "confidence": float(vote.confidence.mean()),
            "estimate": estimate_accuracy(reference, vote, shift).accuracy,
        }
    for key, value in cbpe(nannyml, arrays).items() if nannyml else ():
        found[key]["cbpe"] = value

    clean, strange, best = outputs(test.inputs), outputs(strangers), best_chart(evidence)
    both = {key: torch.cat([clean[key], strange[key]]) for key in clean}
    scores = {
        "strangeness": rule.vote(both).strangeness,
        "confidence of the best": -both[best].softmax(1).amax(1),
        "energy of the best": -both[best].logsumexp(1),
        "entropy of the average": torch.special.entr(average(evidence.atlas, both)).sum(1),
    }
    is_strange = (torch.arange(len(test) + len(strangers)) >= len(test)).long()
    areas = {key: binary_auroc(values, is_strange) for key, values in scores.items() if values is not None}
    return {"shifts": found, "strangers": areas, "false_alarms": false_alarms(evidence, clean, test.labels)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.shift", description=__doc__)
    parser.add_argument(
        "images", type=Path, help="the folder of cifar10.npz, cifar100_sample.npz and fashion_mnist.npz"
    )
    parser.add_argument("--nannyml", type=Path, help="the python of an environment that has NannyML")
    parser.add_argument("--out", type=Path, default="results/shift.json")
    settings = parser.parse_args()
    jobs = {
        name: partial(measure, name, settings.images, settings.nannyml)
        for name in ("text", "cifar", "fashion")
    }
    for name, done in record(settings.out, jobs).items():
        shifts = done["shifts"]
        print_table([name, *shifts["none"]], ([key, *own.values()] for key, own in shifts.items()))
        changed = [own for key, own in shifts.items() if key != "none"]
        for way in (way for way in ("estimate", "confidence", "cbpe") if way in shifts["none"]):
            print(
                f"Mean error of {way}: {100 * mean(abs(own[way] - own['accuracy']) for own in changed):.1f} "
                f"points"
            )
        print(done["strangers"], done["false_alarms"], "", sep="\n")


if __name__ == "__main__":
    main()
