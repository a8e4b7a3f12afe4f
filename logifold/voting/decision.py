"""The few numbers that turn probabilities into answers."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

#: An estimate of the mix starts with this many rows for each class, shared out as in the validation set.
PRIOR_ROWS = 5.0
_ROUNDS = 500
_SETTLED = 0.1


@dataclass(frozen=True)
class Decision:
    """Each class's probability is divided by its share to a power, and the largest answers.

    Attributes:
        mix: (classes,) the shares under which the rule's probabilities hold.
        prior: (classes,) those of the rows to be answered, if they are others.
        power: 0 gives the likeliest class, and 1 treats all classes as equally common.
        lean: (classes,) further factors.
        costs: (label, answer), in place of the power and the factors.
    """

    mix: Tensor
    prior: Tensor | None = None
    power: float = 0.0
    lean: Tensor | None = None
    costs: Tensor | None = None

    def to_plain(self) -> dict[str, Any]:
        """As JSON holds it."""
        return {key: x.tolist() if isinstance(x, Tensor) else x for key, x in vars(self).items()}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Decision":
        """The inverse of `to_plain`."""
        fields: dict[str, Any] = {
            key: torch.tensor(x, dtype=torch.float32) if isinstance(x, list) else x
            for key, x in plain.items()
        }
        return cls(**fields)

    def to(self, device: torch.device) -> "Decision":
        """The same on another device."""
        moved: dict[str, Any] = {key: x.to(device) for key, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **moved)

    def shifted(self, probabilities: Tensor) -> Tensor:
        """(rows, classes) probabilities under the prior, by Bayes's rule."""
        if self.prior is None:
            return probabilities
        # The floor leaves a row an answer even if the prior rules out all that it might have been.
        odds = probabilities.clamp(min=1e-30).mul_(self.prior / self.mix)
        return odds.div_(odds.sum(1, keepdim=True))

    def unshifted(self, probabilities: Tensor) -> Tensor:
        """The inverse of `shifted`, as far as the prior has no zero."""
        if self.prior is None:
            return probabilities
        return Decision(self.prior.clamp(min=1e-20), self.mix).shifted(probabilities)

    def worth(self, shifted: Tensor) -> Tensor:
        """What each answer is expected to earn: (rows, classes) to the same."""
        if self.costs is not None:
            return shifted @ -self.costs
        if not self.power and self.lean is None:
            return shifted
        shares = self.mix if self.prior is None else self.prior
        gain = shares.clamp(min=1e-20) ** -self.power * (1 if self.lean is None else self.lean)
        return shifted * (gain / (gain * shares).sum())

    def adapted(self, probabilities: Tensor) -> "Decision":
        """With the prior under which (rows, classes) unlabelled probabilities are likeliest.

        This is the EM of Saerens, Latinne and Decaestecker, held near the validation set's mix on few rows.
        """
        mix = self.mix.cpu()
        given = probabilities.cpu().float()
        prior = mix
        start = PRIOR_ROWS * len(mix) * mix
        for _ in range(_ROUNDS):
            ratios = prior / mix
            rows = ratios * ((given @ ratios).reciprocal_() @ given) + start
            before = prior
            prior = rows / rows.sum()
            # A step this small moves far fewer rows than chance does.
            if float((prior - before).abs().sum()) * len(given) ** 0.5 < _SETTLED:
                break
        return replace(self, prior=prior.to(self.mix))


def mix_of(probabilities: Tensor) -> Tensor:
    """The (classes,) mix that (rows, classes) probabilities imply. A class counts as half a row at least."""
    rows = probabilities.cpu().double().sum(0).clamp(min=0.5)
    return (rows / rows.sum()).float()
