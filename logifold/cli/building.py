"""From a config to its society: the configs that it includes, then its charts, its steps and its test."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only
from omegaconf import OmegaConf

from logifold.cli.charts import plan_charts, train_chart
from logifold.cli.config import RunSettings
from logifold.cli.data_record import remember_data
from logifold.cli.finishing import check_results, deliver
from logifold.cli.loggers import group_name, open_logger
from logifold.cli.profiles import read_run
from logifold.cli.settings import literal
from logifold.cli.sharing import Plan, Sharing, require_includable
from logifold.cli.steps import check_steps, take_steps
from logifold.cli.trainers import TrainerSettings, voting_trainer
from logifold.data.images import ImageData
from logifold.data.load import load_data
from logifold.errors import LogifoldError
from logifold.members.runner import Build
from logifold.society.membership import Committee
from logifold.society.society import Society
from logifold.training.folds import Folds
from logifold.training.module import LogifoldModule
from logifold.training.ranks import on_rank_zero
from logifold.training.wandb.artifacts import log_society

#: What an included config takes from the run that includes it, besides the data's root and held-out rows.
_PASSED_ON = ("profile", "share", "seed", "compile", "trainer", "logger", "wandb")


@dataclass
class Run:
    """A config with its data, and the runs that it includes by their names."""

    settings: RunSettings
    data: ImageData
    plans: list[Plan]
    included: dict[str, "Run"]

    @classmethod
    def checked(cls, config: str, settings: RunSettings, within: tuple[Path, ...] = ()) -> "Run":
        """Load the data and make every check that needs no training. Nothing is written."""
        if not settings.charts and not settings.include:
            raise LogifoldError(
                f"The config {config!r} has no `charts`. Name at least one, as in charts: {{first: {{}}}}."
            )
        if (folder := settings.folder.resolve()) in within:
            raise LogifoldError(
                f"The included {config!r} would run in {folder}, as does a config that includes it. "
                "Take it out of `include`, or choose another `out`."
            )
        data = load_data(settings.data)
        included = {}
        goal = settings.make_rule().goal
        goal.cost_matrix(data.classes), goal.shares(data.classes)
        plans = plan_charts(settings, data)
        for other in settings.include:
            name = Path(other).stem
            own = asdict(settings)
            if name in included or name in settings.charts:
                raise LogifoldError(f"The name {name!r} is used twice. Rename the chart or the config.")
            passed = {key: own[key] for key in _PASSED_ON} | {"out": str(folder.parent / name)}
            passed["data"] = {key: own["data"][key] for key in ("root", "val", "test", "seed")}
            theirs = read_run(type(settings), other, [], passed)
            included[name] = cls.checked(other, theirs, (*within, folder))
            require_includable(name, included[name].data, data)
        # To the steps, an included society is one run that knows its own classes.
        known = {name: [[own] for own in run.data.classes] for name, run in included.items()}
        check_steps(settings.grow, known | {plan.name: plan.targets for plan in plans}, data, settings)
        return cls(settings, data, plans, included)

    def build(self) -> Society:
        """Do whatever an earlier run with the same ``out`` has not finished."""
        settings = self.settings
        data = self.data
        society = Society(settings.folder / "society", data.classes, seed=settings.seed)
        folds = Folds(society, data.pooled(), settings.folds, seed=settings.seed) if settings.folds else None
        if (validation := society.validation) is not None and folds is None:
            validation.require_same(
                data.val.labels, data.val.sample_ids, [*self.included, *settings.charts][0]
            )
        remember_data(society, settings.data)
        society.metric = settings.metric
        for name, run in self.included.items():
            if f"include {name}" not in society.read_note("finished"):
                Sharing(society, data, settings).include(name, run.build(), run.data)
        for plan in self.plans:
            if folds is None:
                train_chart(plan, society, data, settings)
            for fold in folds or ():
                train, val = (part.dataset.select(part.indices) for part in (fold.train, fold.val))  # type: ignore[attr-defined]
                train_chart(plan, society, data.replace(train=train, val=val), settings, fold)
        take_steps(society, data, settings)
        return society


def run_config(config: str, *overrides: str) -> Society:
    """Do what `logifold run` does with a shipped name or a YAML file, and any ``key=value`` settings."""
    settings = read_run(RunSettings, config, overrides)
    run = Run.checked(config, settings)
    extra = {"config.yaml": OmegaConf.to_yaml(literal(asdict(settings))).encode()}
    rank_zero_only(check_results)(settings, extra=extra)
    society = run.build()
    evaluate_society(society, run.data, settings, extra=extra)
    return society


def evaluate_society(
    society: Society,
    data: ImageData,
    settings: TrainerSettings,
    committee: Committee = None,
    extra: Mapping[str, bytes] | None = None,
    build: Build | None = None,
) -> None:
    """Test the society on the data's test split, and `deliver` on rank 0."""
    module = LogifoldModule(
        society, settings.make_rule(), settings.accuracy, committee, build, log_inputs=settings.wandb.inputs
    )
    with open_logger(settings, "evaluation") as logger:
        trainer = voting_trainer(settings.trainer, logger=logger)
        trainer.test(module, datamodule=data, verbose=False)

        def conclude() -> None:
            if module.evaluation is None:
                return
            deliver(module.evaluation, settings, extra=extra)
            if settings.wandb.artifact and isinstance(logger, WandbLogger):
                log_society(logger, society, group_name(settings), log_inputs=settings.wandb.inputs)

        on_rank_zero(trainer, conclude)
