"""Checks that the validation rows can measure the charts, and that outputs belong with the labels."""

import math
import warnings

import torch
from torch import Tensor

from logifold.errors import LogifoldError, listing
from logifold.voting.evidence import Evidence
from logifold.voting.outputs import look_like_probabilities
from logifold.voting.targets import Targets, owners

#: A class with fewer validation rows is named in a warning.
FEW_ROWS = 5
#: Shuffled rows beat chance by this many standard deviations about once in a thousand times.
DEVIATIONS = 3.0


def scarce_classes(labels: Tensor, n_classes: int) -> Tensor:
    """The (classes,) mask of those with no row, or with few and under a tenth of the mean class's.

    >>> scarce_classes(torch.tensor([0] * 50 + [1]), 3)
    tensor([False,  True,  True])
    """
    counts = labels.cpu().bincount(minlength=n_classes)
    return (counts == 0) | ((counts < FEW_ROWS) & (10 * counts * (counts > 0).sum() < len(labels)))


def require_home_rows(name: str, targets: Targets, labels: Tensor, n_classes: int) -> None:
    """Refuse a chart that cannot be measured, as none of the (rows,) labels lies in its flat target."""
    if not (owners(targets, n_classes).to(labels.device)[labels] >= 0).any():
        raise LogifoldError(
            f"The model {name!r} has no validation row whose label is one of its classes, so it cannot be "
            "measured. Check its targets, or add validation rows of those classes."
        )


def warn_of_rows(evidence: Evidence) -> None:
    """Warn of copies among the validation rows, and of classes that have hardly any."""
    labels = evidence.distinct().labels
    classes = evidence.atlas.classes
    if len(labels) < len(evidence.labels):
        warn_of_copies(len(labels), len(evidence.labels))
    counts = labels.bincount(minlength=len(classes)).tolist()
    if few := [name for name, count in zip(classes, counts, strict=True) if count < FEW_ROWS]:
        warnings.warn(
            f"The validation set has fewer than {FEW_ROWS} rows, or none, of the classes {listing(few, 20)}. "
            "The vote cannot be measured on them, and a promise never accepts an answer whose class has no "
            "row, or under a tenth of the mean class's. Add rows of those classes.",
            stacklevel=2,
        )


def warn_of_copies(n_distinct: int, n_rows: int) -> None:
    """Say that copies were found."""
    warnings.warn(
        f"Only {n_distinct:,} of the {n_rows:,} validation rows are distinct, and the copies count once. "
        "Oversample only the training rows, after the split.",
        stacklevel=2,
    )


def warn_if_probabilities(name: str, logits: Tensor) -> None:
    """Warn if what are declared as (rows, targets) logits do not seem to be."""
    if look_like_probabilities(logits):
        warnings.warn(
            f"Chart {name!r} is declared as logits, but every row looks like probabilities. "
            "If they are, declare kind='probs'.",
            stacklevel=2,
        )


def _ranks_rows(logits: Tensor, truth: Tensor) -> bool:
    """Whether each output is higher on its own rows, as it is in a good chart that always names one class."""
    from scipy.stats import rankdata

    ranks = torch.from_numpy(rankdata(logits.double().log_softmax(1).numpy(), axis=0))
    sizes = truth.bincount(minlength=logits.shape[1]).double()
    n_rows = len(truth)
    excess = truth.bincount(ranks.gather(1, truth[:, None])[:, 0] - (n_rows + 1) / 2, len(sizes))
    # Mann and Whitney's statistic for each output. At worst they move in pairs, as two outputs do.
    deviations = (excess / (sizes * (n_rows - sizes) * (n_rows + 1) / 12).sqrt())[
        (sizes > 0) & (sizes < n_rows)
    ]
    return float(deviations.sum()) > DEVIATIONS * math.sqrt(2 * len(deviations))


def warn_if_chance(name: str, logits: Tensor, targets: Targets, labels: Tensor, n_classes: int) -> None:
    """Warn if a chart does no better in its flat target than it would with its rows shuffled.

    ``logits`` is (rows, targets) and ``labels`` (rows,) class positions. Shuffling is the yardstick, rather
    than one over the number of targets, because a misordered chart still scores well on unbalanced classes.
    """
    truth = owners(targets, n_classes)[labels.cpu()]
    is_known = truth >= 0
    said = logits.argmax(1).cpu()[is_known]
    truth = truth[is_known]
    if torch.equal(said, truth):
        return
    n_rows = len(truth)
    accuracy = int((said == truth).sum()) / n_rows
    pairs = said.bincount(minlength=len(targets)) * truth.bincount(minlength=len(targets))
    chance = int(pairs.sum()) / n_rows**2
    # On a handful of rows nothing is significant, so halfway from chance to perfect is always enough.
    margin = min(DEVIATIONS * math.sqrt(chance * (1 - chance) / n_rows), (1 - chance) / 2)
    if accuracy <= chance + margin and not _ranks_rows(logits.detach().cpu()[is_known], truth):
        warnings.warn(
            f"The model {name!r} is no better than chance: it is right on {accuracy:.1%} of its {n_rows:,} "
            f"validation rows, and chance gives {chance:.1%}. Check that its rows are in the order of the "
            "labels, and its targets in the order of its outputs.",
            stacklevel=2,
        )
