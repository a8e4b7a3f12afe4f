"""Members that are equal up to their last layers, and so compute the rest once."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from logifold.files import fingerprint, tensor_digest
from logifold.members.member import Body, Cut
from logifold.models.state import plain_layers

MOST_CUTS = 4

#: A tensor's identity, and how often it has been changed in place.
_State = tuple[int, int]


@dataclass(frozen=True)
class Share:
    """A ``key`` that is equal for members with equal features, and the ``layers`` that are a member's own."""

    key: str
    layers: list[str]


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
    """What each of some members' bodies shares with others, if anything: the cut that most have in common."""
    options = {name: list(_options(body)) for name, body in bodies.items()}
    offers = Counter(share.key for own in options.values() for share in own)
    chosen = {name: max(own, key=lambda share: offers[share.key]) for name, own in options.items() if own}
    users = Counter(share.key for share in chosen.values())
    return {name: share for name, share in chosen.items() if users[share.key] > 1}


def _options(body: Body) -> Iterator[Share]:
    """Equal weights are not enough, since the same tensors can serve layers that compute something else.

    So the networks must be the same one too, or have given the same features.
    """
    for cut in body.cuts or ():
        starts = tuple(f"{path}." for path in cut.layers)
        digests = {
            key: ref.rpartition("/")[2] for key, ref in body.weights.items() if not key.startswith(starts)
        }
        common = [body.steps, body.precision.name]
        settings = body.network
        while settings["name"] == "headed" and f"{settings['head']}.".startswith(starts):
            settings = settings["parent"]
        settings = {key: value for key, value in settings.items() if key != "outputs"}
        call = asdict(replace(body.call, tap=None, place=None))
        yield Share(fingerprint([common, settings, call, cut.layers[0], digests]), cut.layers)
        if cut.signature is not None:
            yield Share(fingerprint([common, cut.signature, sorted(digests.values())]), cut.layers)
