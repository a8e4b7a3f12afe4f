"""A chart's validation outputs as they were saved: in files, or in a table with a header."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor

from logifold.errors import LogifoldError
from logifold.members.member import Member
from logifold.pools import order_by_id, read_labels
from logifold.pools.arrays import read_array
from logifold.pools.cells import counts_from
from logifold.pools.files import File
from logifold.pools.outputs import file_logits
from logifold.society.membership import Membership
from logifold.voting.labels import as_column
from logifold.voting.outputs import as_tensor, look_like_probabilities, require_same_kind


def saved_answers(
    society: Membership, member: Member, outputs: Any, labels: Any, mapped: bool, reading: Mapping[str, Any]
) -> tuple[Tensor, Tensor, list[str] | None]:
    """The (rows, outputs), the (rows,) labels and the ids of arrays or files, lined up by those ids if any.

    ``reading`` holds the keywords of `File` for ``outputs`` and of `read_labels` for ``labels``.
    """
    who = f"Chart {member.name!r}"
    who = f"{who} ({outputs})" if isinstance(outputs, str | PathLike) else who
    label_ids = None
    values, ids = saved_outputs(society, member, outputs, mapped, reading.get("outputs"))
    values = values.cpu()
    if isinstance(labels, str | PathLike):
        given, label_ids = saved_labels(society, labels, **reading.get("labels", {}))
    else:
        given = as_column(labels)
    truth = society.label_reader().known(given, society.labels)
    known = None if society.validation is None else society.validation.sample_ids
    own, theirs = ids or index_ids(outputs), label_ids or index_ids(labels)
    if own and theirs and not (ids and label_ids) and set(own) == set(theirs):
        values = values[order_by_id(own, theirs, who, "the labels")]
        ids = ids and theirs
    elif ids is None and own and set(own) == set(known or ()):
        ids = own
    if ids is not None and label_ids is not None:
        values = values[order_by_id(ids, label_ids, who, f"the labels ({labels})")]
        ids = label_ids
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
        values = values[order]
        truth = truth if settled else truth[order]
        ids = known
    return values, truth, ids


def saved_labels(society: Membership, path: Any, **reading: Any) -> tuple[list[Any], list[str] | None]:
    """A file's labels as the society's `LabelReader` takes them, and their ids."""
    history = society.class_history
    listed = history.listed(society.classes)
    positions, ids = read_labels(Path(path).expanduser(), listed, **reading)
    are_counted = history.numbering or history.before_split
    return positions.tolist() if are_counted else [listed[row] for row in positions.tolist()], ids


def saved_outputs(
    society: Membership,
    member: Member,
    outputs: Any,
    mapped: bool = False,
    reading: Mapping[str, Any] | None = None,
) -> tuple[Tensor, list[str] | None]:
    """The (rows, outputs) of an array, a file or a data frame, of the member's kind, and their ids.

    Outputs that are ``mapped``, or that the member merges, are taken as they stand.
    """
    who = f"Chart {member.name!r}"
    reading = reading or {}
    if isinstance(outputs, str | PathLike):
        file = File(Path(outputs).expanduser(), who, **reading)
        file.require()
    elif is_frame(outputs) and not mapped and member.head.merge is None:
        # An index without a name may be left over from a split, and is no id. See `index_ids`.
        frame = outputs if any(outputs.index.names) else outputs.reset_index(drop=True)
        file = File(Path("a data frame"), who, frame=frame, **reading)
    else:
        return as_tensor(outputs, who), None
    if not mapped and (member.head.merge is None or file.is_table):
        logits, rows = file_logits(file, member.targets, kind=member.kind, classes=society.classes)
        return logits.exp() if member.kind == "probs" else logits, rows.ids
    if file.is_table:
        raise file.refusal("a mapping takes an array. Save the outputs as .npy, or give `targets` as a list.")
    array, rows = read_array(file)
    return as_tensor(array, str(file)), rows.ids


def is_frame(outputs: Any) -> bool:
    """Whether it is a pandas data frame with any rows."""
    return hasattr(outputs, "columns") and hasattr(outputs, "reset_index") and len(outputs) > 0


def index_ids(table: Any) -> list[str] | None:
    """The index of a data frame or a series as text, unless it repeats or merely counts the rows."""
    if not hasattr(table, "reset_index") or not table.index.is_unique:
        return None
    return None if counts_from(ids := list(map(str, table.index))) == 0 else ids


def new_logits(society: Membership, names: Iterable[str], outputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """Some members' (rows, targets) logits on new rows. Tables with ids follow the first one's order."""
    members = society.members
    logits = {}
    #: The first table that has ids or an index: its chart, those, and whether they are ids.
    first_name = ""
    first_ids = list[str]()
    first_has_ids = False
    for name in names:
        values, ids = saved_outputs(society, members[name], outputs[name])
        row_names = ids or index_ids(outputs[name])
        if row_names and not first_ids:
            first_name = name
            first_ids = row_names
            first_has_ids = ids is not None
        if row_names and row_names != first_ids:
            # An index may be left over from a split, so it counts only where it names the very same rows.
            both_have_ids = ids is not None and first_has_ids
            if both_have_ids or set(row_names) == set(first_ids):
                values = values[order_by_id(row_names, first_ids, f"Chart {name!r}", f"chart {first_name!r}")]
        logits[name] = members[name].logits(values)
        if members[name].kind == "logits" and look_like_probabilities(logits[name]):
            require_same_kind(name, society._store.logits(members[name]), logits[name])
    return logits
