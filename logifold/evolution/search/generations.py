"""The loop that grows a society: plan, train, judge, prune, and write it down."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

from logifold.errors import LogifoldError, listing
from logifold.evolution.engine.child_training import DivergedError
from logifold.evolution.engine.parents import choose_parent, inherited_recipe
from logifold.evolution.engine.training import Training
from logifold.evolution.operations.evolving import check_budget
from logifold.evolution.registry import all_operations
from logifold.evolution.search.judging import Trial, has_cover, helps, idle_charts
from logifold.evolution.search.probing import seconds_per_pass, takes_images, training_error
from logifold.evolution.search.situation import Situation
from logifold.evolution.search.strategy import Move, choose_move
from logifold.files import fingerprint, now
from logifold.members.member import Member, check_name
from logifold.members.runner import Runner
from logifold.society.society import Society
from logifold.voting.evidence import Evidence
from logifold.voting.goal import Goal
from logifold.voting.metrics import check_metric
from logifold.voting.ranking import rank

#: What answering a row costs, as a share of training on one. A network that mirrors answers twice.
_ANSWERING = 0.35


def evolve(
    society: Society,
    training: Training,
    *,
    minutes: float | None = None,
    epochs: int | None = None,
    name: str = "evolve",
    say: Callable[[str], object] = print,
) -> list[dict[str, Any]]:
    """Grow a society, generation by generation, until the budget is spent or nothing helps any more.

    The budget counts everything spent under this ``name``. So the same call again resumes a run that was
    stopped, and does nothing after one that finished; a larger budget continues it.

    Args:
        minutes: The budget on the clock.
        epochs: Or the budget in passes over the training rows.
        name: The children are ``name/generation-001`` and so on.
        say: Is told each generation's outcome in a sentence.

    Returns:
        A record of each generation under this name.
    """
    check_budget(minutes, epochs)
    run = _Evolution(society, training, check_name(name, "run"), minutes, epochs)
    while plan := run.plan():
        training.on_rank_zero(partial(run.conclude, plan, run.carry_out(plan), say))
    return training.on_rank_zero(lambda: run.journal["generations"])


class _Evolution:
    """Rank 0 decides and writes; all ranks train. A plan is written down before anything acts on it."""

    def __init__(
        self, society: Society, training: Training, name: str, minutes: float | None, epochs: int | None
    ) -> None:
        self.society = society
        self.training = training
        self.name = name
        self._clock = time.monotonic()
        self.timed = minutes is not None
        self.unit = "seconds" if self.timed else "epochs"
        self.budget: float = (epochs or 0) if minutes is None else 60 * minutes
        self.labels = training.read_labels(society)
        self._pace: dict[str, float] = {}
        self._error: dict[str, float] = {}

    @property
    def journal(self) -> dict[str, Any]:
        return self.society.read_note("evolution").get(
            self.name, {"generations": [], "plan": None, "seconds": 0.0, "epochs": 0.0, "finished": None}
        )

    def _write(self, **changes: Any) -> None:
        journal = self.journal | changes
        with self.society.edit_note("evolution") as note:
            note[self.name] = journal

    def plan(self) -> dict[str, Any] | None:
        """The generation that was interrupted, or a new one."""
        journal = self.training.on_rank_zero(lambda: self.journal)
        agree = self.training.on_rank_zero
        if journal["plan"] or journal["finished"] == [self.unit, self.budget]:
            return journal["plan"]
        leader = agree(lambda: choose_parent(self.society, None, self.training))
        probed = self.society, leader, self.training, self.labels
        if self.timed and (network := fingerprint(leader.body.network)) not in self._pace:
            self._pace[network] = seconds_per_pass(*probed)
        if leader.name not in self._error:
            self._error[leader.name] = training_error(*probed)
        return agree(lambda: self._new_plan(leader, self._pace[network] if self.timed else 1.0))

    def _parents(self, leader: Member, evidence: Evidence) -> list[Member]:
        """The leader, and then the best active member with weights of each other training."""
        members = self.society.members
        best: dict[str, Member] = {}
        ranked = rank(evidence, "loss", Goal(check_metric(self.training.metric)))
        for member in (leader, *(members[name] for name in ranked)):
            run = member.run_id or member.name
            if run not in best and (member is leader or self._can_be_parent(member)):
                best[run] = member
        return list(best.values())

    def _can_be_parent(self, member: Member) -> bool:
        if not member.is_own_network:
            return False
        with suppress(LogifoldError):
            return self._runner.obstacle(member) is None
        return False

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self.society, self.training.build)

    def _new_plan(self, leader: Member, pace: float) -> dict[str, Any] | None:
        journal = self.journal
        evidence = self.society.evidence().sound().for_choosing()
        passes = (self.budget - journal[self.unit]) / pace
        answering = _ANSWERING * len(self.training.val_loader.dataset) / len(self.labels)
        answering *= 2 if leader.body.network.get("mirror") else 1
        if self.timed:
            passes -= (time.monotonic() - self._clock) / pace + answering
        situation = Situation(
            evidence,
            self._parents(leader, evidence),
            self.labels,
            passes=passes,
            recipe_epochs=leader.recipe.get("epochs") or math.inf,
            timed=self.timed,
            history=journal["generations"],
            training_error=self._error[leader.name],
            answering=answering,
            images=takes_images(self.society, self.training),
        )
        if passes <= 0 or (move := choose_move(situation)) is None:
            self._write(finished=[self.unit, self.budget])
            return None
        number = len(journal["generations"]) + 1
        child = f"{self.name}/generation-{number:03d}"
        if child in self.society.members:
            raise LogifoldError(
                f"The society already has a member named {child!r}. Give evolve another `name`."
            )
        plan = {"number": number, "child": child, "move": asdict(move), "among": list(evidence.atlas.charts)}
        plan["newest"] = max(member.number for member in self.society.members.values())
        plan["limit"] = move.passes * pace if self.timed else None
        self._write(plan=plan)
        return plan

    def carry_out(self, plan: dict[str, Any]) -> list[Member]:
        """The plan's child or views. There is none if its training diverged."""
        move = Move(**plan["move"])
        members = self.society.members
        if plan["child"] in members or move.parent not in members:
            return [members[plan["child"]]] if plan["child"] in members else []
        recipe = self.training.recipe_over(inherited_recipe(members[move.parent]))
        recipe = replace(recipe, lr=recipe.lr * move.rate, muon_lr=recipe.muon_lr * move.rate)
        # Taking the last epoch spares the validation passes, and leaves those rows one choice fewer to fit.
        epochs = min(move.epochs, self.training.epochs or move.epochs)
        training = self.training.changed(recipe=recipe, epochs=epochs, keep="last", time_limit=plan["limit"])
        try:
            made = all_operations()[move.operation](
                self.society, training, parent=move.parent, name=plan["child"], **move.options
            )
        except DivergedError:
            return []
        # A view that the society had already is not this generation's to deactivate.
        return [made] if isinstance(made, Member) else [v for v in made if v.number > plan["newest"]]

    def conclude(self, plan: dict[str, Any], children: list[Member], say: Callable[[str], object]) -> None:
        """Keep or deactivate the child, prune, and close the generation. Doing it twice changes nothing."""
        journal = self.journal
        move = Move(**plan["move"])
        members = self.society.members
        record: dict[str, Any] = {key: plan[key] for key in ("number", "child", "move")}
        record |= {"kept": False, "gain": 0.0, "accuracy": None, "pruned": []}
        seconds = 0.0
        epochs = float(move.epochs or move.passes)
        if not children:
            outcome = "It gave no usable child."
        else:
            record["child"] = children[0].name
            among = [name for name in plan["among"] if name in members]
            outcome = self._judge(record, among, [child.name for child in children])
        if children and move.epochs:
            lineage = children[0].lineage
            seconds = lineage.cost["seconds"]
            epochs = lineage.cost["epochs"] * lineage.settings["rows"] / len(self.labels)
        # After an interruption, the child's own clock knows of time that this process never saw.
        cost = {"seconds": max(time.monotonic() - self._clock, seconds), "epochs": epochs}
        factor = f" by {move.options['factor']}" if "factor" in move.options else ""
        text = (
            f"Generation {plan['number']}: {move.operation} {move.parent!r}{factor}, since {move.reason} "
            f"({cost['seconds']:.0f} s, {epochs:.1f} epochs). {outcome}"
        )
        after = max(member.number for member in members.values())
        record |= {**cost, "spent": cost[self.unit], "text": text, "time": now(), "after": after}
        totals = {key: journal[key] + value for key, value in cost.items()}
        self._write(generations=[*journal["generations"], record], plan=None, finished=None, **totals)
        self._clock = time.monotonic()
        say(text)

    def _judge(self, record: dict[str, Any], among: list[str], children: list[str]) -> str:
        evidence = self.society.evidence([*among, *children]).for_choosing()
        if not has_cover(evidence, among):
            record["kept"] = True
            outcome = "It is kept, since it knows classes that no other chart does."
        else:
            # Other folds in each generation, so that no one split is fitted.
            before, after = (
                Trial.of(part, record["number"], self.training.metric)
                for part in (evidence.charts(among), evidence)
            )
            losses = [float(trial.loss.mean()) for trial in (before, after)]
            record["accuracy"] = [float(trial.right.double().mean()) for trial in (before, after)]
            failures = sum(not earlier["kept"] for earlier in self.journal["generations"])
            record |= {"kept": helps(before, after, failures), "gain": losses[0] - losses[1]}
            outcome = (
                f"Validation accuracy {record['accuracy'][0]:.2%} -> {record['accuracy'][1]:.2%}, loss "
                f"{losses[0]:.4f} -> {losses[1]:.4f}: {'kept' if record['kept'] else 'not kept'}."
            )
        if record["kept"]:
            record["pruned"] = idle_charts(
                evidence, [record["move"]["parent"], *children[: len(children) == 1]]
            )
        self.society.set_active(record["pruned"] if record["kept"] else children, False)
        return outcome + (f" Deactivated {listing(record['pruned'], 4)}." if record["pruned"] else "")
