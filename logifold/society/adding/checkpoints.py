"""Harvesting a folder of Lightning checkpoints after the fact.

Files with equal weights join once, and every file is validated before the first joins.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from logifold.errors import LogifoldError, WriteError
from logifold.files import fingerprint, natural_order, tensor_digest
from logifold.limits import MAX_CHARTS
from logifold.members.describing import weights_for
from logifold.members.member import Member, check_name
from logifold.models.copying import bare_network
from logifold.models.state import Shell
from logifold.society.adding.state_dicts import Saved, load_strictly, read_saved
from logifold.society.admitting import Answers, admit, require_admissible
from logifold.society.membership import Membership


def add_checkpoints(
    society: Membership,
    run: str,
    folder: Path,
    model: nn.Module,
    validate: Callable[[], tuple[Member, Answers]],
) -> Member:
    """Add each distinct checkpoint under the folder, once all have passed. Returns the latest.

    They take turns in ``model``, which ``validate`` runs on the validation set.
    """
    run_id = fingerprint(["checkpoints", run])
    members = society.members
    shell = Shell(bare_network(model))
    if any(other.run == run and other.run_id != run_id for other in members.values()):
        raise LogifoldError(f"The society already has another run named {run!r}. Choose another name.")

    def load(path: Path) -> Saved:
        who = f"Chart {run!r} ({path})"
        saved = read_saved(path, who)
        load_strictly(shell, saved.tensors, who)
        return saved

    planned = _plan(run, folder, load)
    if len(members.keys() | {fields["name"] for fields in planned.values()}) > MAX_CHARTS:
        raise LogifoldError(f"{folder} would take the society past {MAX_CHARTS:,} members. Add fewer files.")
    passed = {}
    for path, fields in planned.items():
        load(path)
        try:
            member, answers = validate()
            settings = member.lineage.settings | {"file": path.relative_to(folder).as_posix()}
            lineage = replace(member.lineage, settings=settings)
            passed[path] = (
                replace(member, **fields, role="epoch", run_id=run_id, label=run, lineage=lineage),
                answers,
            )
            require_admissible(society, *passed[path])
        except LogifoldError as error:
            raise LogifoldError(f"{error} The file is {path}, and nothing was added.") from error
    joined = {}
    latest = list(passed)[-1]
    # Names already in use go first: they change nothing, and they alone can still be refused.
    for path in sorted(passed, key=lambda path: planned[path]["name"] not in members):
        load(path)
        try:
            joined[path] = admit(
                society, *passed[path], [weights_for(model, passed[path][0].body)], quiet=path != latest
            )
        except WriteError as error:
            if len(society.members) == len(members):
                raise
            raise LogifoldError(
                f"Only {len(joined)} of the {len(passed)} checkpoints could be written to the society "
                f"({error.__cause__}). Free some space, and the same call adds the others."
            ) from error
    return joined[latest]


def _plan(run: str, folder: Path, load: Callable[[Path], Saved]) -> dict[Path, dict[str, Any]]:
    """The name, tag, epoch and step for each distinct set of weights, in the order of training."""
    paths = [
        path
        for path in folder.rglob("*.ckpt")
        if not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    ]
    if not paths:
        raise LogifoldError(
            f"Chart {run!r} ({folder}): the folder holds no .ckpt file. Name the folder that "
            "ModelCheckpoint wrote to, or one file of weights."
        )
    found = []
    for path in sorted(paths, key=natural_order):
        saved = load(path)
        weights = fingerprint({key: tensor_digest(tensor) for key, tensor in saved.tensors.items()})
        found.append((saved.epoch, saved.step, weights, path))
    found.sort(key=lambda entry: (entry[0] is None, entry[0] or 0, entry[1] or 0))
    planned = {}
    seen = set()
    uses = Counter[str]()
    for epoch, step, weights, path in found:
        if weights in seen:
            continue
        seen.add(weights)
        tag = path.stem if epoch is None else f"epoch-{epoch:03d}" + ("" if step is None else f"-step-{step}")
        # Training twice into one folder leaves different weights at the same step.
        uses[tag] += 1
        name = check_name(f"{run}/{tag}" + (f".{uses[tag]}" if uses[tag] > 1 else ""))
        planned[path] = {"name": name, "tag": tag, "epoch": epoch, "step": step}
    return planned
