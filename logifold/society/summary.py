"""What a notebook shows of a society: its runs, what they know and how well."""

from collections import defaultdict
from html import escape

from logifold.society.member import Member
from logifold.society.membership import Membership
from logifold.voting.targets import ClassName

MOST_RUNS = 40
MOST_NAMES = 6
_CELL = "padding:4px 10px;text-align:left;vertical-align:top;overflow-wrap:break-word"


def summary_html(society: Membership) -> str:
    """A line on the whole and a table of the runs. No network is loaded and no rule is fitted."""
    members, active, validation = society.members, set(society.active), society._store.validation
    runs: dict[str, list[Member]] = defaultdict(list)
    for member in members.values():
        runs[member.name.rpartition("/epoch-")[0] or member.name].append(member)
    facts = [f"members: {len(members):,}, of which active: {len(active):,}"]
    if validation is not None:
        facts.append(f"validation rows: {len(validation.labels):,}")
    facts.append(f"classes: {_names(society.classes, 2 * MOST_NAMES)}")
    if society.committees:
        facts.append(f"committees: {_names(list(society.committees))}")
    html = f"<b>Society</b> at {escape(str(society.path))}<br>{escape('; '.join(facts))}"
    if runs:
        shown = dict(list(runs.items())[:MOST_RUNS])
        evidence = society.evidence([member.name for own in shown.values() for member in own])
        accuracy = {name: evidence.accuracy(name) for name in evidence.atlas.charts}
        headings = ("Run", "Active", "Targets", "Made by", "Best validation accuracy in its flat target")
        html += (
            "<table><tr>" + "".join(f'<th style="{_CELL}">{heading}</th>' for heading in headings) + "</tr>"
        )
        html += "".join(_row(run, own, active, accuracy) for run, own in shown.items()) + "</table>"
        if len(runs) > len(shown):
            html += f"and {len(runs) - len(shown):,} more"
    # The classes keep MathJax from reading a name between dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'


def _names(names: list[ClassName], most: int = MOST_NAMES) -> str:
    return ", ".join(map(str, names[:most])) + (
        f" and {len(names) - most:,} more" if len(names) > most else ""
    )


def _row(run: str, members: list[Member], active: set[str], accuracy: dict[str, float]) -> str:
    last = members[-1]
    targets = [target[0] if len(target) == 1 else f"[{_names(target)}]" for target in last.targets]
    origin = last.lineage.operation + (
        f" of {_names(list(last.lineage.parents), 2)}" if last.lineage.parents else ""
    )
    texts = (
        run,
        f"{sum(member.name in active for member in members)} of {len(members)}",
        _names(targets),
        origin,
    )
    best = max((accuracy[member.name] for member in members if member.name in accuracy), default=None)
    score = "damaged" if best is None else f'<meter value="{best:.4f}"></meter> {best:.1%}'
    return (
        "<tr>"
        + "".join(f'<td style="{_CELL}">{cell}</td>' for cell in (*map(escape, texts), score))
        + "</tr>"
    )
