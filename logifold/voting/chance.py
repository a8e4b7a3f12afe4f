"""Checks that a chart's validation outputs belong with the labels."""

import math
import warnings

import torch
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.voting.targets import Targets, owners

#: Shuffled rows beat chance by this many standard deviations about once in a thousand times.
DEVIATIONS = 3.0


def require_home_rows(name: str, targets: Targets, labels: Tensor, n_classes: int) -> None:
    """Refuse a chart that cannot be measured, as none of the (rows,) labels lies in its flat target."""
    if not (owners(targets, n_classes).to(labels.device)[labels] >= 0).any():
        raise LogifoldError(
            f"Chart {name!r} has no validation row whose label is one of its classes, so it cannot be "
            "measured. Check its targets, or add validation rows of those classes."
        )


def warn_if_chance(name: str, logits: Tensor, targets: Targets, labels: Tensor, n_classes: int) -> None:
    """Warn if a chart does no better in its flat target than it would with its rows shuffled.

    ``logits`` is (rows, targets) and ``labels`` (rows,) class positions. Shuffling is the yardstick, rather
    than one over the number of targets, because a misordered chart still scores well on unbalanced classes.
    """
    truth = owners(targets, n_classes)[labels.cpu()]
    home = truth >= 0
    said, truth = logits.argmax(1).cpu()[home], truth[home]
    if torch.equal(said, truth):
        return
    n_rows = len(truth)
    accuracy = int((said == truth).sum()) / n_rows
    pairs = said.bincount(minlength=len(targets)) * truth.bincount(minlength=len(targets))
    chance = int(pairs.sum()) / n_rows**2
    # On a handful of rows nothing is significant, so halfway from chance to perfect is always enough.
    margin = min(DEVIATIONS * math.sqrt(chance * (1 - chance) / n_rows), (1 - chance) / 2)
    if accuracy <= chance + margin:
        warnings.warn(
            f"Chart {name!r} is no better than chance: it is right on {accuracy:.1%} of its {n_rows:,} "
            f"validation rows, and chance gives {chance:.1%}. Check that its rows are in the order of the "
            "labels, and its targets in the order of its outputs.",
            stacklevel=2,
        )
