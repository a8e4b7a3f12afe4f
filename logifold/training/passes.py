"""One pass of a Trainer over a loader, whose batches wait so that each member is loaded once for many."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from logifold.errors import LogifoldError, listing
from logifold.members.loaders import first_of_each, planned_rows
from logifold.members.member import Member
from logifold.models.hooks import own_hooks
from logifold.report.methods import Methods, Observations
from logifold.training.ranks import each_loader, from_every_rank
from logifold.voting.shift import Reference, Shift
from logifold.voting.vote import Vote


class ShiftWatch:
    """The shift of the rows that a pass has answered so far, from their sums alone."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._totals: Tensor | None = None
        self._shift: Shift | None = Shift("none", 0)

    def add(self, vote: Vote) -> None:
        """Count some more rows."""
        totals = self._reference.totals(vote)
        self._totals = totals if self._totals is None else self._totals + totals
        self._shift = None

    def join_ranks(self, trainer: Trainer) -> None:
        """Count the other ranks' rows too. Call it once, on every rank."""
        shares = [totals for totals in from_every_rank(trainer, self._totals) if totals is not None]
        if shares:
            self._totals = torch.stack(shares).sum(0)
            self._shift = None

    @property
    def shift(self) -> Shift:
        """The finding on all the rows counted."""
        if self._shift is None:
            assert self._totals is not None
            self._shift = self._reference.compare(self._totals)
        return self._shift


class BatchVote:
    """What `predict_step` returns: a batch's `Vote`, computed with its whole chunk or when first read.

    Whether its rows are accepted goes by all the rows that the pass has answered when it is read.
    """

    def __init__(self, flush: Callable[[], None], watch: ShiftWatch | None = None) -> None:
        self._watch = watch
        self._flush: Callable[[], None] | None = flush
        self._vote: Vote | None = None

    def result(self) -> Vote:
        """The batch's answers."""
        if self._flush is not None:
            self._flush()
        assert self._vote is not None
        return self._vote if self._watch is None else self._watch.shift.applied(self._vote)

    def __reduce__(self) -> tuple[Any, ...]:
        """Saved or copied, it is a plain `Vote`, without the chunk that its tensors are views of."""
        vote = self.result()
        return Vote, tuple(vars(vote[torch.arange(len(vote))]).values())

    def _settle(self, vote: Vote) -> None:
        self._vote = vote
        self._flush = None

    def __getattr__(self, name: str) -> Any:
        # Lightning probes for `to`, and must not force the vote by doing so.
        if name not in (*Vote.__dataclass_fields__, "names"):
            raise AttributeError(name)
        return getattr(self.result(), name)


@dataclass
class Pass:
    """This rank's share of one evaluation."""

    rows: list[int] | None
    methods: Methods | None = None
    watch: ShiftWatch | None = None
    waiting: list[Any] = field(default_factory=list)
    waiting_bytes: int = 0
    promised: list[BatchVote] = field(default_factory=list)
    answered: list[BatchVote] = field(default_factory=list)
    unsettled: list[tuple[BatchVote, Vote]] = field(default_factory=list)
    labels: list[Tensor] = field(default_factory=list)
    observed: list[Observations] = field(default_factory=list)

    def in_input_order(self, trainer: Trainer, count: int, mine: Any) -> tuple[Tensor, list[Any]]:
        """Every rank's share, and the positions in them, end to end, of each input in turn."""
        rows = torch.arange(count) if self.rows is None else torch.tensor(self.rows[:count])
        all_rows, shares = zip(*from_every_rank(trainer, (rows, mine)), strict=True)
        return first_of_each(torch.cat(all_rows)), list(shares)


def refuse_early_answer() -> None:
    """An answer under ``prior="adapt"`` would depend on the batch that it came in."""
    raise LogifoldError(
        "prior='adapt' estimates the mix from a whole pass, so no batch can be answered before that has "
        "ended. Run trainer.predict and gather its vote, then serve with Glued(prior=vote.prior)."
    )


def plan_pass(trainer: Trainer, loaders: Any, predicting: bool) -> tuple[Any, Pass]:
    """The one loader and its pass, unless its rows could not be put back in order."""
    loader, *others = each_loader(loaders)
    if others:
        raise LogifoldError("A LogifoldModule takes one loader at a time. Call the Trainer once for each.")
    rows = planned_rows(loader)
    shuffled = getattr(getattr(loader, "sampler", None), "shuffle", False) is True
    streamed = not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset)
    if predicting and not streamed and (rows is None or shuffled):
        raise LogifoldError("The loader shuffles, so predictions would lose their order. Use shuffle=False.")
    if rows is None and trainer.world_size > 1:
        raise LogifoldError(
            "Under DDP every sample can count once only with a map-style data set and no random sampler."
        )
    return loader, Pass(rows)


def require_datamodule(module: LightningModule, members: Iterable[Member]) -> None:
    """A data module's batch hooks belong to the data, and its loaders alone give other inputs."""
    needed = {member.body.data_hooks for member in members} - {None}
    if needed and not own_hooks(getattr(module.trainer, "datamodule", None)) and not own_hooks(module):
        raise LogifoldError(
            f"Some members were validated on inputs that the batch hooks of {listing(needed)} had changed, "
            "and these inputs pass through no such hook. Give the Trainer `datamodule`, not its loader. "
            "If the inputs have been changed in that way already, call the module on them directly."
        )
