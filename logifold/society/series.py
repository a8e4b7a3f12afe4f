"""The members of one training run: their names, and which of them stay."""

import itertools
import math
import warnings
from collections.abc import Container, Sequence
from dataclasses import replace

from torch import Tensor

from logifold.errors import DamageError
from logifold.files import read_document
from logifold.members.member import Member, Weights
from logifold.society.admitting import Answers, admit
from logifold.society.keep import Keep
from logifold.society.membership import Membership
from logifold.voting.evidence import mark_calibration
from logifold.voting.metrics import chart_score
from logifold.voting.targets import resolve_targets

#: How many kept epochs are read again at each offer, in turn, so that a damaged one gives up its place.
REREAD = 4


def _free(name: str, taken: Container[str]) -> str:
    names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


class Series:
    """Stores the members of one run.

    Attributes:
        label: What their names start with: the run's name, or ``name.2`` and so on where that is taken.
    """

    def __init__(
        self,
        society: Membership,
        run: str,
        run_id: str | None,
        keep: Keep | None = None,
        label: str | None = None,
    ) -> None:
        self.society = society
        self.run = run
        self.run_id = run_id
        self.keep = keep or Keep()
        self.label = label or self._claim_label(str(run_id))
        self._scores: dict[str, float] = {}
        self._said: set[str] = set()

    @classmethod
    def of(cls, society: Membership, member: Member) -> "Series":
        """The run that a stored member belongs to."""
        return cls(society, member.run, member.run_id, label=member.label or member.name)

    def _claim_label(self, run_id: str) -> str:
        def claim(runs: dict[str, str]) -> str:
            labels = {member.run_id: member.label for member in self.society.members.values() if member.label}
            return runs.setdefault(
                run_id, labels.get(run_id) or _free(self.run, {*runs.values(), *labels.values()})
            )

        try:
            with self.society.edit_note("runs") as runs:
                return claim(runs)
        except DamageError as error:
            warnings.warn(f"The run {self.run!r} takes its label from its members: {error}", stacklevel=1)
            return claim({})

    def warn_once(self, topic: str, message: str) -> None:
        """A run has many epochs, and says each thing for the first alone."""
        if topic not in self._said:
            self._said.add(topic)
            warnings.warn(message, stacklevel=1)

    def offer(self, member: Member, answers: Answers, weights: Sequence[Weights]) -> Member | None:
        """Store a member under its tag if it is worth keeping, then drop the epochs that it displaces."""
        store = self.society._store
        members, damaged = store.known()
        for path, fault in damaged.items():
            self.warn_once(path.name, f"A member is left out. {fault}")
        name = f"{self.label}/{member.tag}"
        if store.validation is not None:
            store.validation.require_same(answers.labels, answers.sample_ids, name)
        # A run resumed from an older checkpoint repeats epochs that have joined already.
        twins = (other for other in members.values() if (other.label, other.tag) == (self.label, member.tag))
        twin = next((other for other in twins if store.is_same(other, member, answers.logits, weights)), None)
        member = replace(
            member,
            name=twin.name if twin else _free(name, members),
            run=self.run,
            run_id=self.run_id,
            label=self.label,
        )
        if member.is_derived:
            return admit(self.society, member, answers, weights, quiet=True)
        own = [each for each in members.values() if each.run_id == self.run_id and not each.is_pruned]
        rivals = [each for each in own if not each.is_derived]
        scores = self._scores_of(rivals if self.keep.best else [], answers.labels)
        scores[member.name] = self._score(member, answers.logits, answers.labels)
        surplus = self.keep.surplus(scores)
        is_wanted = self.keep.admits(member.epoch or 0, scores[member.name]) and member.name not in surplus
        if twin is None and not is_wanted:
            return None
        if twin is None and member.name != name:
            self.warn_once(
                "repeated",
                f"The run {self.run!r} has trained {name!r} again, with another result. The earlier member "
                f"stays, and this one joins as {member.name!r}. Later epochs that differ are named alike.",
            )
        # For the same member again this changes nothing, or mends its files.
        joined = admit(self.society, member, answers, weights, quiet=True)
        if surplus:
            self._drop(surplus)
        return joined

    def drop_derived(self, before: float = math.inf) -> None:
        """Remove the run's means, views and heads that joined before a number, since new ones are to come.

        Those on its start stay, which further training does not change.
        """
        members = self.society._store.known()[0].values()
        own = [member for member in members if member.run_id == self.run_id and member.is_derived]
        own = [member for member in own if not str(member.tag).startswith("start-")]
        if left := self._drop([member.name for member in own if member.number < before]):
            self.society._store.strike(left)

    def _drop(self, names: list[str]) -> set[str]:
        """Remove those that no committee needs, and return them."""
        store = self.society._store
        try:
            committees = store.read_note("committees", strict=True).get("committees", {})
            if leaving := set(names).difference(*committees.values()):
                store.remove(leaving)
            return leaving
        except DamageError as error:
            self.warn_once(
                "surplus", f"The run {self.run!r} removes no epoch, since one may be needed: {error}"
            )
            return set()

    def _score(self, member: Member, logits: Tensor, labels: Tensor) -> float:
        """The metric of (rows, targets) logits in their flat target, on the rows that may choose."""
        society = self.society
        if society.validation is None:
            rows = ~mark_calibration(len(labels), *society.calibration_settings)
        else:
            rows = ~society.validation.calibration
        targets = resolve_targets(society.classes, member.targets, member.name)
        return chart_score(self.keep.metric, logits[rows], targets, labels[rows], society.classes)

    def _scores_of(self, members: list[Member], labels: Tensor) -> dict[str, float]:
        """Those of the sound members, in their order. A damaged one stays, since it may be restored."""
        store = self.society._store
        names = {member.name for member in members}
        self._scores = dict([item for item in self._scores.items() if item[0] in names][REREAD:])
        for member in members:
            try:
                if member.name not in self._scores:
                    read_document(store.member_path(member.name))
                    store.tensors.verify(member.references())
                    self._scores[member.name] = self._score(member, store.logits(member), labels)
            except DamageError as error:
                self.warn_once(
                    member.name, f"{member.name!r} no longer counts among the kept epochs: {error}"
                )
        return {member.name: self._scores[member.name] for member in members if member.name in self._scores}
