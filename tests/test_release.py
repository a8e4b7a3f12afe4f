"""Programs, pickles and checkpoints of the first release, made here by that release's own code."""

import importlib
import io
import json
import os
import subprocess
import sys
import tarfile

import pytest
import torch

from logifold import Harvest, Society
from logifold.moved import MOVED
from tests.helpers import ROOT, chart, loader, python, trainer
from tests.test_docs import BLOCK

RELEASE = "f288123"

TRAIN = """
import pickle, sys, torch
from lightning.pytorch.callbacks import ModelCheckpoint
from logifold import Harvest, Society
from logifold.models import build_network
from tests.helpers import CLASSES, blobs, chart, loader, trainer

society = Society("society", CLASSES)
fitting = trainer(Harvest(society, "run"), ModelCheckpoint(".", "at"), max_epochs=2)
fitting.fit(chart(), loader(64, 0), loader(900, 1))
outputs = dict.fromkeys(society.members, blobs(50, 2).tensors[0][:, :3])
votes = [society.vote(outputs, rule, wanted) for rule in ("glued", "refined") for wanted in (None, 0.7)]
network = build_network({"name": "fast", "outputs": 3, "shape": [3, 16, 16]})
torch.save([society, outputs, votes, network], "kept.pt")
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        pytest.skip("needs the git history")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    return folder


def run_with(release, code, cwd):
    command = [
        sys.executable,
        "-c",
        f"import logifold; assert logifold.__path__ == [{str(release / 'logifold')!r}]\n{code}",
    ]
    subprocess.run(command, cwd=cwd, env={**os.environ, "PYTHONPATH": str(release)}, check=True)


def test_every_old_path_leads_to_the_module_itself():
    for old, new in MOVED.items():
        assert importlib.import_module(old) is importlib.import_module(new)


@pytest.mark.long
def test_its_pickles_and_checkpoints_load_and_it_opens_what_we_write(release, tmp_path):
    run_with(release, TRAIN, tmp_path)
    society, outputs, votes, network = torch.load(tmp_path / "kept.pt", weights_only=False)
    again = [society.vote(outputs, rule, wanted) for rule in ("glued", "refined") for wanted in (None, 0.7)]
    for old, new in zip(votes, again, strict=True):
        torch.testing.assert_close(new.probabilities, old.probabilities)
        assert torch.equal(new.accepted, old.accepted)
    assert network(torch.rand(2, 3, 16, 16)).shape == (2, 3)
    resumed = trainer(Harvest(tmp_path / "society", "run"))
    resumed.fit(chart(), loader(64, 0), loader(900, 1), ckpt_path=tmp_path / "at.ckpt", weights_only=True)
    assert list(Society(tmp_path / "society").members) == [f"run/epoch-00{epoch}" for epoch in range(3)]
    run_with(
        release, "s = logifold.Society('society'); assert len(s) == 3 and not s.check() and s.fit()", tmp_path
    )


@pytest.mark.long
def test_its_docs_examples_run_unchanged(release, tmp_path):
    pages = [release / "README.md", *(release / "docs").glob("*.md")]
    scripts = {
        page.stem: "\n".join(code for slow, code in BLOCK.findall(page.read_text("utf-8")) if not slow)
        for page in pages
    }
    for book in (release / "notebooks").glob("*.ipynb"):
        lines = [line for cell in json.loads(book.read_text("utf-8"))["cells"] for line in cell["source"]]
        scripts[book.stem] = "\n".join(line for line in lines if line.startswith("from logifold"))
    scripts["project"] = (release / "docs" / "examples" / "existing_project.py").read_text("utf-8")
    assert sum(map(bool, scripts.values())) > 12
    for name, script in scripts.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "page.py").write_text(script, "utf-8")
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        os.environ[name] = str(tmp_path / name)
    code = "import os, runpy, sys\nfor folder in sys.argv[1:]:\n os.chdir(folder); del sys.argv[1:]\n"
    python(
        "-c", code + " runpy.run_path('page.py', run_name='__main__')", *(tmp_path / name for name in scripts)
    )
