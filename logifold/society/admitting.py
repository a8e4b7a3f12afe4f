"""The one way in which a member is stored, with every check that comes before the disk."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from logifold.errors import LogifoldError
from logifold.members.member import Member, Weights
from logifold.society.membership import Membership
from logifold.voting.row_checks import require_home_rows, warn_if_chance, warn_if_probabilities
from logifold.voting.targets import resolve_targets


@dataclass(frozen=True)
class Answers:
    """A chart's answers on the validation set, in data set order.

    Attributes:
        logits: (rows, targets).
        labels: (rows,) class positions.
        sample_ids: One per row, where the data has them.
        is_trained: Whether the chart is known to have learnt from these rows.
    """

    logits: Tensor
    labels: Tensor
    sample_ids: list[str] | None = None
    is_trained: bool = False


def require_admissible(society: Membership, member: Member, answers: Answers) -> None:
    """Refuse answers that do not line up with the society's validation set, or that show nothing."""
    if len(answers.logits) != len(answers.labels):
        raise LogifoldError(
            f"The model {member.name!r} has {len(answers.logits):,} rows of outputs for "
            f"{len(answers.labels):,} labels. It must answer every validation row, those of classes it does "
            "not know too."
        )
    classes = society.classes
    targets = resolve_targets(classes, member.targets, member.name)
    require_home_rows(member.name, targets, answers.labels, len(classes))
    if society.validation is not None:
        society.validation.require_same(answers.labels, answers.sample_ids, member.name)


def admit(
    society: Membership,
    member: Member,
    answers: Answers,
    weights: Sequence[Weights] = (),
    quiet: bool = False,
) -> Member:
    """Check a chart's answers, then store it with each body's weights. Another under its name is refused.

    ``quiet`` drops the warning about a chart at chance, as an early epoch may be.
    """
    require_admissible(society, member, answers)
    if member.kind == "logits" and member.head.merge is None:
        warn_if_probabilities(member.name, answers.logits)
    joined = society._store.join(
        member, answers.logits, answers.labels, answers.sample_ids, weights, answers.is_trained
    )
    if not quiet:
        classes = society.classes
        targets = resolve_targets(classes, member.targets, member.name)
        warn_if_chance(member.name, answers.logits, targets, answers.labels, len(classes))
    return joined
