"""A society as a LightningModule."""

import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from os import PathLike
from typing import Any

import torch
from lightning import LightningModule

from logifold.errors import LogifoldError
from logifold.models.calling.batches import (
    Unpack,
    copy_inputs,
    count_inputs,
    labelled,
    split_batch,
    tensors_in,
)
from logifold.report.evaluation import Evaluation
from logifold.report.methods import Methods, Observations, fit_rivals
from logifold.society.cascades import require_members, stored_cascade
from logifold.society.inference.bodies import Body, shared_bodies
from logifold.society.inference.chunk import Chunk
from logifold.society.inference.loading import MEMORY_BUDGET, Build, Networks
from logifold.society.member import Member
from logifold.society.membership import Committee
from logifold.society.society import Society
from logifold.training.passes import (
    BatchVote,
    Pass,
    ShiftWatch,
    plan_pass,
    refuse_early_answer,
    require_datamodule,
)
from logifold.training.ranks import has_passing_ranks, on_rank_zero
from logifold.training.transport import Mailbox, reach_society
from logifold.training.wandb.dashboards import log_views
from logifold.voting.certified import CertifiedRule
from logifold.voting.estimate import Estimate, estimate_accuracy
from logifold.voting.rule import Rule, check_accuracy
from logifold.voting.rules import DEFAULT_RULE, make_rule
from logifold.voting.shift import Reference, Shift, withholds
from logifold.voting.vote import Reasons, Vote

#: Inputs wait until they take this much room, so that each member is loaded once for all of them.
CHUNK_BYTES = 2**28


