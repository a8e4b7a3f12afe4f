"""What has happened to a society, in sentences."""

from itertools import groupby

from logifold.errors import listing
from logifold.evolution.registry import all_operations
from logifold.members.member import Member
from logifold.society.society import Society


def story(society: Society) -> list[str]:
    """The members' joining and the society's events, oldest first, each beginning with its time."""
    events = list(society.read_note("story").get("events", []))
    events += [record for run in society.read_note("evolution").values() for record in run["generations"]]
    lines = [(event["time"], event["after"] + 0.5, event["text"]) for event in events]
    runs = groupby(society.members.values(), key=lambda m: m.name if m.is_derived else m.run_id or m.name)
    for members in (list(run) for _, run in runs):
        lines.append((members[0].joined, members[0].number, _joining(members)))
    return [f"{time}  {text}" for time, _, text in sorted(lines, key=lambda line: line[:2])]


def _joining(members: list[Member]) -> str:
    last = members[-1]
    lineage = last.lineage
    seconds = f" in {lineage.cost['seconds']:,.0f} s" if "seconds" in lineage.cost else ""
    if lineage.operation == "harvest":
        count = "1 epoch" if len(members) == 1 else f"{len(members)} epochs"
        return f"The run {last.run!r} gave {count}{seconds}."
    if lineage.parents:
        sentence = getattr(all_operations().get(lineage.operation), "sentence", "") or "came from"
        return f"{last.name!r} {sentence} {listing(lineage.parents)}{seconds}."
    if last.is_derived:
        return f"{last.name!r} joined, with a {last.role} from each fold."
    if len(members) > 1:
        return f"{len(members)} epochs of {last.run!r} were added."
    return f"{last.name!r} was added."
