"""The charts of a config: checked before any is trained, then trained resumably."""

import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch
from lightning import seed_everything
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from logifold.cli.config import RunSettings
from logifold.cli.finishing import console
from logifold.cli.loggers import open_logger
from logifold.cli.settings import read_settings
from logifold.cli.sharing import Plan, Sharing, learning_arguments, mark_finished
from logifold.cli.trainers import make_trainer
from logifold.data.images import ImageData
from logifold.errors import LogifoldError
from logifold.files import fingerprint
from logifold.members.member import Lineage, check_name
from logifold.models import build_network, describe_network, prime_network
from logifold.models.views import plan_views
from logifold.society.folds import Fold
from logifold.society.keep import Keep
from logifold.society.society import Society
from logifold.training.chart import Chart
from logifold.training.harvest import Harvest
from logifold.training.ranks import on_rank_zero
from logifold.training.recipe import Recipe
from logifold.voting.targets import Atlas, name_targets, resolve_targets


def check_class_names(names: Any, key: str) -> None:
    """Refuse class names that YAML has already turned into something else, as it does `no` and `010`."""
    if isinstance(names, list):
        for name in names:
            check_class_names(name, key)
    elif names is not None and not isinstance(names, str):
        raise LogifoldError(
            f"`{key}` holds {names!r}, which YAML did not read as text. Put class names in quotes."
        )


def plan_charts(settings: RunSettings, data: ImageData) -> list[Plan]:
    """Check every chart, so that a mistake in the last does not wait for the first to train."""
    make_trainer(settings.trainer)
    plans = []
    atlas = {}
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
        Keep.parse(chart.keep, settings.metric)
        recipe = read_settings(Recipe, [], asdict(settings.recipe), chart.recipe)
        targets = name_targets(data.classes, atlas[name])
        options = {
            key: getattr(settings if getattr(chart, key) is None else chart, key)
            for key in ("average", "views", "heads")
        }
        plan_views(options["views"])
        # A chart that chooses nothing by the metric need not train again when the metric changes.
        chooses = chart.keep is not None or any(options.values())
        options["metric"] = settings.metric if chooses and settings.metric != "accuracy" else None
        plans.append(Plan(name, targets, network, epochs, recipe, chart.keep, chart.training, options))
    if not settings.grow and not settings.include:
        Atlas(tuple(data.classes), atlas).require_cover()
    return plans


def train_chart(
    plan: Plan, society: Society, data: ImageData, settings: RunSettings, fold: Fold | None = None
) -> None:
    """Train and harvest one chart, from its last checkpoint if any, unless it is finished or shared."""
    arguments = learning_arguments(settings)
    sharing = Sharing(society, data, settings)
    source = {key: getattr(data, key) for key in ("batch_size", "shift", "flip", "cutout")}
    run_id = fingerprint([asdict(plan), source, data.train.sample_ids, settings.seed, arguments])
    if run_id in society.read_note("finished"):
        return
    folder = settings.folder / "checkpoints" / run_id
    title = plan.name if fold is None else f"{plan.name}, fold {fold.number}"

    def finish(outcome: str) -> None:
        mark_finished(society, run_id, plan.name)
        with suppress(OSError):
            (folder / "latest.ckpt").unlink(missing_ok=True)
            folder.rmdir()
        console().print(f"{title}: {outcome}", soft_wrap=True)

    def copy() -> bool:
        if (found := sharing.copy_chart(plan, run_id)) is not None:
            finish(f"copied from {found.path}")
        return found is not None

    # A chart that has begun here goes on, so that its members all come from one training.
    shares = settings.share and fold is None and plan.is_shareable
    if shares and sharing.agree(lambda: not (folder / "latest.ckpt").exists() and copy()):
        return
    seed_everything(int(fingerprint([title, settings.seed])[:7], 16), verbose=False)
    chart = Chart(build_network(plan.network), data.classes, plan.targets, recipe=plan.recipe)
    rows = (chart.owner[data.train.labels] >= 0).nonzero().squeeze(1)
    rows = rows[torch.randperm(len(rows))[: plan.training.rows]]
    data = plan.training.batching(data).replace(train=data.train.select(rows))
    prime_network(chart.net, data.train.images[:5000] / 255)
    if settings.compile:
        chart.net.compile()

    # A config makes the members that it names, as the paper's experiments need.
    options: dict[str, Any] = {"average": False, "heads": False} | plan.options
    harvest = Harvest(society, plan.name, keep=plan.keep, fold=fold, **options)
    harvest.planned_run_id = run_id
    harvest.options.recipe = asdict(plan.recipe)
    harvest.options.lineage = Lineage("harvest", settings={"rows": len(rows), "seed": settings.seed})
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
        if fold is None:
            sharing.record(plan, run_id, harvest.state_dict()["seconds"])
        accuracy = float(trainer.callback_metrics.get("val/accuracy", "nan"))
        finish(f"{accuracy:.2%} on validation after {time.monotonic() - start:.0f} s")

    on_rank_zero(trainer, conclude)
