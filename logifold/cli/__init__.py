"""The ``logifold`` command. Nothing here imports torch, so ``--help`` answers at once."""

import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from logifold import __version__
from logifold.cli.settings import describe, separate
from logifold.errors import LogifoldError, suggestion

#: Each is a module in `logifold.cli.commands`, which is imported only when it is used.
COMMANDS = (
    "add", "battle", "blend", "check", "compress", "evaluate", "evolve", "export", "finetune", "grow",
    "predict", "prune", "revalidate", "run", "show", "vote", "weights",
)  # fmt: skip


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Returns 0, or 2 after a mistake in the input."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        try:
            if name == "--version":
                print(__version__)
            elif name in ("-h", "--help"):
                print(_overview())
            else:
                return _run(name, rest)
        except (LogifoldError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            return 130
    return 0


def load_command(name: str) -> ModuleType:
    """A command's module."""
    if name not in COMMANDS:
        raise LogifoldError(f"There is no command {name!r}. {suggestion(name, COMMANDS)}")
    return import_module(f"logifold.cli.commands.{name}")


def _run(name: str, arguments: list[str]) -> int:
    command = load_command(name)
    if {"-h", "--help"} & set(arguments):
        print(f"usage: {_usage(name)}\n\n{command.__doc__}\n\nSettings:\n{describe(command.Settings)}")
        return 0
    takes_many = command.ARGUMENTS[-1].endswith("...")
    most = len(arguments) if takes_many else len(command.ARGUMENTS)
    positional, settings = separate(command.Settings, arguments, most)
    if len(positional) < len(command.ARGUMENTS):
        raise LogifoldError(f"{command.ARGUMENTS[len(positional)]} is missing. Usage: {_usage(name)}")
    return command.main(*positional, settings) or 0


def _usage(name: str) -> str:
    return " ".join(["logifold", name, *load_command(name).ARGUMENTS, "[key=value ...]"])


def _overview() -> str:
    lines = [f"  {name:<11} {str(load_command(name).__doc__).splitlines()[0]}" for name in COMMANDS]
    return "\n".join(
        [
            "usage: logifold COMMAND ... [key=value ...]",
            "",
            *lines,
            "",
            "`logifold COMMAND --help` lists its settings.",
        ]
    )
