"""A society as a LightningModule."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from logifold.errors import LogifoldError
from logifold.report.evaluation import Evaluation, Observations, Panel, fit_rivals
from logifold.society.calling import Unpack, count_inputs, labelled, split_batch, take_inputs, tensors_in
from logifold.society.loaders import first_of_each, label_reader, planned_rows
from logifold.society.member import Member
from logifold.society.networks import MEMORY_BUDGET, Build, Networks
from logifold.society.society import Committee, Society
from logifold.training.dashboards import log_views
from logifold.training.ranks import each_loader, from_every_rank, on_rank_zero
from logifold.voting.rule import Rule, check_accuracy
from logifold.voting.rules import DEFAULT_RULE, make_rule
from logifold.voting.vote import Reasons, Vote

#: Inputs wait until they take this much room, so that each member is loaded once for all of them.
CHUNK_BYTES = 2**28


class BatchVote:
    """What `predict_step` returns: a batch's `Vote`, computed with its whole chunk or when first read."""

    def __init__(self, module: "LogifoldModule") -> None:
        self._module: LogifoldModule | None = module
        self._vote: Vote | None = None

    def result(self) -> Vote:
        """The batch's answers."""
        if self._module is not None:
            self._module._flush()
        assert self._vote is not None
        return self._vote

    def __getattr__(self, name: str) -> Any:
        # Lightning probes for `to`, and must not force the vote by doing so.
        if name not in (*Vote.__dataclass_fields__, "names"):
            raise AttributeError(name)
        return getattr(self.result(), name)


@dataclass
class _Pass:
    """This rank's share of one evaluation."""

    rows: list[int] | None
    panel: Panel | None = None
    waiting: list[Any] = field(default_factory=list)
    waiting_bytes: int = 0
    promised: list[BatchVote] = field(default_factory=list)
    labels: list[Tensor] = field(default_factory=list)
    observed: list[Observations] = field(default_factory=list)


