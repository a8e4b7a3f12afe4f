"""Train the charts of a config, harvest them into a society, and test it.

CONFIG is a shipped name, such as quickstart, fashion_mnist or cifar10, or a YAML file. Run it again with
the same `out` to resume: finished charts and steps are not done twice."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from logifold.cli.charts import ChartSettings
from logifold.cli.growing import Step, check_steps, take_steps
from logifold.cli.settings import read_config, read_settings
from logifold.cli.trainers import TrainerSettings
from logifold.data.settings import DataSettings
from logifold.errors import LogifoldError
from logifold.training.recipe import Recipe

ARGUMENTS = ("CONFIG",)


@dataclass
class Settings(TrainerSettings):
    #: The folder of the society, the resolved config and the results.
    out: str = "runs/CONFIG"
    data: DataSettings = field(default_factory=DataSettings)
    #: By name, each with any of targets, network, epochs, recipe, keep and training.
    charts: dict[str, ChartSettings] = field(default_factory=dict)
    #: For the charts that give none of their own. trainer.max_epochs overrides every chart's epochs.
    network: dict[str, Any] = field(default_factory=lambda: {"name": "fast"})
    epochs: int = 10
    recipe: Recipe = field(default_factory=Recipe)
    #: Steps taken in order once the charts are trained, each an `operation` with its settings.
    grow: list[Step] = field(default_factory=list)


def main(config: str, overrides: list[str]) -> None:
    settings = read_settings(Settings, overrides, {"out": f"runs/{Path(config).stem}"}, read_config(config))
    if not settings.charts:
        raise LogifoldError(
            f"The config {config!r} has no `charts`. Name at least one, as in charts: {{first: {{}}}}."
        )

    from logifold.cli.charts import plan_charts, train_chart
    from logifold.cli.finishing import evaluate_society
    from logifold.cli.origin import remember_data
    from logifold.data.load import load_data
    from logifold.society.society import Society

    data = load_data(settings.data)
    plans = plan_charts(settings, data)
    check_steps(settings.grow, plans, data, settings)
    society = Society(settings.folder / "society", data.classes, seed=settings.seed)
    if (validation := society._store.validation) is not None:
        validation.require_same(data.val.labels, data.val.sample_ids, plans[0].name)
    remember_data(society, settings.data)
    for plan in plans:
        train_chart(plan, society, data, settings)
    take_steps(settings.grow, society, data, settings)
    resolved = OmegaConf.to_yaml(asdict(settings)).encode()
    evaluate_society(society, data, settings, extra={"config.yaml": resolved})
