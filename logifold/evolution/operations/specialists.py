"""Specialists and filters: a parent's body under a last layer for other targets."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from logifold.errors import LogifoldError
from logifold.evolution import engine
from logifold.evolution.registry import HEAD, Setting, register
from logifold.training.recipe import Recipe

if TYPE_CHECKING:
    from torch import Tensor

    from logifold.members.member import Member
    from logifold.society.society import Society
    from logifold.voting.targets import ClassName, NamedTargets

_SETTINGS = {
    "frozen": Setting(bool, "Whether a specialist or filter trains only its last layer, as by default."),
    "balance": Setting(bool, "Train a specialist or filter on equally many rows of each target."),
    "head": HEAD,
}


@register("specialize", sentence="was specialized from", settings=_SETTINGS)
def specialize(
    society: Society,
    training: engine.Training,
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
    options = {"frozen": frozen, "balance": balance, "head": head}
    return _specialist("specialize", society, training, targets, parent=parent, name=name, **options)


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


@register("filter", sentence="was made as a filter from", settings=_SETTINGS, targets=filter_targets)
def add_filter(
    society: Society,
    training: engine.Training,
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
    targets = filter_targets(society.classes, targets)
    options = {"frozen": frozen, "balance": balance, "head": head}
    return _specialist("filter", society, training, targets, parent=parent, name=name, **options)


def weak_targets(society: Society, member: Member) -> list[list[ClassName]]:
    """The paper's automatic choice: the targets where a chart is below its own accuracy, and at least two."""
    from logifold.voting.targets import owners

    evidence = society.evidence([member.name]).for_choosing()
    truth = owners(evidence.atlas.charts[member.name], len(society.classes))[evidence.labels]
    right = (evidence.logits[member.name].argmax(1) == truth)[truth >= 0].double()
    truth = truth[truth >= 0]
    width = len(member.targets)
    recall = (truth.bincount(right, width) / truth.bincount(minlength=width)).nan_to_num(nan=2.0)
    weakest = recall.argsort(stable=True)[: max(2, int((recall < right.mean()).sum()))]
    return [member.targets[output] for output in sorted(weakest.tolist())]


def _specialist(
    operation: str, society: Society, training: engine.Training, targets: NamedTargets | None, **options: Any
) -> Member:
    from logifold.voting.targets import name_targets, owners, resolve_targets

    classes = society.classes
    parent = options.pop("parent")
    frozen = options["frozen"]
    named = None if targets is None else name_targets(classes, resolve_targets(classes, targets, operation))
    options |= {"epochs": 10, "recipe": Recipe(lr=0.01)} if frozen else {}
    job = engine.ChildTraining(society, training, operation, parents=[parent], targets=named, **options)
    if job.done:
        return job.done
    source = engine.choose_parent(society, parent, training)
    named = named or weak_targets(society, source)
    with job.seeded():
        child = engine.Child.of(society, source, training)
        child, path, is_table = engine.with_head(child, training, named, options["head"])
        job.settings["head"] = path
        rows = job.home_rows(child)
        if options["balance"]:
            truth = owners(resolve_targets(classes, named, operation), len(classes))[job.labels]
            rows = _balanced(rows, truth[rows], len(named))
        freeze = partial(job.freeze, path=path, is_table=is_table, rows=rows)
        return job.train(child, [source], rows, adjust=freeze if frozen else None)


def _balanced(rows: Tensor, truth: Tensor, n_targets: int) -> Tensor:
    """As many rows in all, shared equally among the targets. A rare target's rows repeat."""
    import torch

    share = -(-len(rows) // n_targets)
    parts = []
    for output in range(n_targets):
        own = rows[truth == output]
        parts.append(own[torch.randperm(len(own))[torch.arange(share) % len(own)]])
    return torch.cat(parts)
