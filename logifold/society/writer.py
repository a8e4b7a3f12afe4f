"""Hashing and writing one epoch while training goes on."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from logifold.members.member import Member, Weights

#: Fewer bytes of weights are written at once, which takes no longer than a step or two.
BACKGROUND_BYTES = 2**23

Write = Callable[[Sequence[Weights]], Member | None]


class Writer:
    """Has at most one epoch in flight."""

    def __init__(self) -> None:
        self._flight: Future[Member | None] | None = None

    def begin(self, write: Write, weights: Sequence[Weights], wait: bool) -> None:
        """Call ``write`` now on the live weights, or in a thread on a copy. `collect` the last one first."""
        size = sum(tensor.numel() * tensor.itemsize for own in weights for tensor in own.values())
        if wait or size < BACKGROUND_BYTES:
            joined = write(weights)
            self._flight = Future()
            self._flight.set_result(joined)
            return
        pool = ThreadPoolExecutor(1, "logifold")
        self._flight = pool.submit(write, list(map(_copied, weights)))
        pool.shutdown(wait=False)

    @property
    def is_busy(self) -> bool:
        """Whether `collect` would have to wait."""
        return self._flight is not None and not self._flight.done()

    def collect(self) -> Member | None:
        """Wait for the write, and give its result or raise its error, once."""
        if self._flight is None:
            return None
        # If the wait is interrupted, the write stays to be collected.
        self._flight.exception()
        flight = self._flight
        self._flight = None
        return flight.result()


def _copied(weights: Weights) -> dict[str, Tensor]:
    return {key: tensor.detach().to("cpu", copy=True) for key, tensor in weights.items()}
