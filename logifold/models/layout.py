"""Where a run's batches hold their inputs and labels. It is plain data, so a member's record keeps it."""

from collections import namedtuple
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logifold.errors import LogifoldError
from logifold.models.batches import (
    Key,
    Path,
    Record,
    is_column,
    items_of,
    part_at,
    parts_of,
    tensors_in,
    with_items,
    with_part,
)

Unpack = Callable[[Any], tuple[Any, Any]]
#: The nesting of a batch, with the type and shape of each leaf and none of its values.
Form = dict[str, Any]
#: Some parts of a batch, as pairs of a key and a path. The key ``None`` stands for the one part itself,
#: integers for the items of a tuple, and strings for those of a dict.
Selection = list[list[Any]]

_LONGEST_TUPLE = 7
UNPACK = "unpack=lambda batch: (inputs, labels)"


def form_of(batch: Any) -> Form:
    """The form of a batch, or of any part of one."""
    if isinstance(batch, Tensor):
        return {"tensor": str(batch.dtype).removeprefix("torch."), "shape": list(batch.shape[1:])}
    if is_column(batch):
        return {"column": "text" if isinstance(batch[0], str) else "numbers"}
    items = [[key, form_of(part)] for key, part in items_of(batch).items() if isinstance(key, str | int)]
    if not items:
        return {}
    if isinstance(batch, list | tuple):
        return {"list": items, "fields": list(getattr(batch, "_fields", ()))}
    return {"dict" if type(batch) is dict else "record": items}


def _inner(form: Form) -> dict[Key, Form]:
    return dict(form.get("list") or form.get("dict") or form.get("record") or ())


def _has_form(part: Any, form: Form) -> bool:
    """Whether a part could stand at a place of this form. Sizes may differ, and a dict may lack keys."""
    if part is None:
        return False
    if "tensor" in form:
        return isinstance(part, Tensor | np.ndarray) and max(part.ndim - 1, 0) == len(form["shape"])
    if "column" in form:
        return is_column(part) or isinstance(part, np.ndarray)
    items = items_of(part)
    inner = _inner(form)
    if "list" in form:
        # A long list has an item for each row, such as an image of its own size, and any number will do.
        forms = (
            dict.fromkeys(items, inner[0])
            if len(inner) > _LONGEST_TUPLE and isinstance(part, list | tuple)
            else inner
        )
        return items.keys() == forms.keys() and all(_has_form(items[key], forms[key]) for key in forms)
    return not inner or bool(items.keys() & inner.keys())


def _blank(form: Form, n_rows: int, value: int, skipped: Sequence[Path] = ()) -> Any:
    """A placeholder of a form, with nothing at the ``skipped`` paths."""
    if not all(skipped):
        return None
    if "tensor" in form:
        return torch.full((n_rows, *form["shape"]), value, dtype=getattr(torch, form["tensor"]))
    if "column" in form:
        # In a traced graph the number of rows is a symbol.
        return ["x" * value if form["column"] == "text" else value] * (n_rows if type(n_rows) is int else 1)
    items = {
        key: _blank(inner, n_rows, value, [path[1:] for path in skipped if path[0] == key])
        for key, inner in _inner(form).items()
    }
    if form.get("fields"):
        return namedtuple("Batch", form["fields"])(*items.values())
    if "list" in form:
        return list(items.values())
    return Record(items) if "record" in form else items or None


def select(batch: Any, selection: Selection) -> Any:
    """The selected parts as one part, a tuple or a mapping. A batch's own items keep its type."""
    parts = {key: part_at(batch, path) for key, path in selection}
    if None in parts:
        return parts[None]
    if all(isinstance(key, int) for key in parts):
        return tuple(parts.values())
    are_its_items = all(list(path) == [key] for key, path in selection)
    return with_items(batch, parts) if are_its_items else parts


def selection_of(paths: Sequence[Path]) -> Selection:
    """Some parts of a batch, by name where they have names."""
    names = [path[-1] for path in paths if path and isinstance(path[-1], str)]
    if len(set(names)) == len(paths):
        return [[name, list(path)] for name, path in zip(names, paths, strict=True)]
    if len(paths) == 1:
        return [[None, list(paths[0])]]
    return [[position, list(path)] for position, path in enumerate(paths)]


def locate(batch: Any, wanted: Any) -> Selection:
    """The selection that gives these very objects, or an empty one if they are not the batch's own."""
    paths = {id(part): list(path) for path, part in reversed(list(parts_of(batch)))}
    if id(wanted) in paths:
        return [[None, paths[id(wanted)]]]
    items = items_of(wanted)
    if all(id(part) in paths for part in items.values()):
        return [[key, paths[id(part)]] for key, part in items.items()]
    return []


