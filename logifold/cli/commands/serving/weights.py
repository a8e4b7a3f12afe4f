"""Write a member's weights as a plain state dict, which your own class loads with no logifold.

FILE ends in .safetensors, .pt or .pth."""

from dataclasses import dataclass
from pathlib import Path

import logifold
from logifold.errors import LogifoldError
from logifold.runs.settings import read_settings

ARGUMENTS = ("SOCIETY", "FILE")


@dataclass
class Settings:
    #: A member, or a run or committee whose best single network is meant. By default the best of all.
    member: str | None = None
    #: Which fold's model, for a member that is the mean of several.
    fold: int | None = None


def main(path: str, file: str, overrides: list[str]) -> None:
    settings, target = read_settings(Settings, overrides), Path(file).expanduser()
    if target.suffix not in (".safetensors", ".pt", ".pth"):
        raise LogifoldError(f"{file} must end in .safetensors, .pt or .pth.")

    import io

    import torch
    from safetensors.torch import save

    from logifold.report.results import write_files

    society = logifold.Society(path)
    member = society.best_network(settings.member)
    weights, content = society.state_dict(member.name, settings.fold), io.BytesIO()
    if target.suffix == ".safetensors":
        content.write(save(weights))
    else:
        torch.save(weights, content)
    write_files(target.parent, {target.name: content.getvalue()})
    print(f"{file} holds the weights of {member.name!r}.")
    if member.steps or member.merge:
        print("That member also changes its inputs or merges its outputs, which weights alone do not.")
