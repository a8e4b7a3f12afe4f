"""Means of one run's weights: its last epochs, a running mean, and a greedy soup (Wortsman and others)."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.society.derived.bench import Bench, derive
from logifold.society.derived.ranking import ranked, tempered_loss
from logifold.society.member import Member
from logifold.society.storage.tensors import contents
from logifold.voting.metrics import Metric

WINDOWS = (4, 8)
#: The soup starts from this many of the best epochs, and then tries so many more, one at a time.
SOUP_START, SOUP_TRIES = 3, 3
#: How many of the means join.
KEPT = 2


class RunningMean:
    """A mean over the steps so far, nearly all of whose weight lies on their last fifth. It is on the CPU."""

    def __init__(self, step: int = 0, weights: dict[str, Tensor] | None = None) -> None:
        self.step, self.weights = step, weights or {}

    def is_due(self, step: int) -> bool:
        """Copies are taken ever more rarely, so a run of any length takes a few hundred."""
        return step - self.step > self.step // 48

    def update(self, step: int, weights: Mapping[str, Tensor]) -> None:
        """Take the weights after a step."""
        rate, self.step = 1 - (self.step / step) ** 10, step
        for key, tensor in weights.items():
            value = _wide(tensor.detach().to("cpu", copy=True))
            is_blended = key in self.weights and value.is_floating_point()
            self.weights[key] = _blend(self.weights[key].cpu(), value, rate) if is_blended else value


@dataclass
class _Mean:
    member: Member
    weights: dict[str, Tensor]
    outputs: Tensor
    loss: float


def require_alike(bench: Bench, members: Sequence[Member]) -> None:
    """Refuse members whose weights do not mean the same things."""
    first = members[0]
    shapes = {key: tensor.shape for key, tensor in bench.society.weights(first).items()}
    for other in members[1:]:
        # Two runs may each have a network that only `build` knows, and then their weights' shapes must tell.
        networks = [{**(each.network or {}), "run": None} for each in (first, other)]
        if networks[0] != networks[1] or other.weights is None:
            fault = "are different networks"
        elif (first.targets, first.merge, first.steps) != (other.targets, other.merge, other.steps):
            fault = "have different targets or preprocessing"
        elif other.run_id != first.run_id or other.run_id is None:
            theirs = {key: tensor.shape for key, tensor in bench.society.weights(other).items()}
            fault = "" if theirs == shapes else "have weights of different names or shapes"
        else:
            continue
        if fault:
            raise LogifoldError(
                f"{first.name!r} and {other.name!r} {fault}, so their weights cannot be averaged. Name the "
                "epochs of one run, or fine-tunings of one network."
            )


def add_means(
    bench: Bench, epochs: Sequence[Member], metric: Metric = "accuracy", running: RunningMean | None = None
) -> list[Member]:
    """Try the means of some epochs, given oldest first, and let the best join. No calibration row chooses."""
    require_alike(bench, epochs)
    society, best_first = bench.society, ranked(bench.society, epochs, metric)
    epochs = [member for member in epochs if member in best_first]
    stored = [contents(member.weights or {}) for member in (epochs[0], epochs[-1])]
    # Statistics that training left alone are those of a frozen layer.
    moving = {
        start: layer
        for start, layer in bench.norms(epochs[0]).items()
        if len({digests[f"{start}running_mean"] for digests in stored}) > 1
    }
    tried: dict[frozenset[str], float] = {}
    kept: list[_Mean] = []

    def attempt(parents: Sequence[Member], words: str, weights: dict[str, Tensor] | None = None) -> float:
        if (key := frozenset(() if weights else (parent.name for parent in parents))) in tried or len(
            key
        ) == 1:
            return tried.get(key, torch.inf)
        member = derive(list(parents), "mean", "average", of=words)
        like = society.weights(parents[-1])
        weights = weights or _mean(map(society.weights, parents))
        weights = {name: weights[name].to("cpu", tensor.dtype) for name, tensor in like.items()}
        if moving:
            bench.renormalise(member, weights, moving)
        tried[key] = torch.inf
        if (outputs := bench.outputs(member, weights)) is not None:
            tried[key] = tempered_loss(society, member, member.logits(outputs), metric)
            kept[:] = sorted([*kept, _Mean(member, weights, outputs, tried[key])], key=lambda one: one.loss)[
                :KEPT
            ]
        return tried[key]

    if running is not None and running.weights:
        attempt(epochs[-1:], "the last steps", running.weights)
    for size in WINDOWS:
        attempt(epochs[-size:], f"the last {len(epochs[-size:])} stored epochs")
    soup = best_first[:SOUP_START]
    loss = attempt(soup, "a soup of the best epochs")
    for member in best_first[SOUP_START : SOUP_START + SOUP_TRIES]:
        if (richer := attempt([*soup, member], "a soup of the best epochs")) < loss:
            soup, loss = [*soup, member], richer
    return [
        bench.admit(replace(mean.member, name=f"{mean.member.name}-{number}"), mean.outputs, mean.weights)
        for number, mean in enumerate(kept, 1)
    ]


def _wide(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def _blend(mean: Tensor, value: Tensor, rate: float) -> Tensor:
    # What has not changed stays bit for bit, so a frozen body is still stored once, and a mask keeps its
    # -inf.
    return mean if mean.equal(value) else mean.lerp(value, rate)


def _mean(each: Iterable[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    mean: dict[str, Tensor] = {}
    for count, weights in enumerate(each, 1):
        for key, value in weights.items():
            is_blended = count > 1 and value.is_floating_point()
            mean[key] = _blend(mean[key], _wide(value), 1 / count) if is_blended else _wide(value)
    return mean
