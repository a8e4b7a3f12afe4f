"""Harvesting under Hugging Face's Trainer."""

import inspect
import math
from collections.abc import Iterable
from os import PathLike
from typing import Any

from accelerate.utils import broadcast_object_list
from transformers import (
    EarlyStoppingCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from logifold.errors import LogifoldError, listing
from logifold.files import local_path
from logifold.members.feed import Feed
from logifold.members.loaders import is_numbered, like, own_classes
from logifold.members.precision import Precision
from logifold.report.gain import closing_line
from logifold.society.membership import Membership
from logifold.society.run import Run, assist
from logifold.society.run_options import RunOptions
from logifold.society.society import Society
from logifold.voting.targets import ClassName

_MIXED = {"bf16": "bf16-mixed", "fp16": "16-mixed"}


class HarvestCallback(TrainerCallback):
    """Adds a member after each epoch of a ``transformers.Trainer``, or at each of its ``eval_steps``.

    The members answer the Trainer's ``eval_dataset``, or the first of several.

    Args:
        society: A society, or its folder. A new one takes the classes in the model's config.
        name: The run's name. Its members are ``name/epoch-000`` and so on.
        classes: For a new society, if the config names none.
        **options: The keywords of `Harvest`.
    """

    def __init__(
        self,
        society: Society | str | PathLike[str],
        name: str = "chart",
        *,
        classes: Iterable[ClassName] | None = None,
        **options: Any,
    ) -> None:
        self.options = RunOptions(name, **options)
        self._society = society if isinstance(society, Society) else None
        self._path = (
            society.path if isinstance(society, Society) else local_path(society, "A society").absolute()
        )
        self.options.require_society(self._path)
        if classes is not None:
            Society(self._path, classes)
        #: Only the first process has it.
        self._run: Run | None = None
        self._offered_step = 0
        self._key = f"logifold {name}"

    @property
    def society(self) -> Society:
        """Where the members go."""
        if self._society is None:
            self._society = Society(self._path)
        return self._society

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._run = None
        self._offered_step = state.global_step
        trainer = _calling_trainer()
        val = self._validation_loader(trainer)
        try:
            if state.is_world_process_zero:
                self._run = self._make_run(trainer, val)
                self._run.begin()
                self._remember(self._run, state)
        except Exception as error:
            broadcast_object_list([str(error)])
            raise
        # The other processes would otherwise wait for ever for one that has refused.
        if refusal := broadcast_object_list([None])[0]:
            raise LogifoldError(refusal)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._run is None:
            return
        self._run.step(state.global_step)
        # An epoch is offered at its last step, since a checkpoint made there resumes with the next.
        if control.should_evaluate if args.eval_strategy == "steps" else _ends_epoch(state):
            self._offer(self._run, state)
        if control.should_save:
            self._run.collect()

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        # The last weights are offered here, before `load_best_model_at_end` replaces them.
        if self._run is not None and (control.should_training_stop or args.eval_strategy != "steps"):
            self._offer(self._run, state)
        if self._run is not None and control.should_save:
            self._run.collect()

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._run is not None:
            self._run.finish(state.global_step, is_shared=args.world_size > 1)
            if line := closing_line(self.society, self._run):
                print(line)
        else:
            trainer = _calling_trainer()
            val = Feed(self._validation_loader(trainer))
            assist(Membership(self._path), self.options, trainer.model, val, _training_loader(trainer))
        self._run = None
        # No process goes on to vote before the last member has joined.
        broadcast_object_list([None])

    def _validation_loader(self, trainer: Any) -> Any:
        """All the rows in order, where the Trainer's own loader may shard, sort or drop them."""
        who = self.options.who
        if trainer.eval_dataset is None:
            raise LogifoldError(f"{who} needs validation rows. Give the Trainer an `eval_dataset`.")
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or trainer.get_tp_size() > 1:
            raise LogifoldError(f"{who} cannot store sharded weights. Use DDP.")
        first = next(iter(trainer.eval_dataset)) if isinstance(trainer.eval_dataset, dict) else None
        return like(trainer.get_eval_dataloader(first))

    def _make_run(self, trainer: Any, val: Any) -> Run:
        self._open_society(getattr(trainer.model, "config", None), val)
        accelerator = trainer.accelerator
        mixed = _MIXED.get(accelerator.mixed_precision) if accelerator.native_amp else None
        return Run(
            self.society,
            self.options,
            trainer.model,
            Feed(val),
            _training_loader(trainer),
            state=trainer.state.stateful_callbacks.get(self._key),
            precision=Precision.on(accelerator.device, mixed) if mixed else None,
            epochs=_offers_to_come(trainer.args, trainer.state),
            may_stop=_may_stop(trainer),
        )

    def _open_society(self, config: Any, val: Any) -> None:
        """Make it if it is new, and refuse a model whose labels mean something else."""
        who = self.options.who
        labels = getattr(config, "id2label", None) or {}
        problem = getattr(config, "problem_type", None)
        if len(labels) == 1 or problem in ("regression", "multi_label_classification"):
            raise LogifoldError(
                f"{who} needs one class per row. Multi-label data and regression are not supported."
            )
        names = [labels[output] for output in sorted(labels)]
        are_named = names != [f"LABEL_{output}" for output in range(len(names))]
        if not (self._path / "society.json").exists():
            classes = names if are_named else own_classes(val.dataset) or range(len(names))
            if not classes:
                raise LogifoldError(f"{who}: the model has no config with labels. Pass classes=[...].")
            Society(self._path, classes)
        is_mapped = self.options.targets is not None or own_classes(val.dataset)
        if are_named and not is_mapped and list(map(str, names)) != list(map(str, self.society.classes)):
            raise LogifoldError(
                f"{who}: the model's config has the labels {listing(names)}, but the society's classes are "
                f"{listing(self.society.classes)}. Number them in the society's order, or pass `targets`."
            )

    def _offer(self, run: Run, state: TrainerState) -> None:
        step = state.global_step
        if step == self._offered_step:
            return
        self._offered_step = step
        epoch = math.ceil(state.epoch or 1) - 1
        tag = None if _ends_epoch(state) else f"epoch-{epoch:03d}-step-{step}"
        run.offer(epoch, step, tag=tag, wait=False)
        self._remember(run, state)

    def _remember(self, run: Run, state: TrainerState) -> None:
        """A checkpoint holds the Trainer's state as JSON, with no room for the running mean or the start."""
        state.stateful_callbacks[self._key] = {
            key: value for key, value in run.state_dict().items() if key not in ("mean", "start")
        }


def _training_loader(trainer: Any) -> Any:
    train = trainer.callback_handler.train_dataloader
    return like(train, shuffle=True) if is_numbered(train) else None


def _offers_to_come(args: TrainingArguments, state: TrainerState) -> int:
    steps = state.max_steps - state.global_step
    if args.eval_strategy == "steps":
        return math.ceil(steps / state.eval_steps)
    return math.ceil(state.num_train_epochs * steps / max(state.max_steps, 1))


def _may_stop(trainer: Trainer) -> bool:
    return any(isinstance(each, EarlyStoppingCallback) for each in trainer.callback_handler.callbacks)


def _ends_epoch(state: TrainerState) -> bool:
    return float(state.epoch or 0).is_integer()


def _calling_trainer() -> Trainer:
    """A callback is not given its Trainer, and sees no validation loader until training has begun."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(trainer := frame.f_locals.get("self"), Trainer):
            return trainer
        frame = frame.f_back
    raise LogifoldError("HarvestCallback needs a transformers.Trainer. Use `society.run` in any other loop.")
