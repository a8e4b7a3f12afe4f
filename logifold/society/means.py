"""Means of one run's weights: its last epochs, a running mean, and a greedy soup (Wortsman and others)."""

from collections.abc import Iterator, Mapping, Sequence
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
        self.weights = {key: _blend(self.weights.get(key), tensor, rate) for key, tensor in weights.items()}


@dataclass
class _Mean:
    """The mean of its ``parents``' stored weights, with the tensors that it holds in place of theirs."""

    parents: Sequence[Member]
    member: Member
    held: dict[str, Tensor]
    logits: Tensor | None = None
    loss: float = torch.inf

    def parts(self, society: Membership) -> Iterator[dict[str, Tensor]]:
        """Its weights, a few at a time, in the types and sizes of the last parent's."""
        for references in society.in_parts(self.parents[-1].body.weights):
            last = society.read_tensors(references)
            mean: dict[str, Tensor] = {}
            keys = references.keys() - self.held.keys()
            for count, parent in enumerate(self.parents, 1):
                stored = parent.body.weights
                own = society.read_tensors({key: stored[key] for key in keys if key in stored})
                mean |= {key: _blend(mean.get(key), tensor, 1 / count) for key, tensor in own.items()}
            yield {
                key: self.held.get(key, mean.get(key, like)).to("cpu", like.dtype)
                for key, like in last.items()
            }


def require_alike(society: Membership, members: Sequence[Member]) -> None:
    """Refuse members whose weights do not mean the same things."""

    def shapes(member: Member) -> dict[str, torch.Size]:
        parts = map(society.read_tensors, society.in_parts(member.weights or {}))
        return {key: tensor.shape for part in parts for key, tensor in part.items()}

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
        # It stays in memory only for as long as it is among the best.
        running.weights = {}
    for size in WINDOWS:
        trials.attempt_mean(epochs[-size:], f"the last {len(epochs[-size:])} stored epochs")
    soup = best_first[:SOUP_START]
    loss = trials.attempt_mean(soup, "a soup of the best epochs")
    for member in best_first[SOUP_START : SOUP_START + SOUP_TRIES]:
        richer = trials.attempt_mean([*soup, member], "a soup of the best epochs")
        if richer < loss:
            soup = [*soup, member]
            loss = richer
    return trials.admit_best()


class _Trials:
    """The means of one run that have been tried, of which the best are remembered."""

    def __init__(self, candidates: Candidates, epochs: Sequence[Member], metric: Metric) -> None:
        self.candidates = candidates
        self.society = candidates.society
        self.metric = metric
        self.best: list[_Mean] = []
        self._losses: dict[frozenset[str], float] = {}
        first, last = (contents(member.body.weights) for member in (epochs[0], epochs[-1]))
        # Statistics that training left alone are those of a frozen layer.
        self._moving = [
            start
            for start in candidates.norms(epochs[0])
            if first[f"{start}running_mean"] != last[f"{start}running_mean"]
        ]

    def attempt_mean(self, parents: Sequence[Member], words: str) -> float:
        """The loss of some epochs' mean. One epoch is no mean."""
        key = frozenset(parent.name for parent in parents)
        if key not in self._losses and len(key) > 1:
            self._losses[key] = self.attempt(parents, words, {})
        return self._losses.get(key, torch.inf)

    def attempt(self, parents: Sequence[Member], words: str, held: Mapping[str, Tensor]) -> float:
        """The loss of a `_Mean`, which comes from these epochs as the ``words`` say."""
        candidates = self.candidates
        member = derive(parents, "mean", "mean", of=words)
        mean = _Mean(parents, member, dict(held))
        candidates.put(member, mean.parts(self.society))
        # With no training rows, the mean of the statistics must do.
        if self._moving and candidates.reads_training_rows(member):
            statistics = candidates.statistics(member, self._moving)
            candidates.put(member, [statistics])
            mean.held |= statistics
        mean.logits = candidates.logits(member)
        if mean.logits is None:
            return torch.inf
        validation = self.society.validation
        assert validation is not None
        rows = ~validation.calibration
        classes = self.society.classes
        targets = resolve_targets(classes, member.targets, member.name)
        mean.loss = tempered_loss(self.metric, mean.logits[rows], targets, validation.labels[rows], classes)
        self.best = sorted([*self.best, mean], key=lambda one: one.loss)[:KEPT]
        return mean.loss

    def admit_best(self) -> list[Member]:
        """One is in memory at a time, so the running mean, which is there already, goes first."""
        numbered = sorted(enumerate(self.best, 1), key=lambda item: len(item[1].parents) > 1)
        return [self._admit(mean, f"mean-{number}") for number, mean in numbered]

    def _admit(self, mean: _Mean, tag: str) -> Member:
        assert mean.logits is not None
        weights = {key: tensor for part in mean.parts(self.society) for key, tensor in part.items()}
        mean.held = {}
        return self.candidates.admit(replace(mean.member, tag=tag), mean.logits, weights, mean.parents)


def _blend(mean: Tensor | None, value: Tensor, rate: float) -> Tensor:
    """Move a mean towards a value, in place. Counts, and buffers that have changed size, take the value."""
    dtype = torch.float32 if value.is_floating_point() and value.itemsize < 4 else value.dtype
    if mean is None or mean.shape != value.shape or not value.is_floating_point():
        return value.detach().to("cpu", copy=True).to(dtype)
    value = value.detach().cpu().to(dtype)
    mean = mean.cpu()
    # What has not changed stays bit for bit, so a frozen body is still stored once and a mask keeps its -inf.
    return mean if mean.equal(value) else mean.lerp_(value, rate)
