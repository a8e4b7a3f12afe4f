"""The members' half of an export: from raw inputs to each one's logits."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from logifold.deploy.graphs import EXAMPLE_ROWS, Graphs
from logifold.errors import LogifoldError
from logifold.members.checking import differ
from logifold.members.chunk import Voters
from logifold.members.member import Head, Member, Transform
from logifold.members.runner import Runner
from logifold.members.sharing import Share
from logifold.models.batches import has_rows, items_of, part_at, parts_of, take_inputs, with_part
from logifold.models.layout import selection_of
from logifold.voting.outputs import without_minus_infinity

#: What the runner calls an input: a name, a position in a tuple, or ``None`` for a lone tensor.
Key = str | int | None
#: The rows on which an export is compared with the society.
CHECKED_ROWS = 32


class Inputs:
    """The tensors that some members need of a batch, under the keys by which the runner takes them.

    Attributes:
        sample: By key, the first rows of each.
    """

    def __init__(self, voters: Voters, given: Any) -> None:
        inputs = voters.inputs(given)
        self._layout = next(iter(voters.members.values())).body.call.layout
        if not isinstance(inputs, Mapping | list | tuple) and items_of(inputs) and self._layout is not None:
            inputs = {key: part_at(inputs, [key]) for key, _ in self._layout.inputs}
        leaves = {path: leaf for path, leaf in parts_of(inputs) if not items_of(leaf)}
        are_tensors = all(isinstance(leaf, Tensor) and leaf.ndim and len(leaf) for leaf in leaves.values())
        # Where no member tells, a list is how a loader gives inputs and labels together.
        if not are_tensors or (isinstance(inputs, list) and self._layout is None):
            raise LogifoldError(
                "`inputs` must be a batch of raw inputs: a tensor, or a dict or tuple of them."
            )
        if not has_rows(inputs) or not all(member.body.call.by_rows for member in voters.members.values()):
            raise LogifoldError(
                "An export routes single rows, so each input must have one entry for each row, as a batch of "
                "graphs has not. Serve these members with LogifoldModule."
            )
        self._nesting = take_inputs(inputs, torch.arange(min(CHECKED_ROWS, len(next(iter(leaves.values()))))))
        self._paths: dict[Key, Any] = dict(map(tuple, selection_of(list(leaves))))
        self.sample = {key: part_at(self._nesting, path) for key, path in self._paths.items()}

    def nested(self, tensors: Mapping[Key, Tensor]) -> Any:
        """Some tensors by key, as the members take them."""
        inputs = self._nesting
        for key, path in self._paths.items():
            inputs = with_part(inputs, path, tensors[key])
        return inputs

    def place(self, key: Key) -> list[Any] | None:
        """Where an input is in a whole batch, if that is known."""
        path = self._paths[key]
        for name, start in self._layout.inputs if self._layout else ():
            if name is None or path[:1] == [name]:
                return [*start, *path[name is not None :]]
        return None


def as_batch(tensors: Mapping[Key, Tensor]) -> Any:
    """Some tensors by key, as the runner takes them."""
    if None in tensors:
        return tensors[None]
    return tuple(tensors.values()) if 0 in tensors else tensors


class MemberGraphs:
    """Traces some members on a batch, and checks the result against them."""

    def __init__(self, runner: Runner, names: Sequence[str], batch: Any) -> None:
        everyone = runner.society.members
        self._runner = runner
        self._voters = Voters(runner, {name: everyone[name] for name in names})
        for name in names:
            if obstacle := runner.obstacle(everyone[name]):
                raise LogifoldError(
                    f"The member {name!r} cannot be exported: {obstacle}. Choose a committee without it."
                )
        self.inputs = Inputs(self._voters, batch)

    def differs(self, name: str, tensors: Mapping[Key, Tensor], logits: Tensor) -> bool:
        """Whether the member gives other (rows, targets) logits on some inputs, beyond rounding."""
        member = self._voters.members[name]
        return bool(differ(member, self._runner.logits(member, [self.inputs.nested(tensors)]), logits))

    def trace(self, graphs: Graphs) -> tuple[dict[str, dict[str, Any]], list[dict[str, Any]]]:
        """Add the members' graphs, and return how the runner runs each member and what inputs it takes.

        A member has ``networks``, each of which runs once on a row however many members name it. Its ``head``
        takes all their outputs, end to end, and gives the logits. Without one, the only output is the logits.
        """
        example = {
            key: tensor[torch.arange(EXAMPLE_ROWS) % len(tensor)].detach().cpu().contiguous()
            for key, tensor in self.inputs.sample.items()
        }
        tokens = _token_inputs(example)
        free = [{0: Dim.DYNAMIC, 1: Dim.AUTO} if key in tokens else {0: Dim.DYNAMIC} for key in example]
        sample = self.inputs.nested(self.inputs.sample)
        shares = self._voters.shares(sample)
        files: dict[str, str] = {}
        plans = {}
        for name, member in self._voters.members.items():
            refusal = (
                f"The member {name!r} cannot be exported ({{cause}}). Its network and preprocessing must "
                "take these inputs and must not branch on their values. Change it, or compress without it."
            )
            share = shares.get(name)
            source = self._voters.members[(share and share.source) or name]
            head = None
            if share is not None:
                layers = nn.Sequential(*map(self._runner.copy(member).get_submodule, share.layers)).float()
                shape = self._runner.features(source, shares[source.name], [sample]).shape[1:]
                features = torch.zeros(EXAMPLE_ROWS, *shape)
                head = graphs.add(
                    "head", _Layers(layers, share, member.head), [features], [{0: Dim.DYNAMIC}], refusal
                )
            key = name if share is None else share.key
            if key not in files:
                network = self._runner.copy(source)
                for path in shares[source.name].layers if share else ():
                    network.set_submodule(path, nn.Identity())
                transform = self._runner.transform(source)
                whole = _Network(network, source.as_one_network(), transform, self.inputs, bare=bool(share))
                files[key] = graphs.add("network", whole, list(example.values()), free, refusal)
            plans[name] = {"networks": [files[key]], "head": head}
        any_width = set.intersection(*(graphs.free_widths[file] for file in files.values()))
        wanted = [
            {
                "key": key,
                "place": self.inputs.place(key),
                "shape": [None] if position in any_width else tensor.shape[1:],
                "dtype": str(tensor.dtype).removeprefix("torch."),
            }
            for position, (key, tensor) in enumerate(example.items())
        ]
        return plans, wanted


class _Network(nn.Module):
    """From raw inputs to a member's float32 logits, or with ``bare`` to its body's features."""

    def __init__(
        self, network: nn.Module, member: Member, transform: Transform | None, inputs: Inputs, bare: bool
    ) -> None:
        super().__init__()
        self.network = network
        self.member = member
        self.transform = transform
        self.inputs = inputs
        self.bare = bare

    def forward(self, *tensors: Tensor) -> Tensor:
        inputs = self.inputs.nested(dict(zip(self.inputs.sample, tensors, strict=True)))
        outputs = self.member.body.run(self.network, inputs, self.transform)
        return outputs.float() if self.bare else _logits(outputs, self.member.head)


class _Layers(nn.Module):
    """From a body's features to a member's logits."""

    def __init__(self, layers: nn.Module, share: Share, head: Head) -> None:
        super().__init__()
        self.layers = layers
        self.share = share
        self.head = head

    def forward(self, *features: Tensor) -> Tensor:
        return _logits(self.layers(self.share.own(*features)), self.head)


def _logits(outputs: Tensor, head: Head) -> Tensor:
    return without_minus_infinity(head(outputs).float())


def _token_inputs(example: Mapping[Key, Tensor]) -> list[Key]:
    """The keys of the inputs that may be (rows, tokens): integer tables, and masks of their width."""
    tables = {key: tensor for key, tensor in example.items() if tensor.ndim == 2 and tensor.shape[1] > 1}
    widths = {tensor.shape[1] for tensor in tables.values() if tensor.dtype in (torch.int32, torch.int64)}
    return [key for key, tensor in tables.items() if tensor.shape[1] in widths]
