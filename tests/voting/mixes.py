"""Made-up charts' outputs under any mix of classes."""

import torch

from logifold import Evidence
from logifold.voting.evidence import mark_calibration
from logifold.voting.targets import Atlas

PETS = ("cat", "dog", "fox")
SKEWED, EVEN = (0.85, 0.12, 0.03), (1, 1, 1)


def outputs(rows, mix, seed, strength=1.2):
    """Two independent charts that were trained on even classes, and the labels."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.tensor(mix).float().multinomial(rows, True, generator=generator)
    signal = strength * torch.eye(len(mix))[labels]
    return {
        name: strength * (signal + torch.randn(signal.shape, generator=generator)) for name in "ab"
    }, labels


def evidence(rows, mix, seed=0, **options):
    logits, labels = outputs(rows, mix, seed, **options)
    atlas = Atlas(PETS[: len(mix)], dict.fromkeys(logits, tuple((n,) for n in range(len(mix)))))
    return Evidence(atlas, logits, labels, mark_calibration(rows))
