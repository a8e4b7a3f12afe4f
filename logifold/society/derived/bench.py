"""The inputs and networks with which a derived member is tried."""

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, Subset

from logifold.models.calling.batches import Unpack, copy_inputs, count_inputs, tensors_in
from logifold.models.calling.hooks import own_hooks, through_hooks
from logifold.models.calling.state import plain_key
from logifold.society.admission.epochs import offer
from logifold.society.admission.joining import Answers
from logifold.society.admission.keep import Keep
from logifold.society.inference.checking import member_inputs
from logifold.society.inference.loading import Networks
from logifold.society.inference.probe import layouts_like
from logifold.society.member import Lineage, Member
from logifold.society.rows.sampling import drawn_rows, same_random_state
from logifold.voting.evidence import own_order

#: The training rows from which batch norm's statistics are made anew.
NORM_ROWS = 1024
#: Inputs up to this size are read once and kept.
KEPT_BYTES = 2**29


class Bench:
    """Runs candidates on the whole validation set, in one process.

    Args:
        networks: Of the society that they would join.
        train: The training loader.
        val: The validation loader. It may be one rank's share, since only its data set is read.
        source: The data module whose batch hooks apply.
    """

    def __init__(self, networks: Networks, train: Any, val: Any, unpack: Unpack | None, source: Any) -> None:
        self.networks, self.society = networks, networks.society
        self.train, self.val, self.unpack, self.source = train, val, unpack, source
        self._kept: dict[str, list[Any]] = {}

    def val_inputs(self, member: Member) -> Generator[Any, None, None]:
        """The validation inputs in data set order, a batch at a time."""
        return self._inputs(member, "val", lambda: _like(self.val, range(len(self.val.dataset))))

    def first_val_inputs(self, member: Member) -> Any:
        """One batch of those."""
        with closing(self.val_inputs(member)) as batches:
            return next(batches)

    def train_inputs(self, member: Member) -> Generator[Any, None, None]:
        """About `NORM_ROWS` training inputs, the same each time."""

        def batches() -> Iterable[Any]:
            if isinstance(self.train, DataLoader) and not isinstance(self.train.dataset, IterableDataset):
                # A sampler that keeps its rows to itself is run instead.
                with suppress(TypeError, ValueError):
                    rows = torch.as_tensor(drawn_rows(self.train))
                    return _like(self.train, rows[own_order(len(rows))[:NORM_ROWS]].tolist())
            return self.train

        return self._inputs(member, "train", batches, NORM_ROWS)

    def _inputs(
        self, member: Member, key: str, batches: Callable[[], Iterable[Any]], most: float = torch.inf
    ) -> Generator[Any, None, None]:
        if key in self._kept:
            yield from self._kept[key]
            return
        kept, size, n_rows = list[Any](), 0, 0
        with same_random_state():
            torch.default_generator.manual_seed(0)
            for batch in batches():
                if hooks := own_hooks(self.source):
                    batch = through_hooks(self.source, hooks, batch, self.networks.device)
                yield (inputs := copy_inputs(member_inputs(member, batch, self.unpack)))
                size += sum(tensor.nbytes for tensor in tensors_in(inputs))
                kept = [*kept, inputs] if size <= KEPT_BYTES else []
                if (n_rows := n_rows + count_inputs(inputs)) >= most:
                    break
        if kept:
            self._kept[key] = kept

    def norms(self, member: Member) -> dict[str, Any]:
        """The network's batch norms that keep statistics, by the start of their keys."""
        layers = self.networks.module(member).named_modules()
        return {
            plain_key(f"{path}.".lstrip(".")): layer
            for path, layer in layers
            if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.running_mean is not None
        }

    def renormalise(self, member: Member, weights: dict[str, Tensor], norms: Mapping[str, Any]) -> None:
        """Put these layers' statistics on the training inputs into ``weights``.

        The network stays in evaluation mode, so dropout is off and a synchronized layer waits for no rank.
        """
        seen: dict[nn.Module, list[Tensor]] = {}

        def observe(layer: Any, given: tuple[Tensor, ...]) -> None:
            values = given[0].float()
            variance, mean = torch.var_mean(values, [0, *range(2, values.ndim)], correction=0)
            share = torch.full_like(mean, values.numel() / len(mean))
            seen.setdefault(layer, []).append(torch.stack([share, mean, variance]).double().cpu())
            # As in training, the layers that follow see this batch normalised by its own statistics.
            if len(values) > 1:
                layer.running_mean.copy_(mean)
                layer.running_var.copy_(variance)

        with ExitStack() as hooks:
            for layer in norms.values():
                hooks.enter_context(layer.register_forward_pre_hook(observe))
            self.networks.outputs_with(member, weights, self.train_inputs(member))
        for start, layer in norms.items():
            if layer in seen:
                sizes, means, variances = torch.stack(seen[layer], dim=1)
                mean = (sizes * means).sum(0) / sizes.sum(0)
                variance = (sizes * (variances + (means - mean).square())).sum(0) / sizes.sum(0)
                for key, value in ((f"{start}running_mean", mean), (f"{start}running_var", variance)):
                    weights[key] = value.to(weights[key].dtype)

    def outputs(self, member: Member, weights: Mapping[str, Tensor]) -> Tensor | None:
        """(rows, outputs) on the validation set, unless they are not all numbers."""
        outputs = self.networks.outputs_with(member, weights, self.val_inputs(member)).cpu()
        return None if outputs.isnan().any() or outputs.isposinf().any() else outputs

    def admit(self, member: Member, outputs: Tensor, weights: Mapping[str, Tensor]) -> Member:
        """Store a member. The same one again changes nothing, and another under its name gets a number."""
        assert self.society.validation is not None
        members = self.society.members
        is_trained = self.society.was_trained(
            members[name] for name in member.lineage.parents if name in members
        )
        answers = Answers(outputs, self.society.validation.labels, is_trained=is_trained)
        member = self.networks.probed(member, layouts_like(self.first_val_inputs(member)), weights)
        joined = offer(self.society, member, answers, weights, Keep())
        assert joined is not None
        return joined


def derive(parents: list[Member], name: str, operation: str, **settings: Any) -> Member:
    """The record of a member that runs as its first parent does, and belongs to that one's run."""
    first = parents[0]
    running = {key: value for key, value in first.lineage.settings.items() if key not in ("of", "view")}
    lineage = Lineage(operation, [parent.name for parent in parents], running | settings)
    label = first.name.rpartition("/")[0] or first.name
    return replace(first, name=f"{label}/{name}", lineage=lineage, epoch=None, step=None)


def _like(loader: Any, rows: Iterable[int]) -> Iterable[Any]:
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", 32)
    options = {key: getattr(loader, key) for key in ("collate_fn", "num_workers", "worker_init_fn")}
    return DataLoader(
        Subset(loader.dataset, list(rows)), None if loader.batch_sampler is None else size, **options
    )
