"""The charts of a config: checked before any is trained, then trained resumably."""

import shutil
import time
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from logifold.errors import LogifoldError
from logifold.runs.loggers import open_logger
from logifold.runs.settings import read_settings
from logifold.runs.trainers import make_trainer
from logifold.training.recipe import Recipe

if TYPE_CHECKING:
    from logifold.cli.commands.run import Settings
    from logifold.data.images import ImageData
    from logifold.society.society import Society

#: The Trainer's arguments that change how a run looks but not what it learns.
_COSMETIC = ("enable_progress_bar", "enable_model_summary", "log_every_n_steps", "profiler")


@dataclass
class TrainingData:
    """One chart's departures from the settings under ``data``."""

    #: Train on this many rows, drawn at random from the chart's flat target.
    rows: int | None = None
    batch_size: int | None = None
    shift: int | None = None
    flip: bool | None = None
    cutout: int | None = None

    def batching(self, data: "ImageData") -> "ImageData":
        """The data with these batches and this augmentation. The caller chooses the ``rows``."""
        own = {key: value for key, value in asdict(self).items() if key != "rows" and value is not None}
        return data.replace(**own)


@dataclass
class ChartSettings:
    """One entry of ``charts``. What is left out is taken from the top of the config."""

    #: Per output, a class or a list of classes. The default is one output per class.
    targets: list[Any] | None = None
    network: dict[str, Any] | None = None
    epochs: int | None = None
    #: The keys that differ from the config's recipe.
    recipe: dict[str, Any] = field(default_factory=dict)
    #: As Harvest takes it: a count of best epochs, a least accuracy, or any of best, every and above.
    keep: Any = None
    training: TrainingData = field(default_factory=TrainingData)


@dataclass(frozen=True)
class Plan:
    """One chart with nothing left out. Equal plans on equal data are the same run."""

    name: str
    targets: list[list[Any]]
    network: dict[str, Any]
    epochs: int
    recipe: Recipe
    keep: Any
    training: TrainingData


def check_class_names(names: Any, key: str) -> None:
    """Refuse class names that YAML has already turned into something else, as it does `no` and `010`."""
    if isinstance(names, list):
        for name in names:
            check_class_names(name, key)
    elif names is not None and not isinstance(names, str):
        raise LogifoldError(
            f"`{key}` holds {names!r}, which YAML did not read as text. Put class names in quotes."
        )


def plan_charts(settings: "Settings", data: "ImageData") -> list[Plan]:
    """Check every chart, so that a mistake in the last does not wait for the first to train."""
    from logifold.models import build_network, describe_network
    from logifold.society.admission.keep import Keep
    from logifold.society.member import check_name
    from logifold.voting.targets import Atlas, name_targets, resolve_targets

    make_trainer(settings.trainer)
    plans, atlas = [], {}
    for name, chart in settings.charts.items():
        check_class_names(chart.targets, f"charts.{name}.targets")
        atlas[name] = resolve_targets(data.classes, chart.targets, check_name(name, "chart"))
        network = {**(chart.network or settings.network), "outputs": len(atlas[name]), "shape": data.shape}
        network = (
            describe_network(build_network({"name": settings.network.get("name"), **network})) or network
        )
        epochs = settings.trainer.get("max_epochs", settings.epochs if chart.epochs is None else chart.epochs)
        if not isinstance(epochs, int) or epochs < 1 or (chart.training.rows or 1) < 1:
            raise LogifoldError(f"Chart {name!r} must train for one epoch or more, on one row or more.")
        Keep.parse(chart.keep)
        recipe = read_settings(Recipe, [], asdict(settings.recipe), chart.recipe)
        targets = name_targets(data.classes, atlas[name])
        plans.append(Plan(name, targets, network, epochs, recipe, chart.keep, chart.training))
    if not settings.grow and not settings.include:
        Atlas(tuple(data.classes), atlas).require_cover()
    return plans


def learning_arguments(settings: "Settings") -> dict[str, Any]:
    """The Trainer's arguments that may change what a chart learns."""
    return {key: value for key, value in settings.trainer.items() if key not in _COSMETIC}


def train_chart(plan: Plan, society: "Society", data: "ImageData", settings: "Settings") -> None:
    """Train and harvest one chart, from its last checkpoint if any, unless it is finished or shared."""
    import torch
    from lightning import seed_everything
    from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

    from logifold.files import fingerprint
    from logifold.models import build_network, prime_network
    from logifold.runs.finishing import console
    from logifold.runs.sharing import Sharing
    from logifold.society.member import Lineage
    from logifold.training.chart import Chart
    from logifold.training.harvest.callback import Harvest
    from logifold.training.ranks import on_rank_zero

    arguments, sharing = learning_arguments(settings), Sharing(society, data, settings)
    source = {key: getattr(data, key) for key in ("batch_size", "shift", "flip", "cutout")}
    run_id = fingerprint([asdict(plan), source, data.train.sample_ids, settings.seed, arguments])
    if run_id in society.read_note("finished"):
        return
    folder = settings.folder / "checkpoints" / run_id

    def finish(outcome: str) -> None:
        with society.edit_note("finished") as finished:
            finished[run_id] = plan.name
        shutil.rmtree(folder, ignore_errors=True)
        console().print(f"{plan.name}: {outcome}", soft_wrap=True)

    def copy() -> bool:
        if (found := sharing.copy_chart(plan, run_id)) is not None:
            finish(f"copied from {found.path}")
        return found is not None

    # A chart that has begun here goes on, so that its members all come from one training.
    if settings.share and sharing.agree(lambda: not (folder / "latest.ckpt").exists() and copy()):
        return
    seed_everything(int(fingerprint([plan.name, settings.seed])[:7], 16), verbose=False)
    chart = Chart(build_network(plan.network), data.classes, plan.targets, recipe=plan.recipe)
    rows = (chart.owner[data.train.labels] >= 0).nonzero().squeeze(1)
    rows = rows[torch.randperm(len(rows))[: plan.training.rows]]
    data = plan.training.batching(data).replace(train=data.train.select(rows))
    prime_network(chart.net, data.train.images[:5000] / 255)

    lineage = Lineage(
        "harvest", settings={"recipe": asdict(plan.recipe), "rows": len(rows), "seed": settings.seed}
    )
    harvest = Harvest(society, plan.name, keep=plan.keep)._as(run_id, lineage)
    checkpoint = ModelCheckpoint(folder, "latest", enable_version_counter=False)
    resume = folder / "latest.ckpt" if (folder / "latest.ckpt").exists() else None

    def save_early(trainer: Any, *_: Any) -> None:
        # Before the epoch joins too, so that a kill just after that does not train it a second time.
        if trainer.is_last_batch:
            trainer.save_checkpoint(folder / "latest.ckpt")

    callbacks = [harvest, LambdaCallback(on_train_batch_end=save_early), checkpoint]
    start = time.monotonic()
    with open_logger(settings, plan.name) as logger:
        fixed = {"max_epochs": plan.epochs, "callbacks": callbacks, "enable_checkpointing": True}
        trainer = make_trainer(settings.trainer, logger=logger, **fixed)
        trainer.fit(chart, datamodule=data, ckpt_path=resume, weights_only=True)

    def conclude() -> None:
        sharing.record(plan, run_id, harvest.state_dict()["seconds"])
        accuracy = float(trainer.callback_metrics.get("val/accuracy", "nan"))
        finish(f"{accuracy:.2%} on validation after {time.monotonic() - start:.0f} s")

    on_rank_zero(trainer, conclude)
