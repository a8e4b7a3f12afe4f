"""Fits every method on a pool's validation rows, and scores it on the test rows."""

import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from experiments.rules.cache import cached, fingerprint
from experiments.rules.peers import Peer
from logifold import Evidence, Glued, Vote
from logifold.pools import Pool
from logifold.voting import scores
from logifold.voting.metrics import log_loss
from logifold.voting.outputs import Logits
from logifold.voting.rules import make_rule

Record = dict[str, Any]


def draw_rows(evidence: Evidence, n_rows: int, seed: int) -> Evidence:
    """The evidence of some validation rows drawn at random."""
    order = torch.randperm(len(evidence.labels), generator=torch.Generator().manual_seed(seed))
    return evidence.rows(order < n_rows)


def _votes(
    evidence: Evidence, test: Logits, peers: Mapping[str, Peer], cache: Path
) -> Iterator[tuple[str, Vote, float]]:
    for name in ("glued", "refined"):
        if name == "refined" and not any(map(evidence.atlas.is_full, evidence.atlas.charts)):
            continue
        start = time.process_time()
        rule = make_rule(name).fit(evidence)
        seconds = time.process_time() - start
        yield name, rule.vote(test), seconds
    key = fingerprint(evidence, test)
    for name, peer in peers.items():
        probabilities, seconds = cached(cache / f"{key}.{name}.safetensors", peer, evidence, test)
        confidence, prediction = probabilities.max(1)
        yield name, Vote(prediction, confidence, confidence >= 0, probabilities), seconds


def compare(
    evidence: Evidence, test: Logits, labels: Tensor, peers: Mapping[str, Peer], cache: Path
) -> Iterator[Record]:
    """One record per method. ``lead`` is the glued vote's accuracy less the method's, with a 95% interval."""
    votes = {name: (vote, seconds) for name, vote, seconds in _votes(evidence, test, peers, cache)}
    glued = votes["glued"][0].prediction == labels
    for name, (vote, seconds) in votes.items():
        correct = vote.prediction == labels
        lead, low, high = scores.paired_interval(glued, correct)
        yield {
            "method": name,
            "accuracy": 100 * _share(correct),
            "lead": 100 * lead,
            "lead_low": 100 * low,
            "lead_high": 100 * high,
            "log_loss": log_loss(vote.probabilities, labels),
            "calibration_error": scores.calibration_error(vote.confidence, correct),
            "risk_coverage_area": float(scores.risk_coverage(vote.confidence, correct)[1].mean()),
            "fit_seconds": seconds,
        }


def keep_promise(pool: Pool, labels: Tensor, accuracy: float) -> Record:
    """What the glued vote's promise delivers on the test rows, in percent."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        vote = Glued().fit(pool.evidence, accuracy).vote(pool.test)
    assert vote.class_set is not None and vote.safe_target is not None
    rest = ~vote.accepted
    return {
        "wanted": 100 * accuracy,
        "accepted": 100 * _share(vote.accepted),
        "delivered": 100 * _share((vote.prediction == labels)[vote.accepted]),
        "rest_covered": 100 * _share(vote.class_set.gather(1, labels[:, None])[rest]),
        "rest_set_size": _share(vote.class_set.sum(1)[rest]),
        "rest_with_target": 100 * _share(vote.safe_target.any(1)[rest]),
    }


def _share(values: Tensor) -> float:
    return float(values.double().mean())
