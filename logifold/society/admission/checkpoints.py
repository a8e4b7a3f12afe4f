"""Harvesting a folder of Lightning checkpoints after the fact."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch import nn

from logifold.errors import LogifoldError, WriteError
from logifold.files import fingerprint, natural_order, tensor_digest
from logifold.limits import MAX_CHARTS
from logifold.models.calling.state import Shell, weights_of
from logifold.society.admission.joining import Answers, checked_logits, enrol
from logifold.society.admission.state_dicts import Saved, load_strictly, read_saved
from logifold.society.member import Member, check_name
from logifold.society.membership import Membership


def add_checkpoints(
    society: Membership,
    run: Member,
    folder: Path,
    network: nn.Module,
    validate: Callable[[Member], tuple[Member, Answers]],
) -> Member:
    """Add each distinct checkpoint under the folder, once all have passed. Returns the latest.

    They take turns in ``network``, which ``validate`` runs on the validation set.
    """
    run, members = replace(run, run_id=fingerprint(["checkpoints", run.name])), society.members
    if any(other.run == run.name and other.run_id != run.run_id for other in members.values()):
        raise LogifoldError(f"The society already has another run named {run.name!r}. Choose another name.")

    shell = Shell(network)

    def load(path: Path) -> Saved:
        who = f"Chart {run.name!r} ({path})"
        load_strictly(shell, (saved := read_saved(path, who)).tensors, who)
        return saved

    planned = _plan(run, folder, load)
    if len(members.keys() | {member.name for member in planned.values()}) > MAX_CHARTS:
        raise LogifoldError(f"{folder} would take the society past {MAX_CHARTS:,} members. Add fewer files.")
    passed = {}
    for path, member in planned.items():
        load(path)
        try:
            passed[path] = validate(member)
            checked_logits(society, *passed[path])
        except LogifoldError as error:
            raise LogifoldError(f"{error} The file is {path}, and nothing was added.") from error
    joined, latest = {}, list(passed)[-1]
    # Names already in use go first: they change nothing, and they alone can still be refused.
    for path in sorted(passed, key=lambda path: planned[path].name not in members):
        load(path)
        try:
            joined[path] = enrol(society, *passed[path], weights_of(network), quiet=path != latest)
        except WriteError as error:
            if len(society.members) == len(members):
                raise
            raise LogifoldError(
                f"Only {len(joined)} of the {len(passed)} checkpoints could be written to the society "
                f"({error.__cause__}). Free some space, and the same call adds the others."
            ) from error
    return joined[latest]


def _plan(run: Member, folder: Path, load: Callable[[Path], Saved]) -> dict[Path, Member]:
    """A member for each distinct set of weights, by epoch and step."""
    paths = [
        path
        for path in folder.rglob("*.ckpt")
        if not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    ]
    if not paths:
        raise LogifoldError(
            f"Chart {run.name!r} ({folder}): the folder holds no .ckpt file. Name the folder that "
            "ModelCheckpoint wrote to, or one file of weights."
        )
    found = []
    for path in sorted(paths, key=natural_order):
        saved = load(path)
        weights = fingerprint({key: tensor_digest(tensor) for key, tensor in saved.tensors.items()})
        found.append((saved.epoch, saved.step, weights, path))
    found.sort(key=lambda entry: (entry[0] is None, entry[0] or 0, entry[1] or 0))
    planned, seen, uses = {}, set(), Counter[str]()
    for epoch, step, weights, path in found:
        if weights in seen:
            continue
        seen.add(weights)
        file = path.relative_to(folder).as_posix()
        label = (
            path.stem if epoch is None else f"epoch-{epoch:03d}" + ("" if step is None else f"-step-{step}")
        )
        # Training twice into one folder leaves different weights at the same step.
        uses[label] += 1
        name = check_name(f"{run.name}/{label}" + (f".{uses[label]}" if uses[label] > 1 else ""))
        lineage = replace(run.lineage, settings={**run.lineage.settings, "file": file})
        planned[path] = replace(run, name=name, epoch=epoch, step=step, lineage=lineage)
    return planned