class LogifoldModule(LightningModule):
    """Lets a society vote on inputs: as a plain module, or in ``Trainer.validate``, ``test`` and ``predict``.

    Args:
        society: A society, or its folder.
        rule: ``glued``, ``refined``, or a `Rule` of your own.
        accuracy: The accuracy wanted among the accepted answers.
        committee: Who votes, if not all the active members.
        build: Per run, a module or a function that makes one, for networks that the society cannot rebuild.
        unpack: Gives a batch's ``(inputs, labels)``.
        memory: Bytes of weights that stay loaded between calls of `forward`.

    Attributes:
        evaluation: After ``validate`` or ``test``, every method's answers in input order, on every rank.
    """

    def __init__(
        self,
        society: Society | str | PathLike[str],
        rule: str | Rule = DEFAULT_RULE,
        accuracy: float | None = None,
        committee: Committee = None,
        build: Build | None = None,
        unpack: Unpack | None = None,
        *,
        memory: int = MEMORY_BUDGET,
    ) -> None:
        super().__init__()
        self.society = society if isinstance(society, Society) else Society(society)
        self.accuracy, self.committee, self.unpack = check_accuracy(accuracy), committee, unpack
        self.evaluation: Evaluation | None = None
        self._networks = Networks(self.society, build, memory)
        # Held in a dict and not as submodules, where a Trainer would cast their float64 cutoffs.
        self._rules = {"wanted": make_rule(rule)}
        self._voters: dict[str, Member] = {}
        self._fitted_to: object = None
        self._pass = _Pass(None)

    def forward(self, inputs: Any) -> Vote:
        """Vote on a batch of raw inputs. A member runs only on the rows where the rule needs it."""
        self._refresh()
        return self._vote([inputs], keep=True)

    def reasons(self, inputs: Any) -> Reasons:
        """Which members spoke on each input, what they said, and how much each counted."""
        self._refresh()
        rule = self._placed_rule()
        return rule.reasons({name: self._logits(name, [inputs], keep=True) for name in rule.atlas.charts})

    def gather(self, predictions: Iterable[Any] | None) -> Vote:
        """Join what ``trainer.predict`` returned into one `Vote` in input order. Call it on every rank."""
        if not predictions:
            raise LogifoldError(
                "There is nothing to gather. Pass what trainer.predict(module, loader) returned."
            )
        mine = Vote.concatenate([batch.result() for batch in predictions])
        order, shares = self._in_input_order(len(mine), mine)
        return Vote.concatenate(shares)[order]

    def on_validation_start(self) -> None:
        self._start(self.trainer.val_dataloaders, compare=True)

    def on_test_start(self) -> None:
        self._start(self.trainer.test_dataloaders, compare=True)

    def on_predict_start(self) -> None:
        self._start(self.trainer.predict_dataloaders, compare=False)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        inputs, labels = labelled(batch, self.unpack)
        self._pass.labels.append(self._reader(labels).cpu())
        self._queue(inputs)

    validation_step = test_step

    def predict_step(self, batch: Any, batch_idx: int) -> BatchVote:
        self._pass.promised.append(promise := BatchVote(self))
        self._queue((self.unpack or split_batch)(batch)[0])
        return promise

    def on_validation_epoch_end(self) -> None:
        self._finish("val")

    def on_test_epoch_end(self) -> None:
        self._finish("test")

    def on_predict_epoch_end(self) -> None:
        self._flush()

    def _refresh(self) -> None:
        """Fit the rule again if the society has changed."""
        if (state := self.society._store.state()) != self._fitted_to:
            names, members = (
                self._networks.runnable(self.society.select(self.committee)),
                self.society.members,
            )
            self._rules["fitted"] = self.society.fit(self._rules["wanted"], self.accuracy, names)
            self._voters, self._fitted_to = {name: members[name] for name in names}, state

    def _start(self, loaders: Any, compare: bool) -> None:
        loader, *others = each_loader(loaders)
        if others:
            raise LogifoldError(
                "A LogifoldModule takes one loader at a time. Call the Trainer once for each."
            )
        rows = planned_rows(loader)
        shuffled = getattr(getattr(loader, "sampler", None), "shuffle", False) is True
        streamed = isinstance(getattr(loader, "dataset", None), IterableDataset) or not isinstance(
            loader, DataLoader
        )
        if not compare and not streamed and (rows is None or shuffled):
            raise LogifoldError(
                "The loader shuffles, so predictions would lose their order. Use shuffle=False."
            )
        if rows is None and self.trainer.world_size > 1:
            raise LogifoldError(
                "Under DDP every sample can count once only with a map-style data set and no random sampler."
            )

        def fit() -> tuple[Rule, dict[str, Member], list[Rule]]:
            self._refresh()
            rule = self._rules["fitted"]
            rivals = (
                fit_rivals(rule, lambda name: self.society.fit(name, None, list(self._voters)))
                if compare
                else []
            )
            return rule, self._voters, rivals

        # Another process may be adding members, so all ranks take rank 0's view of the society.
        self._rules["fitted"], self._voters, rivals = on_rank_zero(self.trainer, fit)
        rule, self._reader = self._placed_rule(), label_reader(self.society.classes, loader)
        self._pass = _Pass(rows)
        if compare:
            evidence = self.society.evidence(list(rule.atlas.charts))
            self._pass.panel = Panel(evidence, rule, [rival.to(rule.device) for rival in rivals])

    def _placed_rule(self) -> Rule:
        self._networks.to(self.device)
        # Apple's GPUs have no float64, in which certainties are compared.
        return self._rules["fitted"].to("cpu" if self.device.type == "mps" else self.device)

    def _logits(self, name: str, batches: list[Any], keep: bool = False) -> Tensor:
        with self.trainer.precision_plugin.forward_context() if not keep else nullcontext():
            return self._networks.logits(self._voters[name], batches, keep).to(self._rules["fitted"].device)

    def _vote(self, batches: list[Any], keep: bool = False) -> Vote:
        sizes = torch.tensor([count_inputs(inputs) for inputs in batches])
        ends = sizes.cumsum(0)

        def ask(name: str, rows: Tensor) -> Tensor:
            if len(rows) == ends[-1]:
                return self._logits(name, batches, keep)
            parts = rows.cpu().tensor_split(torch.searchsorted(rows.cpu(), ends[:-1]))
            chosen = zip(batches, parts, ends - sizes, strict=True)
            return self._logits(
                name, [take_inputs(x, part - start) for x, part, start in chosen if len(part)], keep
            )

        vote = self._placed_rule().vote_lazily(ask, int(ends[-1]))
        vote.classes = self._rules["fitted"].atlas.classes
        return vote

    def _queue(self, inputs: Any) -> None:
        self._pass.waiting.append(inputs)
        outputs = 4 * count_inputs(inputs) * self._rules["fitted"].values_per_row()
        self._pass.waiting_bytes += outputs + sum(tensor.nbytes for tensor in tensors_in(inputs))
        if self._pass.waiting_bytes >= CHUNK_BYTES:
            self._flush()

    def _flush(self) -> None:
        state = self._pass
        batches, promised = state.waiting, state.promised
        state.waiting, state.promised, state.waiting_bytes = [], [], 0
        if batches and state.panel is not None:
            logits = {name: self._logits(name, batches) for name in state.panel.rule.atlas.charts}
            state.observed.append(state.panel.observe(logits))
        elif batches:
            vote, start = self._vote(batches).to("cpu"), 0
            for promise, size in zip(promised, map(count_inputs, batches), strict=True):
                promise._vote, promise._module, start = vote[start : start + size], None, start + size

    def _in_input_order(self, count: int, mine: Any) -> tuple[Tensor, list[Any]]:
        """Every rank's share, and the positions in them, end to end, of each input in turn."""
        rows = torch.arange(count) if self._pass.rows is None else torch.tensor(self._pass.rows[:count])
        all_rows, shares = zip(*from_every_rank(self.trainer, (rows, mine)), strict=True)
        return first_of_each(torch.cat(all_rows)), list(shares)

    def _finish(self, stage: str) -> None:
        self._flush()
        assert self._pass.panel is not None
        labels = torch.cat(self._pass.labels)
        order, shares = self._in_input_order(
            len(labels), (Observations.concatenate(self._pass.observed), labels)
        )
        observed, labels = (
            Observations.concatenate([share[0] for share in shares]),
            torch.cat([s[1] for s in shares]),
        )
        self.evaluation = Evaluation(self._pass.panel.to("cpu"), observed[order], labels[order])
        self._pass = _Pass(None)
        scalars = {f"{stage}/{key}": value for key, value in self.evaluation.scalars().items()}
        # Every rank holds the same values, which their maximum leaves exact.
        self.log_dict(scalars, sync_dist=True, reduce_fx="max")
        log_views(self, stage)
