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
        "empty it is fast, unless the members have changed since that was compressed.",
    )
    device: str = setting("cpu", "Where the export runs unless it is told otherwise, such as cuda:0.")
    format: str = setting("torch", "torch or onnx.")
    out: str = setting("exported", "The folder to write.")

    def __post_init__(self) -> None:
        from logifold.deploy.exporting import check_format

        super().__post_init__()
        check_format(self.format)
        check_folder(self.out)


def main(path: str, overrides: list[str]) -> None:
    from logifold.cli.finishing import console
    from logifold.deploy.exporting import check_export_folder, export, resolve_committee

    society = logifold.Society(path)
    settings = read_sampling(Settings, society, overrides)
    committee = resolve_committee(society, settings.committee)
    check_export_folder(settings.out)
    inputs, build = sample(settings, society, committee)
    options = {key: getattr(settings, key) for key in ("committee", "format", "accuracy", "device")}
    with running("A network", "Check that the inputs are like those it was trained on."):
        export(society, inputs, settings.out, build=build, rule=settings.make_rule(), **options)
    console().print(f"The committee is in {settings.out}. Its runner.py says how to call it.", soft_wrap=True)
