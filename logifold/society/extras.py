"""The members that a run adds when it ends, and the weights that it holds for them until then."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from logifold.members.member import Member
from logifold.models.state import plain_key, weights_of
from logifold.society.candidates import Candidates
from logifold.society.heads import add_heads, looks_trained
from logifold.society.means import RunningMean, add_means
from logifold.society.ranking import ranked
from logifold.society.run_options import RunOptions
from logifold.society.views import add_views


class Extras:
    """Means, views and heads. ``state`` is what `state_dict` gave."""

    def __init__(self, options: RunOptions, state: Mapping[str, Any]) -> None:
        self.options = options
        self._mean = RunningMean(**state.get("mean", {}))
        #: The weights that may change, as the run began with them, if they had been trained before.
        self._start: dict[str, Tensor] = state.get("start", {})

    def state_dict(self) -> dict[str, Any]:
        """The tensors that a checkpoint holds. There are none once the members have been added."""
        state: dict[str, Any] = {"start": self._start} if self._start else {}
        return state | ({"mean": vars(self._mean).copy()} if self._mean.weights else {})

    def keep_start(self, network: nn.Module) -> None:
        """Copy the weights that a fresh run begins with, unless they are random."""
        if not self.options.heads or any(map(is_lazy, network.parameters())):
            return
        if looks_trained(weights_of(network)):
            self._start = {key: each.to("cpu", copy=True) for key, each in _changing(network).items()}

    def step(self, number: int, network: nn.Module) -> None:
        """Follow the weights after so many steps."""
        if self.options.average and self._mean.is_due(number):
            self._mean.update(number, _changing(network))

    def add(
        self,
        candidates: Candidates,
        epochs: Sequence[Member],
        skipping: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        """The means of some epochs, and then the views and heads of the best network."""
        options = self.options
        metric = options.keeping.metric
        means: list[Member] = []
        if options.average:
            with skipping("the means"):
                means = add_means(candidates, epochs, metric, self._mean)
        self._mean = RunningMean()
        best = ranked(candidates.society, [*epochs, *means], metric)[0]
        if options.views is not None:
            with skipping("the views"):
                add_views(candidates, best, options.views)
        if options.heads:
            with skipping("the heads"):
                add_heads(candidates, best, options.heads)
                if self._start:
                    add_heads(candidates, best, options.heads, self._start)
        self._start = {}


def _changing(network: nn.Module) -> dict[str, Tensor]:
    """Its live weights but for the frozen ones, which may be nearly all."""
    parameters = network.named_parameters(remove_duplicate=False)
    frozen = {plain_key(key) for key, weight in parameters if not weight.requires_grad}
    return {key: tensor for key, tensor in weights_of(network).items() if key not in frozen}
