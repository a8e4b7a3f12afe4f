"""Small pools of charts with any targets."""

import numpy as np
import torch

from logifold import Evidence
from logifold.voting.targets import Atlas


def evidence(charts, labels, n_classes=3):
    atlas = Atlas(tuple(range(n_classes)), {name: targets for name, (targets, _) in charts.items()})
    logits = {name: logits for name, (_, logits) in charts.items()}
    return Evidence(atlas, logits, torch.tensor(labels), torch.zeros(len(labels), dtype=torch.bool))


def random_pool(seed, rows=120):
    generator = np.random.default_rng(seed)
    labels, charts = generator.integers(5, size=rows), {}
    for number in range(generator.choice([4, 9, 70])):
        known = generator.permutation(5)[: 5 if number == 0 or number > 12 else generator.integers(2, 6)]
        parts = np.array_split(known, generator.integers(2, len(known) + 1))
        right = np.array([np.isin(labels, part) for part in parts]).T
        # Whole numbers, so that ties are common.
        logits = np.round(generator.normal(size=right.shape) * 2 + right * generator.uniform(0, 5))
        charts[f"chart{number}"] = tuple(tuple(sorted(map(int, p))) for p in parts), torch.tensor(logits)
    return evidence(charts, labels.tolist(), 5)
