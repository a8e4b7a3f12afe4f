"""Write a member's weights as a plain state dict, which your own class loads with no logifold.

FILE ends in .safetensors, .pt or .pth. A file of that name with other contents is never replaced. With
pretrained=true, FILE is a folder that the network's own library writes and loads, as with save_pretrained."""

from dataclasses import dataclass

import logifold
from logifold.cli.settings import read_settings
from logifold.errors import LogifoldError, listing
from logifold.setting import setting

ARGUMENTS = ("SOCIETY", "FILE")


@dataclass
class Settings:
    member: str | None = setting(
        None,
        "A member, or a run or committee whose best single network is meant. By default the best of all.",
    )
    fold: int | None = setting(None, "Which fold's model, for a member that is the mean of several.")
    pretrained: bool = setting(False, "Write a folder by the network's own save_pretrained.")
    build: dict[str, str] = setting(
        {}, "With that, build.RUN=module:function if the society cannot rebuild it."
    )


def main(path: str, file: str, overrides: list[str]) -> None:
    from logifold.files import local_path

    settings = read_settings(Settings, overrides)
    target = local_path(file, "FILE")
    if settings.pretrained:
        _save_pretrained(logifold.Society(path), file, settings)
        return
    if target.suffix not in (".safetensors", ".pt", ".pth"):
        raise LogifoldError(f"{file} must end in .safetensors, .pt or .pth.")

    import io

    import torch
    from safetensors.torch import save

    from logifold.models.extra_state import is_extra
    from logifold.report.output_folder import write_new_file

    society = logifold.Society(path)
    member = society.best_network(settings.member)
    weights = society.state_dict(member.name, settings.fold)
    content = io.BytesIO()
    if target.suffix == ".safetensors":
        if plain := [key for key, value in weights.items() if is_extra(key, value)]:
            raise LogifoldError(
                f"{listing(plain, 3)} is no plain tensor, which safetensors needs. Write a .pt file."
            )
        content.write(save(weights))
    else:
        torch.save(weights, content)
    write_new_file(target, content.getvalue())
    print(f"{file} holds the weights of {member.name!r}.")
    if member.body.steps or member.head.merge:
        print("That member also changes its inputs or merges its outputs, which weights alone do not.")


def _save_pretrained(society: "logifold.Society", folder: str, settings: Settings) -> None:
    from logifold.cli.named_models import read_build
    from logifold.deploy import save_pretrained

    member = society.best_network(settings.member)
    save_pretrained(society, folder, member.name, build=read_build(settings.build, society, [member]))
    print(f"{folder} holds {member.name!r}.")
