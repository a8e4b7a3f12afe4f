"""The shape of the source. import-linter checks the direction of imports."""

import ast
import graphlib

import pytest

from logifold.cli import COMMANDS
from logifold.evolution import operations
from tests.helpers import ROOT

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "logifold").rglob("*.py")
}


def imports(path):
    """Every module that a file imports, for types and inside functions too."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


def test_no_files_import_each_other_in_a_circle():
    graph = {name: set(imports(path)) & set(FILES) for name, path in FILES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(FILES)


@pytest.mark.parametrize(
    ("folder", "table"), [("cli/commands", COMMANDS), ("evolution/operations", operations.__all__)]
)
def test_no_file_is_missing_from_its_table(folder, table):
    assert {path.stem for path in (ROOT / "logifold" / folder).glob("[!_]*.py")} == set(table)
