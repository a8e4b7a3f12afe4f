"""The vote on training inputs, from which a child learns."""

from collections.abc import Callable
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor

from logifold.evolution.engine.training import Training
from logifold.members.chunk import Chunk, Voters
from logifold.members.runner import Runner
from logifold.society.membership import Committee
from logifold.society.society import Society
from logifold.voting.glued.rule import Glued


class Teacher:
    """The glued vote of some members. It is fitted without the calibration rows, which must shape no child.

    Attributes:
        voters: Those of the members that it runs.
    """

    def __init__(self, society: Society, training: Training, members: Committee) -> None:
        runner = Runner(society, training.build)
        everyone = society.members
        evidence = society.evidence(runner.runnable(society.select(members)))
        self._rule = Glued().fit(evidence.sound().for_choosing())
        self.voters = Voters(runner, {name: everyone[name] for name in self._rule.voters})

    def on(self, module: LightningModule) -> Callable[[Any], Tensor]:
        """From raw inputs to (rows, classes) probabilities, on whichever device the module is by then."""

        def probabilities(inputs: Any) -> Tensor:
            self.voters.runner.to(module.device)
            return Chunk(self.voters, [inputs], keep=True).vote(self._rule.to(module.device)).probabilities

        return probabilities


def believed(probabilities: Tensor, labels: Tensor) -> Tensor:
    """The (rows,) mask of labels that have an equal share of the probability, or their class's median.

    >>> believed(torch.tensor([[0.9, 0.1], [0.6, 0.4], [0.2, 0.8], [0.7, 0.3]]), torch.tensor([0, 0, 0, 1]))
    tensor([ True,  True, False,  True])
    """
    own = probabilities.gather(1, labels[:, None])[:, 0]
    least = torch.full_like(own, 1 / probabilities.shape[1])
    for label in labels.unique():
        rows = labels == label
        least[rows] = least[rows].minimum(own[rows].median())
    return own >= least
