"""The README's and the docs' Python blocks run, page by page, and their links lead somewhere."""

import json
import re
import runpy

import pytest

from docs.theme import reference
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- long -->\n)?```python\n(.*?)```", re.DOTALL)


def scripts():
    # The tutorial runs as a notebook, in test_notebooks.py.
    for page in (page for page in PAGES if page.name != "tutorial.md"):
        blocks = BLOCK.findall(page.read_text())
        if quick := [code for slow, code in blocks if not slow]:
            yield pytest.param("\n".join(quick), id=page.name)
        if len(quick) < len(blocks):
            whole = "\n".join(code for _, code in blocks)
            yield pytest.param(whole, id=f"{page.name}-whole", marks=pytest.mark.long)


@pytest.mark.parametrize("script", list(scripts()))
def test_a_pages_examples_run(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    (tmp_path / "page.py").write_text(script)
    runpy.run_path("page.py", run_name="__main__")


def test_the_generated_pages_are_up_to_date():
    pytest.importorskip("logifold.huggingface", reason="needs logifold[huggingface]", exc_type=ImportError)
    stale = [path.name for path, text in reference.pages().items() if path.read_text("utf-8") != text]
    assert stale == [], "Run `make reference`."


@pytest.mark.parametrize("page", [*PAGES, ROOT / "experiments" / "README.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_examples_import_only_public_names():
    public = set(reference.NAMES)
    # The page for contributors shows how to extend the source itself.
    pages = [page for page in PAGES if page.name != "CONTRIBUTING.md"]
    sources = [path.read_text() for path in (*pages, *(ROOT / "docs" / "examples").glob("*.py"))]
    for notebook in (ROOT / "notebooks").glob("*.ipynb"):
        sources += ["".join(cell["source"]) for cell in json.loads(notebook.read_text())["cells"]]
    imports = re.findall(r"^from (logifold\S*) import (.+)", "\n".join(sources), re.MULTILINE)
    used = {f"{module}.{name}" for module, names in imports for name in names.split(", ")}
    packages = {name.rpartition(".")[0] for name in public}
    assert used and used - public - packages == set()
