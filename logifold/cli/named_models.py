"""The networks that a user names on the command line."""

import os
import pkgutil
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from logifold.errors import LogifoldError, listing

if TYPE_CHECKING:
    from torch import nn

    from logifold.members.member import Member
    from logifold.society.society import Society

LIBRARY = re.compile("(torchvision|timm|hf):.*")
_FUNCTION = re.compile(r"(.+\.py|[\w.]+):[\w.]+")


def is_named(text: str) -> bool:
    """Whether the text names a library's network or the user's code, rather than a file."""
    return bool(LIBRARY.fullmatch(text) or _FUNCTION.fullmatch(text))


def named_network(
    text: str, trained: bool, outputs: int | None, shape: list[int] | None = None, size: int | None = None
) -> tuple["nn.Module", Any]:
    """The module that the user typed the name of, and its preprocessing if it has any."""
    from torch import nn

    from logifold.models import build_network
    from logifold.models.pretrained import library_network

    if LIBRARY.fullmatch(text):
        return library_network(text, size, trained, None if trained else outputs)
    if not _FUNCTION.fullmatch(text):
        from omegaconf import OmegaConf

        with running(f"The network {text!r}", "Write it as {name: mlp, widths: [64]}."):
            given: Any = OmegaConf.create(text) if text.startswith("{") else {"name": text}
            return build_network({"outputs": outputs, "shape": shape, **given}), None
    made = imported(text)
    with running(text, "It must take no arguments."):
        made = made if isinstance(made, nn.Module) else made()
    module, transform = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(module, nn.Module):
        raise LogifoldError(
            f"{text} gave a {type(module).__name__}. Return a module, or (module, transform)."
        )
    return module, transform


def imported(text: str) -> Any:
    """What ``module:name`` or ``file.py:name`` stands for. Only ever called on what the user typed."""
    home, _, attribute = text.rpartition(":")
    file = Path(home).expanduser()
    folder, module = (file.parent, file.stem) if home.endswith(".py") else (Path(), home)
    if (place := os.fspath(folder.absolute())) not in sys.path:
        sys.path.insert(0, place)
    with running(text, "Write it as module:name, in the folder of that module."):
        return pkgutil.resolve_name(f"{module}:{attribute}")


@contextmanager
def running(who: str, remedy: str) -> Iterator[None]:
    """Turn whatever the user's code or network raises into a refusal."""
    try:
        yield
    except (LogifoldError, OSError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise LogifoldError(f"{who} failed ({type(error).__name__}: {cause}). {remedy}") from error


def input_shape(member: "Member") -> list[int] | None:
    """[channels, height, width], if the member is known to take such images in 0..1."""
    if not member.bodies:
        return None
    body = member.body
    is_unchanged = all(step["name"] in ("mirror", "shift") for step in body.steps)
    return body.shape or (body.network.get("shape") if is_unchanged else None)


def read_build(typed: dict[str, str], society: "Society", voters: "list[Member]") -> dict[str, Any]:
    """The networks that the user names. What a society says of a member's origin is only ever a hint."""
    from logifold.models.building import build_keys
    from logifold.models.views import function_keys

    pruned_first = sorted(society.members.values(), key=lambda member: not member.is_pruned)
    runs = {member.run: member for member in pruned_first}
    functions = {
        key
        for member in society.members.values()
        for body in member.bodies
        for key in function_keys(body.steps)
    }
    if unknown := [run for run in typed if run not in runs and run not in functions]:
        raise LogifoldError(f"`build` names {listing(unknown)}, but the society's runs are {listing(runs)}.")
    for member in (voter for voter in voters if voter.bodies):
        needed = [*sorted(build_keys(member.body.network)), *function_keys(member.body.steps)]
        for run in (key for key in needed if key not in typed):
            model = member.lineage.settings.get("model", "module:function")
            setting = (
                f"build.{run}={model}" if run.replace("-", "_").isidentifier() else f"build={ {run: model} }"
            )
            raise LogifoldError(
                f"The run {run!r} has a network or preprocessing that is not stored. Name it, as in "
                f"{shlex.quote(setting)}, or leave it out with committee=."
            )
    build = {name: imported(text) for name, text in typed.items() if name not in runs}
    for run, text in ((run, text) for run, text in typed.items() if run in runs):
        member = runs[run]
        size = member.body.size if member.bodies else None
        build[run] = named_network(text, False, member.width, input_shape(member), size)
    return build
