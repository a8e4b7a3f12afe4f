"""Passes over the validation and training rows with weights that are no member's yet, shared among ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property, partial
from itertools import chain, islice, zip_longest
from typing import Any

import torch
from torch import Tensor, distributed, nn

from logifold.errors import LogifoldError
from logifold.members.checking import few_rows
from logifold.members.describing import unpacker
from logifold.members.feed import Feed
from logifold.members.loaders import is_numbered, like, rows_of
from logifold.members.member import Member, Weights
from logifold.members.runner import Runner
from logifold.models.batches import count_inputs
from logifold.models.embedding import Embedding
from logifold.models.layout import Unpack, labelled
from logifold.models.state import plain_layers
from logifold.voting.evidence import own_order
from logifold.voting.labels import as_column

#: The training rows from which batch norm's statistics are made anew.
NORM_ROWS = 512


class Passes:
    """`put` some weights in a member's network, and then run it.

    Args:
        train: The training loader, which is read as ``val`` is.
        is_shared: Whether every other rank is in `serve`. Each then runs its share of the batches, so none
            waits for longer than a share takes.
    """

    def __init__(self, runner: Runner, val: Feed, train: Any, is_shared: bool = False) -> None:
        self.runner = runner
        self.val = val
        self._train = train
        self._rank = distributed.get_rank() if is_shared else 0
        self._n_ranks = distributed.get_world_size() if is_shared else 1

    def serve(self, unpack: Unpack | None) -> None:
        """Do what rank 0 asks, until it calls `dismiss`. ``unpack`` is the user's own."""
        while (job := _from_rank_zero(None)) is not None:
            method, (member, *arguments) = job
            self.val.unpack = unpacker(member.body.call.layout, unpack)
            self._report(method, (member, *arguments))

    def _on_all(self, method: str, *arguments: Any) -> list[Any]:
        """Each rank's result of a method."""
        if self._n_ranks == 1:
            return [getattr(self, method)(*arguments)]
        results = self._report(*_from_rank_zero((method, arguments)))
        for result in results:
            if isinstance(result, LogifoldError):
                raise result
        return results

    def _report(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        try:
            result = getattr(self, method)(*arguments)
        except Exception as error:  # A rank that did not report would leave the others waiting.
            result = LogifoldError(f"{type(error).__name__} on rank {self._rank}: {error}")
        results: list[Any] = [None] * self._n_ranks
        distributed.gather_object(result, None if self._rank else results)
        return results

    def _by_batch(self, method: str, *arguments: Any) -> list[Any]:
        """The results of a method that gives one for each batch of its `_share`, in the batches' order."""
        turns = zip_longest(*self._on_all(method, *arguments))
        return [result for result in chain(*turns) if result is not None]

    def _share(self, batches: Iterable[Any]) -> Iterator[Any]:
        return islice(batches, self._rank, None, self._n_ranks)

    def network(self, member: Member) -> nn.Module:
        """Its module, with whatever weights were put there last."""
        return self.runner.networks.shell(member.body).module

    def put(self, member: Member, parts: Iterable[Weights]) -> None:
        """The weights come a few tensors at a time, so that the network is their only whole copy."""
        for part in parts:
            # A pickled tensor would land on the device that it has here.
            sent = part if self._n_ranks == 1 else {key: tensor.cpu() for key, tensor in part.items()}
            self._on_all("_put", member, sent)

    def _put(self, member: Member, part: Weights) -> None:
        self.runner.networks.put(member.body, part, is_whole=False)

    @torch.no_grad()
    def run(self, member: Member, inputs: Any) -> Tensor:
        """The (rows, outputs) on one batch, on this rank alone."""
        with member.body.precision.applied(self.runner.device):
            return member.body.run(self.network(member), inputs, self.runner.transform(member))

    def outputs(self, member: Member) -> Tensor:
        """(rows, outputs) on the validation set, on the CPU."""
        return self.val.in_order(torch.cat(self._by_batch("_outputs", member)))

    def _outputs(self, member: Member) -> list[Tensor]:
        batches = self._share(self.val.kept_inputs())
        return [self.run(member, inputs).to("cpu", copy=True) for inputs in batches]

    def _training_sample(self, most: int) -> Feed:
        """At most so many random training rows, or all if the loader does not say which it has."""
        train = self._train
        if is_numbered(train):
            # A sampler that keeps its rows to itself is run instead.
            with suppress(TypeError, ValueError):
                rows = rows_of(train)
                train = like(train, rows[own_order(len(rows))[:most]].tolist())
        return Feed(train, self.val.unpack, self.val.source, self.val.device)

    @cached_property
    def _norm_feed(self) -> Feed:
        return self._training_sample(NORM_ROWS)

    def reads_training_rows(self, member: Member) -> bool:
        """Whether there is a training loader, whose batches the network takes as it does validation's."""
        try:
            self.run(member, few_rows(member.body, self._norm_feed.first_inputs()))
        except Exception:  # The user's own code runs here, and may raise anything.
            return False
        return True

    def norms(self, member: Member) -> dict[str, Any]:
        """The network's batch norms that keep statistics, by the start of their keys."""
        return {
            f"{path}.".lstrip("."): layer
            for path, layer in plain_layers(self.network(member)).items()
            if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.running_mean is not None
        }

    def statistics(self, member: Member, starts: Sequence[str]) -> dict[str, Tensor]:
        """Those of some `norms` on the training inputs, by their keys. The layers' own are spoilt.

        The network stays in evaluation mode, so dropout is off and a synchronized layer waits for no rank.
        """
        shares = self._on_all("_moments", member, starts)
        found: dict[str, Tensor] = {}
        for start in starts:
            if moments := [each for share in shares for each in share[start]]:
                sizes, means, variances = torch.stack(moments, dim=1).double()
                mean = (sizes * means).sum(0) / sizes.sum(0)
                variance = (sizes * (variances + (means - mean).square())).sum(0) / sizes.sum(0)
                found |= {f"{start}running_mean": mean.float(), f"{start}running_var": variance.float()}
        return found

    def _moments(self, member: Member, starts: Sequence[str]) -> dict[str, list[Tensor]]:
        """For each call of a layer, the (3, channels) count, mean and variance of its inputs."""
        norms = self.norms(member)
        seen: dict[nn.Module, list[Tensor]] = {norms[start]: [] for start in starts}

        def observe(layer: Any, given: tuple[Tensor, ...]) -> None:
            values = given[0].float()
            axes = [0, *range(2, values.ndim)]
            # Several times as fast as `var_mean`.
            mean = values.mean(axes, keepdim=True)
            variance = (values - mean).square_().mean(axes)
            count = torch.full_like(variance, values.numel() / len(variance))
            seen[layer].append(torch.stack([count, mean.flatten(), variance]).cpu())
            # As in training, the layers that follow see this batch normalised by its own statistics.
            if len(values) > 1:
                layer.running_mean.copy_(mean.flatten())
                layer.running_var.copy_(variance)

        with ExitStack() as stack:
            for layer in seen:
                stack.enter_context(layer.register_forward_pre_hook(observe))
            batches = stack.enter_context(closing(self._norm_feed.kept_inputs()))
            for inputs in self._share(_first_rows(batches, NORM_ROWS, count_inputs)):
                self.run(member, inputs)
        return {start: seen[norms[start]] for start in starts}

    def embed(self, member: Member, embedding: Embedding, inputs: Any) -> Tensor:
        """The (rows, features) of one batch, on the CPU and on this rank alone."""
        features = embedding.of(self.network(member), partial(self.run, member, inputs))
        return features[:, : sum(embedding.widths)].cpu()

    def validation_features(self, member: Member, embedding: Embedding) -> Tensor:
        """(rows, features)."""
        return self.val.in_order(torch.cat(self._by_batch("_validation_features", member, embedding)))

    def _validation_features(self, member: Member, embedding: Embedding) -> list[Tensor]:
        return [self.embed(member, embedding, inputs) for inputs in self._share(self.val.kept_inputs())]

    def training_features(self, member: Member, embedding: Embedding, most: int) -> tuple[Tensor, list[Any]]:
        """The (rows, features) of about so many training rows, and their labels."""
        features, labels = zip(*self._by_batch("_training_features", member, embedding, most), strict=True)
        return torch.cat(features), list(chain(*labels))

    def _training_features(self, member: Member, embedding: Embedding, most: int) -> list[Any]:
        feed = self._training_sample(most)
        with closing(feed.batches(seed=0)) as batches:
            pairs = (labelled(batch, feed.unpack) for batch in batches)
            mine = self._share(_first_rows(pairs, most, lambda pair: len(pair[1])))
            return [(self.embed(member, embedding, inputs), as_column(labels)) for inputs, labels in mine]

    def training_labels(self) -> list[Any]:
        """Those of the first training batch."""
        return self._norm_feed.labels_of(self._norm_feed.first())


def dismiss() -> None:
    """Let the other ranks leave `Passes.serve`."""
    _from_rank_zero(None)


def _from_rank_zero(value: Any) -> Any:
    box = [value]
    distributed.broadcast_object_list(box)
    return box[0]


def _first_rows(batches: Iterable[Any], most: int, count: Callable[[Any], int]) -> Iterator[Any]:
    """The batches that hold the first so many rows."""
    for batch in batches:
        if most <= 0:
            return
        most -= count(batch)
        yield batch
