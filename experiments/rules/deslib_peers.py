"""DESlib's KNORA-U and META-DES. DESlib needs scikit-learn below 1.7, so it has an environment of its own."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

from experiments.rules.peers import Outcome, Peer
from logifold import Evidence
from logifold.voting.baselines import class_probabilities
from logifold.voting.outputs import Logits

REQUIREMENTS = ("deslib==0.3.7", "scikit-learn<1.7")


def deslib_peers(environment: Path) -> dict[str, Peer]:
    """The peers, run in a virtual environment that is created if it is not there."""
    python = environment / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    if subprocess.run([python, "-c", "import deslib"], capture_output=True).returncode:
        subprocess.run([python, "-m", "pip", "install", "--quiet", *REQUIREMENTS], check=True)
    return {method: partial(_run, python, method) for method in ("knora_u", "meta_des")}


def _run(python: Path, method: str, evidence: Evidence, test: Logits) -> Outcome:
    def stacked(logits: Logits) -> np.ndarray:
        atlas = evidence.atlas
        return torch.stack(
            [class_probabilities(atlas, name, logits[name]) for name in atlas.charts], 1
        ).numpy()

    with tempfile.TemporaryDirectory() as folder:
        source, destination = Path(folder, "input.npz"), Path(folder, "output.npz")
        np.savez(source, val=stacked(evidence.logits), test=stacked(test), labels=evidence.labels.numpy())
        worker = Path(__file__).with_name("deslib_worker.py")
        subprocess.run(
            [python, "-W", "ignore::FutureWarning", worker, method, source, destination], check=True
        )
        with np.load(destination) as result:
            return torch.from_numpy(result["probabilities"]), float(result["seconds"])
