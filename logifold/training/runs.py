"""One training run's members in a society: their names, and which of them stay."""

import itertools
from collections.abc import Mapping

from torch import Tensor

from logifold.society.joining import Answers, enrol
from logifold.society.member import Member
from logifold.society.society import Society
from logifold.training.keep import Keep
from logifold.voting.evidence import chart_accuracy, mark_calibration
from logifold.voting.targets import resolve_targets


def claim_label(society: Society, name: str, run_id: str) -> str:
    """What a run's members' names start with: ``name``, or ``name.2`` and so on where that is taken."""
    with society._store.editing("runs") as runs:
        if run_id not in runs:
            taken = {*runs.values(), *(member.rpartition("/")[0] for member in society.members)}
            labels = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
            runs[run_id] = next(label for label in labels if label not in taken)
        return runs[run_id]


def choosing_accuracy(society: Society, member: Member, logits: Tensor, labels: Tensor) -> float:
    """A chart's accuracy in its flat target, on the validation rows that may choose."""
    header, validation = society._store.header, society._store.validation
    if validation is None:
        rows = ~mark_calibration(len(labels), header["calibration"], header["seed"])
    else:
        rows = ~validation.calibration
    targets = resolve_targets(society.classes, member.targets, member.name)
    return chart_accuracy(logits[rows], targets, labels[rows], len(society.classes))


def offer(
    society: Society, member: Member, answers: Answers, weights: Mapping[str, Tensor] | None, keep: Keep
) -> Member | None:
    """Store an epoch if it is worth keeping, then drop those of its run that it displaces."""
    store, members = society._store, society.members
    if store.validation is not None:
        store.validation.require_same(answers.labels, answers.sample_ids, member.name)
    # A run resumed from an older checkpoint repeats epochs that have joined already.
    joined, accuracies = members.get(member.name), {}
    if keep.best is not None:
        for other in members.values():
            if other.run_id == member.run_id:
                accuracies[other.name] = choosing_accuracy(
                    society, other, store.logits(other), answers.labels
                )
    if joined is None:
        accuracy = choosing_accuracy(society, member, member.logits(answers.outputs), answers.labels)
        accuracies[member.name] = accuracy
        if not keep.admits(member.epoch or 0, accuracy) or member.name in keep.surplus(accuracies):
            return None
        joined = enrol(store, member, answers, weights, quiet=True)
    if surplus := keep.surplus(accuracies):
        store.remove(set(surplus).difference(*society.committees.values()))
    return joined
