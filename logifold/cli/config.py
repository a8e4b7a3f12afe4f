"""What a config may say. Nothing here imports torch, so that `--help` can list it."""

from dataclasses import asdict, dataclass, field, fields, make_dataclass
from typing import TYPE_CHECKING, Any

from logifold.cli.trainers import TrainerSettings
from logifold.data.settings import DataSettings
from logifold.errors import LogifoldError
from logifold.evolution.registry import Setting, all_operations
from logifold.limits import MAX_FOLDS
from logifold.setting import setting
from logifold.training.recipe import Recipe

if TYPE_CHECKING:
    from logifold.data.images import ImageData

_TAKEN = {"data", "operation", *(one.name for one in fields(TrainerSettings))} - {"accuracy"}
_SETTINGS: dict[str, Setting] = {}
for _operation in all_operations().values():
    for _key, _setting in _operation.settings.items():
        if _key in _TAKEN or _SETTINGS.setdefault(_key, _setting).kind != _setting.kind:
            raise LogifoldError(f"The setting `{_key}` of {_operation.name} has another meaning. Rename it.")
#: The settings that the operations bring with them.
_BROUGHT: Any = make_dataclass(
    "Brought",
    [
        (key, one.kind | None, field(default=None, metadata={"help": one.help}))
        for key, one in _SETTINGS.items()
    ],
)


@dataclass
class TrainingData:
    """One chart's departures from the settings under ``data``."""

    rows: int | None = setting(None, "Train on this many rows, drawn at random from the chart's flat target.")
    batch_size: int | None = None
    shift: int | None = None
    flip: bool | None = None
    cutout: int | None = None

    def batching(self, data: "ImageData") -> "ImageData":
        """The data with these batches and this augmentation. The caller chooses the ``rows``."""
        changes = {key: value for key, value in asdict(self).items() if key != "rows" and value is not None}
        return data.replace(**changes)


@dataclass
class ChartSettings:
    """One entry of ``charts``. What is left out is taken from the top of the config."""

    targets: list[Any] | None = setting(
        None, "Per output, a class or a list of classes. The default is one output per class."
    )
    network: dict[str, Any] | None = None
    epochs: int | None = None
    recipe: dict[str, Any] = setting({}, "The keys that differ from the config's recipe.")
    keep: Any = setting(
        None,
        "As Harvest takes it: a count of best epochs, a least accuracy, or any of best, every and above.",
    )
    training: TrainingData = field(default_factory=TrainingData)
    average: bool | None = None
    heads: bool | None = None
    views: list[str] | None = None


@dataclass
class GrowingSettings(TrainerSettings):
    """What the commands that grow a society share."""

    out: str = setting("results", "The folder of the logs.")
    rule: str = setting("glued", "Always glued: give another rule to `logifold evaluate`.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rule != "glued":
            raise LogifoldError("Growing a society takes no `rule`. Give it to `logifold evaluate`.")
        for key in self.goal().keys() - {"metric"}:
            raise LogifoldError(f"Growing a society takes no `{key}`. Give it to `logifold evaluate`.")


@dataclass
class Options(_BROUGHT):
    """An operation's settings. What is left out is the operation's default."""

    name: str | None = setting(None, "The name of the child, or of the committee.")
    parent: str | None = setting(
        None, "A member, or a run or committee whose best member is meant. By default the best active one."
    )
    members: list[Any] | None = setting(
        None, "Members or runs: the parents of a marriage, or those whom the operation concerns."
    )
    targets: list[Any] | None = setting(
        None,
        "Per output, a class or a list of classes. A filter puts the classes left out into one more target.",
    )
    epochs: int | None = None
    recipe: dict[str, Any] = setting({}, "The keys in which the recipe differs from the operation's own.")
    keep: str | None = setting(None, "Which epoch joins: best (the default), last or coverage.")
    emphasis: dict[str, float] = setting({}, "Per class, how much its inputs weigh in the loss.")
    training: TrainingData = field(default_factory=TrainingData)


@dataclass
class Step(Options):
    """One entry of a config's ``grow``."""

    operation: str = "???"

    def given(self) -> dict[str, Any]:
        """The options that are set."""
        unset = Options()
        values = {field.name: getattr(self, field.name) for field in fields(unset)}
        return {key: value for key, value in values.items() if value != getattr(unset, key)}


@dataclass
class RunSettings(TrainerSettings):
    """A whole config."""

    out: str = setting("runs/CONFIG", "The folder of the society, the resolved config and the results.")
    profile: str | None = setting(
        None, "One of the config's `profiles`. The paper's experiments have paper, long, cpu and smoke."
    )
    share: bool = setting(
        False,
        "Copy a chart, in place of training it, if a run in a folder beside `out` has trained the very same.",
    )
    include: list[str] = setting(
        [], "Configs that are run first, in folders beside `out`, and whose active members join this society."
    )
    data: DataSettings = field(default_factory=DataSettings)
    charts: dict[str, ChartSettings] = setting(
        {},
        "By name, each with any of targets, network, epochs, recipe, keep, training, average, views, heads.",
    )
    network: dict[str, Any] = setting(
        {"name": "fast"},
        "For the charts that give none of their own. trainer.max_epochs overrides every chart's epochs.",
    )
    epochs: int = 10
    recipe: Recipe = field(default_factory=Recipe)
    average: bool = setting(False, "Add the best means of each chart's weights.")
    heads: bool = setting(False, "Add heads on each chart's embeddings.")
    views: list[str] = setting([], "Add views of each chart's best networks: mirror, shift or both.")
    compile: bool = setting(
        False, "Train the charts under torch.compile. They are stored and run as plain networks all the same."
    )
    folds: int | None = setting(
        None,
        "Hold nothing out: train each chart on this many folds of the training and validation rows together.",
    )
    grow: list[Step] = setting(
        [], "Steps taken in order once the charts are trained, each an `operation` with its settings."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.folds is not None and not 2 <= self.folds <= MAX_FOLDS:
            raise LogifoldError(f"`folds` must be from 2 to {MAX_FOLDS}, not {self.folds}.")
        trains = any(getattr(all_operations().get(step.operation), "trains", False) for step in self.grow)
        if self.folds and (trains or self.include):
            raise LogifoldError(
                "With `folds` every row is a validation row, so `include` and the steps of `grow` that train "
                "would be judged on rows that they have seen. Leave out either."
            )