class LogifoldModule(LightningModule):
    """Lets a society vote on inputs: as a plain module, or in ``Trainer.validate``, ``test`` and ``predict``.

    Args:
        society: A society, or its folder.
        rule: ``glued``, ``refined``, or a `Rule` such as ``Glued(metric="macro_f1")``.
        accuracy: The accuracy wanted among the accepted answers. A Trainer's pass accepts none if its shift
            endangers that. A direct call judges each row alone: give its votes to a `Monitor`.
        committee: Who votes, if not all the active members.
        build: Per run, a module or a function that makes one, for networks that the society cannot rebuild.
        unpack: Gives a batch's ``(inputs, labels)``.
        memory: Bytes of weights that stay loaded between calls of `forward`.
        log_inputs: Let W&B have pictures of single inputs, and the rows' ids.

    Attributes:
        shift: After `gather`, whether the rows that were predicted differ from the validation rows.
        estimate: Likewise, their accuracy as far as it can be told without labels.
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
        log_inputs: bool = False,
    ) -> None:
        super().__init__()
        self.society = society if isinstance(society, Society) else Society(society)
        self.accuracy, self.committee, self.unpack = check_accuracy(accuracy), committee, unpack
        self.log_inputs = log_inputs
        self._evaluation: Evaluation | None = None
        self.shift: Shift | None = None
        self.estimate: Estimate | None = None
        self._mail = Mailbox()
        self._networks = Networks(self.society, build, memory)
        # Held in a dict and not as submodules, where a Trainer would cast their float64 cutoffs.
        self._rules = {"wanted": make_rule(rule)}
        self._voters: dict[str, Member] = {}
        self._bodies: dict[str, Body] | None = None
        self._fitted_to: object = None
        self._pass = Pass(None)

    @property
    def evaluation(self) -> Evaluation | None:
        """After ``validate`` or ``test``, every method's answers in input order, on every rank."""
        if (posted := self._mail.take("evaluation")) is not None:
            (rule, *rivals), observed, labels, ids = posted
            methods = Methods(self.society.evidence(list(rule.atlas.charts)), self._received(rule), rivals)
            self._evaluation = Evaluation(methods, observed, labels, ids, self.society)
        return self._evaluation

    def __getstate__(self) -> dict[str, Any]:
        # An evaluation reads the society's files through closures, and ddp_spawn pickles the module.
        return super().__getstate__() | {"_evaluation": None, "_pass": Pass(None)}

    def forward(self, inputs: Any) -> Vote:
        """Vote on a batch of raw inputs. A member runs only on the rows where the rule needs it."""
        if self._adapts:
            refuse_early_answer()
        with self._networks.lock:
            self._refresh()
            return self._vote([inputs], keep=True)

    @property
    def _adapts(self) -> bool:
        return self._rules["wanted"].goal.adapts

    def _portable(self, rule: Rule) -> Rule:
        """A rule to send to another process. A metric may be a lambda, so `_received` puts it back there."""
        if callable(rule.goal.metric):
            (rule := copy(rule)).goal = replace(rule.goal, metric="accuracy")
        return rule

    def _received(self, rule: Rule) -> Rule:
        if callable((goal := self._rules["wanted"].goal).metric):
            rule.goal = goal
        return rule

    def reasons(self, inputs: Any) -> Reasons:
        """Which members spoke on each input, what they said, and how much each counted."""
        with self._networks.lock:
            self._refresh()
            rule = self._placed_rule()
            return rule.reasons(self._chunk([inputs], keep=True).logits(rule.device))

    def gather(self, predictions: Iterable[Any] | None) -> Vote:
        """Join what ``trainer.predict`` returned into one `Vote` in input order. Call it on every rank."""
        if not predictions:
            if (posted := self._mail.take("vote")) is not None:
                vote, self.shift, self.estimate = posted
                return vote
            raise LogifoldError(
                "There is nothing to gather. Pass what trainer.predict(module, loader) returned."
            )
        mine = Vote.concatenate(
            [batch if isinstance(batch, Vote) else batch.result() for batch in predictions]
        )
        vote, rule = self._in_input_order(mine), self._rules["fitted"]
        reference = self._reference(rule)
        self.shift = reference.compare(reference.totals(vote))
        self.estimate = estimate_accuracy(reference, vote, self.shift)
        # A pass that withheld its rows has said so itself.
        is_told = self._pass.watch is not None and self._pass.watch.shift.withheld
        if self.trainer.is_global_zero and self.shift.is_unexpected(rule) and not is_told:
            warnings.warn(self.shift.message, stacklevel=2)
        return self.shift.applied(vote)

    def _reference(self, rule: Rule) -> Reference:
        return Reference(rule, self.society.evidence(list(rule.atlas.charts)))

    def _in_input_order(self, mine: Vote) -> Vote:
        order, shares = self._pass.in_input_order(self.trainer, len(mine), mine)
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
        promise = BatchVote(refuse_early_answer if self._adapts else self._flush, self._pass.watch)
        self._pass.promised.append(promise)
        if has_passing_ranks(self.trainer):
            self._pass.answered.append(promise)
        self._queue((self.unpack or split_batch)(batch)[0])
        return promise

    def on_validation_epoch_end(self) -> None:
        self._finish("val")

    def on_test_epoch_end(self) -> None:
        self._finish("test")

    def on_predict_epoch_end(self) -> None:
        self._flush()
        if self._adapts:
            self._adapt()
        if (watch := self._pass.watch) is not None:
            watch.join_ranks(self.trainer)
            self.shift = watch.shift
            if self.trainer.is_global_zero and watch.shift.withheld:
                warnings.warn(watch.shift.message, stacklevel=1)
        if has_passing_ranks(self.trainer):
            # Lightning returns no predictions from such ranks.
            self._mail.post(
                self.trainer, "vote", (self.gather(self._pass.answered), self.shift, self.estimate)
            )

    def _adapt(self) -> None:
        """Decide every batch again, under the mix of classes that the whole pass shows."""
        rule = self._rules["fitted"]
        assert isinstance(rule, CertifiedRule)
        mine = Vote.concatenate([vote for _, vote in self._pass.unsettled])
        decider = rule.decider.adapted(self._in_input_order(mine))
        for batch, vote in self._pass.unsettled:
            batch._settle(decider.again(vote))

    def _refresh(self) -> None:
        """Fit the rule again if the society has changed."""
        if (state := self.society.revision) == self._fitted_to:
            return
        self._networks.to(self.device)
        # The hold keeps the voters' weights readable if a harvest with `keep` removes them meanwhile.
        with self.society.snapshot(weights=True) as self._hold:
            wanted, members = self._rules["wanted"], self.society.members
            cascade = stored_cascade(self.society, self.committee, wanted)
            names = self._networks.runnable(self.society.select(self.committee))
            if cascade is not None:
                require_members(self.society, self.committee, names)
            rule = self.society.fit(wanted, self.accuracy, names if cascade is None else self.committee)
            self._rules["fitted"], self._voters = rule, {name: members[name] for name in rule.atlas.charts}
            self._bodies, self._fitted_to = None, state

    def _start(self, loaders: Any, compare: bool) -> None:
        loader, planned = plan_pass(self.trainer, loaders, predicting=not compare)

        def fit() -> tuple[Rule, dict[str, Member], list[Rule]]:
            self._refresh()
            rule = self._rules["fitted"]
            rivals = (
                fit_rivals(rule, lambda name: self.society.fit(name, None, list(self._voters)))
                if compare
                else []
            )
            return self._portable(rule), self._voters, rivals

        # Another process may be adding members, so all ranks take rank 0's view of the society.
        rule, self._voters, rivals = on_rank_zero(self.trainer, fit)
        self._rules["fitted"] = self._received(rule)
        self.society = self._networks.society = reach_society(self.trainer, self.society, self._voters)
        if not self.trainer.is_global_zero:
            with self.society.snapshot(weights=True) as self._hold:
                pass
        require_datamodule(self, self._voters.values())
        rule, self._reader = self._placed_rule(), self.society.label_reader(loader)
        self._pass, self._bodies = planned, None
        if compare:
            evidence = self.society.evidence(list(rule.atlas.charts))
            self._pass.methods = Methods(evidence, rule, [rival.to(rule.device) for rival in rivals])
        elif withholds(rule):
            self._pass.watch = ShiftWatch(self._reference(rule))

    def _placed_rule(self) -> Rule:
        self._networks.to(self.device)
        # Apple's GPUs have no float64, in which certainties are compared.
        return self._rules["fitted"].to("cpu" if self.device.type == "mps" else self.device)

    def _chunk(self, batches: list[Any], keep: bool = False) -> Chunk:
        precision = nullcontext if keep else self.trainer.precision_plugin.forward_context
        if self._bodies is None:
            with precision():
                self._bodies = shared_bodies(self._networks, self._voters, batches[0])
        return Chunk(self._networks, self._voters, self._bodies, batches, keep, precision)

    def _vote(self, batches: list[Any], keep: bool = False) -> Vote:
        rule = self._placed_rule()
        chunk = self._chunk(batches, keep)
        vote = chunk.answer(lambda ask: rule.vote_lazily(ask, chunk.n_rows), rule.device)
        vote.classes = rule.atlas.classes
        return vote

    def _queue(self, inputs: Any) -> None:
        # A loader may write its next batch into the same memory.
        self._pass.waiting.append(copy_inputs(inputs))
        rule = self._rules["fitted"]
        width = max(rule.values_per_row(), sum(map(len, rule.atlas.charts.values())))
        outputs = 4 * count_inputs(inputs) * width
        self._pass.waiting_bytes += outputs + sum(tensor.nbytes for tensor in tensors_in(inputs))
        if self._pass.waiting_bytes >= CHUNK_BYTES:
            self._flush()

    def _flush(self) -> None:
        state = self._pass
        batches, promised = state.waiting, state.promised
        state.waiting, state.promised, state.waiting_bytes = [], [], 0
        if batches and state.methods is not None:
            logits = self._chunk(batches).logits(state.methods.rule.device)
            state.observed.append(state.methods.observe_part(logits))
        elif batches:
            vote, start = self._vote(batches).to("cpu"), 0
            if state.watch is not None:
                state.watch.add(vote)
            for promise, size in zip(promised, map(count_inputs, batches), strict=True):
                part = vote[start : (start := start + size)]
                if self._adapts:
                    state.unsettled.append((promise, part))
                else:
                    promise._settle(part)

    def _finish(self, stage: str) -> None:
        self._flush()
        assert self._pass.methods is not None
        labels = torch.cat(self._pass.labels)
        order, shares = self._pass.in_input_order(
            self.trainer, len(labels), (Observations.concatenate(self._pass.observed), labels)
        )
        observed, labels = (
            Observations.concatenate([share[0] for share in shares]),
            torch.cat([s[1] for s in shares]),
        )
        methods = self._pass.methods.to("cpu")
        self._evaluation = done = Evaluation(
            methods, methods.conclude(observed[order]), labels[order], society=self.society
        )
        self._pass = Pass(None)
        scalars = {f"{stage}/{key}": value for key, value in done.scalars().items()}
        # Every rank holds the same values, which their maximum leaves exact.
        self.log_dict(scalars, sync_dist=True, reduce_fx="max")
        log_views(done, self.trainer, stage, self.unpack, self.log_inputs)
        if has_passing_ranks(self.trainer):
            rules = list(map(self._portable, done.methods.rules.values()))
            self._mail.post(self.trainer, "evaluation", (rules, done.observed, done.labels, done.ids))
