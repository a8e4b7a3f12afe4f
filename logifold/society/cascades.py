"""Compressed committees, whose stages are kept in the note of the committees."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from logifold.errors import LogifoldError, listing
from logifold.files import fingerprint
from logifold.members.member import Member, check_name
from logifold.society.membership import Committee, Membership
from logifold.society.storage.tensors import contents
from logifold.voting.cascade.stage import Stage
from logifold.voting.rule import Rule


def save_cascade(society: Membership, name: str, stages: Sequence[Stage], **record: Any) -> None:
    """Make the stages a committee, in place of any of that name. ``record`` is plain data to keep with it."""
    members = [stage.chart for stage in stages]
    active = _active_digests(society)
    with society._store.editing("committees") as note:
        note.setdefault("committees", {})[check_name(name, "committee")] = members
        note.setdefault("cascades", {})[name] = {
            "n_classes": len(society.classes),
            "reshaped": society._store.header.get("reshaped", 0),
            "stages": [asdict(stage) for stage in stages],
            "active": active,
            **record,
        }
    society.record_event(f"{_event_opening(name)} {listing(members)}.")


def _event_opening(name: str) -> str:
    return f"The society was compressed into the committee {name!r}, of"


def _active_digests(society: Membership) -> dict[str, str]:
    """A digest of each active member's weights, since a name and a number can both be used again."""
    with society.snapshot():
        members = society.members
        return {name: weights_digest(members[name]) for name in society.active}


def weights_digest(member: Member) -> str:
    """Equal for equal weights, wherever they are stored."""
    return fingerprint(contents(member.weights or {}))


def changed_since(society: Membership, name: str) -> list[str]:
    """The members that make a committee's cascade out of date; none if it has no cascade.

    Those are the active members that came after it, and its own that no longer vote.
    """
    note = society.read_note("committees")
    stored = note.get("cascades", {}).get(name)
    if stored is None:
        return []
    retired = [member for member in note["committees"][name] if member in note.get("inactive", ())]
    if "active" not in stored:
        return _joined_after_event(society, name) + retired
    before = stored["active"]
    newer = [member for member, digest in _active_digests(society).items() if before.get(member) != digest]
    return newer + [member for member in retired if member in before]


def _joined_after_event(society: Membership, name: str) -> list[str]:
    """For a cascade that is stored without the members that it saw, the story tells when it was made."""
    events = society.read_note("story").get("events", [])
    made = [event for event in events if event["text"].startswith(_event_opening(name))]
    if not made:
        return society.active
    with society.snapshot():
        members = society.members
        active = [members[member] for member in society.active]
    last = made[-1]
    return [member.name for member in active if member.number > last["after"] or member.joined > last["time"]]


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
