"""Making a member out of a network or saved outputs, with every check that comes before the disk."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from logifold.errors import LogifoldError
from logifold.models import describe_network, describe_transform
from logifold.models.calling.batches import Unpack, copy_inputs, labelled
from logifold.models.calling.copying import bare_network
from logifold.models.calling.hooks import describe_hooks, own_hooks, through_hooks
from logifold.models.calling.state import device_of, evaluating
from logifold.models.pretrained import label_names
from logifold.society.admission.mapping import LabelMapping, with_mapping
from logifold.society.inference.probe import layouts_like, take_probe
from logifold.society.inference.running import Transform, in_precision, present_precision, probing, run_member
from logifold.society.member import CUSTOM, Member
from logifold.society.membership import Membership
from logifold.society.rows.loaders import (
    first_of_each,
    planned_rows,
    require_whole_pass,
    sample_ids,
)
from logifold.voting.labels import as_column
from logifold.voting.outputs import as_tensor
from logifold.voting.row_checks import require_home_rows, warn_if_chance, warn_if_probabilities
from logifold.voting.targets import resolve_targets


@dataclass(frozen=True)
class Answers:
    """A chart's outputs on the validation set, in data set order.

    Attributes:
        outputs: (rows, outputs), as the network gives them.
        labels: (rows,) class positions.
        sample_ids: One per row, where the data has them.
        is_trained: Whether the chart is known to have learnt from these rows.
    """

    outputs: Tensor
    labels: Tensor
    sample_ids: list[str] | None = None
    is_trained: bool = False


def network_settings(network: nn.Module, run: str, hooks: dict[str, Any] | None = None) -> dict[str, Any]:
    """The settings that rebuild a network: its own if they are known, or else a pointer to ``build[run]``."""
    custom = {"name": "custom", "run": run}
    return {**custom, "hooks": hooks} if hooks else describe_network(network) or custom


def hooks_of(module: nn.Module, val: Any, unpack: Unpack | None) -> dict[str, Any] | None:
    """The layout for a module's batch hooks, if they change the inputs of a validation loader."""
    module = bare_network(module, hooked=True)
    if not (names := own_hooks(module)) or not isinstance(val, DataLoader):
        return None
    with torch.no_grad(), torch.random.fork_rng(devices=[]), evaluating(module.modules()):
        for batch in val:
            hooked = through_hooks(
                module, names, copy_inputs(batch), device_of(module) or torch.device("cpu")
            )
            return describe_hooks(names, batch, hooked, unpack)
    return None


def run_over(
    answer: Callable[[Any], Any],
    val: Iterable[Any],
    society: Membership,
    unpack: Unpack | None,
    who: str,
) -> Answers:
    """Call a function on the inputs of every batch of a validation loader."""
    is_pair = isinstance(val, tuple) and any(hasattr(part, "__array__") for part in val)
    if val is None or is_pair or isinstance(val, str | PathLike | Dataset) or hasattr(val, "__array__"):
        raise LogifoldError(f"{who} is a model, so `val` must be a loader of validation inputs and labels.")
    rows = planned_rows(val)
    if isinstance(val, DataLoader):
        require_whole_pass([rows], val, who)
    outputs, labels = [], []
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        for batch in val:
            inputs, truth = labelled(batch, unpack)
            outputs.append(as_tensor(answer(inputs), who).to("cpu", copy=True))
            labels += as_column(truth)
    if not outputs:
        raise LogifoldError(f"{who}: the validation loader is empty.")
    answers = torch.cat(outputs)
    if rows is not None:
        order = first_of_each(torch.tensor(rows))
        answers, labels = answers[order], [labels[row] for row in order.tolist()]
    positions = society.label_reader(val).known(labels, society.labels)
    return Answers(answers, positions, sample_ids(getattr(val, "dataset", None)))


def network_answers(
    society: Membership,
    member: Member,
    network: nn.Module,
    val: Any,
    transform: Transform | None,
    unpack: Unpack | None,
    mapping: LabelMapping | None = None,
) -> tuple[Member, Answers]:
    """Run a network on the validation loader, on its own device, and complete its member's record."""
    lineage = replace(member.lineage, settings=member.lineage.settings | present_precision(network))
    member = replace(member, lineage=lineage, network=member.network or network_settings(network, member.run))

    layouts: list[Any] = []

    def answer(inputs: Any) -> Tensor:
        nonlocal member
        layouts[:] = layouts or layouts_like(inputs)
        with in_precision(member, device_of(network) or torch.device("cpu")):
            outputs = run_member(member, network, inputs, transform)
        # On the first batch, so that a misspelt label does not wait for the whole pass.
        if mapping is not None and member.merge is None:
            member = with_mapping(member, mapping, outputs, label_names(network, outputs.shape[-1]))
        return outputs

    with evaluating(network.modules()):
        answers = run_over(answer, val, society, unpack, f"Chart {member.name!r}")
        probe = take_probe(probing(member, network, transform), layouts, member.kind)
    member = replace(member, probes=[probe] if probe else [])
    steps = None if transform is None else describe_transform(transform)
    return replace(member, transform=CUSTOM if transform is not None and steps is None else steps), answers


def checked_logits(society: Membership, member: Member, answers: Answers) -> Tensor:
    """A chart's (rows, targets) validation logits, unless its answers cannot be stored."""
    classes = society.classes
    targets, logits = resolve_targets(classes, member.targets, member.name), member.logits(answers.outputs)
    if len(logits) != len(answers.labels):
        raise LogifoldError(
            f"Chart {member.name!r} has {len(logits):,} rows of outputs for {len(answers.labels):,} labels. "
            "It must answer every validation row, those of classes it does not know too."
        )
    require_home_rows(member.name, targets, answers.labels, len(classes))
    if society.validation is not None:
        society.validation.require_same(answers.labels, answers.sample_ids, member.name)
    return logits


def enrol(
    society: Membership,
    member: Member,
    answers: Answers,
    weights: Mapping[str, Tensor] | None = None,
    quiet: bool = False,
) -> Member:
    """Check a chart's answers, then store it. ``quiet`` drops the warning about a chart at chance."""
    classes, logits = society.classes, checked_logits(society, member, answers)
    if member.kind == "logits":
        warn_if_probabilities(member.name, logits if member.merge is None else answers.outputs)
    joined = society._store.join(
        member, logits, answers.labels, answers.sample_ids, weights, answers.is_trained
    )
    if not quiet:
        targets = resolve_targets(classes, member.targets, member.name)
        warn_if_chance(member.name, logits, targets, answers.labels, len(classes))
    return joined


def enrol_child(
    society: Membership, member: Member, answers: Answers, weights: Mapping[str, Tensor]
) -> Member:
    """Store a member that was made here, whose answers are its (rows, targets) logits."""
    return society._store.join(member, answers.outputs, answers.labels, None, weights, answers.is_trained)
