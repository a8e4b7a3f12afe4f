"""Running members on new inputs. Harvesting, checking, voting, growing and exporting all do it here."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from logifold.errors import DamageError, LogifoldError, listing
from logifold.files import fingerprint
from logifold.members.checking import few_rows, probing, with_proof
from logifold.members.member import Body, Cut, Member, References, Step, Transform, Weights
from logifold.members.networks import Networks
from logifold.members.probe import passes
from logifold.members.sharing import Share, find_cuts, shares
from logifold.models import build_transform
from logifold.models.state import MisfitError, dtype_of
from logifold.models.views import BUILT_IN, built_in_view
from logifold.voting.outputs import mean_of_folds, read_logits

Maker = nn.Module | Callable[..., Any]
#: Per run: its module or a function that makes one, paired with its transform if that could not be stored.
#: And the user's views, by their names.
Build = Mapping[str, Maker | tuple[Maker, Transform]]

MEMORY_BUDGET = 2**30

_EDITED = (
    "it no longer gives the outputs that it stored, most likely because the code of its model or of its "
    "preprocessing was edited after training. Give `build` the code as it was, or remove it"
)
_RECHECK = "If `build` does compute what was validated, society.check(val, build) lets it vote again"


class Source(Protocol):
    """What a runner needs of a society."""

    #: By their keys in ``build``, the transforms and views that could not be stored and are still at hand.
    functions: dict[str, Transform]

    @property
    def members(self) -> dict[str, Member]:
        """Every member by name."""

    def read_tensors(self, references: References) -> dict[str, Tensor]:
        """Stored tensors by their references."""

    def in_parts(self, references: References) -> Iterator[References]:
        """The same references a few at a time."""

    def verify_tensors(self, references: Iterable[str]) -> None:
        """Raise `DamageError` unless they can be read."""


def _apply(inputs: Any, step: Transform) -> Any:
    return step(inputs)


class Runner:
    """Runs a society's members, each only once it has proved to give the outputs that it stored.

    Args:
        society: Whose members to run.
        build: The networks that the society cannot rebuild from settings.
        memory: Bytes of weights that may stay loaded between calls that ask to ``keep`` them.
    """

    def __init__(
        self,
        society: Source,
        build: Build | None = None,
        memory: int = MEMORY_BUDGET,
        device: torch.device | None = None,
    ) -> None:
        self.society = society
        self.memory = memory
        self.device = device or torch.device("cpu")
        given = build or {}
        self._makers = {key: item[0] if isinstance(item, tuple) else item for key, item in given.items()}
        self._transforms = {key: item[1] for key, item in given.items() if isinstance(item, tuple)}
        self._faults: dict[str, tuple[Member, str | None]] = {}
        self._start()

    def _start(self) -> None:
        self.networks = Networks(self._read, self._makers, self.memory, self.device)
        #: Members take turns in one module, so threads must take turns too.
        self.lock = getattr(self, "lock", None) or threading.RLock()

    def _read(self, references: References) -> Iterator[Weights]:
        return map(self.society.read_tensors, self.society.in_parts(references))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"networks": None, "lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def to(self, device: torch.device) -> None:
        """Run on this device from now on."""
        if device != self.device:
            self.device = device
            self._start()

    def obstacle(self, member: Member) -> str | None:
        """Why a member can never be run, if so. What the caller could supply raises an error instead."""
        if member.weights is None:
            return "its weights were pruned" if member.is_pruned else "it has outputs but no weights"
        try:
            fault = self._fault(member)
            self.society.verify_tensors(member.weights.values())
        except DamageError as error:
            return str(error)
        return fault

    def require_proof(self, member: Member) -> None:
        """Refuse a member that would not give the outputs that it stored."""
        if fault := self._fault(member):
            raise LogifoldError(f"The member {member.name!r} cannot be run: {fault}.")

    def _fault(self, member: Member) -> str | None:
        """Why it would not. A member is tried once, when it is first loaded."""
        with self.lock:
            tried, fault = self._faults.get(member.name, (None, None))
            if tried is not member and tried != member:
                fault = self._try(member)
                self._faults[member.name] = member, fault
            return fault

    def _try(self, member: Member) -> str | None:
        if member.mismatch is not None:
            return f"it {member.mismatch} {_RECHECK}"
        transform = self.transform(member)
        for body in member.bodies:
            try:
                network = self.networks.load(body)
                body.call.require_fit(network)
            except MisfitError as error:
                return (
                    f"it does not fit the module given for it, as {error}. In `build`, pass the kind "
                    "of module that was harvested or added"
                )
            is_half = any(
                weight.is_floating_point() and weight.itemsize == 2 for weight in network.parameters()
            )
            try:
                if body.probe and not passes(
                    body.probe, probing(body, network, transform), member.head.kind, is_half
                ):
                    return f"{_EDITED}. {_RECHECK}"
            except Exception as error:  # The user's own code runs here, and may raise anything.
                return f"{_EDITED} ({type(error).__name__}: {error}). {_RECHECK}"
        return None

    def runnable(self, names: Iterable[str], most: int | None = None) -> list[str]:
        """The members that can be run, or the first so many, with a warning that names those passed over."""
        members = self.society.members
        able: list[str] = []
        unable: dict[str, list[str]] = {}
        for name in names:
            obstacle = self.obstacle(members[name])
            (able if obstacle is None else unable.setdefault(obstacle, [])).append(name)
            if len(able) == most:
                break
        reasons = "; ".join(f"{listing(group)}: {obstacle}" for obstacle, group in unable.items())
        if unable and not able:
            raise LogifoldError(
                f"No member can be run on new inputs ({reasons}). Saved outputs can vote in `society.vote`."
            )
        if unable:
            warnings.warn(f"Some members cannot be run, and are left out ({reasons}).", stacklevel=1)
        return able

    def proved(self, member: Member, inputs: Any, weights: Weights | None = None) -> Member:
        """The member with new proofs of what it computes here, with its stored weights or with these.

        ``inputs`` is the first validation batch's.
        """
        transform = self.transform(member)
        bodies = []
        with self.lock:
            for body in member.bodies:
                network = self.networks.load(body) if weights is None else self.networks.put(body, weights)
                bodies.append(with_proof(body, member.head.kind, network, transform, inputs))
        return replace(member, bodies=bodies, mismatch=None)

    def transform(self, member: Member) -> Transform | None:
        """The member's own preprocessing."""
        steps = [self._step(member, step) for step in member.body.steps]
        return partial(reduce, _apply, steps) if len(steps) > 1 else next(iter(steps), None)

    def _step(self, member: Member, step: Step) -> Transform:
        if step["name"] in BUILT_IN:
            return built_in_view(step)
        if step["name"] == "own view":
            key = step["view"]
            function = self._makers.get(key, self.society.functions.get(key))
            lacking = f"sees its inputs through your view {key!r}"
            entries = f"{member.run!r}: module, {key!r}: function"
        elif step["name"] == "custom":
            key = step["run"]
            function = self._transforms.get(key) or self.society.functions.get(key)
            lacking = "has preprocessing of its own"
            entries = f"{key!r}: (module, transform)"
        else:
            return build_transform([step])
        if function is None:
            raise LogifoldError(
                f"The member {member.name!r} {lacking}, which could not be stored. Pass build={{{entries}}}."
            )
        return function

    def copy(self, member: Member) -> nn.Module:
        """A network of its own for `Member.as_one_network`, on the CPU and in evaluation mode."""
        self.require_proof(member)
        return self.networks.copy(member.as_one_network().body)

    def logits(self, member: Member, batches: Iterable[Any], keep: bool = False) -> Tensor:
        """Load a member once and run it on batches of raw inputs. Returns (rows, targets) on the device."""
        return member.logits(self.outputs(member, batches, keep))

    def outputs(self, member: Member, batches: Iterable[Any], keep: bool = False) -> Tensor:
        """Like `logits`, but as the network gives them, unchecked."""
        self.require_proof(member)
        return self.unproved_outputs(member, batches, keep)

    @torch.no_grad()
    def unproved_outputs(self, member: Member, batches: Iterable[Any], keep: bool = False) -> Tensor:
        """Like `outputs`, for a caller that judges the member itself."""
        if member.n_folds:
            batches = list(batches)
            return of_folds(member, [self.unproved_outputs(part, batches, keep) for part in member.parts()])
        with self.lock:
            parts = list(self._run(member, self.networks.load(member.body, keep), batches))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _run(self, member: Member, network: nn.Module, batches: Iterable[Any]) -> Iterator[Tensor]:
        transform = self.transform(member)
        for inputs in batches:
            with member.body.precision.applied(self.device):
                outputs = member.body.run(network, inputs, transform)
            # A copy, since a network may give its next outputs in the same memory.
            yield outputs.to(self.device, copy=True)

    def shares(self, members: Mapping[str, Member], inputs: Any) -> dict[str, Share]:
        """What each of some members shares with others. ``inputs`` is any batch of raw inputs."""
        found: dict[str, list[Cut]] = {}
        bodies: dict[str, Body] = {}
        for name, member in members.items():
            body = member.body
            if body.cuts is None and len(members) > 1 and not member.n_folds:
                key = fingerprint([body.network, body.call.place])
                if key not in found:
                    network = self.networks.load(body)
                    answer = probing(body, network, self.transform(member))
                    found[key] = [
                        Cut(cut.layers) for cut in find_cuts(network, partial(answer, few_rows(body, inputs)))
                    ]
                body = replace(body, cuts=found[key])
            if not member.n_folds:
                bodies[name] = body
        return shares(bodies)

    def features(self, member: Member, share: Share, batches: Sequence[Any], keep: bool = False) -> Tensor:
        """The (rows, features) that the member's own layers read."""
        if not share.layers:
            return self.unproved_outputs(member, batches, keep)
        caught: list[Tensor] = []
        with self.lock:
            first = self.networks.load(member.body, keep).get_submodule(share.layers[0])
            with first.register_forward_pre_hook(lambda _, given: caught.append(given[0].clone())):
                self.unproved_outputs(member, batches, keep)
        return torch.cat(caught)

    @torch.no_grad()
    def outputs_from(self, member: Member, share: Share, features: Tensor, keep: bool = False) -> Tensor:
        """What those layers alone make of a pass's (rows, features). No other weight is loaded."""
        features = share.own(features)
        if not share.layers:
            return features
        with self.lock, member.body.precision.applied(self.device):
            layers = self.networks.load(member.body, keep, share.layers)
            return layers(features.to(dtype_of(layers)))


def of_folds(member: Member, outputs: Sequence[Tensor]) -> Tensor:
    """A member's (rows, outputs), from those of each of its folds."""
    return mean_of_folds([read_logits(each, member.head.kind) for each in outputs], member.head.kind)
