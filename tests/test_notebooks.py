"""Every notebook runs: shortened in one shared kernel, and whole in a fresh one."""

import gzip
import os
import re
from pathlib import Path

import nbformat
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient

from tests.helpers import ROOT

TUTORIAL = ROOT / "notebooks" / "tutorial.ipynb"
FASHION = Path("/usr/share/datasets/fashion-mnist")
each_notebook = pytest.mark.parametrize(
    "path", sorted(set((ROOT / "notebooks").glob("*.ipynb")) - {TUTORIAL}), ids=lambda path: path.stem
)


def start_kernel(folder, quick):
    environment = {
        key: value for key, value in os.environ.items() if key not in ("LOGIFOLD_QUICK", "MPLBACKEND")
    }
    kernel = KernelManager(kernel_name="python3")
    kernel.start_kernel(cwd=folder, env=environment | ({"LOGIFOLD_QUICK": "1"} if quick else {}))
    return kernel


@pytest.fixture(scope="module")
def quick_kernel(tmp_path_factory):
    kernel = start_kernel(tmp_path_factory.mktemp("notebooks"), quick=True)
    yield kernel
    kernel.shutdown_kernel(now=True)


@pytest.fixture
def whole_kernel(tmp_path):
    kernel = start_kernel(tmp_path, quick=False)
    yield kernel
    kernel.shutdown_kernel(now=True)


def execute(path, kernel, pictures=3):
    notebook = nbformat.read(path, as_version=4)
    # No name may come from the notebook that the kernel ran before.
    notebook.cells.insert(0, nbformat.v4.new_code_cell("%reset -f"))
    client = NotebookClient(notebook, kernel, timeout=900, startup_timeout=300)
    try:
        client.execute()
    finally:
        if client.kc is not None:
            client.kc.stop_channels()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    # A fault in a `_repr_html_` is shown as an error, but does not stop the notebook.
    assert [output for output in outputs if output.output_type == "error"] == []
    assert (
        sum(bool({"text/html", "image/png"} & set(output.get("data", {}))) for output in outputs) >= pictures
    )
    return notebook


@each_notebook
def test_a_notebook_is_stored_without_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)


@each_notebook
def test_a_notebook_runs_shortened(path, quick_kernel):
    execute(path, quick_kernel)


@pytest.mark.long
@each_notebook
def test_a_notebook_runs_whole(path, whole_kernel):
    execute(path, whole_kernel)


@pytest.mark.long
def test_the_tutorial_runs_on_local_copies_of_its_data(shared, tmp_path, whole_kernel):
    if not FASHION.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    raw = tmp_path / "data" / "FashionMNIST" / "raw"
    raw.mkdir(parents=True)
    for file in FASHION.glob("*.gz"):
        (raw / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    banking = str(shared / "data" / "text" / "banking77")
    text, found = re.subn(r"https://raw.githubusercontent.com/[\w/-]+", banking, TUTORIAL.read_text())
    assert found == 1
    (tmp_path / "local.ipynb").write_text(text)
    cells = execute(tmp_path / "local.ipynb", whole_kernel, pictures=0).cells
    printed = "".join(output.get("text", "") for cell in cells for output in cell.get("outputs", []))
    (tmp_path / "printed.txt").write_text(printed)
    expected = (
        "minilm/start-means",
        "one-pass vote",
        "card_arrival",
        "The export that it replaces",
        "Pruning freed",
    )
    assert [words for words in expected if words not in printed] == []
    assert "skips" not in printed
