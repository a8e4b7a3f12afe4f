"""Telling copies of a row from rows that merely look alike."""

from collections.abc import Iterable

import torch
from torch import Tensor

from logifold.voting.targets import Targets, spread

#: Real data sets hold a few duplicates. Up to this share of the rows, they move no figure and are let be.
TOLERATED = 0.02
#: How often sound rows may pass for copies, in each test here.
FALSE_ALARM = 1e-4
#: Fewer distinct rows than this are taken for the few values of a coarse chart or of coarse inputs.
FEWEST = 20


def row_keys(logits: Tensor) -> Tensor:
    """A (rows,) hash of (rows, targets) logits, on the CPU."""
    # Another batch may move the last bits. Only wide outputs can spare those and still tell rows apart.
    dtype = torch.float16 if logits.shape[1] > 3 else torch.float32
    factors = torch.randint(2**62, logits.shape[1:], generator=torch.Generator().manual_seed(0)) | 1
    parts = (part.detach().cpu().to(dtype).float().contiguous() for part in logits.split(4096))
    return torch.cat([(part.view(torch.int32) * factors).sum(1) for part in parts])


def first_alike(*keys: Tensor) -> Tensor:
    """For each row, the position of the first row that equals it in all of some (rows,) keys.

    >>> first_alike(torch.tensor([7, 5, 7, 7]), torch.tensor([0, 0, 0, 1]))
    tensor([0, 1, 0, 3])
    """
    rows = torch.arange(len(keys[0]))
    first = torch.zeros_like(rows)
    for key in keys:
        group = (first * len(rows) + key.unique(return_inverse=True)[1]).unique(return_inverse=True)[1]
        first = rows.scatter_reduce(0, group, rows, "amin", include_self=False)[group]
    return first


def has_many_copies(first: Tensor) -> bool:
    """Whether more rows than are `TOLERATED` repeat an earlier one, given their `first_alike`."""
    return int((first != torch.arange(len(first))).sum()) > max(TOLERATED * len(first), 2)


def find_originals(charts: Iterable[tuple[Tensor, Targets]], labels: Tensor, n_classes: int) -> Tensor:
    """For each row, the position of its first copy, going by each chart's (rows, targets) logits.

    Equal outputs prove nothing, since a tree, a rounded file or a saturated network gives them to distinct
    rows. But distinct rows draw their labels afresh, and copies repeat even a label that the charts miss.
    """
    from scipy.special import bdtrc

    labels, rows = labels.cpu(), torch.arange(len(labels))
    first, heard, raw = torch.zeros_like(rows), torch.zeros((), dtype=torch.float32), False
    for logits, targets in charts:
        # On sound rows, the first chart with fine outputs settles it, and no other is read.
        if not has_many_copies(first := first_alike(first, row_keys(logits))):
            return rows
        logits = logits.detach().cpu().float()
        heard = heard + spread(logits.softmax(1), targets, n_classes)
        # Trees come as probabilities, or with values that recur from one distinct row to the next.
        distinct = logits[first.unique()[:100]]
        fine = len(targets) > 2 and len(distinct.unique()) > 0.75 * distinct.numel()
        raw |= fine and bool(logits.logsumexp(1).abs().median() > 0.1)
    if not heard.ndim:
        return rows
    sizes = first.bincount(minlength=len(rows))
    mixed = first[labels != labels[first]].bincount(minlength=len(rows)) > 0
    n_mixed, n_distinct, n_repeated = int(mixed.sum()), int((sizes > 0).sum()), int((sizes > 1).sum())
    n_missed = int(((sizes > 1) & ~mixed & (heard.argmax(1) != labels)).sum())
    # Of the groups of distinct rows that hold an error, a third at most agree on their label.
    errors_repeat = n_missed > 2 * n_classes and bdtrc(n_missed - 1, n_missed + n_mixed, 1 / 3) < FALSE_ALARM
    # With too few errors to go by: chance would leave many rows single, and spare a network's logits.
    all_repeat = n_repeated >= max(0.9 * n_distinct, FEWEST, 2 * n_classes)
    if errors_repeat or (2 * n_mixed <= n_missed and (all_repeat or (raw and n_repeated > n_classes))):
        return first_alike(first, labels)
    return rows


def shared_rows(keys: Tensor, others: Tensor) -> int:
    """How many rows two samples share, by their (rows,) keys; 0 if independent draws could share as many.

    Were both drawn alike, the two rows of a key that occurs just twice would fall on either side by chance.

    >>> shared_rows(torch.arange(100), torch.arange(60, 160)), shared_rows(*torch.arange(200).view(2, -1) % 5)
    (40, 0)
    """
    from scipy.special import bdtrc

    _, group, sizes = torch.cat([keys, others]).unique(return_inverse=True, return_counts=True)
    own = group[: len(keys)].bincount(minlength=len(sizes))[sizes == 2]
    split, chance = int((own == 1).sum()), 2 * len(keys) * len(others) / max(len(group), 1) ** 2
    return split if split and bdtrc(split - 1, len(own), chance) < FALSE_ALARM else 0
