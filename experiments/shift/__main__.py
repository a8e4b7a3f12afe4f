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

import numpy as np
import torch
from torch import Tensor

from experiments.recording import print_table, record
from experiments.shift import withholding
from experiments.shift.societies import outputs_of
from logifold import Evidence, Glued
from logifold.voting.baselines import average
from logifold.voting.estimate import estimate_accuracy
from logifold.voting.monitor import Monitor
from logifold.voting.outputs import take_rows
from logifold.voting.ranking import rank
from logifold.voting.scores import binary_auroc
from logifold.voting.shift import Reference

ROWS = 500
DRAWS = 200
SOCIETIES = ("text", "cifar", "fashion")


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


def measure(name: str, images: Path, cache: Path, nannyml: Path | None) -> dict[str, Any]:
    outputs = outputs_of(name, images, cache)
    torch.manual_seed(0)
    evidence = outputs.evidence
    rule = Glued().fit(evidence)
    reference = Reference(rule, evidence)
    found, arrays = {}, {"labels": reference.labels, "reference": reference.vote.probabilities}
    for key, (changed, truth) in outputs.changed.items():
        vote = rule.vote(changed)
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

    clean, labels = outputs.clean
    best = rank(evidence, "score", all_rows=True)[0]
    both = {key: torch.cat([clean[key], outputs.strange[key]]) for key in clean}
    scores = {
        "strangeness": rule.vote(both).strangeness,
        "confidence of the best": -both[best].softmax(1).amax(1),
        "energy of the best": -both[best].logsumexp(1),
        "entropy of the average": torch.special.entr(average(evidence.atlas, both)).sum(1),
    }
    is_strange = (torch.arange(len(both[best])) >= len(labels)).long()
    areas = {key: binary_auroc(values, is_strange) for key, values in scores.items() if values is not None}
    return {"shifts": found, "strangers": areas, "false_alarms": false_alarms(evidence, clean, labels)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.shift", description=__doc__)
    parser.add_argument(
        "images", type=Path, help="the folder of cifar10.npz, cifar100_sample.npz and fashion_mnist.npz"
    )
    parser.add_argument("pools", type=Path, help="the folder of the ten pools")
    parser.add_argument("--cache", type=Path, default="results/shift", help="keeps the societies' outputs")
    parser.add_argument("--nannyml", type=Path, help="the python of an environment that has NannyML")
    parser.add_argument("--out", type=Path, default="results/shift.json")
    settings = parser.parse_args()
    folders = settings.images, settings.cache
    jobs = {name: partial(measure, name, *folders, settings.nannyml) for name in SOCIETIES}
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
    jobs = {f"withheld, {name}": partial(withholding.changed_passes, name, *folders) for name in SOCIETIES}
    jobs["withheld, test split"] = partial(withholding.test_split_draws, *folders, settings.pools)
    withholding.print_figures(record(settings.out.with_name("withheld.json"), jobs))


if __name__ == "__main__":
    main()
