"""Metrics, costs, priors, promises for each class and wrong labels, on pools. It needs cleanlab."""

import argparse
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import TunedThresholdClassifierCV
from torch import Tensor

from experiments.recording import print_table, record
from logifold import Evidence, Glued
from logifold.pools import Pool, read_pool
from logifold.voting.baselines import average, class_probabilities
from logifold.voting.certificate import certify_classes
from logifold.voting.metrics import score
from logifold.voting.outputs import take_rows
from logifold.voting.targets import Atlas
from logifold.voting.wrong_labels import Suspects

#: The commonest class has this many times the rows of the rarest.
TAIL, DRAWS = 50, 5
BY_CLASS = ("balanced_accuracy", "macro_f1")


def thinned(labels: Tensor, order: Tensor) -> Tensor:
    """The (rows,) mask of a sample in which the classes, in that order, grow rarer at a steady rate."""
    return torch.rand(len(labels)) < TAIL ** (-order / (len(order) - 1))[labels]


def side_by_side(logits: Any, names: Any) -> np.ndarray:
    return torch.cat([logits[name].double().softmax(1) for name in names], 1).numpy()


def one_draw(pool: Pool, plain: Any, adapting: Any, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    whole, classes, labels = pool.evidence, pool.evidence.atlas.classes, pool.test_labels
    assert labels is not None
    order = torch.randperm(len(classes))
    evidence, rows = whole.rows(thinned(whole.labels, order)), thinned(labels, order).nonzero()[:, 0]
    test, labels, names = dict(take_rows(pool.test, rows)), labels[rows], list(whole.atlas.charts)
    stack = LogisticRegressionCV(
        Cs=[0.03, 0.3, 3], cv=3, scoring="f1_macro", class_weight="balanced", max_iter=300
    )
    stack.fit(side_by_side(evidence.logits, names), evidence.labels.numpy())
    answers = {"stacking": torch.tensor(stack.predict(side_by_side(test, names)))}
    answers |= {m: Glued(metric=m).fit(evidence).vote(test).prediction for m in ("accuracy", *BY_CLASS)}
    answers["default"] = Glued().fit(evidence).vote(test).prediction
    figures = {
        f"{m} by {way}": score(m, labels, said, classes) for m in BY_CLASS for way, said in answers.items()
    }
    # These two were fitted on all the validation rows, so the thinned test rows are a shift.
    for way, rule in (("plain", plain), ("adapt", adapting)):
        figures[f"shifted, {way}"] = score("accuracy", labels, rule.vote(test).prediction, classes)
    return figures | wrong_labels(whole) | two_classes(pool, int(order[0]))


def wrong_labels(evidence: Evidence) -> dict[str, float]:
    """The share of planted mistakes among as many of the first rows."""
    from cleanlab.rank import get_label_quality_scores

    n_rows, n_classes = len(evidence.labels), len(evidence.atlas.classes)
    planted = torch.randperm(n_rows) < n_rows // 20
    labels = (evidence.labels + planted * torch.randint(1, n_classes, (n_rows,))) % n_classes
    mean_probabilities = average(evidence.atlas, evidence.logits).numpy()
    orders = {
        "ours": Suspects.of(Evidence(evidence.atlas, evidence.logits, labels, evidence.calibration)).rows
    }
    for method in ("self_confidence", "normalized_margin"):
        orders[method] = torch.tensor(
            get_label_quality_scores(labels.numpy(), mean_probabilities, method=method).argsort()
        )
    return {
        f"wrong labels, {way}": float(planted[rows[: n_rows // 20]].double().mean())
        for way, rows in orders.items()
    }


def two_classes(pool: Pool, position: int) -> dict[str, float]:
    """One class against the rest, beside a tuned threshold on a logistic regression of the same logits."""
    atlas, test_labels = pool.evidence.atlas, pool.test_labels
    assert test_labels is not None
    names = [name for name, targets in atlas.charts.items() if any(position in target for target in targets)]

    def binary(logits: Any) -> dict[str, Tensor]:
        odds = {
            name: class_probabilities(atlas, name, logits[name])[:, position].logit(1e-7) for name in names
        }
        return {name: torch.stack([0 * column, column], 1) for name, column in odds.items()}

    val, test = binary(pool.evidence.logits), binary(pool.test)
    labels, truth = (pool.evidence.labels == position).long(), (test_labels == position).long()
    evidence = Evidence(
        Atlas((0, 1), dict.fromkeys(names, ((0,), (1,)))), val, labels, pool.evidence.calibration
    )
    known, new = (torch.stack([logits[:, 1] for logits in each.values()], 1).numpy() for each in (val, test))
    figures: dict[str, float] = {}
    for metric, scoring in zip(BY_CLASS, ("balanced_accuracy", "f1_macro"), strict=True):
        peer = TunedThresholdClassifierCV(LogisticRegression(max_iter=300), scoring=scoring).fit(
            known, labels.numpy()
        )
        answers = {
            "ours": Glued(metric=metric).fit(evidence).vote(test).prediction,
            "peer": torch.tensor(peer.predict(new)),
        }
        figures |= {
            f"two classes, {metric}, {way}": score(metric, truth, said, (0, 1))
            for way, said in answers.items()
        }
    return figures


def false_promises(pool: Pool, accuracy: float = 0.9, draws: int = 200) -> dict[str, float]:
    """With the test rows as the population, how often some class's promise is false."""
    rule, labels = Glued().fit(pool.evidence), pool.test_labels
    assert labels is not None
    vote, held, n_false, accepted = rule.vote(pool.test), torch.arange(10_000) < 5000, 0, []
    for _ in range(draws):
        rows = torch.randint(len(labels), held.shape)
        drawn = vote.confidence[rows], vote.prediction[rows], labels[rows]
        promise = certify_classes(
            *drawn, held, ~held, classes=vote.classes, accuracy=accuracy, confidence=0.95
        )
        taken = promise.accepts(vote.confidence, vote.prediction)
        said, right = vote.prediction[taken], (vote.prediction == labels)[taken]
        n_false += bool((said.bincount(right.double()) / said.bincount() < accuracy).any())
        accepted.append(float(taken.double().mean()))
    return {"per class, false promises": n_false / draws, "per class, accepted": mean(accepted)}


def measure(path: Path) -> dict[str, float]:
    pool = read_pool(path)
    classes, labels = pool.evidence.atlas.classes, pool.test_labels
    assert labels is not None
    plain, adapting = Glued().fit(pool.evidence), Glued(prior="adapt").fit(pool.evidence)
    draws = [one_draw(pool, plain, adapting, seed) for seed in range(DRAWS)]
    figures = {key: mean(draw[key] for draw in draws) for key in draws[0]}
    for way, rule in (("plain", plain), ("adapt", adapting)):
        figures[f"no shift, {way}"] = score("accuracy", labels, rule.vote(pool.test).prediction, classes)
    # Missing any of the first three classes costs ten times as much as another mistake.
    costs = (1 - torch.eye(len(classes))) * (1 + 9 * (torch.arange(len(classes)) < 3))[:, None]
    for way, rule in (("plain", plain), ("costs", Glued(costs=costs).fit(pool.evidence))):
        figures[f"cost, {way}"] = float(costs[labels, rule.vote(pool.test).prediction].mean())
    return figures | false_promises(pool)


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.deciding", description=__doc__)
    parser.add_argument("pools", type=Path)
    parser.add_argument("--out", type=Path, default="results/deciding.json")
    settings = parser.parse_args()
    done = record(
        settings.out, {path.stem: partial(measure, path) for path in sorted(settings.pools.glob("*.yaml"))}
    )
    columns = {key: [100.0 * own[key] for own in done.values()] for key in next(iter(done.values()))}
    print_table(
        ["in hundredths", "mean", "least", "most"],
        ([key, mean(x), min(x), max(x)] for key, x in columns.items()),
    )


if __name__ == "__main__":
    main()
