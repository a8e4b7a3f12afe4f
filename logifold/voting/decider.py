"""Probabilities in, a `Vote` out: the one place where answers are chosen, accepted and given their sets."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logifold.voting.certificate import Promise
from logifold.voting.decision import Decision
from logifold.voting.targets import Atlas
from logifold.voting.vote import Vote


class Opinion(NamedTuple):
    """What a rule makes of some rows, before any answer is chosen. `Vote` describes the fields."""

    probabilities: Tensor
    strangeness: Tensor | None = None
    disagreement: Tensor | None = None


@dataclass
class Decider:
    """Turns an `Opinion` into a `Vote`. It never branches on a value, so an export traces it.

    It is no ``nn.Module``, since casting one to half precision would move its thresholds.

    Attributes:
        atlas: The classes, and the thick targets that may be named in place of one.
        decision: How answers are chosen, unless they are the likeliest classes.
        promise: Which confidences are accepted, unless all are.
        scarce: The positions of the classes that are never accepted. Nor is ``unclassified``.
        strangest: Rows at least this strange are not accepted.
        cutoffs: The probability that puts a class in the set of a rejected row, and of an accepted one.
        class_cutoffs: In place of those, one for each class.
    """

    atlas: Atlas
    decision: Decision | None = None
    promise: Promise | None = None
    scarce: Sequence[int] = ()
    strangest: float | None = None
    cutoffs: Sequence[float] = ()
    class_cutoffs: Sequence[float] = ()

    def __post_init__(self) -> None:
        self._thick = thick_targets(self.atlas) if self.cutoffs or self.class_cutoffs else None
        unclassified = self.atlas.unclassified
        self._never = [*self.scarce] if unclassified is None else [*self.scarce, unclassified]
        shares = None if self.decision is None else self.decision.prior
        self._prior = None if shares is None else dict(zip(self.atlas.classes, shares.tolist(), strict=True))

    def to_plain(self) -> dict[str, Any]:
        """All but the atlas, as JSON holds it."""
        return {
            "decision": self.decision and self.decision.to_plain(),
            "promise": self.promise and asdict(self.promise),
            "scarce": self.scarce,
            "strangest": self.strangest,
            "cutoffs": self.cutoffs,
            "class_cutoffs": self.class_cutoffs,
        }

    @classmethod
    def from_plain(cls, atlas: Atlas, plain: dict[str, Any]) -> "Decider":
        """The inverse of `to_plain`."""
        fields = dict(plain)
        fields["decision"] = plain["decision"] and Decision.from_plain(plain["decision"])
        fields["promise"] = plain["promise"] and Promise(**plain["promise"])
        return cls(atlas, **fields)

    def __call__(self, opinion: Opinion) -> Vote:
        given = opinion.probabilities.float()
        probabilities, confidence, prediction = self._answer(given)
        accepted = self._accepts(confidence, prediction, opinion.strangeness)
        vote = Vote(
            prediction,
            confidence,
            accepted,
            probabilities,
            self.atlas.classes,
            strangeness=opinion.strangeness,
            disagreement=opinion.disagreement,
            prior=self._prior and dict(self._prior),
        )
        if self._thick is not None:
            vote.class_set = self._sets(given, prediction, accepted)
            vote.safe_target = safe_targets(vote.class_set, self._thick.to(prediction.device))
        return vote

    def _answer(self, probabilities: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The (rows, classes) probabilities under the prior, and the (rows,) confidences and answers."""
        if self.decision is None:
            confidence, prediction = probabilities.max(1)
        else:
            decision = self.decision.to(probabilities.device)
            probabilities = decision.shifted(probabilities)
            prediction = decision.worth(probabilities).max(1).indices
            confidence = probabilities.gather(1, prediction[:, None])[:, 0]
        # Rounding may have left it just above 1.
        return probabilities, confidence.clamp(max=1), prediction

    def _accepts(self, confidence: Tensor, prediction: Tensor, strangeness: Tensor | None) -> Tensor:
        if self.promise is None:
            accepted = torch.ones_like(prediction, dtype=torch.bool)
        else:
            accepted = self.promise.accepts(confidence, prediction)
        if self._never:
            accepted = accepted & (prediction[:, None] != prediction.new_tensor(self._never)).all(1)
        if self.strangest is not None and strangeness is not None:
            accepted = accepted & (strangeness < self.strangest)
        return accepted

    def _sets(self, probabilities: Tensor, prediction: Tensor, accepted: Tensor) -> Tensor:
        """The (rows, classes) mask of the classes that reach their cutoff, and of the answer."""
        if self.class_cutoffs:
            cutoffs = probabilities.new_tensor(self.class_cutoffs)
        else:
            by_row = probabilities.new_tensor(self.cutoffs)[accepted.long()]
            # The likeliest class always reaches it.
            cutoffs = torch.minimum(by_row, probabilities.amax(1))[:, None]
        positions = torch.arange(len(self.atlas.classes), device=prediction.device)
        return (probabilities >= cutoffs) | (prediction[:, None] == positions)

    def plain_probabilities(self, vote: Vote) -> Tensor:
        """A vote's (rows, classes) probabilities under the validation set's mix of classes."""
        if vote.prior is None or self.decision is None:
            return vote.probabilities
        used = replace(self.decision, prior=torch.tensor(list(vote.prior.values())))
        return used.to(vote.probabilities.device).unshifted(vote.probabilities)

    def adapted(self, whole: Vote) -> "Decider":
        """The same for the mix of classes that a whole pass shows."""
        assert self.decision is not None
        return replace(self, decision=self.decision.adapted(self.plain_probabilities(whole)))

    def again(self, vote: Vote) -> Vote:
        """Decide anew on the rows of a vote."""
        return self(Opinion(self.plain_probabilities(vote), vote.strangeness, vote.disagreement))


def conformal_cutoff(label_probabilities: Tensor, coverage: float) -> float:
    """The largest cutoff that a new input's label reaches with a chance of at least ``coverage``.

    ``label_probabilities`` is (rows,), the probability given to each calibration row's label. Too few
    rows give 0, which every class reaches.

    >>> conformal_cutoff(torch.arange(1, 8) / 8, 0.75), conformal_cutoff(torch.ones(2), 0.75)
    (0.25, 0.0)
    """
    misses = math.floor((len(label_probabilities) + 1) * (1 - coverage) + 1e-9)
    misses = min(misses, len(label_probabilities))
    return float(label_probabilities.cpu().kthvalue(misses).values) if misses else 0.0


def thick_targets(atlas: Atlas) -> Tensor:
    """The thick targets that the charts declare, smallest first, as a (thick targets, classes) mask."""
    thick = {target for targets in set(atlas.charts.values()) for target in targets if len(target) > 1}
    masks = torch.zeros(len(thick), len(atlas.classes), dtype=torch.bool)
    for mask, target in zip(masks, sorted(thick, key=lambda target: (len(target), target)), strict=True):
        mask[list(target)] = True
    return masks


def safe_targets(sets: Tensor, thick: Tensor) -> Tensor:
    """For each (rows, classes) set, the first of the thick targets that holds all of it, or no class.

    >>> thick = torch.tensor([[True, True, False]])
    >>> safe_targets(torch.tensor([[True, False, False], [True, False, True]]), thick)
    tensor([[ True,  True, False],
            [False, False, False]])
    """
    if not len(thick):
        return torch.zeros_like(sets)
    outside = sets.float() @ (~thick).T.float()
    fewest, first = outside.min(1)
    return thick[first] & (fewest == 0)[:, None]
