"""The package as users get it: from a wheel or a git URL, used outside the checkout."""

import json
import os
import subprocess
import sys
import zipfile

import pytest

from tests.helpers import ROOT, python

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout to install from"),
]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_quickstart_reaches_95_percent(source, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
        python("-m", "build", "--wheel", "--outdir", tmp_path, tmp_path / "clone")
        (requirement,) = tmp_path.glob("*.whl")
        shipped = {name.removeprefix("logifold/") for name in zipfile.ZipFile(requirement).namelist()}
        clone = tmp_path / "clone"
        assert {
            path.relative_to(clone / "logifold").as_posix() for path in clone.glob("logifold/**/*.*")
        } <= shipped
    # The dependencies are gigabytes, so they are borrowed; PYTHONPATH puts the new copy before the checkout.
    site = tmp_path / "site"
    python("-m", "pip", "install", "--quiet", "--no-deps", "--target", site, requirement)
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}, "check": True}
    where = "import logifold.conf as conf; print(conf.__file__)"
    assert subprocess.check_output(
        [sys.executable, "-c", where], cwd=tmp_path, env=options["env"], text=True
    ).startswith(str(site))
    subprocess.run([site / "bin" / "logifold", "run", "quickstart"], **options)
    report = json.loads((tmp_path / "runs" / "quickstart" / "report.json").read_text())
    assert report["accuracy"]["glued"] >= 0.95
