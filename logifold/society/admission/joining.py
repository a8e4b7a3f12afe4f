"""Making a member out of a network or saved outputs, with every check that comes before the disk."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from logifold.errors import LogifoldError
from logifold.models import describe_network, describe_transform
from logifold.models.calling.batches import Unpack, copy_inputs, labelled
from logifold.models.calling.call import device_of
from logifold.models.calling.copying import bare_network
from logifold.models.calling.hooks import describe_hooks, own_hooks, through_hooks
from logifold.models.calling.state import evaluating
from logifold.models.pretrained import label_names
from logifold.society.admission.mapping import LabelMapping, with_mapping
from logifold.society.inference.running import Transform, in_precision, present_precision, run_member
from logifold.society.member import CUSTOM, Member
from logifold.society.membership import Membership
from logifold.society.rows.loaders import (
    first_of_each,
    label_reader,
    planned_rows,
    require_whole_pass,
    sample_ids,
)
from logifold.voting.outputs import as_tensor
from logifold.voting.promise.row_checks import require_home_rows, warn_if_chance, warn_if_probabilities
from logifold.voting.targets import ClassName, resolve_targets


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
    classes: Sequence[ClassName],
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
    reader, outputs, labels = label_reader(classes, val), [], []
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        for batch in val:
            inputs, truth = labelled(batch, unpack)
            outputs.append(as_tensor(answer(inputs), who).to("cpu", copy=True))
            labels.append(reader(truth).cpu())
    if not outputs:
        raise LogifoldError(f"{who}: the validation loader is empty.")
    order = slice(None) if rows is None else first_of_each(torch.tensor(rows))
    return Answers(
        torch.cat(outputs)[order], torch.cat(labels)[order], sample_ids(getattr(val, "dataset", None))
    )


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

    def answer(inputs: Any) -> Tensor:
        nonlocal member
        with in_precision(member, device_of(network) or torch.device("cpu")):
            outputs = run_member(member, network, inputs, transform)
        # On the first batch, so that a misspelt label does not wait for the whole pass.
        if mapping is not None and member.merge is None:
            member = with_mapping(member, mapping, outputs, label_names(network, outputs.shape[-1]))
        return outputs

    with evaluating(network.modules()):
        answers = run_over(answer, val, society.classes, unpack, f"Chart {member.name!r}")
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
    joined = society._store.join(member, logits, answers.labels, answers.sample_ids, weights)
    if not quiet:
        targets = resolve_targets(classes, member.targets, member.name)
        warn_if_chance(member.name, logits, targets, answers.labels, len(classes))
    return joined


def enrol_child(society: Membership, member: Member, logits: Tensor, weights: Mapping[str, Tensor]) -> Member:
    """Store a member that was made here, with its (rows, targets) logits on the society's own rows."""
    assert society.validation is not None
    return society._store.join(member, logits, society.validation.labels, None, weights)
