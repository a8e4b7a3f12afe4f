"""Steps that grow a society, as `logifold grow` and a config's ``grow`` list give them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from typing import TYPE_CHECKING, Any

from logifold.errors import LogifoldError, listing, suggestion
from logifold.runs.charts import TrainingData, check_class_names
from logifold.runs.loggers import open_logger
from logifold.runs.settings import read_settings
from logifold.runs.trainers import TrainerSettings, make_trainer, trainer_arguments
from logifold.training.recipe import Recipe

if TYPE_CHECKING:
    from logifold.data.images import ImageData
    from logifold.evolution.engine.training import Training
    from logifold.society.society import Society

_TRAINING = ("name", "epochs", "recipe", "keep", "emphasis", "training")
_SPECIALIST = ("parent", "targets", "frozen", "balance", "head", *_TRAINING)
#: The settings that each operation takes. Those that take `training` need the data.
OPERATIONS = {
    "specialize": _SPECIALIST,
    "filter": _SPECIALIST,
    "migrate": ("parent", "accuracy", "times", *_TRAINING),
    "marry": ("members", "targets", *_TRAINING),
    "clone": ("parent", *_TRAINING),
    "fine_tune": ("parent", "adversarial", *_TRAINING),
    "widen": ("parent", "factor", "head", *_TRAINING),
    "scale": ("parent", "factor", "head", "name", "training"),
    "evolve": ("minutes", "epochs", "name", "recipe", "emphasis", "training"),
    "battle": ("accuracy", "members"),
    "committee": ("name", "members", "fine"),
    "activate": ("members",),
    "deactivate": ("members",),
    "remove": ("members",),
}
_REQUIRED = {"filter": "targets", "committee": "name"} | dict.fromkeys(
    ("marry", "activate", "deactivate", "remove"), "members"
)


@dataclass
class GrowingSettings(TrainerSettings):
    """What the commands that grow a society share."""

    #: The folder of the logs.
    out: str = "results"
    #: Always glued: give another rule to `logifold evaluate`.
    rule: str = "glued"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rule != "glued":
            raise LogifoldError("Growing a society takes no `rule`. Give it to `logifold evaluate`.")


@dataclass
class Options:
    """An operation's settings. What is left out is the operation's default."""

    #: The name of the child, or of the committee.
    name: str | None = None
    #: A member, or a run or committee whose best member is meant. By default the best active one.
    parent: str | None = None
    #: Members or runs: the parents of a marriage, or those whom the operation concerns.
    members: list[Any] | None = None
    #: Per output, a class or a list of classes. A filter puts the classes left out into one more target.
    targets: list[Any] | None = None
    #: Whether a specialist or filter trains its last layer alone. It does by default.
    frozen: bool | None = None
    #: Train a specialist or filter on equally many rows of each target.
    balance: bool | None = None
    #: The last layer, if it is not found by itself.
    head: str | None = None
    #: The wanted accuracy of a migration or battle, 0.95 by default.
    accuracy: float | None = None
    #: Migrations in a row.
    times: int | None = None
    #: By how much to widen or scale, 2 by default.
    factor: float | None = None
    #: For fine_tune, the step of the fast gradient sign method.
    adversarial: float | None = None
    #: Put only fine charts in the committee.
    fine: bool | None = None
    #: For evolve, the budget unless `epochs` is.
    minutes: float | None = None
    epochs: int | None = None
    #: The keys in which the recipe differs from the operation's own.
    recipe: dict[str, Any] = field(default_factory=dict)
    #: Which epoch joins: best (the default), last or coverage.
    keep: str | None = None
    #: Per class, how much its inputs weigh in the loss.
    emphasis: dict[str, float] = field(default_factory=dict)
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


def check_step(step: Step, classes: Sequence[Any]) -> None:
    """Make every check that needs no member."""
    from logifold.evolution.checks import check_budget, check_numbers
    from logifold.society.member import check_name
    from logifold.voting.targets import resolve_targets

    operation, given = step.operation, step.given()
    if operation not in OPERATIONS:
        raise LogifoldError(f"There is no operation {operation!r}. {suggestion(operation, OPERATIONS)}")
    if unused := [key for key in given if key not in OPERATIONS[operation]]:
        raise LogifoldError(
            f"{operation} takes no {listing(unused)}, only {listing(OPERATIONS[operation], 20)}."
        )
    if operation in _REQUIRED and not given.get(_REQUIRED[operation]):
        raise LogifoldError(f"{operation} needs the setting `{_REQUIRED[operation]}`.")
    if operation == "evolve":
        check_budget(step.minutes, step.epochs)
    if operation == "marry" and len(step.members or []) < 2:
        raise LogifoldError("marry needs two `members` or more.")
    check_numbers(operation, **given)
    check_class_names(step.members, "members")
    if classes and isinstance(classes[0], str):
        check_class_names(step.targets, "targets")
    resolve_targets(classes, _targets(step, classes), check_name(step.name or operation))
    read_settings(Recipe, [], step.recipe)
    if wrong := [name for name, weight in step.emphasis.items() if name not in classes or not weight > 0]:
        raise LogifoldError(f"`emphasis` maps classes to positive weights, which {listing(wrong)} breaks.")


def _targets(step: Step, classes: Sequence[Any]) -> Any:
    if step.operation != "filter":
        return step.targets
    from logifold.evolution.operations.specialists import filter_targets

    return filter_targets(classes, step.targets or [])


def check_steps(
    steps: Sequence[Step], charts: Mapping[str, Any], data: "ImageData", settings: TrainerSettings
) -> None:
    """Check a config's steps, and name the unnamed, so that no mistake waits for the charts to train.

    ``charts`` gives the targets of each run that the steps will find, by its name.
    """
    from logifold.voting.targets import Atlas, resolve_targets

    names = set(charts)
    atlas = {name: resolve_targets(data.classes, targets, name) for name, targets in charts.items()}
    for number, step in enumerate(steps, 1):
        try:
            check_step(step, data.classes)
            for name in filter(None, [step.parent, *(step.members or [])]):
                if not {name, name.rpartition("/")[0]} & names:
                    raise LogifoldError(
                        f"No earlier chart or step is named {name!r}. {suggestion(name, sorted(names))}"
                    )
            if "training" in OPERATIONS[step.operation]:
                step.name = step.name or f"{step.operation}-{number}"
                _training(step, data, settings, False)
            if step.name in names and step.operation not in ("committee", "evolve"):
                raise LogifoldError(f"The name {step.name!r} is used twice. Choose another.")
        except LogifoldError as error:
            raise LogifoldError(f"Step {number} of `grow`: {error}") from error
        names |= {step.name or "", *(f"{step.name}-{time}" for time in range(1, min(step.times or 1, 1000)))}
        if step.targets or step.operation == "evolve":
            atlas[f"step {number}"] = resolve_targets(data.classes, _targets(step, data.classes), "")
    Atlas(tuple(data.classes), atlas).require_cover()


def take_steps(
    steps: Sequence[Step], society: "Society", data: "ImageData", settings: TrainerSettings
) -> None:
    """Take a config's steps in order, leaving out those that an earlier run has finished."""
    from logifold.files import fingerprint

    if not steps:
        return
    key, agree = "", _training(Step(), data, settings, False)._on_rank_zero
    for step in steps:
        # A step is the same one only after the same steps.
        key = fingerprint([key, step.operation, {**asdict(step), "seed": settings.seed}])
        if key in society.read_note("finished"):
            continue
        if "training" in OPERATIONS[step.operation]:
            train_step(step, society, data, settings)
        else:
            agree(partial(choose_step, step, society))

        def finish(key: str = key, step: Step = step) -> None:
            with society.edit_note("finished") as finished:
                finished[key] = step.name or step.operation

        agree(finish)


