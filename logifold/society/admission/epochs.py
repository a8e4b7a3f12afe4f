"""One training run's members in a society: their names, and which of them stay."""

import itertools
import warnings
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from torch import Tensor

from logifold.errors import DamageError
from logifold.files import read_document
from logifold.society.admission.joining import Answers, enrol
from logifold.society.admission.keep import Keep
from logifold.society.member import Member
from logifold.society.membership import Membership
from logifold.voting.evidence import mark_calibration
from logifold.voting.metrics import Metric, chart_score
from logifold.voting.targets import resolve_targets

#: How many kept epochs are read again at each offer, in turn, so that a damaged one gives up its place.
REREAD = 4


@dataclass
class _Run:
    """What one fit remembers between its epochs."""

    accuracies: dict[str, float] = field(default_factory=dict)
    said: set[str] = field(default_factory=set)

    def warn(self, topic: str, message: str) -> None:
        if topic not in self.said:
            self.said.add(topic)
            warnings.warn(message, stacklevel=1)


_RUNS = WeakKeyDictionary[Membership, dict[str | None, _Run]]()


def _free(name: str, taken: Container[str]) -> str:
    names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


def claim_label(society: Membership, name: str, run_id: str) -> str:
    """What a run's members' names start with: ``name``, or ``name.2`` and so on where that is taken."""
    _RUNS.get(society, {}).pop(run_id, None)

    def claim(runs: dict[str, str]) -> str:
        labels = [(member.run_id, member.name.rpartition("/")[0]) for member in society.members.values()]
        own = next((label for its_run, label in labels if its_run == run_id), None)
        return runs.setdefault(run_id, own or _free(name, {*runs.values(), *(label for _, label in labels)}))

    try:
        with society._store.editing("runs") as runs:
            return claim(runs)
    except DamageError as error:
        warnings.warn(f"The run {name!r} takes its label from the members' names: {error}", stacklevel=1)
        return claim({})


def count_members(society: Membership) -> int:
    """How many there are, without looking at every record again unless another process has written."""
    return len(society._store.known()[0])


def choosing_score(
    society: Membership, member: Member, logits: Tensor, labels: Tensor, metric: Metric
) -> float:
    """A chart's metric in its flat target, on the validation rows that may choose."""
    header, validation = society._store.header, society._store.validation
    if validation is None:
        rows = ~mark_calibration(len(labels), header["calibration"], header["seed"])
    else:
        rows = ~validation.calibration
    targets = resolve_targets(society.classes, member.targets, member.name)
    return chart_score(metric, logits[rows], targets, labels[rows], society.classes)


def offer(
    society: Membership, member: Member, answers: Answers, weights: Mapping[str, Tensor] | None, keep: Keep
) -> Member | None:
    """Store an epoch if it is worth keeping, then drop those of its run that it displaces."""
    store, run = society._store, _RUNS.setdefault(society, {}).setdefault(member.run_id, _Run())
    (members, damaged), logits, name = store.known(), member.logits(answers.outputs), member.name
    for path, fault in damaged.items():
        run.warn(path.name, f"A member is left out. {fault}")
    if store.validation is not None:
        store.validation.require_same(answers.labels, answers.sample_ids, name)
    # A run resumed from an older checkpoint repeats epochs that have joined already.
    twins = (members[other] for other in members if other.startswith(name))
    twins = (twin for twin in twins if twin.name == name or twin.name.rpartition(".")[0] == name)
    joined = next((twin for twin in twins if store.is_same(twin, member, logits, weights)), None)
    member = replace(member, name=joined.name if joined else _free(name, members))
    own = [m for m in members.values() if m.run_id == member.run_id and not m.is_derived] if keep.best else []
    accuracies = _accuracies(society, run, own, answers.labels, keep.metric)
    accuracies[member.name] = accuracy = choosing_score(society, member, logits, answers.labels, keep.metric)
    surplus = keep.surplus(accuracies)
    if joined is None and (not keep.admits(member.epoch or 0, accuracy) or member.name in surplus):
        return None
    if joined is None and member.name != name and not member.is_derived:
        run.warn(
            "repeated",
            f"The run {member.run!r} has trained {name!r} again, with another result. The earlier member "
            f"stays, and this one joins as {member.name!r}. Later epochs that differ are named alike.",
        )
    # For the same member again this changes nothing, or mends its files.
    joined = enrol(society, member, answers, weights, quiet=True)
    try:
        if surplus:
            committees = store.read_note("committees", strict=True).get("committees", {})
            store.remove(set(surplus).difference(*committees.values()))
    except DamageError as error:
        run.warn("surplus", f"The run {member.run!r} removes no epoch, since one may be needed: {error}")
    return joined


def _accuracies(
    society: Membership, run: _Run, members: list[Member], labels: Tensor, metric: Metric
) -> dict[str, float]:
    """Those of the sound members, in their order. A damaged one stays, since it may be restored."""
    store, names = society._store, {member.name for member in members}
    run.accuracies = dict([item for item in run.accuracies.items() if item[0] in names][REREAD:])
    for member in members:
        try:
            if member.name not in run.accuracies:
                read_document(store.member_path(member.name))
                store.tensors.verify(member.references())
                run.accuracies[member.name] = choosing_score(
                    society, member, store.logits(member), labels, metric
                )
        except DamageError as error:
            run.warn(member.name, f"{member.name!r} no longer counts among the kept epochs: {error}")
    return {member.name: run.accuracies[member.name] for member in members if member.name in run.accuracies}
