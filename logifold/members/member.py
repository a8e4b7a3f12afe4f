"""A member's record: what it knows, where it came from, and how to run it again."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from torch import Tensor, nn

from logifold.errors import LogifoldError
from logifold.limits import MAX_NAME_LENGTH
from logifold.members.precision import Precision
from logifold.models.batches import copy_inputs, to_device
from logifold.models.calling import Call, call_network
from logifold.models.state import placement
from logifold.voting.outputs import as_tensor, read_logits, to_logits
from logifold.voting.targets import ClassName

#: Where each of some tensors is stored, by its key.
References = dict[str, str]
#: A network's state dict.
Weights = Mapping[str, Tensor]
#: One step of preprocessing as plain data: a view, a transform of torchvision's, or a key of ``build``.
Step = dict[str, Any]
Transform = Callable[[Any], Any]
Role = Literal["epoch", "mean", "view", "head", "child", "added"]


def check_name(name: Any, what: str = "member") -> str:
    """Any short, printable text will do, since a name never becomes a path."""
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise LogifoldError(
            f"A {what}'s name must be printable text of 1 to {MAX_NAME_LENGTH} characters, not {name!r:.80}."
        )
    return name


@dataclass(frozen=True)
class Lineage:
    """How a member came to be. It is for people, and decides nothing.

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
class Cut:
    """A place after which a network is a chain of layers. Networks that are equal up to it share a pass.

    Attributes:
        layers: Their paths. The first reads (rows, features), and the last gives the outputs.
        signature: A digest of those features on the first validation rows.
    """

    layers: list[str]
    signature: str | None = None


@dataclass(frozen=True)
class Body:
    """One forward pass, from raw inputs to (rows, outputs).

    Attributes:
        network: The settings that rebuild it, or that name its key in ``build``.
        steps: Its preprocessing, in which a view comes first.
        probe: There is none where inputs could not be made up.
        cuts: The last first. They are ``None`` if nobody has looked for them.
        data_hooks: The class of the data module whose batch hooks had changed its validation inputs.
        shape: [channels, height, width], if it is known to take such images in 0..1.
        size: The side at which a library's network sees images, if one was asked for.
    """

    network: dict[str, Any]
    call: Call = field(default_factory=Call)
    steps: list[Step] = field(default_factory=list)
    precision: Precision = field(default_factory=Precision)
    weights: References = field(default_factory=dict, repr=False)
    probe: Probe | None = field(default=None, repr=False)
    cuts: list[Cut] | None = None
    data_hooks: str | None = None
    shape: list[int] | None = None
    size: int | None = None

    def run(self, network: nn.Module, inputs: Any, transform: Transform | None = None) -> Tensor:
        """What its network gives on a batch of raw inputs, (rows, outputs). Gradients pass.

        The network gets a copy of the inputs, since a user's code may change them in place.
        """
        inputs = copy_inputs(self.call.pick(inputs))
        if transform is not None:
            inputs = transform(inputs)
        return call_network(network, to_device(inputs, *placement(network)), self.call)


@dataclass(frozen=True)
class Head:
    """From (rows, outputs) to (rows, targets) logits.

    Attributes:
        kind: What the outputs are: logits, probs or log-probs.
        merge: For outputs of finer labels: their ``width``, and the ``columns`` added up for each target.
    """

    kind: str = "logits"
    merge: dict[str, Any] | None = None

    def __call__(self, outputs: Tensor) -> Tensor:
        """With no check, so that gradients pass and a graph can be traced."""
        return read_logits(outputs, self.kind, self.merge)


