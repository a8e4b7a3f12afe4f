"""What one would do instead of a logifold. Each peer maps evidence and test logits to probabilities."""

import time
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from logifold import Evidence
from logifold.voting.baselines import average, class_probabilities
from logifold.voting.outputs import Logits
from logifold.voting.ranking import rank

#: The (rows, classes) probabilities on the test rows, and the CPU seconds that fitting took.
Outcome = tuple[Tensor, float]
Peer = Callable[[Evidence, Logits], Outcome]


def _best_chart(evidence: Evidence, test: Logits) -> Outcome:
    start = time.process_time()
    name = rank(evidence, "score", all_rows=True)[0]
    seconds = time.process_time() - start
    return class_probabilities(evidence.atlas, name, test[name]), seconds


def _average(evidence: Evidence, test: Logits) -> Outcome:
    return average(evidence.atlas, test), 0.0


def _greedy(evidence: Evidence, test: Logits, rounds: int = 50) -> Outcome:
    """Caruana's ensemble selection with replacement, stopped at its most accurate round."""
    start, atlas = time.process_time(), evidence.atlas
    charts = {name: class_probabilities(atlas, name, evidence.logits[name]).numpy() for name in atlas.charts}
    labels, total = evidence.labels.numpy(), np.zeros((len(evidence.labels), len(atlas.classes)))
    picks, history = [], []
    for _ in range(rounds):
        right = {name: int(((total + chart).argmax(1) == labels).sum()) for name, chart in charts.items()}
        picks.append(max(right, key=right.__getitem__))
        history.append(right[picks[-1]])
        total += charts[picks[-1]]
    seconds = time.process_time() - start
    return average(atlas, test, picks[: int(np.argmax(history)) + 1]), seconds


def _stacking(feature: Callable[[Tensor], Tensor]) -> Peer:
    """Logistic regression on all the charts' outputs, its penalty chosen by cross-validation."""

    def peer(evidence: Evidence, test: Logits) -> Outcome:
        from sklearn.linear_model import LogisticRegressionCV

        def side_by_side(logits: Logits) -> np.ndarray:
            return torch.cat([feature(logits[name].double()) for name in evidence.atlas.charts], 1).numpy()

        start, features = time.process_time(), side_by_side(evidence.logits)
        mean = features.mean(0)
        model = LogisticRegressionCV(Cs=np.logspace(-4, 1, 6), cv=3, scoring="neg_log_loss", max_iter=3000)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            model.fit(features - mean, evidence.labels.numpy())
        seconds = time.process_time() - start
        seen = torch.from_numpy(model.predict_proba(side_by_side(test) - mean))
        probabilities = seen.new_zeros(len(seen), len(evidence.atlas.classes))
        probabilities[:, torch.from_numpy(model.classes_)] = seen
        return probabilities, seconds

    return peer


PEERS: dict[str, Peer] = {
    "best_chart": _best_chart,
    "average": _average,
    "greedy": _greedy,
    "stack_probs": _stacking(lambda logits: logits.softmax(1)),
    "stack_logs": _stacking(lambda logits: logits.log_softmax(1).clamp(min=-12)),
}
