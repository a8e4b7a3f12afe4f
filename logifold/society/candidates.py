"""Trying weights and views that are no members yet, on the whole validation set and in one process."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from logifold.members.feed import Feed
from logifold.members.loaders import is_numbered, like, rows_of
from logifold.members.member import Lineage, Member, Role, Weights
from logifold.members.runner import Runner
from logifold.models.batches import count_inputs
from logifold.models.state import plain_layers
from logifold.society.admitting import Answers
from logifold.society.membership import Membership
from logifold.society.series import Series
from logifold.voting.evidence import own_order
from logifold.voting.labels import LabelReader

#: The training rows from which batch norm's statistics are made anew.
NORM_ROWS = 1024


class Candidates:
    """Runs the means and views of a run, and lets them join.

    Args:
        train: The training loader, which is read as ``val`` is.
    """

    def __init__(self, society: Membership, runner: Runner, val: Feed, train: Any) -> None:
        self.society = society
        self.runner = runner
        self.val = val
        self._train = train
        self.train = self.training_sample(NORM_ROWS)

    def training_sample(self, most: int) -> Feed:
        """At most so many random training rows, or all if the loader does not say which it has."""
        train = self._train
        if is_numbered(train):
            # A sampler that keeps its rows to itself is run instead.
            with suppress(TypeError, ValueError):
                rows = rows_of(train)
                train = like(train, rows[own_order(len(rows))[:most]].tolist())
        return Feed(train, self.val.unpack, self.val.source, self.val.device)

    def train_reader(self) -> LabelReader:
        """What reads the training labels. They count the classes as the validation labels do."""
        reader = self.society.label_reader(self._train)
        if self.society.class_history.former:
            known = self.society.label_reader(self.val.loader)
            known.known(self.val.labels(), self.society.labels)
            reader.count_as(known)
        return reader

    def train_inputs(self) -> Iterator[Any]:
        """About `NORM_ROWS` training inputs, the same each time."""
        n_rows = 0
        with closing(self.train.kept_inputs()) as batches:
            for inputs in batches:
                if n_rows >= NORM_ROWS:
                    return
                n_rows += count_inputs(inputs)
                yield inputs

    def norms(self, member: Member) -> dict[str, Any]:
        """The network's batch norms that keep statistics, by the start of their keys."""
        layers = plain_layers(self.runner.networks.shell(member.body).module)
        return {
            f"{path}.".lstrip("."): layer
            for path, layer in layers.items()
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
            seen.setdefault(layer, []).append(torch.stack([share, mean, variance]).cpu().double())
            # As in training, the layers that follow see this batch normalised by its own statistics.
            if len(values) > 1:
                layer.running_mean.copy_(mean)
                layer.running_var.copy_(variance)

        with ExitStack() as hooks:
            for layer in set(norms.values()):
                hooks.enter_context(layer.register_forward_pre_hook(observe))
            self.runner.outputs_with(member, weights, self.train_inputs())
        for start, layer in norms.items():
            if layer in seen:
                sizes, means, variances = torch.stack(seen[layer], dim=1)
                mean = (sizes * means).sum(0) / sizes.sum(0)
                variance = (sizes * (variances + (means - mean).square())).sum(0) / sizes.sum(0)
                for key, value in ((f"{start}running_mean", mean), (f"{start}running_var", variance)):
                    weights[key] = value.to(weights[key].dtype)

    def logits(self, member: Member, weights: Weights) -> Tensor | None:
        """(rows, targets) on the validation set, unless the outputs are not all numbers."""
        outputs = self.runner.outputs_with(member, weights, self.val.kept_inputs()).cpu()
        return member.logits(self.val.in_order(outputs)) if are_numbers(outputs) else None

    def admit(self, member: Member, logits: Tensor, weights: Weights, parents: Sequence[Member]) -> Member:
        """Store a member. The same one again changes nothing, and another under its name gets a number."""
        assert self.society.labels is not None
        answers = Answers(logits, self.society.labels, is_trained=self.society.was_trained(parents))
        member = self.runner.proved(member, self.val.first_inputs(), weights)
        joined = Series.of(self.society, parents[0]).offer(member, answers, [weights])
        assert joined is not None
        return joined


def are_numbers(outputs: Tensor) -> bool:
    """Whether they hold no NaN and no infinity, but for the negative one of a mask."""
    return not (outputs.isnan().any() or outputs.isposinf().any())


def derive(parents: Sequence[Member], role: Role, tag: str, **settings: Any) -> Member:
    """The record of a member that runs as its first parent does, and belongs to that one's run."""
    first = parents[0]
    lineage = Lineage({"mean": "average"}.get(role, role), [parent.name for parent in parents], settings)
    name = f"{first.label or first.name}/{tag}"
    return replace(first, name=name, role=role, tag=tag, lineage=lineage, epoch=None, step=None)
