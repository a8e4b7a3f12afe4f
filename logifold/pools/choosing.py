"""Which columns of a table hold a chart's outputs, among ids, folds, labels, predicted classes and notes."""

from collections.abc import Collection
from fnmatch import fnmatchcase

from logifold.errors import listing
from logifold.pools.cells import (
    FOLD_NAMES,
    LABEL_NAMES,
    PREDICTION_NAMES,
    SCORE_NAMES,
    is_between_integers,
    is_missing,
    is_named,
)
from logifold.pools.columns import TextTargets, affixes
from logifold.pools.tables import Table


def keyed_columns(table: Table) -> list[int] | None:
    """Those that `key` names, if it is meant for this table."""
    key, names = table.file.key, table.names or []
    if key is None:
        return None
    patterns = [key] if key in names else [part.strip() for part in key.split(",")]
    found = [[n for n, name in enumerate(names) if name == own or fnmatchcase(name, own)] for own in patterns]
    if all(found):
        return list(dict.fromkeys(column for own in found for column in own))
    if table.file.key_is_default:
        return None
    has = f"Its columns are {listing(names, 20)}" if names else "It has no header"
    raise table.file.refusal(f"there is no column {key!r}. {has}. Correct `key`, or leave it out.")


def is_measured(table: Table, column: int) -> bool:
    """Whether the column holds numbers such as 0.25, which no label, fold or id is."""
    return any(map(is_between_integers, table.head[column]))


def bystanders(table: Table, columns: list[int], classes: Collection[str]) -> list[int]:
    """The columns of the label, the fold and the predicted class, and those that are empty."""
    roles = LABEL_NAMES | FOLD_NAMES | PREDICTION_NAMES
    return [
        column
        for column in columns
        if table.name(column) not in classes
        and (
            (is_named(table.name(column), roles) and not is_measured(table, column))
            or (
                table.names is not None
                and all(map(is_missing, table.head[column]))
                and not any(table.text(column))
            )
        )
    ]


def class_columns(
    table: Table, columns: list[int], targets: TextTargets, classes: Collection[str]
) -> list[int] | None:
    """Where there are more columns than targets, those named after the classes with one prefix and suffix."""
    if table.names is None or len(columns) <= len(targets):
        return None
    names = {table.names[column]: column for column in columns}
    found = {}
    for start, end in affixes(list(names), targets):
        own = [names[start + target[0] + end] for target in targets]
        others = [name for name, column in names.items() if column not in own and is_measured(table, column)]
        # Another such column of outputs means that the chart has more targets than it declares.
        if start or end:
            rivals = [name for name in others if name.startswith(start) and name.endswith(end)]
        else:
            rivals = [name for name in others if name in classes or not is_named(name, SCORE_NAMES)]
        if any(is_measured(table, column) for column in own) and not rivals:
            found[f"{start}*{end}"] = sorted(own)
    if len(found) > 1:
        raise table.file.refusal(f"the outputs could be any of {listing(found)}. Choose one with `key`.")
    return next(iter(found.values()), None)


def refuse_labels_as_logits(table: Table, columns: list[int], classes: Collection[str]) -> None:
    """A column of a few whole numbers among real ones would pass for a logit, unseen by any later check."""
    if not any(is_measured(table, column) for column in columns):
        return
    for column in columns:
        cells = table.head[column]
        few = (
            len(cells) >= 8 and 1 < len(set(cells)) <= max(len(classes), 2) and not is_measured(table, column)
        )
        if (
            few
            and table.name(column) not in classes
            and not any("inf" in cell.lower() or "nan" in cell.lower() for cell in cells)
        ):
            others = [table.name(other) for other in columns if other != column]
            remedy = f"Name the outputs, among {listing(others)}, with `key`" if table.names else "Remove it"
            raise table.file.refusal(
                f"the column {table.name(column) or column!r} holds only {listing(sorted(set(cells)))}, "
                f"like labels and unlike logits. {remedy}."
            )
