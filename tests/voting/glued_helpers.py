"""Simulated charts whose true posterior is known."""

import torch

from logifold.voting.evidence import Evidence, mark_calibration
from logifold.voting.targets import Atlas, resolve_targets


def simulate(charts, n_classes=6, n_rows=6000, seed=0, log_prior=0.0, sharpness=3.0):
    """Evidence from ``{name: (targets, noise)}``, and the (rows, classes) true log-odds behind it.

    The charts do not know ``log_prior``, as if they had been trained on balanced classes.
    """
    generator = torch.Generator().manual_seed(seed)
    signal = sharpness * torch.randn(n_rows, n_classes, generator=generator)
    truth = signal + log_prior
    labels = torch.multinomial(truth.softmax(1), 1, generator=generator)[:, 0]
    classes = tuple(range(n_classes))
    atlas = Atlas(classes, {name: resolve_targets(classes, spec[0], name) for name, spec in charts.items()})
    logits = {}
    for name, targets in atlas.charts.items():
        seen = signal + charts[name][1] * torch.randn(signal.shape, generator=generator)
        logits[name] = torch.stack([seen[:, list(target)].logsumexp(1) for target in targets], dim=1)
    return Evidence(atlas, logits, labels, mark_calibration(n_rows)), truth


def split(evidence, n_rows):
    """The first rows to fit on, and the others to score on."""
    first = torch.arange(len(evidence.labels)) < n_rows
    return evidence.rows(first), evidence.rows(~first)


def with_chart(evidence, name, logits, targets=None):
    """The evidence with one chart added or replaced."""
    classes = evidence.atlas.classes
    atlas = Atlas(classes, {**evidence.atlas.charts, name: resolve_targets(classes, targets, name)})
    return Evidence(atlas, {**evidence.logits, name: logits}, evidence.labels, evidence.calibration)


MIXED = {
    "general": (None, 2.0),
    "filter": ([[0, 1, 2], [3, 4, 5]], 0.5),
    "low": ([0, 1, 2], 0.5),
    "high": ([5, 3, 4], 0.5),
}
