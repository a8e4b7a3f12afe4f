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
    labels = labels.cpu()
    rows = torch.arange(len(labels))
    first = torch.zeros_like(rows)
    probabilities = torch.zeros((), dtype=torch.float32)
    has_network = False
    for logits, targets in charts:
        first = first_alike(first, row_keys(logits))
        # On sound rows, the first chart with fine outputs settles it, and no other is read.
        if not has_many_copies(first):
            return rows
        logits = logits.detach().cpu().float()
        probabilities = probabilities + spread(logits.softmax(1), targets, n_classes)
        has_network |= _come_from_network(logits, first)
    if not probabilities.ndim:
        return rows
    is_wrong = probabilities.argmax(1) != labels
    return (
        first_alike(first, labels) if _are_copies(first, labels, is_wrong, n_classes, has_network) else rows
    )


def _come_from_network(logits: Tensor, first: Tensor) -> bool:
    """Whether (rows, targets) logits are a network's raw ones, which distinct rows do not share by chance.

    Trees come as probabilities, or with values that recur from one distinct row to the next.
    """
    distinct = logits[first.unique()[:100]]
    are_varied = logits.shape[1] > 2 and len(distinct.unique()) > 0.75 * distinct.numel()
    return are_varied and bool(logits.logsumexp(1).abs().median() > 0.1)


def _are_copies(first: Tensor, labels: Tensor, is_wrong: Tensor, n_classes: int, has_network: bool) -> bool:
    """Whether the sets of rows with equal outputs are copies. The tensors are (rows,)."""
    from scipy.special import bdtrc

    sizes = first.bincount(minlength=len(first))
    is_repeated = sizes > 1
    has_mixed_labels = first[labels != labels[first]].bincount(minlength=len(first)) > 0
    n_sets = int((sizes > 0).sum())
    n_repeated = int(is_repeated.sum())
    n_mixed = int(has_mixed_labels.sum())
    n_wrong_alike = int((is_repeated & ~has_mixed_labels & is_wrong).sum())

    # Of the sets of distinct rows that hold an error, a third at most agree on their label.
    chance = bdtrc(n_wrong_alike - 1, n_wrong_alike + n_mixed, 1 / 3)
    if n_wrong_alike > 2 * n_classes and chance < FALSE_ALARM:
        return True
    # The errors prove nothing. The repeats alone may, unless the labels speak against copies.
    if 2 * n_mixed > n_wrong_alike:
        return False
    # Rows that coincide by chance would leave many others single.
    nearly_all_repeat = n_repeated >= max(0.9 * n_sets, FEWEST, 2 * n_classes)
    # A saturated network can repeat one output for each class, and no more.
    network_repeats = has_network and n_repeated > n_classes
    return nearly_all_repeat or network_repeats


def shared_rows(keys: Tensor, others: Tensor) -> int:
    """How many rows two samples share, by their (rows,) keys; 0 if independent draws could share as many.

    Were both drawn alike, the two rows of a key that occurs just twice would fall on either side by chance.

    >>> shared_rows(torch.arange(100), torch.arange(60, 160)), shared_rows(*torch.arange(200).view(2, -1) % 5)
    (40, 0)
    """
    from scipy.special import bdtrc

    _, group, sizes = torch.cat([keys, others]).unique(return_inverse=True, return_counts=True)
    in_first = group[: len(keys)].bincount(minlength=len(sizes))[sizes == 2]
    split = int((in_first == 1).sum())
    chance = 2 * len(keys) * len(others) / max(len(group), 1) ** 2
    return split if split and bdtrc(split - 1, len(in_first), chance) < FALSE_ALARM else 0