@dataclass(frozen=True)
class Member:
    """One chart of a society.

    Attributes:
        name: Unique in the society.
        run: The name given to `Harvest` or `Society.add`.
        targets: Per output, its class names.
        bodies: None if it has only outputs, and one for each fold if it is the mean of several.
        run_id: Shared by the members of one training run.
        label: What their names start with: the run's name, with a number if that was taken.
        tag: What tells it from them, such as ``epoch-003`` or ``mean-1``.
        epoch: From 0, for a harvested member.
        step: The optimizer steps taken by then.
        recipe: The settings and the ``epochs`` with which its network was trained from fresh weights.
        mismatch: How it was seen not to give its stored outputs when it is run, if it was.
        trained_on: The validation sets that it is known to have learnt from.
        is_pruned: Whether its weights were freed. It then has no body, and answers no new rows.
        outputs: Per validation set, the reference of its logits there.
        number: Rises in the order of joining.
        joined: When it did, in ISO format.
    """

    name: str
    run: str
    targets: list[list[ClassName]]
    head: Head = Head()
    bodies: list[Body] = field(default_factory=list)
    role: Role = "added"
    run_id: str | None = None
    label: str | None = None
    tag: str | None = None
    epoch: int | None = None
    step: int | None = None
    recipe: dict[str, Any] = field(default_factory=dict, repr=False)
    lineage: Lineage = field(default_factory=Lineage)
    mismatch: str | None = None
    trained_on: list[str] = field(default_factory=list, repr=False)
    is_pruned: bool = False
    outputs: References = field(default_factory=dict, repr=False)
    number: int = 0
    joined: str = ""

    def to_document(self) -> dict[str, Any]:
        """As plain data."""
        return asdict(self)

    @property
    def body(self) -> Body:
        """Its first body. Those of the other folds differ only in their weights."""
        if not self.bodies:
            raise LogifoldError(f"The member {self.name!r} has outputs but no weights, so it cannot be run.")
        return self.bodies[0]

    def with_body(self, **changes: Any) -> "Member":
        """The member with its first body alone, changed."""
        return replace(self, bodies=[replace(self.body, **changes)])

    def pruned(self) -> "Member":
        """What is left of it without its weights."""
        return replace(
            self, bodies=[], head=replace(self.head, kind=self.kind), mismatch=None, is_pruned=True
        )

    @property
    def n_folds(self) -> int:
        """How many folds' models it is the mean of, or 0."""
        return len(self.bodies) if len(self.bodies) > 1 else 0

    def fold(self, number: int) -> "Member":
        """The model of one of those folds, which can be run as a member is."""
        return replace(self, bodies=[self.bodies[number]])

    def parts(self) -> list["Member"]:
        """The models of its folds, or else the member itself."""
        return [self.fold(number) for number in range(self.n_folds)] or [self]

    def as_one_network(self) -> "Member":
        """The same member with its folds inside one network, which can be trained or traced."""
        if not self.n_folds:
            return self
        body = self.body
        network = {"name": "folded", "parent": body.network, "k": self.n_folds, "call": asdict(body.call)}
        network["kind"] = self.head.kind
        call = Call(body.call.layout, by_rows=body.call.by_rows)
        whole = self.with_body(network=network, call=call, weights=self.weights, probe=None, cuts=[])
        return replace(whole, head=Head("logits", self.head.merge))

    @property
    def weights(self) -> References | None:
        """The reference of each tensor of its state dict, if any. A fold's keys start with its number."""
        if not self.n_folds:
            return self.bodies[0].weights if self.bodies else None
        folds = enumerate(body.weights for body in self.bodies)
        return {f"folds.{number}.{key}": reference for number, own in folds for key, reference in own.items()}

    @property
    def kind(self) -> str:
        """What its outputs are. A mean of folds is one of logits."""
        return "logits" if self.n_folds else self.head.kind

    @property
    def width(self) -> int:
        """How many labels its outputs stand for."""
        return len(self.targets) if self.head.merge is None else self.head.merge["width"]

    @property
    def series(self) -> str:
        """What it is listed under: an epoch with the others of its run, and any other member alone."""
        return self.label if self.role == "epoch" and self.label else self.name

    @property
    def is_derived(self) -> bool:
        """Whether it is a mean of other members' weights, a view of one, or a head on one."""
        return self.role in ("mean", "view", "head")

    @property
    def is_own_network(self) -> bool:
        """Whether it has weights that the user's module takes and that can be trained further."""
        return bool(self.bodies) and self.role not in ("view", "head")

    @property
    def gives_distances(self) -> bool:
        """Whether its largest logit tells how near a row lies to the training rows."""
        return bool(self.bodies) and self.body.network.get("reader") == "means"

    def references(self) -> list[str]:
        """Every stored tensor that it needs."""
        return [
            *self.outputs.values(),
            *(reference for body in self.bodies for reference in body.weights.values()),
        ]

    def logits(self, outputs: Any) -> Tensor:
        """Check its (rows, outputs), and turn them into (rows, targets) logits."""
        source = f"Chart {self.name!r}"
        outputs = as_tensor(outputs, source)
        if self.head.merge is None or outputs.shape[1:] != (self.width,):
            return to_logits(outputs, self.kind, len(self.targets), source)
        return read_logits(
            to_logits(outputs, self.kind, self.width, source).float(), "logits", self.head.merge
        )
