"""Checking that a member, run as it will be run later, gives the outputs that it stored."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from logifold.errors import LogifoldError, listing
from logifold.models.calling.batches import Unpack, copy_inputs, count_inputs, same_tensors, split_batch
from logifold.models.calling.copying import UncopyableError
from logifold.models.calling.hooks import own_hooks, raw_inputs, through_hooks
from logifold.society.inference.loading import Networks
from logifold.society.inference.probe import HALF_TOLERANCE, TOLERANCE, layouts_like
from logifold.society.member import Member
from logifold.society.rows.loaders import planned_rows, require_whole_pass

#: Classes less likely than e to this power are all the same to a vote.
NEGLIGIBLE = -15.0
#: `check_members` runs whole batches until it has this many rows.
ROWS = 64

RANDOM_DATA = "The validation data changes each time that it is read, as under a random transform"
_OTHER_INPUTS = (
    "Either these are not the rows and transforms that it was validated on, or the module in `build` does "
    "not compute what the trained one did"
)


def member_inputs(member: Member, batch: Any, unpack: Unpack | None) -> Any:
    """What a member is given of a loader's batch."""
    layout = (member.network or {}).get("hooks")
    return raw_inputs(layout, batch) if layout else (unpack or split_batch)(batch)[0]


def differ(member: Member, first: Tensor, second: Tensor) -> bool:
    """Whether two runs' (rows, targets) logits are further apart than the member's precision explains."""
    half = "16" in str(member.lineage.settings.get("precision")) or first.itemsize == 2
    first, second = first.float().cpu(), second.float().cpu()
    ours, theirs = (logits.log_softmax(1).clamp(min=NEGLIGIBLE) for logits in (first, second))
    limit = (HALF_TOLERANCE if half else TOLERANCE) * first[ours > NEGLIGIBLE].abs().max() + 1e-5
    return first.shape != second.shape or not (ours - theirs).abs().max() <= limit


def mismatch(
    member: Member, stored: Tensor, run: Callable[[Any], Tensor], inputs: Any, otherwise: str
) -> str | None:
    """How ``run(inputs)`` fails to give the (rows, targets) ``stored`` logits, and the likely cause.

    ``otherwise`` is the cause that is left when the network is repeatable.
    """
    if not differ(member, stored, again := run(inputs)):
        return None
    if differ(member, again, run(inputs)):
        cause = "It is random or keeps state in evaluation mode, as with F.dropout without `training`"
    elif member.kind == "logits" and not differ(member, stored, again.softmax(1)):
        cause = "The stored outputs are the softmax of the network's. Store its logits"
    else:
        cause = otherwise
    return f"does not give the outputs that it stored. {cause}."


def _as_validated(networks: Networks, member: Member, rows: list[int], batches: list[Any]) -> Tensor:
    """A member's (rows, targets) logits on some validation rows, each from the fold that answered it."""
    folds = getattr(networks.society.validation, "folds", None)

    def logits(part: Member) -> Tensor:
        return part.logits(networks.unproved_outputs(part, batches))

    if not member.n_folds or folds is None:
        return logits(member)
    answers = {
        number: logits(member.fold(number) if number >= 0 else member).float()
        for number in folds[rows].unique().tolist()
    }
    return torch.stack([answers[number][place] for place, number in enumerate(folds[rows].tolist())])


def check_members(networks: Networks, names: Iterable[str], val: Any, unpack: Unpack | None) -> list[str]:
    """Run members on the first rows of a validation loader or data module. Returns a sentence per fault."""
    source = val if hasattr(val, "val_dataloader") else None
    if source is not None:
        source.prepare_data()
        source.setup("fit")
        val = source.val_dataloader()
        val = val[0] if isinstance(val, list | tuple) else val
    require_whole_pass([rows := planned_rows(val)], val, "check")
    evidence, members = networks.society.evidence(list(names)), networks.society.members
    if len(val.dataset) != len(evidence.labels):
        raise LogifoldError(
            f"check: `val` has {len(val.dataset):,} rows and the society's validation set has "
            f"{len(evidence.labels):,}. Give the loader that the members were validated on."
        )
    assert rows is not None

    def first_batches() -> list[Any]:
        batches = []
        for _, batch in zip(range(-(-ROWS // (val.batch_size or ROWS))), val, strict=False):
            batch = copy_inputs(batch)
            batches.append(
                through_hooks(source, own_hooks(source), batch, networks.device) if source else batch
            )
        return batches

    faults: dict[str, list[str]] = {}
    proved = {}
    with torch.random.fork_rng(devices=[]):
        readings = [first_batches(), first_batches()]
        for member in (members[name] for name in evidence.atlas.charts if members[name].weights is not None):
            inputs, again = ([member_inputs(member.parts()[0], each, unpack) for each in r] for r in readings)
            first_rows = rows[: sum(map(count_inputs, inputs))]
            stored = evidence.logits[member.name][first_rows]
            run = partial(_as_validated, networks, member, first_rows)
            try:
                fault = mismatch(
                    member, stored, run, inputs, _OTHER_INPUTS if same_tensors(inputs, again) else RANDOM_DATA
                )
            except UncopyableError:
                raise
            except Exception as error:  # The user's own code runs here, and may raise anything.
                fault = f"cannot be run ({type(error).__name__}: {str(error).rstrip('.')})."
            if fault:
                faults.setdefault(fault, []).append(member.name)
            elif networks.obstacle(member):
                # Real rows outweigh whatever was held against it, so it may vote with this `build`.
                proved[member.name] = member, networks.probed(member, layouts_like(inputs[0]))
    if proved:
        networks.society._store.update(proved)
    return sentences(faults)


def sentences(faults: dict[str, list[str]]) -> list[str]:
    """One for each fault, given the names of the members that have it."""
    return [f"{'Each of ' * (len(names) > 1)}{listing(names)} {fault}" for fault, names in faults.items()]
