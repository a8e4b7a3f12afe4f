"""Keeps the peers' outputs between runs, since stacking takes minutes and does not change with our rules."""

import hashlib
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from experiments.rules.peers import Outcome, Peer
from logifold import Evidence
from logifold.voting.outputs import Logits


def fingerprint(evidence: Evidence, test: Logits) -> str:
    """A digest of everything that a peer is given."""
    digest = hashlib.sha256(repr(evidence.atlas).encode() + evidence.labels.numpy().tobytes())
    for name in evidence.atlas.charts:
        for logits in (evidence.logits, test):
            digest.update(logits[name].double().numpy().tobytes())
    return digest.hexdigest()[:20]


def cached(path: Path, peer: Peer, evidence: Evidence, test: Logits) -> Outcome:
    """The peer's outcome, computed only if the file does not hold it."""
    if not path.exists():
        probabilities, seconds = peer(evidence, test)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        save_file({"probabilities": probabilities.contiguous(), "seconds": torch.tensor(seconds)}, partial)
        partial.replace(path)
    saved = load_file(path)
    return saved["probabilities"], float(saved["seconds"])
