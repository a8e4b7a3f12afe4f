"""The vote on training inputs, from which a child learns."""

from collections.abc import Callable
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor

from logifold.evolution.engine.training import Training
from logifold.society.inference.chunk import Chunk
from logifold.society.inference.loading import Networks
from logifold.society.membership import Committee
from logifold.society.society import Society
from logifold.voting.glued.rule import Glued


class Teacher:
    """The glued vote of some members. It is fitted without the calibration rows, which must shape no child.

    Attributes:
        voters: Those of the members that it runs, by name.
    """

    def __init__(self, society: Society, training: Training, members: Committee) -> None:
        self._networks, everyone = Networks(society, training.build), society.members
        evidence = society.evidence(self._networks.runnable(society.select(members)))
        self._rule = Glued().fit(evidence.for_choosing())
        self.voters = {name: everyone[name] for name in self._rule.voters}

    def on(self, module: LightningModule) -> Callable[[Any], Tensor]:
        """From raw inputs to (rows, classes) probabilities, on whichever device the module is by then."""

        def probabilities(inputs: Any) -> Tensor:
            self._networks.to(module.device)
            chunk, rule = (
                Chunk(self._networks, self.voters, {}, [inputs], keep=True),
                self._rule.to(module.device),
            )
            return chunk.answer(lambda ask: rule.vote_lazily(ask, chunk.n_rows), module.device).probabilities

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
