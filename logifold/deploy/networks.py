"""The members' half of an export: from raw inputs to each one's logits."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from logifold.deploy.graphs import EXAMPLE_ROWS, Graphs
from logifold.errors import LogifoldError
from logifold.models.calling.batches import items_of
from logifold.models.composite import read_logits
from logifold.society.inference.bodies import shared_bodies
from logifold.society.inference.checking import differ
from logifold.society.inference.loading import Build, Networks
from logifold.society.inference.running import run_member
from logifold.society.member import Member
from logifold.society.society import Society
from logifold.voting.outputs import without_minus_infinity

#: Where an input lies in a batch: a key of a dict, a position in a tuple, or ``None`` for a lone tensor.
Key = str | int | None


def by_key(inputs: Any) -> dict[Key, Any]:
    """A batch's parts."""
    return items_of(inputs) or {None: inputs}


def as_batch(tensors: Mapping[Key, Tensor]) -> Any:
    """The inverse of `by_key`."""
    if None in tensors:
        return tensors[None]
    return tuple(tensors.values()) if 0 in tensors else tensors


class MemberGraphs:
    """Traces a society's members, and checks the result against them."""

    def __init__(self, society: Society, build: Build | None) -> None:
        self._networks = Networks(society, build)
        self._members = society.members

    def runnable(self, names: Sequence[str]) -> list[str]:
        """Those of the members that can be run."""
        return self._networks.runnable(list(names))

    def differs(self, name: str, inputs: Any, logits: Tensor) -> bool:
        """Whether the member gives other (rows, targets) logits on a batch, beyond rounding."""
        member = self._members[name]
        return bool(differ(member, self._networks.logits(member, [inputs]), logits))

    def trace(
        self, names: Sequence[str], inputs: Any, graphs: Graphs
    ) -> tuple[dict[str, dict[str, Any]], list[dict[str, Any]]]:
        """Add the members' graphs, and return how the runner runs each member and what inputs it takes.

        A member has ``networks``, each of which runs once on a row however many members name it. Its ``head``
        takes all their outputs, end to end, and gives the logits. Without one, the only output is the logits.
        """
        members = {name: self._members[name] for name in names}
        for name, member in members.items():
            if obstacle := self._networks.obstacle(member):
                raise LogifoldError(
                    f"The member {name!r} cannot be exported: {obstacle}. Choose a committee without it."
                )
        example = {
            key: torch.zeros(EXAMPLE_ROWS, *tensor.shape[1:], dtype=tensor.dtype)
            for key, tensor in by_key(inputs).items()
        }
        tokens = _token_inputs(example)
        free = [{0: Dim.DYNAMIC, 1: Dim.AUTO} if key in tokens else {0: Dim.DYNAMIC} for key in example]
        bodies = shared_bodies(self._networks, members, inputs)
        uses = Counter(bodies.values())
        files: dict[object, str] = {}
        plans = {}
        for name, member in members.items():
            refusal = (
                f"The member {name!r} cannot be exported ({{cause}}). Its network and preprocessing must "
                "take these inputs and must not branch on their values. Change it, or compress without it."
            )
            network = self._networks.copy(member)
            body = bodies.get(name)
            head = None
            if body is not None and uses[body] > 1:
                layer = network.get_submodule(body.head)
                assert isinstance(layer, nn.Linear)
                network.set_submodule(body.head, nn.Identity())
                features = torch.zeros(EXAMPLE_ROWS, layer.in_features)
                head = graphs.add(
                    "head", _Head(layer.float(), member), [features], [{0: Dim.DYNAMIC}], refusal
                )
            key = body if head else name
            if key not in files:
                whole = _Network(network, member, self._networks.transform(member), list(example), bool(head))
                files[key] = graphs.add("network", whole, list(example.values()), free, refusal)
            plans[name] = {"networks": [files[key]], "head": head}
        any_width = set.intersection(*(graphs.free_widths[file] for file in files.values()))
        wanted = [
            {
                "key": key,
                "shape": [None] if position in any_width else tensor.shape[1:],
                "dtype": str(tensor.dtype).removeprefix("torch."),
            }
            for position, (key, tensor) in enumerate(example.items())
        ]
        return plans, wanted


class _Network(nn.Module):
    """From raw inputs to a member's float32 logits, or with ``bare`` to its body's features."""

    def __init__(
        self, network: nn.Module, member: Member, transform: Any, keys: list[Key], bare: bool
    ) -> None:
        super().__init__()
        self.network = network
        self.member = member
        self.transform = transform
        self.keys = keys
        self.bare = bare

    def forward(self, *tensors: Tensor) -> Tensor:
        inputs = as_batch(dict(zip(self.keys, tensors, strict=True)))
        outputs = run_member(self.member, self.network, inputs, self.transform)
        return outputs.float() if self.bare else _logits(outputs, self.member)


class _Head(nn.Module):
    """From a body's features to a member's logits."""

    def __init__(self, layer: nn.Module, member: Member) -> None:
        super().__init__()
        self.layer = layer
        self.member = member

    def forward(self, *features: Tensor) -> Tensor:
        return _logits(self.layer(*features), self.member)


def _logits(outputs: Tensor, member: Member) -> Tensor:
    return without_minus_infinity(read_logits(outputs, member.kind, member.merge).float())


def _token_inputs(example: Mapping[Key, Tensor]) -> list[Key]:
    """The keys of the inputs that may be (rows, tokens): integer tables, and masks of their width."""
    tables = {key: tensor for key, tensor in example.items() if tensor.ndim == 2 and tensor.shape[1] > 1}
    widths = {tensor.shape[1] for tensor in tables.values() if tensor.dtype in (torch.int32, torch.int64)}
    return [key for key, tensor in tables.items() if tensor.shape[1] in widths]
