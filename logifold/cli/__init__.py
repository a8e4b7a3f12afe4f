"""The ``logifold`` command. Nothing here imports torch, so ``--help`` answers at once."""

import pkgutil
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from logifold import __version__
from logifold.cli import commands
from logifold.cli.settings import describe, separate
from logifold.errors import LogifoldError, suggestion


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Returns 0, or 2 after a mistake in the input."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    names = list(command_modules())
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        try:
            if name in ("-h", "--help", "--version"):
                print(__version__ if name == "--version" else _overview(names))
            elif name not in names:
                raise LogifoldError(f"There is no command {name!r}. {suggestion(name, names)}")
            elif {"-h", "--help"} & set(rest):
                command = _command(name)
                print(
                    f"usage: {_usage(name)}\n\n{command.__doc__}\n\nSettings:\n{describe(command.Settings)}"
                )
            else:
                command = _command(name)
                most = len(rest) if command.ARGUMENTS[-1].endswith("...") else len(command.ARGUMENTS)
                positional, settings = separate(command.Settings, rest, most)
                if len(positional) < len(command.ARGUMENTS):
                    raise LogifoldError(
                        f"{command.ARGUMENTS[len(positional)]} is missing. Usage: {_usage(name)}"
                    )
                return command.main(*positional, settings) or 0
        except (LogifoldError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            return 130
    return 0


def command_modules() -> dict[str, str]:
    """Each command's module by its name. None is imported."""
    found = pkgutil.walk_packages(commands.__path__, f"{commands.__name__}.")
    return dict(sorted((one.name.rpartition(".")[2], one.name) for one in found if not one.ispkg))


def _command(name: str) -> ModuleType:
    return import_module(command_modules()[name])


def _usage(name: str) -> str:
    return " ".join(["logifold", name, *_command(name).ARGUMENTS, "[key=value ...]"])


def _overview(names: list[str]) -> str:
    lines = [f"  {name:<11} {str(_command(name).__doc__).splitlines()[0]}" for name in names]
    return "\n".join(
        [
            "usage: logifold COMMAND ... [key=value ...]",
            "",
            *lines,
            "",
            "`logifold COMMAND --help` lists its settings.",
        ]
    )
