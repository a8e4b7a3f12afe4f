"""Choose a few members, their order and their exits, and save them as a committee.

The members are timed on this machine, on a batch of the society's data. Vote with the result by giving
committee=NAME to evaluate, predict or export."""

import json
from dataclasses import asdict, dataclass, field
from math import prod
from typing import TYPE_CHECKING, Any, TypeVar

import logifold
from logifold.cli.named_models import read_build, running
from logifold.cli.vote_settings import RuleSettings, check_folder
from logifold.data.settings import DataSettings
from logifold.errors import LogifoldError
from logifold.setting import setting

if TYPE_CHECKING:
    from logifold.deploy.compression import Compression
    from logifold.society.membership import Committee

ARGUMENTS = ("SOCIETY",)

T = TypeVar("T", bound="Sampling")


@dataclass
class Sampling(RuleSettings):
    """What a command takes that runs a society's networks on one batch."""

    build: dict[str, str] = setting(
        {},
        "For each run whose network the society cannot rebuild: build.RUN=module:function, timm:NAME or "
        "hf:NAME.",
    )
    shape: list[int] | None = setting(
        None, "In place of data: the shape of one float32 input, such as [3,32,32]."
    )
    data: DataSettings = field(default_factory=DataSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shape is not None and not (self.shape and min(self.shape) > 0 and prod(self.shape) <= 2**22):
            raise LogifoldError(
                f"`shape` takes positive sizes, of {2**22:,} values at most, not {self.shape}."
            )


@dataclass
class Settings(Sampling):
    name: str = setting("fast", "The committee to save. It replaces any of that name.")
    loss: float | None = setting(
        None, "The accuracy that may be lost, as a fraction. The default is 0.001, unless there is a budget."
    )
    budget: float | None = setting(None, "The milliseconds that an input may take on average.")
    batch: int = setting(1024, "How many inputs will be voted on at a time.")
    committee: str | None = setting(
        None, "A saved committee or a run, to choose from in place of all the active members."
    )
    device: str = setting("cpu", "Where to time the members, such as cuda:0.")
    out: str | None = setting(None, "A folder for compression.json, which holds the table.")
    seed: int = 0

    def __post_init__(self) -> None:
        from logifold.deploy.compression import Aim

        super().__post_init__()
        Aim(self.loss, self.budget, self.batch)
        if self.out is not None:
            check_folder(self.out)


def main(path: str, overrides: list[str]) -> None:
    from logifold.cli.finishing import console
    from logifold.deploy import compress
    from logifold.report.output_folder import fill_folder, require_free

    society = logifold.Society(path)
    settings = read_sampling(Settings, society, overrides)
    if settings.out is not None:
        require_free(check_folder(settings.out), {"compression.json": None})
    inputs, build = sample(settings, society, settings.committee)
    goal = {key: getattr(settings, key) for key in ("loss", "budget", "batch", "committee", "device", "seed")}
    with running("A network", "Check that the inputs are like those it was trained on."):
        result = compress(society, inputs, settings.name, build=build, rule=settings.make_rule(), **goal)
    _print(result)
    rule = society.fit(settings.make_rule(), settings.accuracy, settings.name).summary()
    if accepting := rule.get("promise") or rule.get("estimated_threshold"):
        console().print(accepting["message"])
    if settings.out is not None:
        text = json.dumps(asdict(result) | rule, indent=1, ensure_ascii=False)
        fill_folder(check_folder(settings.out), {"compression.json": text.encode()})


def read_sampling(schema: type[T], society: "logifold.Society", overrides: list[str]) -> T:
    """The settings, with the data of the society's run unless ``shape`` stands in for data."""
    from logifold.cli.data_record import read_over_data, require_data

    settings = read_over_data(schema, society, overrides)
    if settings.shape is None:
        require_data(society, overrides, "Give the shape of one input, as in shape=[3,32,32], or data=NAME.")
    return settings


def sample(
    settings: Sampling, society: "logifold.Society", committee: "Committee"
) -> tuple[Any, dict[str, Any]]:
    """A batch of inputs, and the networks that the user names."""
    import torch

    from logifold.data.load import load_data

    members = society.members
    voters = [members[name] for name in society.select(committee) if members[name].weights is not None]
    build = read_build(settings.build, society, voters)
    if settings.shape is not None:
        return torch.rand(settings.data.batch_size, *settings.shape), build
    data = load_data(settings.data)
    return data.val.images[: data.batch_size] / 255, build


def _print(result: "Compression") -> None:
    from rich.table import Table

    from logifold.cli.finishing import console
    from logifold.report.words import figure

    title = f"Cascades of {result.n_members} members, on {result.n_rows:,} validation rows"
    table = Table("", "members", "ms per input", "speed-up", "expected loss", result.metric, title=title)
    for choice in result.choices:
        table.add_row(
            "chosen" if choice == result.chosen else "",
            str(len(choice.members)),
            f"{choice.milliseconds:.3g}",
            f"{result.milliseconds / choice.milliseconds:.1f}",
            f"{choice.loss:.4f}" if result.metric == "log_loss" else f"{100 * choice.loss:.2f} points",
            figure(result.metric, choice.accuracy),
        )
    table.add_row(
        "all",
        str(result.n_members),
        f"{result.milliseconds:.3g}",
        "1.0",
        "",
        figure(result.metric, result.accuracy),
    )
    stages = Table("member", "asked about", title=f"The committee {result.name!r}")
    for name, share in result.chosen.members.items():
        stages.add_row(name, f"{share:.1%}")
    console().print(table, stages)
