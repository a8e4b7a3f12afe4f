"""Making a member out of a network or saved outputs, with every check that comes before the disk."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from logifold.errors import LogifoldError
from logifold.models import describe_network, describe_transform
from logifold.society.calling import (
    Unpack,
    bare_network,
    call_network,
    device_of,
    evaluating,
    labelled,
    map_tensors,
    weights_of,
)
from logifold.society.labels import LabelReader
from logifold.society.loaders import first_of_each, label_reader, planned_rows, require_whole_pass, sample_ids
from logifold.society.member import CUSTOM, Member
from logifold.society.store import Store
from logifold.voting.chance import require_home_rows, warn_if_chance
from logifold.voting.outputs import as_tensor
from logifold.voting.targets import ClassName, resolve_targets

Transform = Callable[[Any], Any]


@dataclass(frozen=True)
class Answers:
    """A chart's outputs on the validation set, in data set order.

    Attributes:
        outputs: (rows, outputs), as the network gives them.
        labels: (rows,) class positions.
        sample_ids: One per row, where the data has them.
    """

    outputs: Tensor
    labels: Tensor
    sample_ids: list[str] | None = None


def network_settings(network: nn.Module, run: str) -> dict[str, Any]:
    """The settings that rebuild a network: its own if they are known, or else a pointer to ``build[run]``."""
    return describe_network(network) or {"name": "custom", "run": run}


def run_over(
    answer: Callable[[Any], Any],
    val: Iterable[Any],
    classes: Sequence[ClassName],
    unpack: Unpack | None,
    who: str,
) -> Answers:
    """Call a function on the inputs of every batch of a validation loader."""
    if val is None or isinstance(val, Tensor) or hasattr(val, "__array__"):
        raise LogifoldError(f"{who} is a model, so `val` must be a loader of validation inputs and labels.")
    rows = planned_rows(val)
    if isinstance(val, DataLoader):
        require_whole_pass([rows], val, who)
    reader, outputs, labels = label_reader(classes, val), [], []
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        for batch in val:
            inputs, truth = labelled(batch, unpack)
            outputs.append(as_tensor(answer(inputs), who).cpu())
            labels.append(reader(truth).cpu())
    if not outputs:
        raise LogifoldError(f"{who}: the validation loader is empty.")
    order = slice(None) if rows is None else first_of_each(torch.tensor(rows))
    return Answers(
        torch.cat(outputs)[order], torch.cat(labels)[order], sample_ids(getattr(val, "dataset", None))
    )


def add_network(
    store: Store,
    member: Member,
    network: nn.Module,
    val: Any,
    transform: Transform | None,
    unpack: Unpack | None,
) -> Member:
    """Run a network on the validation loader, on its own device, and store it with its weights."""
    network = bare_network(network)
    device = device_of(network)

    def answer(inputs: Any) -> Tensor:
        inputs = inputs if transform is None else transform(inputs)
        return call_network(network, map_tensors(inputs, lambda tensor: tensor.to(device)), member.place)

    with evaluating(network.modules()):
        answers = run_over(answer, val, store.header["classes"], unpack, f"Chart {member.name!r}")
    steps = None if transform is None else describe_transform(transform)
    member = replace(
        member,
        network=member.network or network_settings(network, member.run),
        transform=CUSTOM if transform is not None and steps is None else steps,
    )
    return enrol(store, member, answers, weights_of(network))


def add_outputs(store: Store, member: Member, outputs: Any, labels: Any) -> Member:
    """Store saved outputs, with no weights."""
    source = f"Chart {member.name!r}"
    if labels is None or isinstance(labels, DataLoader):
        raise LogifoldError(f"{source} is given as saved outputs, so `val` must be the validation labels.")
    return enrol(
        store,
        member,
        Answers(as_tensor(outputs, source).cpu(), LabelReader(store.header["classes"])(labels).cpu()),
    )


def enrol(
    store: Store,
    member: Member,
    answers: Answers,
    weights: Mapping[str, Tensor] | None = None,
    quiet: bool = False,
) -> Member:
    """Check a chart's answers, then store it. ``quiet`` drops the warning about a chart at chance."""
    classes = store.header["classes"]
    targets, logits = resolve_targets(classes, member.targets, member.name), member.logits(answers.outputs)
    if len(logits) != len(answers.labels):
        raise LogifoldError(
            f"Chart {member.name!r} has {len(logits):,} rows of outputs for {len(answers.labels):,} labels. "
            "It must answer every validation row, those of classes it does not know too."
        )
    require_home_rows(member.name, targets, answers.labels, len(classes))
    if member.kind == "logits" and logits.min() >= 0 and (logits.float().sum(1) - 1).abs().max() < 0.01:
        warnings.warn(
            f"Chart {member.name!r} is declared as logits, but every row looks like probabilities. "
            "If they are, declare kind='probs'.",
            stacklevel=1,
        )
    joined = store.join(member, logits, answers.labels, answers.sample_ids, weights)
    if not quiet:
        warn_if_chance(member.name, logits, targets, answers.labels, len(classes))
    return joined
