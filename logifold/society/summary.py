"""What a notebook shows of a society: its runs, what they know and how well."""

from importlib.resources import files

from jinja2 import StrictUndefined, Template

from logifold.members.member import Member
from logifold.society.membership import Membership

MOST_RUNS = 40


def summary_html(society: Membership) -> str:
    """A line on the whole and a table of the runs. No network is loaded and no rule is fitted."""
    runs: dict[str, list[Member]] = {}
    for member in society.members.values():
        runs.setdefault(member.series, []).append(member)
    shown, best = list(runs.items())[:MOST_RUNS], dict[str, float]()
    if run_of := {member.name: run for run, members in shown for member in members}:
        evidence = society.evidence(list(run_of))
        for name in evidence.atlas.charts:
            best[run_of[name]] = max(evidence.accuracy(name), best.get(run_of[name], 0))
    source = files("logifold.society").joinpath("summary.jinja").read_text()
    return Template(source, autoescape=True, trim_blocks=True, undefined=StrictUndefined).render(
        society=society,
        active=set(society.active),
        validation=society._store.validation,
        runs=shown,
        best=best,
        hidden=len(runs) - len(shown),
    )
