"""Running stored members on new inputs, within a bounded memory."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from logifold.errors import DamageError, LogifoldError, listing
from logifold.files import fingerprint
from logifold.models import build_network, build_transform
from logifold.models.calling.state import MisfitError, Shell
from logifold.models.views import BUILT_IN, built_in_view
from logifold.society.inference.probe import passes, take_probe
from logifold.society.inference.running import (
    Transform,
    in_precision,
    member_precision,
    probing,
    run_member,
)
from logifold.society.member import CUSTOM, Member
from logifold.society.membership import Membership
from logifold.society.storage.tensors import contents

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


class _Shell(Shell):
    """One module that the members of one architecture take turns in. ``loaded`` has its tensors' digests."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.loaded: dict[str, str] = {}


def _apply(inputs: Any, step: Transform) -> Any:
    return step(inputs)


class Networks:
    """The networks of a society's members.

    Args:
        society: Whose members to run.
        build: The networks that the society cannot rebuild from settings.
        memory: Bytes of weights that may stay loaded between calls that ask to ``keep`` them.
    """

    def __init__(self, society: Membership, build: Build | None = None, memory: int = MEMORY_BUDGET) -> None:
        pairs = {
            run: item if isinstance(item, tuple) else (item, None) for run, item in (build or {}).items()
        }
        self.society, self.memory, self.device = society, memory, torch.device("cpu")
        self.given = {run: maker for run, (maker, _) in pairs.items()}
        self.transforms = society._transforms | {
            run: pair[1] for run, pair in pairs.items() if pair[1] is not None
        }
        self._shells: dict[str, _Shell] = {}
        self._kept: dict[str, Tensor] = {}
        self._kept_bytes = 0
        self._faults: dict[str, tuple[Member, str | None]] = {}
        #: Members take turns in one module, so threads must take turns too.
        self.lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_shells": {}, "_kept": {}, "_kept_bytes": 0, "lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock())

    def to(self, device: torch.device) -> None:
        """Run on this device from now on."""
        if device != self.device:
            self.device, self._shells, self._kept, self._kept_bytes = device, {}, {}, 0

    def obstacle(self, member: Member) -> str | None:
        """Why a member can never be run, if so. What the caller could supply raises an error instead."""
        if member.weights is None:
            return "it has outputs but no weights"
        try:
            fault = self._fault(member)
            self.society._store.tensors.verify(member.weights.values())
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
        for part in member.parts():
            transform = self.transform(part)
            try:
                shell = self._shell(part)
                self._load(part, shell, keep=False)
            except MisfitError as error:
                return (
                    f"it does not fit the module given for it, as {error}. In `build`, pass the kind "
                    "of module that was harvested or added"
                )
            is_half = any(slot.is_floating_point() and slot.itemsize == 2 for slot in shell.slots.values())
            answer = probing(part, shell.module, transform)
            try:
                if not all(passes(probe, answer, part.kind, is_half) for probe in part.probes):
                    return f"{_EDITED}. {_RECHECK}"
            except Exception as error:  # The user's own code runs here, and may raise anything.
                return f"{_EDITED} ({type(error).__name__}: {error}). {_RECHECK}"
        return None

    def probed(
        self, member: Member, layouts: list[Any], weights: Mapping[str, Tensor] | None = None
    ) -> Member:
        """The member with new probes of what it computes here, with its stored weights or with these."""
        probes = []
        with self.lock:
            for number, part in enumerate(member.parts()):
                if weights is None:
                    self._load(part, self._shell(part), keep=False)
                else:
                    start = f"folds.{number}." if member.n_folds else ""
                    self._put(
                        part, {key[len(start) :]: x for key, x in weights.items() if key.startswith(start)}
                    )
                answer = probing(part, self.module(part), self.transform(part))
                probes.append(take_probe(answer, layouts, part.kind))
        taken = [probe for probe in probes if probe is not None]
        return replace(member, probes=taken if len(taken) == len(probes) else [], mismatch=None)

    def runnable(self, names: Iterable[str], most: int | None = None) -> list[str]:
        """The members that can be run, or the first so many, with a warning that names those passed over."""
        members, able, unable = self.society.members, list[str](), dict[str, list[str]]()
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

    def transform(self, member: Member) -> Transform | None:
        """The member's own preprocessing."""
        steps = [self._step(member, step) for step in member.steps]
        return partial(reduce, _apply, steps) if len(steps) > 1 else next(iter(steps), None)

    def _step(self, member: Member, step: Mapping[str, Any]) -> Transform:
        if step["name"] in BUILT_IN:
            return built_in_view(step)
        if step["name"] == "own view":
            if (view := self.given.get(name := step["view"], self.society._views.get(name))) is None:
                raise LogifoldError(
                    f"The member {member.name!r} sees its inputs through your view {name!r}, which could not "
                    f"be stored. Add it to `build`, as in "
                    f"build={{{member.run!r}: module, {name!r}: function}}."
                )
            return view
        if step["name"] != CUSTOM:
            return build_transform([step])
        if member.run not in self.transforms:
            raise LogifoldError(
                f"The member {member.name!r} has preprocessing of its own, which could not be stored. "
                f"Pass build={{{member.run!r}: (module, transform)}}."
            )
        return self.transforms[member.run]

    def copy(self, member: Member) -> nn.Module:
        """A network of its own with the member's weights, on the CPU and in evaluation mode."""
        self.require_proof(member)
        shell = _Shell(self._make(member).cpu())
        self._load(member, shell, keep=False)
        return shell.module

    def module(self, member: Member) -> nn.Module:
        """The module in which the member takes its turns. It may hold another member's weights."""
        return self._shell(member).module

    def logits(self, member: Member, batches: Iterable[Any], keep: bool = False) -> Tensor:
        """Load a member once and run it on batches of raw inputs. Returns (rows, targets) on the device."""
        return member.logits(self.outputs(member, batches, keep))

    @torch.no_grad()
    def outputs(self, member: Member, batches: Iterable[Any], keep: bool = False) -> Tensor:
        """Like `logits`, but as the network gives them, unchecked."""
        self.require_proof(member)
        return self.unproved_outputs(member, batches, keep)

    @torch.no_grad()
    def unproved_outputs(self, member: Member, batches: Iterable[Any], keep: bool = False) -> Tensor:
        """Like `outputs`, for a caller that judges the member itself."""
        with self.lock:
            self._load(member, self._shell(member), keep)
            return torch.cat(list(self._run(member, batches)))

    @torch.no_grad()
    def outputs_with(self, member: Member, weights: Mapping[str, Tensor], batches: Iterable[Any]) -> Tensor:
        """Like `outputs`, with weights that are not stored. They stay in `module` until the next call."""
        self._put(member, weights)
        return torch.cat(list(self._run(member, batches)))

    def _put(self, member: Member, weights: Mapping[str, Tensor]) -> None:
        shell = self._shell(member)
        shell.require_keys(weights)
        shell.loaded.clear()
        shell.load(weights)

    def features(self, member: Member, head: str, batches: Iterable[Any], keep: bool = False) -> Tensor:
        """The (rows, features) that the member's layer named ``head`` reads."""
        caught: list[Tensor] = []
        layer = self.module(member).get_submodule(head)
        with layer.register_forward_pre_hook(lambda _, arguments: caught.append(arguments[0].clone())):
            self.outputs(member, batches, keep)
        return torch.cat(caught)

    @torch.no_grad()
    def head_outputs(self, member: Member, head: str, features: Tensor, keep: bool = False) -> Tensor:
        """What that layer alone makes of (rows, features). No other weight is loaded."""
        shell = self._shell(member)
        self._load(member, shell, keep, f"{head}.")
        with in_precision(member, self.device):
            return shell.module.get_submodule(head)(features)

    @torch.no_grad()
    def ends_in(self, member: Member, head: str, inputs: Any) -> bool:
        """Whether, on this batch, the member's outputs are what that layer gave in its only call."""
        calls: list[tuple[Any, Tensor]] = []

        def mark(_: nn.Module, given: Any, made: Tensor) -> Tensor:
            # Values that no later step would leave alone, as a clamp or a ReLU might the real ones.
            marked = torch.linspace(-99, 99, made.numel(), device=made.device).to(made).view_as(made)
            calls.append((given, marked.clone()))
            return marked

        with self.module(member).get_submodule(head).register_forward_hook(mark):
            (outputs,) = self._run(member, [inputs])
        return len(calls) == 1 and len(calls[0][0]) == 1 and torch.equal(outputs, calls[0][1])

    def _run(self, member: Member, batches: Iterable[Any]) -> Iterator[Tensor]:
        module, transform = self.module(member), self.transform(member)
        for inputs in batches:
            with in_precision(member, self.device):
                outputs = run_member(member, module, inputs, transform)
            yield outputs.to(self.device)

    def _make(self, member: Member) -> nn.Module:
        if member.network is None:
            raise LogifoldError(
                f"The member {member.name!r} has outputs but no weights, so it cannot be run."
            )
        # Making a network draws random weights, which must not shift the caller's seeded stream.
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            return build_network(member.network, self.given).eval()

    def _shell(self, member: Member) -> _Shell:
        dtype = member_precision(member, self.device)[0]
        if (key := fingerprint([member.network, str(dtype)])) not in self._shells:
            with torch.inference_mode(False), in_precision(member, self.device):
                module = self._make(member).to(self.device, dtype)
            self._shells[key] = _Shell(module)
        return self._shells[key]

    def _load(self, member: Member, shell: _Shell, keep: bool, prefix: str = "") -> None:
        """Copy in only the tensors that differ, so a frozen body is read once for all its epochs."""
        stored = member.weights or {}
        shell.require_keys(stored)
        wanted = {key: name for key, name in contents(stored).items() if key.startswith(prefix)}
        changed = {key: name for key, name in wanted.items() if shell.loaded.get(key) != name}
        if changed:
            unread = {key: stored[key] for key, name in changed.items() if name not in self._kept}
            kept = {key: self._kept[name] for key, name in changed.items() if name in self._kept}
            shell.load(self.society._store.tensors.get(unread) | kept)
            shell.loaded |= changed
        for key, slot in shell.slots.items() if keep else ():
            is_new = key in wanted and wanted[key] not in self._kept
            # First come, first kept: members run in a cycle, where evicting the oldest would miss every time.
            if is_new and self._kept_bytes + slot.nbytes <= self.memory:
                self._kept[wanted[key]] = slot.clone()
                self._kept_bytes += slot.nbytes