def train_step(step: Step, society: "Society", data: "ImageData", settings: TrainerSettings) -> None:
    """Carry out an operation that runs networks, and say what came of it."""
    from logifold import evolution

    options = {key: value for key, value in step.given().items() if key not in _TRAINING[1:]}
    with open_logger(settings, step.name or step.operation) as logger:
        training = _training(step, data, settings, logger)
        if step.operation == "evolve":
            records = evolution.evolve(society, training, epochs=step.epochs, say=_say, **options)
            kept = sum(record["kept"] for record in records)
            training._on_rank_zero(
                lambda: _say(
                    f"{kept} of {len(records)} children kept; {len(society.active)} charts are active."
                )
            )
            return
        if step.operation == "marry":
            options["parents"] = options.pop("members")
        operation = getattr(evolution, "add_filter" if step.operation == "filter" else step.operation)
        child = operation(society, training, **options)
        accuracy, seconds = society.evidence([child.name]).accuracy(child.name), child.lineage.cost["seconds"]
        training._on_rank_zero(
            lambda: _say(f"{child.name}: {accuracy:.2%} on validation after {seconds:.0f} s")
        )


def choose_step(step: Step, society: "Society") -> None:
    """Carry out an operation that only chooses among the members."""
    from logifold.evolution.operations.selection import WANTED_ACCURACY, battle, fine_charts

    chosen = (step.members or []) if step.operation == "remove" else society.select(step.members)
    if step.operation == "battle":
        losers = battle(society, WANTED_ACCURACY if step.accuracy is None else step.accuracy, chosen)
        _say(f"The battle deactivated {listing(losers) or 'no chart'}.")
    elif step.operation == "committee":
        society.save_committee(step.name or "", fine_charts(society, chosen) if step.fine else chosen)
    elif step.operation == "remove":
        society.remove(chosen)
    else:
        society.set_active(chosen, step.operation == "activate")
        society.record_event(
            f"{listing(chosen)} became {'active' if step.operation == 'activate' else 'inactive'}."
        )
    _say(f"{len(society.active)} of {len(society)} members are active.")


def _training(step: Step, data: "ImageData", settings: TrainerSettings, logger: Any) -> "Training":
    import torch

    from logifold.evolution.engine.training import Training

    make_trainer(settings.trainer)
    data = step.training.batching(data)
    if (rows := step.training.rows) is not None:
        order = torch.randperm(len(data.train), generator=torch.Generator().manual_seed(settings.seed))
        data = data.replace(train=data.train.select(order[: max(rows, 0)]))
    return Training(
        data,
        epochs=None if step.operation == "evolve" else step.epochs,
        recipe={key: getattr(read_settings(Recipe, [], step.recipe), key) for key in step.recipe},
        trainer={**trainer_arguments(settings.trainer), "logger": logger},
        keep=step.keep or "best",
        emphasis=dict(step.emphasis.items()),
        seed=settings.seed,
    )


def _say(text: str) -> None:
    print(text, flush=True)
