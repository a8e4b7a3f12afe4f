"""Which of a society's networks is best."""

from collections.abc import Iterable

from logifold.errors import LogifoldError
from logifold.members.member import Member
from logifold.society.membership import Membership
from logifold.voting.goal import Goal
from logifold.voting.metrics import Metric
from logifold.voting.ranking import rank


def ranked(society: Membership, members: Iterable[Member], metric: Metric | None = None) -> list[Member]:
    """The sound members that have weights and are no view or head, best first, by default by its metric."""
    able = {member.name: member for member in members if member.is_own_network}
    names = rank(society.evidence(list(able)).sound(), "loss", Goal(metric or society.metric))
    whole = [able[name] for name in names if society.is_whole(able[name])]
    if not whole:
        raise LogifoldError("No such member has weights. Harvest with weights=True, or add the model itself.")
    return whole
