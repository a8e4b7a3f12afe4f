"""Which columns of a table hold a chart's outputs, among ids, folds, labels, predicted classes and notes."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from itertools import chain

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
    file = table.file
    if file.key is None:
        return None
    names = table.names or []
    patterns = [file.key] if file.key in names else [part.strip() for part in file.key.split(",")]
    matches = [
        [column for column, name in enumerate(names) if name == pattern or fnmatchcase(name, pattern)]
        for pattern in patterns
    ]
    if all(matches):
        return list(dict.fromkeys(chain.from_iterable(matches)))
    if file.key_is_default:
        return None
    has = f"Its columns are {listing(names, 20)}" if names else "It has no header"
    raise file.refusal(
        f"there is no column {file.key!r}. {has}. Correct {file.setting('key')}, or leave it out."
    )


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
        outputs = [names[start + target[0] + end] for target in targets]
        others = [
            name for name, column in names.items() if column not in outputs and is_measured(table, column)
        ]
        # Another such column of outputs means that the chart has more targets than it declares.
        if start or end:
            rivals = [name for name in others if name.startswith(start) and name.endswith(end)]
        else:
            rivals = [name for name in others if name in classes or not is_named(name, SCORE_NAMES)]
        if any(is_measured(table, column) for column in outputs) and not rivals:
            found[f"{start}*{end}"] = sorted(outputs)
    if len(found) > 1:
        raise table.file.refusal(
            f"the outputs could be any of {listing(found)}. Choose one with {table.file.setting('key')}."
        )
    return next(iter(found.values()), None)


def refuse_labels_as_logits(table: Table, columns: list[int], classes: Collection[str]) -> None:
    """A column of a few whole numbers among real ones would pass for a logit, unseen by any later check."""
    if not any(is_measured(table, column) for column in columns):
        return
    for column in columns:
        cells = table.head[column]
        has_few_values = len(cells) >= 8 and 1 < len(set(cells)) <= max(len(classes), 2)
        is_finite = not any("inf" in cell.lower() or "nan" in cell.lower() for cell in cells)
        is_whole = is_finite and not is_measured(table, column)
        if has_few_values and is_whole and table.name(column) not in classes:
            others = [table.name(other) for other in columns if other != column]
            naming = f"Name the outputs, among {listing(others)}, with {table.file.setting('key')}"
            remedy = naming if table.names else "Remove it"
            raise table.file.refusal(
                f"the column {table.name(column) or column!r} holds only {listing(sorted(set(cells)))}, "
                f"like labels and unlike logits. {remedy}."
            )
