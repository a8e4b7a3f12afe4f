"""Train the charts of a config, harvest them into a society, and test it.

CONFIG is a shipped name, such as quickstart, fashion_mnist or cifar10, or a YAML file. Run it again with
the same `out` to resume: finished charts and steps are not done twice. A config may start from others,
which it lists under `base`, and may hold `profiles`: further settings by name."""

from dataclasses import asdict, dataclass, field
from typing import Any

from omegaconf import OmegaConf

from logifold.data.settings import DataSettings
from logifold.runs.charts import ChartSettings
from logifold.runs.profiles import read_run
from logifold.runs.settings import literal
from logifold.runs.steps import Step
from logifold.runs.trainers import TrainerSettings
from logifold.training.recipe import Recipe

ARGUMENTS = ("CONFIG",)


@dataclass
class Settings(TrainerSettings):
    #: The folder of the society, the resolved config and the results.
    out: str = "runs/CONFIG"
    #: One of the config's `profiles`. The paper's experiments have paper, cpu and smoke.
    profile: str | None = None
    #: Copy a chart, in place of training it, if a run in a folder beside `out` has trained the very same.
    share: bool = False
    #: Configs that are run first, in folders beside `out`, and whose active members join this society.
    include: list[str] = field(default_factory=list)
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
    settings = read_run(Settings, config, overrides)

    from logifold.runs.building import Run
    from logifold.runs.finishing import evaluate_society

    run = Run.checked(config, settings)
    resolved = OmegaConf.to_yaml(literal(asdict(settings))).encode()
    evaluate_society(run.build(), run.data, settings, extra={"config.yaml": resolved})
