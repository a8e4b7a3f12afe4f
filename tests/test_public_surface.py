"""The public surface: docs/theme/reference.py lists it, and public_surface.txt pins it.

After changing it on purpose, run `python -m tests.test_public_surface`, so that the change shows in the diff.
"""

import dataclasses
import inspect
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import pytest

from docs.theme.reference import NAMES
from logifold.cli import COMMANDS, load_command
from tests.helpers import ROOT, python

PINNED = Path(__file__).with_name("public_surface.txt")


def arguments(function):
    """Names, kinds and whether each has a default, which is all that a caller depends on."""
    parameters = [
        parameter.replace(
            annotation=parameter.empty,
            default=parameter.empty if parameter.default is parameter.empty else ...,
        )
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "")


def lines_of(name):
    thing = pkgutil.resolve_name(name)
    yield name + (arguments(thing.__init__ if inspect.isclass(thing) else thing) if callable(thing) else "")
    ours = [base for base in getattr(thing, "__mro__", ()) if base.__module__.startswith("logifold")]
    theirs = [base for base in getattr(thing, "__mro__", ()) if base not in ours]
    for key in sorted({key for base in ours for key in vars(base) if not key.startswith("_")}):
        member = inspect.getattr_static(thing, key)
        # Neither a library's hooks nor the methods that scikit-learn generates.
        if not key.endswith("_request") and not any(hasattr(base, key) for base in theirs):
            yield f"{name}.{key}" + (arguments(member) if inspect.isfunction(member) else "")


def surface():
    lines = [line for name in NAMES for line in lines_of(name)]
    for command in COMMANDS:
        module = load_command(command)
        keys = sorted(field.name for field in dataclasses.fields(module.Settings))
        lines.append(" ".join(["logifold", command, *module.ARGUMENTS, *(f"{key}=" for key in keys)]))
    return sorted(lines)


def test_the_surface_is_as_pinned():
    pytest.importorskip("logifold.huggingface", reason="needs logifold[huggingface]", exc_type=ImportError)
    assert surface() == PINNED.read_text("utf-8").splitlines()


@pytest.mark.parametrize("package", ["logifold", "logifold.deploy", "logifold.evolution", "logifold.logic"])
def test_the_list_has_every_exported_name(package):
    assert {f"{package}.{name}" for name in import_module(package).__all__} <= set(NAMES)


@pytest.mark.long
def test_a_type_checker_knows_every_name(tmp_path):
    pytest.importorskip("mypy")
    pairs = [name.rpartition(".")[::2] for name in NAMES]
    code = [f"from {home} import {name} as n{i}\nreveal_type(n{i})" for i, (home, name) in enumerate(pairs)]
    (tmp_path / "program.py").write_text("\n".join(code))
    revealed = re.findall(
        'Revealed type is "(.*)"', python("-m", "mypy", tmp_path / "program.py", cwd=ROOT).stdout
    )
    assert len(revealed) == len(NAMES)
    assert "Any" not in revealed


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n", "utf-8")
