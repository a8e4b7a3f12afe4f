"""Means of one run's weights: its last epochs, a running mean, and a greedy soup (Wortsman and others)."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.members.member import Member
from logifold.society.candidates import Candidates, derive
from logifold.society.membership import Membership
from logifold.society.ranking import ranked
from logifold.society.storage.tensors import contents
from logifold.voting.metrics import Metric
from logifold.voting.ranking import tempered_loss
from logifold.voting.targets import resolve_targets

WINDOWS = (4, 8)
#: The soup starts from this many of the best epochs, and then tries so many more, one at a time.
SOUP_START, SOUP_TRIES = 3, 3
#: How many of the means join.
KEPT = 2


class RunningMean:
    """A mean over the steps so far, nearly all of whose weight lies on their last fifth. It is on the CPU."""

    def __init__(self, step: int = 0, weights: dict[str, Tensor] | None = None) -> None:
        self.step = step
        self.weights = weights or {}

    def is_due(self, step: int) -> bool:
        """Copies are taken ever more rarely, so a run of any length takes a few hundred."""
        return step - self.step > self.step // 48

    def update(self, step: int, weights: Mapping[str, Tensor]) -> None:
        """Take the weights after a step."""
        rate = 1 - (self.step / step) ** 10
        self.step = step
        for key, tensor in weights.items():
            self.weights[key] = _blend(
                self.weights.get(key), _wide(tensor.detach().to("cpu", copy=True)), rate
            )


@dataclass
class _Mean:
    parents: Sequence[Member]
    member: Member
    weights: dict[str, Tensor]
    logits: Tensor
    loss: float


def require_alike(society: Membership, members: Sequence[Member]) -> None:
    """Refuse members whose weights do not mean the same things."""

    def shapes(member: Member) -> dict[str, torch.Size]:
        return {key: tensor.shape for key, tensor in society.weights(member).items()}

    first = members[0]
    for other in members[1:]:
        is_same_run = other.run_id is not None and other.run_id == first.run_id
        # Two runs may each have a network that only `build` knows, and then their weights' shapes must tell.
        if not other.bodies or first.body.network | {"run": None} != other.body.network | {"run": None}:
            fault = "are different networks"
        elif (first.targets, first.head.merge, first.body.steps) != (
            other.targets,
            other.head.merge,
            other.body.steps,
        ):
            fault = "have different targets or preprocessing"
        elif not is_same_run and shapes(other) != shapes(first):
            fault = "have weights of different names or shapes"
        else:
            continue
        raise LogifoldError(
            f"{first.name!r} and {other.name!r} {fault}, so their weights cannot be averaged. Name the "
            "epochs of one run, or fine-tunings of one network."
        )


def add_means(
    candidates: Candidates,
    epochs: Sequence[Member],
    metric: Metric = "accuracy",
    running: RunningMean | None = None,
) -> list[Member]:
    """Try the means of some epochs, given oldest first, and let the best join. No calibration row chooses."""
    society = candidates.society
    require_alike(society, epochs)
    best_first = ranked(society, epochs, metric)
    epochs = [member for member in epochs if member in best_first]
    trials = _Trials(candidates, epochs, metric)
    if running is not None and running.weights:
        trials.attempt(epochs[-1:], "the last steps", running.weights)
    for size in WINDOWS:
        trials.attempt_mean(epochs[-size:], f"the last {len(epochs[-size:])} stored epochs")
    soup = best_first[:SOUP_START]
    loss = trials.attempt_mean(soup, "a soup of the best epochs")
    for member in best_first[SOUP_START : SOUP_START + SOUP_TRIES]:
        richer = trials.attempt_mean([*soup, member], "a soup of the best epochs")
        if richer < loss:
            soup = [*soup, member]
            loss = richer
    return [
        candidates.admit(replace(mean.member, tag=f"mean-{number}"), mean.logits, mean.weights, mean.parents)
        for number, mean in enumerate(trials.best, 1)
    ]


class _Trials:
    """The means of one run that have been tried, of which only the best stay in memory."""

    def __init__(self, candidates: Candidates, epochs: Sequence[Member], metric: Metric) -> None:
        self.candidates = candidates
        self.society = candidates.society
        self.metric = metric
        self.best: list[_Mean] = []
        self._losses: dict[frozenset[str], float] = {}
        first, last = (contents(member.body.weights) for member in (epochs[0], epochs[-1]))
        # Statistics that training left alone are those of a frozen layer.
        self._moving = {
            start: layer
            for start, layer in candidates.norms(epochs[0]).items()
            if first[f"{start}running_mean"] != last[f"{start}running_mean"]
        }

    def attempt_mean(self, parents: Sequence[Member], words: str) -> float:
        """The loss of some epochs' mean. One epoch is no mean."""
        key = frozenset(parent.name for parent in parents)
        if key not in self._losses and len(key) > 1:
            self._losses[key] = self.attempt(parents, words, _mean(map(self.society.weights, parents)))
        return self._losses.get(key, torch.inf)

    def attempt(self, parents: Sequence[Member], words: str, mean: Mapping[str, Tensor]) -> float:
        """The loss of some weights, which come from these epochs as the ``words`` say."""
        member = derive(parents, "mean", "mean", of=words)
        like = self.society.weights(parents[-1])
        weights = {key: mean.get(key, tensor).to("cpu", tensor.dtype) for key, tensor in like.items()}
        if self._moving:
            self.candidates.renormalise(member, weights, self._moving)
        logits = self.candidates.logits(member, weights)
        if logits is None:
            return torch.inf
        validation = self.society.validation
        assert validation is not None
        rows = ~validation.calibration
        classes = self.society.classes
        targets = resolve_targets(classes, member.targets, member.name)
        loss = tempered_loss(self.metric, logits[rows], targets, validation.labels[rows], classes)
        self.best = sorted(
            [*self.best, _Mean(parents, member, weights, logits, loss)], key=lambda one: one.loss
        )[:KEPT]
        return loss


def _wide(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def _blend(mean: Tensor | None, value: Tensor, rate: float) -> Tensor:
    """A step from a mean towards a value. Counts, and buffers that have changed size, take the value."""
    if mean is None or mean.shape != value.shape or not value.is_floating_point():
        return value
    mean = mean.cpu()
    # What has not changed stays bit for bit, so a frozen body is still stored once and a mask keeps its -inf.
    return mean if mean.equal(value) else mean.lerp(value, rate)


def _mean(each: Iterable[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    mean: dict[str, Tensor] = {}
    for count, weights in enumerate(each, 1):
        for key, value in weights.items():
            mean[key] = _blend(mean.get(key), _wide(value), 1 / count)
    return mean
