"""A member's record: what it knows, where it came from, and how to run it again."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.limits import MAX_NAME_LENGTH
from logifold.voting.outputs import as_tensor, to_logits
from logifold.voting.targets import ClassName

#: Stored for a preprocessing function that cannot be written as data, and that the caller must pass again.
CUSTOM = "custom"


def check_name(name: Any, what: str = "member") -> str:
    """Any short, printable text will do, since a name never becomes a path."""
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise LogifoldError(
            f"A {what}'s name must be printable text of 1 to {MAX_NAME_LENGTH} characters, not {name!r:.80}."
        )
    return name


@dataclass(frozen=True)
class Lineage:
    """How a member came to be.

    Attributes:
        operation: Such as ``harvest``, ``add`` or ``specialize``.
        parents: Names of members, which may since have been removed.
        settings: Plain data.
        cost: What making it took, such as ``seconds`` and ``epochs``.
    """

    operation: str = "add"
    parents: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    cost: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Probe:
    """What a network gave on made-up inputs when it joined, and must give again before it votes.

    Attributes:
        inputs: The layout from which they are made again.
        gaps: (rows, columns) how far some of its logits lay under the largest of their row.
        size: That of the largest logit, to which rounding is in proportion.
        is_half: Whether it computed in half precision.
    """

    inputs: Any
    gaps: list[list[float]]
    size: float
    is_half: bool


@dataclass(frozen=True)
class Member:
    """One chart of a society.

    Attributes:
        name: Unique in the society.
        run: The name given to `Harvest` or `Society.add`, and the member's key in ``build``.
        targets: Per output, its class names.
        kind: What its network gives: logits, probs or log-probs.
        run_id: Shared by the epochs of one training run.
        epoch: From 0, for a harvested member.
        step: The optimizer steps taken by then.
        network: The settings that rebuild its network, or ``None`` if it has no weights.
        transform: Its preprocessing as a list of steps, `CUSTOM`, or ``None``.
        place: The key or submodule under which its network gives the outputs, if not the usual one.
        merge: For a network with finer labels: its ``width``, and the ``columns`` added up for each target.
        probes: That of its network, or of each fold's. There is none where inputs could not be made up.
        mismatch: How it was seen not to give its stored outputs when it is run, if it was.
        trained_on: The validation sets that it is known to have learnt from.
        outputs: Per validation set, the reference of its logits there.
        weights: The reference of each tensor of its state dict.
        number: Rises in the order of joining.
        joined: When it did, in ISO format.
    """

    name: str
    run: str
    targets: list[list[ClassName]]
    kind: str = "logits"
    lineage: Lineage = field(default_factory=Lineage)
    run_id: str | None = None
    epoch: int | None = None
    step: int | None = None
    network: dict[str, Any] | None = None
    transform: list[dict[str, Any]] | str | None = None
    place: str | None = None
    merge: dict[str, Any] | None = None
    probes: list[Probe] = field(default_factory=list, repr=False)
    mismatch: str | None = None
    trained_on: list[str] = field(default_factory=list, repr=False)
    outputs: dict[str, str] = field(default_factory=dict, repr=False)
    weights: dict[str, str] | None = field(default=None, repr=False)
    number: int = 0
    joined: str = ""

    def to_document(self) -> dict[str, Any]:
        """As plain data."""
        return asdict(self)

    @property
    def steps(self) -> list[dict[str, Any]]:
        """Its preprocessing as a list, in which a view comes first."""
        return [{"name": CUSTOM}] if isinstance(self.transform, str) else self.transform or []

    @property
    def preprocessing(self) -> list[Any]:
        """Plain data that is equal for members whose preprocessing is."""
        return [self.steps, self.run if {"name": CUSTOM} in self.steps else None]

    @property
    def is_derived(self) -> bool:
        """Whether it is a mean of other members' weights, or a view of one."""
        return self.lineage.operation in ("average", "view")

    @property
    def n_folds(self) -> int:
        """How many folds' models it is the mean of, or 0."""
        network = self.network or {}
        return network["k"] if network.get("name") == "folded" else 0

    def fold(self, number: int) -> "Member":
        """The model of one of those folds, which can be run as a member is."""
        assert self.network is not None and self.weights is not None
        start, whole = f"folds.{number}.", self.network
        weights = {key.removeprefix(start): x for key, x in self.weights.items() if key.startswith(start)}
        reading = {"network": whole["parent"], "place": whole["place"], "kind": whole["kind"]}
        return replace(self, **reading, weights=weights, probes=self.probes[number : number + 1])

    def parts(self) -> list["Member"]:
        """The models of its folds, or else the member itself."""
        return [self.fold(number) for number in range(self.n_folds)] or [self]

    def references(self) -> list[str]:
        """Every stored tensor that it needs."""
        return [*self.outputs.values(), *(self.weights or {}).values()]

    def logits(self, outputs: Any) -> Tensor:
        """Check what its network gave, and turn that into (rows, targets) logits."""
        source = f"Chart {self.name!r}"
        outputs = as_tensor(outputs, source)
        if self.merge is None or outputs.shape[1:] != (self.merge["width"],):
            return to_logits(outputs, self.kind, len(self.targets), source)
        fine = to_logits(outputs, self.kind, self.merge["width"], source).float()
        return torch.stack([fine[:, columns].logsumexp(1) for columns in self.merge["columns"]], dim=1)
