"""Batches of inputs that members answer together, each on the rows that it is asked about."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from logifold.models.calling.batches import count_inputs, take_inputs
from logifold.society.inference.bodies import Body
from logifold.society.inference.loading import Networks
from logifold.society.member import Member
from logifold.voting.rule import Ask

T = TypeVar("T")

#: The features of earlier bodies are dropped past this size, so that memory does not grow with the society.
FEATURE_BYTES = 2**28


@dataclass
class Chunk:
    """Some batches of raw inputs, numbered end to end.

    Attributes:
        networks: Runs the members.
        members: By name.
        bodies: Those that members share, which are computed once for each row.
        batches: The inputs.
        keep: Whether weights stay loaded for later chunks.
        precision: The context in which networks run.
    """

    networks: Networks
    members: Mapping[str, Member]
    bodies: Mapping[str, Body]
    batches: Sequence[Any]
    keep: bool = False
    precision: Callable[[], AbstractContextManager[Any]] = nullcontext
    # Per body: its (rows, features) values, and the mask of the rows where they are known.
    _features: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._sizes = torch.tensor([count_inputs(inputs) for inputs in self.batches])
        self.n_rows = int(self._sizes.sum())

    def answer(self, question: Callable[[Ask], T], device: torch.device) -> T:
        """Call ``question(ask)``, where ``ask(member, rows)`` gives (rows, targets) logits on the device.

        Checking each member's outputs would make the host wait for a GPU each time. Plain logits are
        checked together at the end, and the question is put again with full checks only if that fails.
        """
        sums: list[Tensor] = []

        def checked(name: str, rows: Tensor) -> Tensor:
            return self.members[name].logits(self._outputs(name, rows)).to(device)

        def trusting(name: str, rows: Tensor) -> Tensor:
            member, outputs = self.members[name], self._outputs(name, rows)
            plain = member.kind == "logits" and member.merge is None and outputs.is_floating_point()
            if outputs.is_cpu or not plain or outputs.shape[1:] != (len(member.targets),):
                return member.logits(outputs).to(device)
            sums.append(outputs.sum(dtype=torch.float32))
            return outputs.nan_to_num(0, 0, 0).to(device)

        result = question(trusting)
        return result if not sums or torch.stack(sums).isfinite().all() else question(checked)

    def logits(self, device: torch.device) -> dict[str, Tensor]:
        """Every member's (rows, targets) logits on all the rows."""
        rows = torch.arange(self.n_rows)
        return self.answer(lambda ask: {name: ask(name, rows) for name in self.members}, device)

    def _outputs(self, name: str, rows: Tensor) -> Tensor:
        member, body = self.members[name], self.bodies.get(name)
        rows = torch.arange(self.n_rows) if len(rows) == self.n_rows else rows.cpu()
        with self.precision():
            if body is None:
                return self.networks.outputs(member, self._take(rows), self.keep)
            features, known = self._features.get(body.key, (None, torch.zeros(self.n_rows, dtype=torch.bool)))
            missing = rows[~known[rows]]
            if features is None or len(missing):
                new = self.networks.features(member, body.head, self._take(missing), self.keep)
                if features is None:
                    while sum(held.nbytes for held, _ in self._features.values()) > FEATURE_BYTES:
                        del self._features[next(iter(self._features))]
                    features = new.new_empty(self.n_rows, *new.shape[1:])
                features[missing.to(new.device, non_blocking=True)], known[missing] = new, True
                self._features[body.key] = features, known
            chosen = features[rows.to(features.device, non_blocking=True)]
            return self.networks.head_outputs(member, body.head, chosen, self.keep)

    def _take(self, rows: Tensor) -> Sequence[Any]:
        """The inputs at sorted positions, in batches as full as those given where they can be joined."""
        if len(rows) == self.n_rows:
            return self.batches
        ends = self._sizes.cumsum(0)
        parts = zip(
            self.batches,
            rows.tensor_split(torch.searchsorted(rows, ends[:-1])),
            ends - self._sizes,
            strict=True,
        )
        taken = [take_inputs(inputs, part - start) for inputs, part, start in parts if len(part)]
        if len(taken) == 1 or (joined := _join(taken)) is None:
            return taken
        size = int(self._sizes.max())
        if isinstance(joined, Tensor):
            return joined.split(size)
        return [take_inputs(joined, part) for part in torch.arange(len(rows)).split(size)]


def _join(batches: Sequence[Any]) -> Any:
    """The batches as one, or ``None`` unless they are tensors of like shapes, or dicts of those."""
    first = batches[0]
    if isinstance(first, Tensor):
        alike = all(batch.shape[1:] == first.shape[1:] for batch in batches)
        return torch.cat(list(batches)) if alike else None
    if isinstance(first, Mapping) and all(batch.keys() == first.keys() for batch in batches):
        joined = {key: _join([batch[key] for batch in batches]) for key in first}
        return None if any(value is None for value in joined.values()) else joined
    return None
