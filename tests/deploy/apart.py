"""Running an export in a process of its own."""

import subprocess

import numpy as np

from tests.deploy.helpers import images

INPUTS, LABELS = images(300, 1)
#: Run from inside an export, with some packages made impossible to import.
SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[2:]))
import numpy as np
from runner import Committee
np.savez("answers.npz", **Committee()(np.load(sys.argv[1])))
"""


def run_apart(python, folder, *blocked):
    np.save(folder / "inputs.npy", INPUTS.numpy())
    subprocess.run([python, "-E", "-c", SCRIPT, "inputs.npy", *blocked], cwd=folder, check=True, timeout=300)
    return np.load(folder / "answers.npz")
