"""What a user asks of a run. `Harvest`, `Society.run` and `HarvestCallback` all take these."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from logifold.errors import LogifoldError
from logifold.members.member import Lineage, check_name
from logifold.models.finding import Outputs
from logifold.models.layout import Unpack
from logifold.models.views import plan_views
from logifold.society.folds import Fold
from logifold.society.heads import check_heads
from logifold.society.keep import Keep
from logifold.voting.metrics import Metric
from logifold.voting.outputs import check_kind
from logifold.voting.targets import NamedTargets


@dataclass
class RunOptions:
    """The keywords of `Harvest`, checked at once, and two that only `logifold run` gives.

    Attributes:
        lineage: That of every epoch.
        recipe: The settings of the optimizer, which children inherit.
    """

    name: str
    _: KW_ONLY
    targets: NamedTargets | None = None
    outputs: Outputs = None
    unpack: Unpack | None = None
    keep: int | float | dict[str, Any] | None = None
    weights: bool = True
    kind: str | None = None
    average: bool = True
    views: Any = None
    heads: bool | str = True
    fold: Fold | None = None
    metric: Metric | None = None
    lineage: Lineage = field(default_factory=lambda: Lineage("harvest"))
    recipe: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.who = f"Harvest {check_name(self.name, 'run')!r}"
        self.keeping = Keep.parse(self.keep, self.metric)
        if self.kind is not None:
            check_kind(self.kind, self.who)
        if not isinstance(self.average, bool):
            raise LogifoldError(f"{self.who}: `average` must be True or False, not {self.average!r}.")
        check_heads(self.heads, self.who)
        if not plan_views(self.views)[0]:
            self.views = None
        if not self.weights:
            if self.views is not None:
                raise LogifoldError(f"{self.who}: views need the weights. Leave out weights=False.")
            self.average = self.heads = False

    @property
    def has_extras(self) -> bool:
        """Whether any member is to be made when the run ends."""
        return self.average or self.views is not None or bool(self.heads)

    def require_society(self, path: Any) -> None:
        """Refuse a fold of another society."""
        if self.fold is not None and not (isinstance(self.fold, Fold) and self.fold.society.path == path):
            raise LogifoldError(f"{self.who}: `fold` must come from Folds(...) of the same society.")
