"""Members that are equal up to their last layers, and so compute the rest once."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from logifold.files import fingerprint, tensor_digest
from logifold.members.member import Body, Cut, Member
from logifold.models.calling import Call
from logifold.models.heads import EMBEDDED_HEAD
from logifold.models.state import plain_layers

MOST_CUTS = 4

#: A tensor's identity, and how often it has been changed in place.
_State = tuple[int, int]


@dataclass(frozen=True)
class Share:
    """What a member has in common with others.

    Attributes:
        key: Equal for the members that are served by one pass.
        layers: The member's own, which turn features into its outputs. Without any, those are its outputs.
        source: The member whose pass gives the features, if not whichever is asked first.
        columns: Where the member's own lie among that one's.
    """

    key: str
    layers: list[str]
    source: str | None = None
    columns: tuple[int, int | None] = (0, None)

    def own(self, features: Tensor) -> Tensor:
        """The member's part of the pass's (rows, features)."""
        return features if self.columns == (0, None) else features[:, slice(*self.columns)]


@dataclass
class _LayerCall:
    path: str
    features: Tensor
    copy: Tensor
    given: _State
    made: _State | None = None
    result: Tensor | None = None


def _state(tensor: Tensor) -> _State:
    return id(tensor), tensor._version


def find_cuts(network: nn.Module, run: Callable[[], Tensor]) -> list[Cut]:
    """Follow the outputs of ``run`` back through the layers that each read one (rows, features) table."""
    layers = {layer: path for path, layer in reversed(plain_layers(network).items()) if path}
    counts = Counter[str]()
    calls: dict[str, _LayerCall] = {}

    def before(path: str, _: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        counts[path] += 1
        features = arguments[0] if len(arguments) == 1 and not keywords else None
        if isinstance(features, Tensor) and features.ndim == 2 and features.is_floating_point():
            calls[path] = _LayerCall(path, features, features.clone(), _state(features))

    def after(path: str, _: nn.Module, __: Any, result: Any) -> None:
        if path in calls and isinstance(result, Tensor):
            # Taken out and put back, so that inner layers come before those around them.
            calls[path] = replace(calls.pop(path), made=_state(result), result=result)

    # The user's own code runs here, and a network with no cut only runs whole.
    with ExitStack() as hooks, suppress(Exception):
        for layer, path in layers.items():
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_pre_hook(partial(before, path), with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(partial(after, path)))
        outputs = run()
        single = [
            call for call in calls.values() if counts[call.path] == 1 and len(call.features) == len(outputs)
        ]
        chains = _chains(single, _state(outputs))
        cuts = [Cut([call.path for call in chain], tensor_digest(chain[0].copy)) for chain in chains]
        return [cut for cut in cuts if _divides(network, cut)][:MOST_CUTS]
    return []


def _chains(calls: list[_LayerCall], end: _State) -> Iterator[list[_LayerCall]]:
    """The chains of calls that end in a tensor, the shortest first."""
    reached = {end}
    waiting: list[tuple[_State, list[_LayerCall]]] = [(end, [])]
    for state, chain in waiting:
        for call in calls:
            if call.made == state and call.given not in reached:
                reached.add(call.given)
                waiting.append((call.given, [call, *chain]))
                yield [call, *chain]


def _divides(network: nn.Module, cut: Cut) -> bool:
    """Whether a cut's first layer has weights, and some others come before it."""
    own = [{id(weight) for weight in network.get_submodule(path).parameters()} for path in cut.layers]
    return bool(own[0]) and any(id(weight) not in set().union(*own) for weight in network.parameters())


def shares(bodies: Mapping[str, Body]) -> dict[str, Share]:
    """What each of some members' bodies shares with others: the pass that most have in common."""
    options = {name: list(_options(body)) for name, body in bodies.items()}
    offers = Counter(share.key for own in options.values() for share in own)
    groups: dict[str, dict[str, Share]] = defaultdict(dict)
    for name, own in options.items():
        share = max(own, key=lambda share: offers[share.key])
        groups[share.key][name] = share
    served = [_served(group, bodies) for group in groups.values()]
    return {name: share for group in served if len(group) > 1 for name, share in group.items()}


def count_passes(members: Sequence[Member]) -> int:
    """How many networks run for one input if all these members answer it."""
    shared = shares({member.name: member.body for member in members if len(member.bodies) == 1})
    alone = sum(max(len(member.bodies), 1) for member in members if member.name not in shared)
    return alone + len({share.key for share in shared.values()})


def _served(group: dict[str, Share], bodies: Mapping[str, Body]) -> dict[str, Share]:
    """A head's embeddings hold all that the plain networks on its body need, so its pass serves them."""
    heads = {name: bodies[name].network for name in group if bodies[name].network["name"] == "embedded"}
    if not heads or group[next(iter(heads))].layers != [EMBEDDED_HEAD]:
        return group
    source, settings = next(iter(heads.items()))
    widths = settings["embedding"]["widths"]
    served = {
        name: replace(group[name], source=source)
        for name in heads
        if heads[name]["embedding"] == settings["embedding"]
    }
    for name in group.keys() - heads.keys():
        columns = (0, widths[0]) if group[name].layers else (sum(widths), None)
        served[name] = replace(group[name], source=source, columns=columns)
    return served


def _options(body: Body) -> Iterator[Share]:
    """Equal weights are not enough, since the same tensors can serve layers that compute something else.

    So the networks must be the same one too, or have given the same features.
    """
    common = [body.steps, body.precision.name]
    digests = {key: reference.rpartition("/")[2] for key, reference in body.weights.items()}
    settings = body.network
    if settings["name"] == "embedded":
        call = Call.read(settings["call"])
        inner = {
            key.removeprefix("network."): each for key, each in digests.items() if key.startswith("network.")
        }
        for layers in ([], [settings["embedding"]["last"]]):
            yield Share(_identity(common, settings["parent"], call, inner, layers), [EMBEDDED_HEAD])
        return
    yield Share(_identity(common, settings, body.call, digests, []), [])
    for cut in body.cuts or ():
        yield Share(_identity(common, settings, body.call, digests, cut.layers), cut.layers)
        if cut.signature is not None:
            yield Share(
                fingerprint([common, cut.signature, sorted(_before(digests, cut.layers).values())]),
                cut.layers,
            )


def _before(digests: Mapping[str, str], layers: list[str]) -> dict[str, str]:
    starts = tuple(f"{path}." for path in layers)
    return {key: digest for key, digest in digests.items() if not key.startswith(starts)}


def _identity(
    common: Any, settings: dict[str, Any], call: Call, digests: Mapping[str, str], layers: list[str]
) -> str:
    """A digest of all that a network computes before some last layers."""
    if layers:
        while settings["name"] == "headed" and not _before({f"{settings['head']}.": ""}, layers):
            settings = settings["parent"]
        settings = {key: value for key, value in settings.items() if key != "outputs"}
        call = replace(call, tap=None, place=None)
    return fingerprint([common, settings, asdict(call), layers[:1], _before(digests, layers)])
