"""The one change of a society's validation sets, which happens whole or not at all."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from logifold.errors import LogifoldError
from logifold.files import fingerprint
from logifold.members.member import Member
from logifold.society.membership import Membership
from logifold.society.storage.validation import Validation


@dataclass(frozen=True)
class Answered:
    """A new validation set.

    Attributes:
        logits: Gives a member's (rows, targets) logits there, or ``None`` if it never answered those rows.
        trained: The members that are known to have learnt from them.
        sources: The keys of the sets from which it has rows.
    """

    validation: Validation
    logits: Callable[[Member], Tensor | None]
    trained: Collection[str]
    sources: Collection[str]


class Change:
    """A society as it was when a change was begun.

    Attributes:
        members: Those of ``everyone`` that are not pruned, and so must answer new rows.
        sets: The keys of its validation sets, the current one last.
    """

    def __init__(self, society: Membership) -> None:
        self.society = society
        self.store = society._store
        self.header = self.store.header
        self.everyone = society.members
        self.members = {name: member for name, member in self.everyone.items() if not member.is_pruned}
        if self.header["validation"] is None:
            raise LogifoldError("The society has no member yet. Harvest or add one first.")
        self.sets = self.store.validation_keys()
        self.current = self.store.validation_at(self.sets[-1])

    def trained_on(self, key: str) -> set[str]:
        """The members that are known to have learnt from one of the sets."""
        return {name for name, member in self.everyone.items() if key in member.trained_on}

    def commit(
        self, sets: Sequence[str | Answered], event: str, members: Mapping[str, Member] = {}, **header: Any
    ) -> None:
        """Make these the society's sets, the current one last. A string is the key of one that it has.

        Each record first gets its entries for the new sets beside the old, so it is whole on either side of
        the header's change. Changed ``members`` go into a new folder, which only that header names.
        """
        store = self.store
        count = self.header.get("revalidations", 0) + 1
        new = {
            fingerprint([each.validation.key, count, place]): each
            for place, each in enumerate(sets)
            if isinstance(each, Answered)
        }
        new_keys = iter(new)
        keys = [each if isinstance(each, str) else next(new_keys) for each in sets]
        kept = set(keys) if members else {*keys, *self.sets}
        unexposed = set(self.header.get("unexposed", []))
        unexposed |= {key for key, each in new.items() if unexposed.issuperset(each.sources)}
        header["unexposed"] = [key for key in keys if key in unexposed]
        with store.writing() as files:
            if store.members() != self.everyone or store.header["validation"] != self.sets[-1]:
                raise LogifoldError("Another process changed the society meanwhile. Try again.")
            old_folder = folder = store.records
            if members:
                header["class_changes"] = self.header.get("class_changes", 0) + 1
                folder = store.empty_records(header["class_changes"])
            for name, member in self.everyone.items():
                outputs = {key: reference for key, reference in member.outputs.items() if key in kept}
                trained_on = [key for key in member.trained_on if key in kept]
                for key, each in new.items():
                    if (logits := each.logits(member)) is not None:
                        outputs |= store.tensors.put(files, {key: logits})
                        trained_on += [key] * (name in each.trained)
                record = replace(members.get(name, member), outputs=outputs, trained_on=trained_on)
                files.write_document(folder / store.member_path(name).name, record.to_document())
            for key, each in new.items():
                store.stage_validation(files, replace(each.validation, key=key))
            earlier = [{"key": key} for key in keys[:-1]]
            store.stage_header(files, validation=keys[-1], replaced=earlier, revalidations=count, **header)
        if members:
            store.delete_records(old_folder)
        self.society.record_event(event)
