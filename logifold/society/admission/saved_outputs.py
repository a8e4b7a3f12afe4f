"""A chart's validation outputs as they were saved: in files, or in a table with a header."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor

from logifold.errors import LogifoldError
from logifold.pools import order_by_id, read_labels, read_outputs
from logifold.pools.files import File
from logifold.pools.formats.arrays import read_array
from logifold.society.admission.joining import Answers, by_header
from logifold.society.member import Member
from logifold.society.membership import Membership
from logifold.voting.labels import LabelReader
from logifold.voting.outputs import as_tensor


def saved_answers(
    society: Membership, member: Member, outputs: Any, labels: Any, mapped: bool, reading: Mapping[str, Any]
) -> Answers:
    """Outputs and labels, each an array or a file, lined up by their ids where they have any.

    ``reading`` holds the keywords of `read_outputs` for ``outputs`` and of `read_labels` for ``labels``.
    """
    classes, who = society.classes, f"Chart {member.name!r}"
    ids = label_ids = None
    if isinstance(outputs, str | PathLike):
        who = f"{who} ({outputs})"
        values, ids = _read(Path(outputs).expanduser(), society, member, mapped, reading.get("outputs", {}))
    else:
        values = as_tensor(outputs if mapped else by_header(outputs, member), who).cpu()
    if isinstance(labels, str | PathLike):
        truth, label_ids = read_labels(Path(labels).expanduser(), classes, **reading.get("labels", {}))
    else:
        truth = LabelReader(classes)(labels).cpu()
    known = None if society.validation is None else society.validation.sample_ids
    if ids is not None and label_ids is not None:
        values, ids = values[order_by_id(ids, label_ids, who, f"the labels ({labels})")], label_ids
    if values.ndim and len(values) != len(truth):
        raise LogifoldError(
            f"{who} has {len(values):,} rows of outputs for {len(truth):,} labels. "
            "It must answer every validation row, those of classes it does not know too."
        )
    ids = ids or label_ids
    if ids is not None and known is not None and len(ids) == len(known):
        order = order_by_id(ids, known, who, "the society's validation set")
        # Labels with no ids of their own may be in the society's order already.
        settled = (
            label_ids is None and society.validation is not None and truth.equal(society.validation.labels)
        )
        values, truth, ids = values[order], truth if settled else truth[order], known
    return Answers(values, truth, ids)


def _read(
    path: Path, society: Membership, member: Member, mapped: bool, reading: Mapping[str, Any]
) -> tuple[Tensor, list[str] | None]:
    """A file's outputs, of the member's kind, and its ids."""
    if not mapped:
        classes = society.classes
        logits, ids = read_outputs(path, member.targets, member.kind, member.name, classes=classes, **reading)
        return logits.exp() if member.kind == "probs" else logits, ids
    file = File(path, f"Chart {member.name!r}", **reading)
    file.require()
    if file.is_table:
        raise file.refusal("a mapping takes an array. Save the outputs as .npy, or give `targets` as a list.")
    array, rows = read_array(file)
    return as_tensor(array, str(file)), rows.ids
