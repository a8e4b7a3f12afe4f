"""Compressed committees, whose stages are kept in the note of the committees."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from logifold.errors import LogifoldError, listing
from logifold.society.member import check_name
from logifold.society.membership import Committee, Membership
from logifold.voting.cascade.stage import Stage
from logifold.voting.rule import Rule


def save_cascade(society: Membership, name: str, stages: Sequence[Stage], **record: Any) -> None:
    """Make the stages a committee, in place of any of that name. ``record`` is plain data to keep with it."""
    members = [stage.chart for stage in stages]
    with society._store.editing("committees") as note:
        note.setdefault("committees", {})[check_name(name, "committee")] = members
        note.setdefault("cascades", {})[name] = {
            "n_classes": len(society.classes),
            "reshaped": society._store.header.get("reshaped", 0),
            "stages": [asdict(stage) for stage in stages],
            **record,
        }
    society.record_event(f"The society was compressed into the committee {name!r}, of {listing(members)}.")


def compressed_committees(society: Membership) -> list[str]:
    """The names of the committees that have a cascade."""
    return list(society.read_note("committees").get("cascades", {}))


def stored_cascade(society: Membership, committee: Committee, rule: Rule) -> Rule | None:
    """The committee's cascade, not yet fitted, if it has one and the rule lets it stand in."""
    note = society.read_note("committees")
    if not isinstance(committee, str) or (stored := note.get("cascades", {}).get(committee)) is None:
        return None
    stages = [Stage(**{**stage, "weights": tuple(stage["weights"])}) for stage in stored["stages"]]
    if (cascade := rule.compressed(stages)) is None:
        return None
    if stored["n_classes"] != len(society.classes):
        raise LogifoldError(
            f"The committee {committee!r} was compressed for {stored['n_classes']} classes, and the society "
            f"now has {len(society.classes)}. Compress it again."
        )
    if stored.get("reshaped", 0) != society._store.header.get("reshaped", 0):
        raise LogifoldError(
            f"The classes have changed since {committee!r} was compressed. Compress it again."
        )
    # Removing a member strikes it from the committee, so another that takes its name is not mistaken for it.
    require_members(society, committee, note["committees"][committee])
    return cascade


def require_members(society: Membership, committee: Committee, present: Sequence[str]) -> None:
    """Refuse a cascade that has lost a member, since each later stage was fitted to follow it."""
    stages = society.read_note("committees")["cascades"][committee]["stages"]
    if gone := [stage["chart"] for stage in stages if stage["chart"] not in present]:
        raise LogifoldError(
            f"The compressed committee {committee!r} needs {listing(gone)}, which was removed or is damaged. "
            "Compress the society again."
        )
