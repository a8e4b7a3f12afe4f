"""Every notebook runs: shortened in one shared kernel, and whole in a fresh one."""

import os

import nbformat
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient

from tests.helpers import ROOT

each_notebook = pytest.mark.parametrize(
    "path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem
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


def execute(path, kernel):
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
    assert sum(bool({"text/html", "image/png"} & set(output.get("data", {}))) for output in outputs) >= 3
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
