"""Running a society's members on the first validation rows, to see that they give what they stored."""

from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from logifold.errors import LogifoldError, listing
from logifold.members.checking import RANDOM_DATA, mismatch
from logifold.members.feed import Feed
from logifold.members.loaders import planned_rows, require_whole_pass
from logifold.members.member import Member
from logifold.members.runner import Runner
from logifold.models.batches import copy_inputs
from logifold.models.layout import Unpack, labelled
from logifold.society.membership import Membership

#: Whole batches are run until there are this many rows.
ROWS = 64

_OTHER_INPUTS = (
    "Either these are not the rows and transforms that it was validated on, or the module in `build` does "
    "not compute what the trained one did"
)


def check_members(society: Membership, runner: Runner, val: Any, unpack: Unpack | None) -> list[str]:
    """Run the members on a validation loader or data module. Returns a sentence for each fault."""
    feed = Feed.of_validation(val, "check", society.unpacker(unpack))
    planned = planned_rows(feed.loader)
    require_whole_pass([planned], feed.loader, "check")
    members = society.members
    evidence = society.evidence(list(members))
    if len(feed.loader.dataset) != len(evidence.labels):
        raise LogifoldError(
            f"check: `val` has {len(feed.loader.dataset):,} rows and the society's validation set has "
            f"{len(evidence.labels):,}. Give the loader that the members were validated on, or "
            "`revalidate` on these rows."
        )
    with closing(feed.batches()) as batches:
        n_batches = -(-ROWS // (feed.loader.batch_size or ROWS))
        pairs = [labelled(copy_inputs(batch), feed.unpack) for batch in islice(batches, n_batches)]
    inputs = [pair[0] for pair in pairs]
    rows = (planned or [])[: sum(len(pair[1]) for pair in pairs)]
    cause = RANDOM_DATA if feed.is_random() else _OTHER_INPUTS
    faults: dict[str, list[str]] = {}
    proved = {}
    for member in (members[name] for name in evidence.atlas.charts if members[name].bodies):
        run = partial(_as_validated, society, runner, member, rows, inputs)
        try:
            with torch.random.fork_rng(devices=[]):
                fault = mismatch(member, evidence.logits[member.name][rows], run, cause)
        except Exception as error:  # The user's own code runs here, and may raise anything.
            fault = f"cannot be run ({type(error).__name__}: {str(error).rstrip('.')})."
        if fault:
            faults.setdefault(fault, []).append(member.name)
        elif runner.obstacle(member):
            # Real rows outweigh whatever was held against it, so it may vote with this `build`.
            proved[member.name] = member, runner.proved(member, inputs[0])
    if proved:
        society._store.update(proved)
    return sentences(faults)


def _as_validated(
    society: Membership, runner: Runner, member: Member, rows: list[int], batches: list[Any]
) -> Tensor:
    """A member's (rows, targets) logits on some validation rows, each from the fold that answered it."""
    folds = getattr(society.validation, "folds", None)

    def logits(part: Member) -> Tensor:
        return part.logits(runner.unproved_outputs(part, batches))

    if not member.n_folds or folds is None:
        return logits(member)
    answers = {
        number: logits(member.fold(number) if number >= 0 else member).float()
        for number in folds[rows].unique().tolist()
    }
    return torch.stack([answers[number][place] for place, number in enumerate(folds[rows].tolist())])


def sentences(faults: dict[str, list[str]]) -> list[str]:
    """One for each fault, given the names of the members that have it."""
    return [f"{'Each of ' * (len(names) > 1)}{listing(names)} {fault}" for fault, names in faults.items()]
