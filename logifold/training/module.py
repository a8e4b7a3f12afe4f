"""A society as a LightningModule."""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from os import PathLike
from typing import Any

import torch

from logifold.errors import LogifoldError
from logifold.members.chunk import Chunk, Voters
from logifold.members.member import Member
from logifold.members.runner import MEMORY_BUDGET, Build, Runner
from logifold.models.batches import copy_inputs, count_inputs, has_rows, tensors_in
from logifold.models.layout import Unpack, labelled
from logifold.report.evaluation import Evaluation
from logifold.report.methods import Methods, Observations, fit_rivals
from logifold.society.fitted import fit_rule
from logifold.society.membership import Committee
from logifold.society.society import Society
from logifold.training.either import LightningModule
from logifold.training.lightning_internals import ranks_end_with_each_call
from logifold.training.passes import (
    BatchVote,
    Pass,
    ShiftWatch,
    plan_pass,
    refuse_early_answer,
    require_datamodule,
)
from logifold.training.ranks import on_rank_zero
from logifold.training.transport import Handover, reach_society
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
            endangers that. A direct call judges each row alone: see `Society.monitor`.
        committee: Who votes, if not all the active members.
        build: Per run, a module or a function that makes one, for networks that the society cannot rebuild.
        unpack: Gives a batch's ``(inputs, labels)``, if not those that the members were validated on.
        memory: Bytes of weights that stay loaded between direct calls.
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
        self.accuracy = check_accuracy(accuracy)
        self.committee = committee
        self.unpack = unpack
        self.log_inputs = log_inputs
        self._evaluation: Evaluation | None = None
        self.shift: Shift | None = None
        self.estimate: Estimate | None = None
        self._handover = Handover()
        self._runner = Runner(self.society, build, memory)
        # Held in a dict and not as submodules, where a Trainer would cast their float64 cutoffs.
        self._rules = {"wanted": make_rule(rule)}
        self._voters = Voters(self._runner, {})
        self._fitted_to: object = None
        self._pass = Pass(None)

    @property
    def evaluation(self) -> Evaluation | None:
        """After ``validate`` or ``test``, every method's answers in input order, on every rank."""
        if (posted := self._handover.take("evaluation")) is not None:
            (rule, *rivals), observed, labels, ids = posted
            methods = Methods(self.society.evidence(list(rule.atlas.charts)), self._received(rule), rivals)
            self._evaluation = Evaluation(methods, observed, labels, ids, self.society)
        return self._evaluation

    def __getstate__(self) -> dict[str, Any]:
        # An evaluation reads the society's files through closures, and ddp_spawn pickles the module.
        return super().__getstate__() | {"_evaluation": None, "_pass": Pass(None)}

    def forward(self, *inputs: Any, **keywords: Any) -> Vote:
        """Vote on a batch of raw inputs. A member runs only on the rows where the rule needs it.

        It also takes a whole batch, with or without its labels, or the inputs one by one.
        """
        if self._adapts:
            refuse_early_answer()
        with self._runner.lock:
            is_new = self._refresh(self.society.recent_revision)
            vote = self._chunk([_as_batch(inputs, keywords)], keep=True).vote(self._placed_rule())
            if is_new:
                # Every member was proved in these, and most voters now have modules of their own.
                self._runner.networks.release(residents=False)
            return vote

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

    def reasons(self, *inputs: Any, **keywords: Any) -> Reasons:
        """Which members spoke on each input, what they said, and how much each counted."""
        with self._runner.lock:
            self._refresh(self.society.recent_revision)
            rule = self._placed_rule()
            return rule.reasons(self._chunk([_as_batch(inputs, keywords)], keep=True).logits(rule.device))

    def gather(self, predictions: Iterable[Any] | None) -> Vote:
        """Join what ``trainer.predict`` returned into one `Vote` in input order. Call it on every rank."""
        if not predictions:
            if (posted := self._handover.take("vote")) is not None:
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
        inputs, labels = labelled(batch, self._unpack)
        self._pass.labels.append(self._reader(labels).cpu())
        self._queue(inputs)

    validation_step = test_step

    def predict_step(self, batch: Any, batch_idx: int) -> BatchVote:
        promise = BatchVote(refuse_early_answer if self._adapts else self._flush, self._pass.watch)
        self._pass.promised.append(promise)
        if ranks_end_with_each_call(self.trainer):
            self._pass.answered.append(promise)
        self._queue(self._unpack(batch)[0])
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
        if ranks_end_with_each_call(self.trainer):
            # Lightning returns no predictions from such ranks.
            self._handover.post(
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

    def _refresh(self, state: object) -> bool:
        """Fit the rule again if the society is in another state, and say whether it was."""
        if state == self._fitted_to:
            return False
        self._runner.to(self.device)
        self._runner.networks.release()
        # The hold keeps the voters' weights readable if a harvest with `keep` removes them meanwhile.
        with self.society.snapshot(weights=True) as self._hold:
            wanted = self._rules["wanted"]
            members = self.society.members
            names = self._runner.runnable(self.society.select(self.committee))
            rule = fit_rule(self.society, make_rule(wanted), self.accuracy, self.committee, names)
            self._rules["fitted"] = rule
            self._voters = Voters(self._runner, {name: members[name] for name in rule.atlas.charts})
            self._fitted_to = state
        return True

    def _start(self, loaders: Any, compare: bool) -> None:
        loader, planned = plan_pass(self.trainer, loaders, predicting=not compare)

        def fit() -> tuple[Rule, Mapping[str, Member], list[Rule]]:
            self._refresh(self.society.revision)
            rule = self._rules["fitted"]
            rivals = (
                fit_rivals(rule, lambda name: self.society.fit(name, None, list(self._voters.members)))
                if compare
                else []
            )
            return self._portable(rule), self._voters.members, rivals

        # Another process may be adding members, so all ranks take rank 0's view of the society.
        rule, members, rivals = on_rank_zero(self.trainer, fit)
        self._voters = Voters(self._runner, members)
        self._rules["fitted"] = self._received(rule)
        self.society = self._runner.society = reach_society(self.trainer, self.society, members)
        if not self.trainer.is_global_zero:
            with self.society.snapshot(weights=True) as self._hold:
                pass
        require_datamodule(self, members.values())
        rule = self._placed_rule()
        self._reader = self.society.label_reader(loader)
        self._unpack = self.society.unpacker(self.unpack, members.values())
        self._pass = planned
        if compare:
            evidence = self.society.evidence(list(rule.atlas.charts))
            self._pass.methods = Methods(evidence, rule, [rival.to(rule.device) for rival in rivals])
        elif withholds(rule):
            self._pass.watch = ShiftWatch(self._reference(rule))

    def _placed_rule(self) -> Rule:
        self._runner.to(self.device)
        # Apple's GPUs have no float64, in which certainties are compared.
        device = torch.device("cpu") if self.device.type == "mps" else self.device
        rule = self._rules["fitted"]
        return rule if rule.device == device else rule.to(device)

    def _chunk(self, batches: list[Any], keep: bool = False) -> Chunk:
        precision = nullcontext if keep else self.trainer.precision_plugin.forward_context
        self._runner.to(self.device)
        return Chunk(self._voters, batches, keep, precision)

    def _queue(self, inputs: Any) -> None:
        # A loader may write its next batch into the same memory.
        self._pass.waiting.append(copy_inputs(inputs))
        rule = self._rules["fitted"]
        width = max(rule.values_per_row(), sum(map(len, rule.atlas.charts.values())))
        outputs = 4 * (count_inputs(inputs) if has_rows(inputs) else 1) * width
        self._pass.waiting_bytes += outputs + sum(
            tensor.numel() * tensor.itemsize for tensor in tensors_in(inputs)
        )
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
            chunk = self._chunk(batches)
            vote = chunk.vote(self._placed_rule()).to("cpu")
            start = 0
            if state.watch is not None:
                state.watch.add(vote)
            for promise, size in zip(promised, chunk.sizes, strict=True):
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
        log_views(done, self.trainer, stage, self._unpack, self.log_inputs)
        if ranks_end_with_each_call(self.trainer):
            rules = list(map(self._portable, done.methods.rules.values()))
            self._handover.post(self.trainer, "evaluation", (rules, done.observed, done.labels, done.ids))


def _as_batch(inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The arguments of a call as one batch."""
    if bool(inputs) == bool(keywords):
        raise LogifoldError("Give the inputs by position, or else all of them by keyword.")
    if keywords:
        return keywords.get("inputs", keywords) if len(keywords) == 1 else keywords
    return inputs[0] if len(inputs) == 1 else inputs