@dataclass(frozen=True)
class Layout:
    """The batches of a run.

    Attributes:
        form: That of the first.
        inputs: What a member is given.
        labels: Where those are, if that is known.
        needs_unpack: Whether the user's `unpack` computes either, and does not merely pick it.
        relabel: Pairs of a label and the class that the user's own step takes it for, where they differ.
    """

    form: Form
    inputs: Selection
    labels: list[Key] | None = None
    needs_unpack: bool = False
    relabel: list[list[Any]] = field(default_factory=list)

    @classmethod
    def of(cls, batch: Any, unpack: Unpack | None) -> "Layout":
        """The layout that `split_batch` finds in a batch."""
        inputs, labels = labelled(batch, unpack)
        selection = locate(batch, inputs)
        path = next((path for key, path in locate(batch, labels) if key is None), None)
        return cls(form_of(batch), selection, path, needs_unpack=not selection or path is None)

    def _form_at(self, path: Path) -> Form:
        form = self.form
        for key in path:
            form = _inner(form).get(key, {})
        return form

    def is_whole(self, batch: Any) -> bool:
        """Whether it has the inputs in their places."""
        return bool(self.inputs) and all(
            _has_form(part_at(batch, path), self._form_at(path)) for _, path in self.inputs
        )

    def are_inputs(self, given: Any) -> bool:
        """Whether it is the inputs alone."""
        items = {None: given} | items_of(given)
        is_longer = isinstance(given, list | tuple) and len(items) - 1 > len(self.inputs)
        return bool(self.inputs) and all(
            _has_form(items.get(key), self._form_at(path)) and (key is None or not is_longer)
            for key, path in self.inputs
        )

    def pick(self, given: Any) -> Any:
        """The inputs, from those alone or from a batch with or without its labels.

        Anything else is returned as it is, for the network to take or refuse.
        """
        if isinstance(given, Tensor) and [key for key, _ in self.inputs] == [None]:
            return given
        if self.are_inputs(given):
            is_named = isinstance(self.inputs[0][0], str)
            return select(given, [[key, [key]] for key, _ in self.inputs]) if is_named else given
        if self.is_whole(given):
            return select(given, self.inputs)
        if isinstance(given, list | tuple) and self.labels and isinstance(gap := self.labels[0], int):
            whole = [*given[:gap], None, *given[gap:]]
            if self.is_whole(whole):
                return select(whole, self.inputs)
        if len(self.inputs) == 1:
            key, path = self.inputs[0]
            alone = next(iter(given.values())) if isinstance(given, Mapping) and len(given) == 1 else given
            for part in (alone, given):
                if self._form_at(path) and _has_form(part, self._form_at(path)):
                    return part if key is None else {key: part}
        return given

    def fill(self, inputs: Any, value: int = 0) -> Any:
        """A whole batch around picked inputs, with ``value`` in every other place. So no label is there."""
        tensors = tensors_in(inputs)
        # A traced graph keeps a shape free, where `len` would fix it.
        n_rows = tensors[0].shape[0] if tensors and tensors[0].ndim else _column_length(inputs)
        batch = _blank(self.form, n_rows, value, [path for _, path in self.inputs])
        items = {None: inputs} | items_of(inputs)
        for key, path in self.inputs:
            if key not in items:
                wanted = [key for key, _ in self.inputs]
                raise LogifoldError(f"The inputs lack {key!r}. This member takes {wanted}, or a whole batch.")
            batch = with_part(batch, path, items[key])
        if (
            "record" in self.form
            and type(inputs) is not dict
            and all(len(path) == 1 for _, path in self.inputs)
        ):
            # The user's own class may have methods that the network calls.
            return with_items(inputs, batch) if items.keys() - {None} else batch
        return batch

    def labels_in(self, batch: Any) -> Any:
        """A whole batch's labels, or ``None``."""
        labels = None if self.labels is None else part_at(batch, self.labels)
        if labels is None or not self.relabel:
            return labels
        classes = dict(self.relabel)
        column = labels if is_column(labels) else labels.reshape(-1).tolist()
        if unknown := set(column) - classes.keys():
            raise LogifoldError(
                f"The label {min(unknown)!r} is in no validation row, so it has no class. Pass {UNPACK}."
            )
        return [classes[label] for label in column]


def _column_length(inputs: Any) -> int:
    return next((len(part) for _, part in parts_of(inputs) if is_column(part)), 1)


def split_batch(
    batch: Any, unpack: Unpack | None = None, layouts: Iterable[Layout | None] = ()
) -> tuple[Any, Any]:
    """The inputs and labels of a loader's batch. The labels are ``None`` if it has none.

    Without ``unpack``, the members' ``layouts`` tell. A batch that fits none is a pair, or a dict with
    ``labels``.
    """
    if unpack is not None:
        return unpack(batch)
    layouts = list(layouts)
    known = [
        each for each in layouts if each is not None and each.labels is not None and not each.needs_unpack
    ]
    fitting = [layout for layout in known if layout.is_whole(batch)]
    if not fitting and any(each and each.needs_unpack and each.form == form_of(batch) for each in layouts):
        raise LogifoldError(
            "The members' `unpack` computed their inputs or labels, and a function cannot be stored. Pass "
            "the same `unpack` here too, to LogifoldModule or whatever else runs them."
        )
    if not fitting:
        return (batch, None) if any(layout.are_inputs(batch) for layout in known) else _split_usual(batch)
    first = fitting[0]
    labels = first.labels_in(batch)
    are_all_known = len(known) == len(layouts)
    if are_all_known and all(layout.inputs == first.inputs for layout in fitting):
        return first.pick(batch), labels
    # Each member picks its own.
    if isinstance(batch, Mapping):
        return with_items(batch, {key: part for key, part in batch.items() if [key] != first.labels}), labels
    return (batch if are_all_known else first.pick(batch)), labels


def _split_usual(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        return with_items(batch, {key: part for key, part in batch.items() if key != "labels"}), batch.get(
            "labels"
        )
    if not isinstance(batch, tuple | list) or is_column(batch):
        return batch, None
    if len(batch) > 2:
        raise LogifoldError(
            f"A batch holds {len(batch)} items, so its inputs and labels cannot be told apart. Pass {UNPACK}."
        )
    return batch[0], batch[1] if len(batch) == 2 else None


def labelled(
    batch: Any, unpack: Unpack | None = None, layouts: Iterable[Layout | None] = ()
) -> tuple[Any, Any]:
    """`split_batch` for a batch that must have labels."""
    inputs, labels = split_batch(batch, unpack, layouts)
    if labels is None:
        raise LogifoldError(
            "A batch has no labels. Yield batches like those that the members were validated on, "
            f"(inputs, labels) pairs or dicts with the key 'labels', or pass {UNPACK}."
        )
    return inputs, labels
