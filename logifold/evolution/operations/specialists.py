"""Specialists and filters: a parent's body under a last layer for other targets."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.evolution.engine.child_training import ChildTraining
from logifold.evolution.engine.heads import with_head
from logifold.evolution.engine.parents import Child, choose_parent
from logifold.evolution.engine.training import Training
from logifold.society.member import Member
from logifold.society.society import Society
from logifold.training.recipe import Recipe
from logifold.voting.targets import ClassName, NamedTargets, name_targets, owners, resolve_targets


def specialize(
    society: Society,
    training: Training,
    targets: NamedTargets | None = None,
    parent: str | None = None,
    *,
    frozen: bool = True,
    balance: bool = False,
    head: str | None = None,
    name: str | None = None,
) -> Member:
    """Copy a chart, give it a last layer for new targets, and train it on the rows in its flat target.

    Args:
        targets: Partial, coarse, or with classes that the parent never saw. By default, those of the parent's
            targets on which it is below its own accuracy.
        parent: A member, or a run or committee whose best member is meant. By default the best active one.
        frozen: Train the last layer alone, on features that are computed once.
        balance: Train on equally many rows of each target.
        head: The last layer, as ``named_modules()`` names it, if it is not found by itself.
    """
    return _specialist("specialize", society, training, targets, parent, frozen, balance, head, name)


def add_filter(
    society: Society,
    training: Training,
    targets: NamedTargets,
    parent: str | None = None,
    *,
    frozen: bool = True,
    balance: bool = False,
    head: str | None = None,
    name: str | None = None,
) -> Member:
    """A full, coarse specialist. The classes that ``targets`` leaves out form one more target.

    So ``targets=["unclassified"]`` sets that class against everything known.
    """
    completed = filter_targets(society.classes, targets)
    return _specialist("filter", society, training, completed, parent, frozen, balance, head, name)


def filter_targets(classes: Sequence[ClassName], targets: NamedTargets) -> NamedTargets:
    """Put the classes that are in no target into one.

    >>> filter_targets(["cat", "dog", "other"], ["other"])
    [['cat', 'dog'], 'other']
    """
    if not isinstance(targets, list | tuple) or not targets:
        raise LogifoldError(f"A filter's `targets` must be a list such as ['unclassified'], not {targets!r}.")
    named = [name for target in targets for name in ([target] if isinstance(target, str | int) else target)]
    rest = [name for name in classes if name not in named]
    return [rest, *targets] if rest else targets


def weak_targets(society: Society, member: Member) -> list[list[ClassName]]:
    """The paper's automatic choice: the targets where a chart is below its own accuracy, and at least two."""
    evidence = society.evidence([member.name]).for_choosing()
    truth = owners(evidence.atlas.charts[member.name], len(society.classes))[evidence.labels]
    right = (evidence.logits[member.name].argmax(1) == truth)[truth >= 0].double()
    truth, width = truth[truth >= 0], len(member.targets)
    recall = (truth.bincount(right, width) / truth.bincount(minlength=width)).nan_to_num(nan=2.0)
    weakest = recall.argsort(stable=True)[: max(2, int((recall < right.mean()).sum()))]
    return [member.targets[output] for output in sorted(weakest.tolist())]


def _specialist(
    operation: str,
    society: Society,
    training: Training,
    targets: NamedTargets | None,
    parent: str | None,
    frozen: bool,
    balance: bool,
    head: str | None,
    name: str | None,
) -> Member:
    classes = society.classes
    named = None if targets is None else name_targets(classes, resolve_targets(classes, targets, operation))
    settings = {"targets": named, "frozen": frozen, "balance": balance, "head": head}
    epochs, recipe = (10, Recipe(lr=0.01)) if frozen else (3, Recipe())
    call = ChildTraining(society, training, operation, [parent], name, settings, epochs, recipe)
    if call.done:
        return call.done
    source = choose_parent(society, parent)
    named = named or weak_targets(society, source)
    with call.seeded():
        child, path, is_table = with_head(Child.of(society, source, training), training, named, head)
        settings["head"], rows = path, call.home_rows(child)
        if balance:
            truth = owners(resolve_targets(classes, named, operation), len(classes))[call.labels]
            rows = _balanced(rows, truth[rows], len(named))
        freeze = partial(call.freeze, path=path, is_table=is_table, rows=rows)
        return call.train(child, [source], rows, adjust=freeze if frozen else None)


def _balanced(rows: Tensor, truth: Tensor, n_targets: int) -> Tensor:
    """As many rows in all, shared equally among the targets. A rare target's rows repeat."""
    share, parts = -(-len(rows) // n_targets), []
    for output in range(n_targets):
        own = rows[truth == output]
        parts.append(own[torch.randperm(len(own))[torch.arange(share) % len(own)]])
    return torch.cat(parts)
