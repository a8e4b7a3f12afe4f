"""How useful a promise is on few validation rows, beside a plain softmax threshold.

Each source is a pool's manifest, or a ``.pt`` file of ``{"logits": {name: (rows, classes)}, "labels",
"classes"}`` on rows that no model has trained on. The figures are filed under logifold's version, so that
running this with another version on the path puts that one's beside them.
"""

import argparse
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import logifold
from experiments.recording import print_table, record
from logifold import Evidence, Glued
from logifold.pools import read_pool
from logifold.voting.baselines import class_probabilities
from logifold.voting.evidence import mark_calibration
from logifold.voting.targets import Atlas

Population = tuple[Atlas, dict[str, Tensor], Tensor]
COLUMNS = ("false", "nothing", "answered", "of_hindsight")


def read(source: Path) -> Population:
    """The charts, their (rows, targets) logits and the (rows,) labels. A pool gives its test rows."""
    if source.suffix != ".pt":
        pool = read_pool(source)
        if pool.test_labels is None:
            raise SystemExit(f"{source} has no test labels.")
        return pool.evidence.atlas, dict(pool.test), pool.test_labels
    saved = torch.load(source, weights_only=True)
    targets = tuple((position,) for position in range(len(saved["classes"])))
    atlas = Atlas(tuple(saved["classes"]), dict.fromkeys(saved["logits"], targets))
    return atlas, saved["logits"], saved["labels"]


def best_threshold(confidence: Tensor, right: Tensor, accuracy: float) -> float:
    """The lowest at which these rows have the accuracy, from two of (rows,). No confidence reaches 2."""
    ordered, order = confidence.sort(descending=True)
    reached = right[order].double().cumsum(0) >= accuracy * torch.arange(1, len(order) + 1).double()
    reached[:-1] &= ordered.diff() != 0
    return float(ordered[reached][-1]) if reached.any() else 2.0


def judge(accepted: Tensor, confidence: Tensor, right: Tensor, accuracy: float) -> dict[str, float]:
    """The `COLUMNS` of one draw, from three of (rows,) that it did not see."""
    hindsight = int((confidence >= best_threshold(confidence, right, accuracy)).sum())
    return {
        "false": float(right[accepted].double().mean() < accuracy),
        "nothing": float(not accepted.any()),
        "answered": float(accepted.double().mean()),
        "of_hindsight": int(accepted.sum()) / max(hindsight, 1),
    }


def measure(source: Path, n_rows: int, draws: int, accuracy: float, estimates: bool) -> dict[str, Any]:
    """Each method's means over the draws of the validation rows. All the other rows judge it."""
    atlas, logits, labels = read(source)
    alone = {name: class_probabilities(atlas, name, values).max(1) for name, values in logits.items()}
    rules = {"promise": Glued()} | ({"estimate": Glued(confidence=None)} if estimates else {})
    found = defaultdict(list)
    needed = []
    for seed in range(draws):
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
        drawn = order[:n_rows]
        rest = order[n_rows:]
        known = {name: values[drawn] for name, values in logits.items()}
        evidence = Evidence(atlas, known, labels[drawn], mark_calibration(n_rows))
        new = {name: values[rest] for name, values in logits.items()}
        for method, rule in rules.items():
            vote = rule.fit(evidence, accuracy).vote(new)
            right = vote.prediction == labels[rest]
            figures = judge(vote.accepted, vote.confidence, right, accuracy)
            figures["accuracy"] = float(right.double().mean())
            if method == "estimate":
                low, high = rule.summary()["estimated_threshold"]["interval"] or (0, 0)
                figures["in_interval"] = float(low <= right[vote.accepted].double().mean() <= high)
            elif rows := rule.summary()["promise"].get("validation_rows_needed"):
                needed.append(rows)
            found[method].append(figures)
        confidence, said = max(alone.values(), key=lambda top: int((top.indices == labels)[drawn].sum()))
        right = said == labels
        accepted = confidence >= best_threshold(confidence[drawn], right[drawn], accuracy)
        figures = judge(accepted[rest], confidence[rest], right[rest], accuracy)
        found["plain"].append(figures | {"accuracy": float(right[rest].double().mean())})
    means = {
        method: {key: float(np.mean([each[key] for each in rows])) for key in rows[0]}
        for method, rows in found.items()
    }
    quantiles = np.quantile(needed, [0.1, 0.5, 0.9]).tolist() if needed else None
    return {"rows": len(labels), "methods": means, "validation_rows_needed": quantiles}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path, nargs="+")
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--accuracy", type=float, default=0.97)
    parser.add_argument("--estimates", action="store_true", help="also measure Glued(confidence=None)")
    parser.add_argument("--out", type=Path, default=Path("experiments/results/promise.json"))
    given = parser.parse_args()
    settings = f"{logifold.__version__}, {given.rows} rows, {given.draws} draws, {given.accuracy}"
    run = partial(measure, n_rows=given.rows, draws=given.draws, accuracy=given.accuracy)
    jobs = {
        f"{each.stem}, {settings}": partial(run, each, estimates=given.estimates) for each in given.sources
    }
    rows = (
        (job, method, *(f"{figures[key]:.3f}" for key in COLUMNS))
        for job, done in record(given.out, jobs).items()
        for method, figures in done["methods"].items()
    )
    print_table(("source", "method", *COLUMNS), rows)


if __name__ == "__main__":
    main()
