"""Write a vote as a folder that runs without Lightning or logifold.

The folder holds graphs of the networks and the vote, committee.json, and runner.py, which runs them."""

from dataclasses import dataclass

import logifold
from logifold.cli.commands.compress import Sampling, read_sampling, sample
from logifold.cli.named_models import running
from logifold.cli.vote_settings import check_folder
from logifold.setting import setting

ARGUMENTS = ("SOCIETY",)


@dataclass
class Settings(Sampling):
    committee: str | None = setting(
        "",
        "The name given to compress, another committee or a run, or null for all the active members. Left "
        "empty it is fast while that is up to date, and otherwise a cascade is chosen afresh.",
    )
    loss: float | None = setting(None, "Choose a cascade that may lose this much accuracy, as a fraction.")
    budget: float | None = setting(None, "Choose a cascade that takes at most these milliseconds an input.")
    device: str = setting("cpu", "Where the export runs unless it is told otherwise, such as cuda:0.")
    format: str = setting("torch", "torch or onnx.")
    out: str = setting("exported", "The folder to write.")

    def __post_init__(self) -> None:
        from logifold.deploy.compression import Aim
        from logifold.deploy.exporting import check_format

        super().__post_init__()
        Aim(self.loss, self.budget)
        check_format(self.format)
        check_folder(self.out)


def main(path: str, overrides: list[str]) -> None:
    from logifold.cli.finishing import console
    from logifold.deploy.choosing import default_committee, require_committee
    from logifold.deploy.exporting import check_export_folder, export

    society = logifold.Society(path)
    settings = read_sampling(Settings, society, overrides)
    require_committee(society, settings.committee)
    committee = settings.committee
    if committee == "":
        committee = default_committee(society, settings.loss is not None or settings.budget is not None)
    check_export_folder(settings.out)
    inputs, build = sample(settings, society, committee)
    options = {
        key: getattr(settings, key) for key in ("committee", "format", "accuracy", "device", "loss", "budget")
    }
    with running("A network", "Check that the inputs are like those it was trained on."):
        export(society, inputs, settings.out, build=build, rule=settings.make_rule(), **options)
    console().print("Its runner.py says how to call it.")
