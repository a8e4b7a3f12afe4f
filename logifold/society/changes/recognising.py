"""Telling which of some fresh rows a society has had before, from their ids or the members' outputs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from logifold.voting.copies import TOLERATED, shared_rows

#: How far apart two runs may put one row, as a share of the logits' spread: on one device, then on two.
_ROUNDINGS = (2e-5, 1e-3, 2e-2)
#: The outputs of each chart that are compared.
_COLUMNS = 6
#: Rows are the same ones in the same order if what their labels leave unexplained is this well correlated.
_ALIKE = 0.5


def by_ids(fresh: list[str] | None, known: list[str] | None) -> Tensor | None:
    """Each fresh row's (rows,) position among the known, or -1. Two splits may each number their own rows."""
    if not fresh or not known or all(name.isdigit() for name in fresh):
        return None
    place = {name: row for row, name in enumerate(known)}
    return torch.tensor([place.get(name, -1) for name in fresh])


def by_outputs(fresh: Sequence[Tensor], known: Sequence[Tensor]) -> Tensor:
    """The same from some charts' (rows, targets) logits on either side, in any order of the rows.

    Charts with few distinct outputs give them to unrelated rows too, so only more than chance counts.
    """
    from scipy.spatial import KDTree

    n_fresh = len(fresh[0])
    both = torch.cat([_points(fresh), _points(known)])
    points, place = np.unique((both / both.std(0).clamp(min=1e-9)).numpy(), axis=0, return_inverse=True)
    distance, nearest = KDTree(points).query(points, k=[2], p=np.inf)
    own = np.arange(len(points))
    found = torch.full((n_fresh,), -1)
    most = 0
    for rounding in _ROUNDINGS:
        linked = np.where(distance[:, 0] <= rounding, np.minimum(own, nearest[:, 0]), own)
        keys = torch.from_numpy(linked[place.reshape(-1)])
        shared = shared_rows(keys[:n_fresh], keys[n_fresh:])
        # A wider tolerance also links rows by chance, so it must find far more.
        if shared > max(2 * most, TOLERATED * min(n_fresh, len(known[0]))):
            rows = torch.full((len(points),), -1).scatter_(0, keys[n_fresh:], torch.arange(len(known[0])))
            found = rows[keys[:n_fresh]]
            most = shared
    return found


def in_same_order(fresh: Sequence[Tensor], known: Sequence[Tensor], labels: Tensor) -> bool:
    """Whether (rows, targets) logits answer the same rows one by one, even through another augmentation."""
    ours, theirs = _points(fresh), _points(known)
    if ours.equal(theirs):
        return True
    ours, theirs = _unexplained(ours, labels), _unexplained(theirs, labels)
    correlation = (ours * theirs).sum() / (ours.norm() * theirs.norm()).clamp(min=1e-9)
    freedom = len(labels) - len(labels.unique())
    return float(correlation) > max(_ALIKE, min(5 / max(freedom, 1) ** 0.5, 0.99))


def _points(logits: Sequence[Tensor]) -> Tensor:
    """Some charts' (rows, targets) logits side by side, as (rows, numbers)."""
    floored = (each.cpu().double().log_softmax(1).clamp(min=-100) for each in logits)
    return torch.cat([(each - each.mean(1, keepdim=True))[:, :_COLUMNS] for each in floored], dim=1)


def _unexplained(points: Tensor, labels: Tensor) -> Tensor:
    """(rows, numbers) less the mean of each row's class."""
    sums = points.new_zeros(int(labels.max()) + 1, points.shape[1]).index_add_(0, labels, points)
    return points - sums[labels] / labels.bincount()[labels, None]
