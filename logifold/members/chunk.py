"""Batches of inputs that members answer together, each on the rows that it is asked about."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from logifold.members.member import Member
from logifold.members.runner import Runner
from logifold.members.sharing import Share
from logifold.models.batches import count_inputs, has_rows, take_inputs, with_items
from logifold.voting.routing import Ask
from logifold.voting.rule import Rule
from logifold.voting.vote import Vote

T = TypeVar("T")

#: The features of earlier bodies are dropped past this size, so that memory does not grow with the society.
FEATURE_BYTES = 2**28


class Voters:
    """Some members that answer together, with what they share."""

    def __init__(self, runner: Runner, members: Mapping[str, Member]) -> None:
        self.runner = runner
        self.members = members
        self._shares: dict[str, Share] | None = None

    def shares(self, inputs: Any) -> dict[str, Share]:
        """Found once, on any batch of raw inputs."""
        if self._shares is None:
            for member in self.members.values():
                self.runner.require_proof(member)
            self._shares = self.runner.shares(self.members, inputs)
        return self._shares

    def inputs(self, given: Any) -> Any:
        """Their inputs alone, if they all take the same of what is given."""
        layouts = [member.body.call.layout for member in self.members.values()]
        first = layouts[0]
        are_alike = first is not None and all(each and each.inputs == first.inputs for each in layouts)
        return first.pick(given) if first and are_alike else given


class Chunk:
    """Some batches of raw inputs, numbered end to end.

    Args:
        keep: Whether weights stay loaded for later chunks.
        precision: The context in which networks run.

    Attributes:
        by_rows: Whether some of the rows can be run without the others.
        sizes: The number of rows in each batch.
    """

    def __init__(
        self,
        voters: Voters,
        batches: Sequence[Any],
        keep: bool = False,
        precision: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self.runner = voters.runner
        self.members = voters.members
        self.batches = [voters.inputs(batch) for batch in batches]
        self.keep = keep
        self.precision = precision
        self.shares = voters.shares(self.batches[0])
        #: Per shared body: its (rows, features) values, and the mask of the rows where they are known.
        self._features: dict[str, tuple[Tensor, Tensor]] = {}
        #: The (rows, outputs) of a member that has been run on all the rows.
        self._whole: dict[str, Tensor] = {}
        self.by_rows = all(member.body.call.by_rows for member in self.members.values())
        self.by_rows = self.by_rows and all(map(has_rows, self.batches))
        self.sizes = list(map(count_inputs, self.batches)) if self.by_rows else self._count_scores()
        self.n_rows = sum(self.sizes)
        self._all_rows = torch.arange(self.n_rows)

    def _count_scores(self) -> list[int]:
        """Only the scores tell how many rows a batch of graphs has."""
        name, member = next(iter(self.members.items()))
        with self.precision():
            outputs = [self.runner.outputs(member, [batch], self.keep) for batch in self.batches]
        self._whole[name] = torch.cat(outputs)
        return list(map(len, outputs))

    def vote(self, rule: Rule) -> Vote:
        """A member runs only on the rows where the fitted rule needs it."""
        vote = self.answer(lambda ask: rule.vote_lazily(ask, self.n_rows), rule.device)
        vote.classes = rule.atlas.classes
        return vote

    def logits(self, device: torch.device) -> dict[str, Tensor]:
        """Every member's (rows, targets) logits on all the rows."""
        return self.answer(lambda ask: {name: ask(name, self._all_rows) for name in self.members}, device)

    def answer(self, question: Callable[[Ask], T], device: torch.device) -> T:
        """Call ``question(ask)``, where ``ask(member, rows)`` gives (rows, targets) logits on the device.

        Checking each member's outputs would make the host wait for a GPU each time. Plain logits are
        checked together at the end, and the question is put again with full checks only if that fails.
        """
        sums: list[Tensor] = []

        def checked(name: str, rows: Tensor) -> Tensor:
            return self.members[name].logits(self._outputs(name, rows)).to(device)

        def trusting(name: str, rows: Tensor) -> Tensor:
            member = self.members[name]
            outputs = self._outputs(name, rows)
            are_plain = member.kind == "logits" and member.head.merge is None and outputs.is_floating_point()
            if outputs.is_cpu or not are_plain or outputs.shape[1:] != (len(member.targets),):
                return member.logits(outputs).to(device)
            sums.append(outputs.sum(dtype=torch.float32))
            return outputs.nan_to_num(0, 0, 0).to(device)

        result = question(trusting)
        return result if not sums or torch.stack(sums).isfinite().all() else question(checked)

    def _outputs(self, name: str, rows: Tensor) -> Tensor:
        member = self.members[name]
        rows = self._all_rows if len(rows) == self.n_rows else rows.cpu()
        with self.precision():
            if name in self._whole:
                return _at(self._whole[name], rows)
            if name in self.shares:
                features = _at(self._shared_features(name, rows), rows)
                return self.runner.outputs_from(member, self.shares[name], features, self.keep)
            if self.by_rows:
                return self.runner.outputs(member, self._take(rows), self.keep)
            return _at(self.runner.outputs(member, self.batches, self.keep), rows)

    def _shared_features(self, name: str, rows: Tensor) -> Tensor:
        """The chunk's (rows, features), which are known at least at these positions."""
        share = self.shares[name]
        features, known = self._features.get(share.key, (None, torch.zeros(self.n_rows, dtype=torch.bool)))
        missing = rows[~known[rows]] if self.by_rows else (~known).nonzero()[:, 0]
        if features is not None and not len(missing):
            return features
        new = self.features(name, self._take(missing))
        if features is None:
            while sum(held.nbytes for held, _ in self._features.values()) > FEATURE_BYTES:
                del self._features[next(iter(self._features))]
            features = new.new_empty(self.n_rows, *new.shape[1:])
        features[missing.to(new.device, non_blocking=True)] = new
        known[missing] = True
        self._features[share.key] = features, known
        return features

    def features(self, name: str, batches: Sequence[Any]) -> Tensor:
        """The (rows, features) of the pass that a member shares."""
        source = self.shares[name].source or name
        return self.runner.features(self.members[source], self.shares[source], batches, self.keep)

    def _take(self, rows: Tensor) -> Sequence[Any]:
        """The inputs at sorted positions, in batches as full as those given where they can be joined."""
        if len(rows) == self.n_rows:
            return self.batches
        sizes = torch.tensor(self.sizes)
        ends = sizes.cumsum(0)
        parts = zip(
            self.batches, rows.tensor_split(torch.searchsorted(rows, ends[:-1])), ends - sizes, strict=True
        )
        taken = [take_inputs(inputs, part - start) for inputs, part, start in parts if len(part)]
        if len(taken) == 1 or (joined := _join(taken)) is None:
            return taken
        if isinstance(joined, Tensor):
            return joined.split(max(self.sizes))
        return [take_inputs(joined, part) for part in torch.arange(len(rows)).split(max(self.sizes))]


def _at(values: Tensor, rows: Tensor) -> Tensor:
    return values[rows.to(values.device, non_blocking=True)]


def _join(batches: Sequence[Any]) -> Any:
    """The batches as one, or ``None`` unless they are tensors of like shapes, or dicts of those."""
    first = batches[0]
    if isinstance(first, Tensor):
        alike = all(batch.shape[1:] == first.shape[1:] for batch in batches)
        return torch.cat(list(batches)) if alike else None
    if isinstance(first, Mapping) and all(batch.keys() == first.keys() for batch in batches):
        joined = {key: _join([batch[key] for batch in batches]) for key in first}
        return None if any(value is None for value in joined.values()) else with_items(first, joined)
    return None
