import json

import numpy as np
import pandas as pd
import pytest
import yaml

from experiments.rules import __main__ as benchmark
from experiments.rules.peers import PEERS
from logifold.pools import read_pool
from logifold.voting.glued.rule import Glued
from tests.voting.glued_helpers import simulate, split


def test_the_benchmark_scores_every_method_and_keeps_the_peers(tmp_path, monkeypatch):
    evidence, _ = simulate({"a": (None, 1.0), "b": (None, 3.0)}, n_classes=3, n_rows=700)
    parts = dict(zip(("val", "test"), split(evidence, 400), strict=True))
    for split_name, part in parts.items():
        for name, values in {**part.logits, "labels": part.labels}.items():
            np.save(tmp_path / f"{name}.{split_name}.npy", values.numpy())
    files = {name: {part: f"{name}.{part}.npy" for part in parts} for name in ("a", "b", "labels")}
    charts = [{"name": name, "kind": "logits", **files[name]} for name in "ab"]
    manifest = {"classes": [0, 1, 2], "labels": files["labels"], "charts": charts}
    (tmp_path / "toy.yaml").write_text(yaml.safe_dump(manifest))
    arguments = [
        str(tmp_path),
        f"--out={tmp_path}",
        f"--cache={tmp_path}",
        "--no-deslib",
        "--draws=1",
        "--rows=90",
    ]

    benchmark.main(arguments)
    scores = pd.read_csv(tmp_path / "scores.csv")
    assert scores.groupby("rows")["method"].apply(list).tolist() == [["glued", "refined", *PEERS]] * 2
    right = parts["test"].logits["a"].argmax(1) == parts["test"].labels
    best = scores[scores["method"] == "best_chart"]
    assert best["accuracy"].tolist() == pytest.approx([100 * float(right.double().mean())] * 2)

    monkeypatch.setattr(benchmark, "PEERS", dict.fromkeys(PEERS))
    benchmark.main(arguments)
    assert pd.read_csv(tmp_path / "scores.csv")["log_loss"].equals(scores["log_loss"])


@pytest.mark.long
def test_the_glued_vote_keeps_up_with_the_best_peer_of_every_real_pool(shared):
    accuracies = []
    for name, figures in json.loads((shared / "pools" / "figures.json").read_text()).items():
        pool = read_pool(shared / "pools" / f"{name}.yaml")
        right = Glued().fit(pool.evidence).vote(pool.test).prediction == pool.test_labels
        accuracies.append(100 * float(right.double().mean()))
        assert accuracies[-1] >= max(figures[peer] for peer in PEERS) - 0.25, name
    assert sum(accuracies) / len(accuracies) >= 84.1
