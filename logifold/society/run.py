"""One training run of any loop, whose epochs join a society."""

import math
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

from torch import Tensor, nn

from logifold.errors import DamageError, LogifoldError
from logifold.members.checking import RANDOM_DATA, few_rows, mismatch, with_proof
from logifold.members.describing import body_of, network_for, stand_in, unpacker, weights_for
from logifold.members.feed import Feed
from logifold.members.loaders import planned_rows, require_whole_pass
from logifold.members.member import Head, Member
from logifold.members.precision import Precision
from logifold.members.runner import Runner
from logifold.models.batches import count_inputs
from logifold.models.copying import bare_network
from logifold.models.finding import Finder, Found
from logifold.models.layout import Unpack
from logifold.models.state import device_of, return_memory, same_random_state, weights_of
from logifold.models.views import plan_views
from logifold.society import folds
from logifold.society.admitting import Answers
from logifold.society.candidates import Candidates, are_numbers
from logifold.society.extras import Extras
from logifold.society.keep import Keep
from logifold.society.labelling import Labelling, read_labels
from logifold.society.membership import Membership
from logifold.society.passes import Passes, dismiss
from logifold.society.premises import check_run
from logifold.society.room import Room
from logifold.society.run_options import RunOptions
from logifold.society.series import Series
from logifold.society.views import require_sound, viewed
from logifold.society.writer import Writer
from logifold.voting.labels import as_column
from logifold.voting.row_checks import require_home_rows
from logifold.voting.targets import resolve_targets

_NOT_REPEATED = (
    "A copy of the module gives other outputs on the same inputs, so they rest on more than its state dict "
    "and the batch. Keep such state in buffers"
)


class Run:
    """Stores a model's epochs as members. `Society.run` makes one, and `Harvest` is built on it.

    What cannot work is refused when the run is made. After that, whatever fails is skipped with a warning.

    Args:
        epochs: How many will be offered, if that is known.
        may_stop: Whether it may end before.

    Attributes:
        run_id: Shared by its members.
        joined: After `finish`, the id under which they vote, unless they wait for other folds.
    """

    def __init__(
        self,
        society: Membership,
        options: RunOptions,
        model: nn.Module,
        val: Feed,
        train: Any = None,
        *,
        state: Mapping[str, Any] | None = None,
        precision: Precision | None = None,
        trainer: Any = None,
        epochs: int | None = None,
        may_stop: bool = False,
    ) -> None:
        options.require_society(society.path)
        # A damaged note ends no run, and is named when the run ends.
        with suppress(DamageError):
            if options.metric is None and society.metric is not None:
                options = replace(options, metric=society.metric)
        state = state or {}
        self.society = society
        self.options = options
        self.model = model
        self.run_id: str = state.get("run_id") or uuid.uuid4().hex
        self.joined: str | None = None
        self._presence = options.fold and folds.Presence(society, options.name)
        #: Where the epochs go first.
        self.home = society if options.fold is None else folds.part_of(society, options.fold.number)
        self._who = options.who
        self._train = train
        self._precision = precision
        self._trainer = trainer
        self._seconds: float = state.get("seconds", 0.0)
        self._extras = Extras(options, state)
        self._writer = Writer()
        self._step: int = state.get("step", 0)
        self._last_step: int | None = None
        #: Whether the means, views and heads have been added since the last epoch.
        self._is_finished: bool = state.get("is_finished", False)
        self._offered = ""
        self._read(val)
        self._try_out()
        if "seconds" not in state:
            self._extras.keep_start(network_for(model, self._member.body))
        if epochs != 0:
            self._room().announce(epochs, may_stop)
        # Which epochs are best is known only once all the folds have answered.
        keep = options.keeping if options.fold is None else Keep(every=options.keeping.every)
        self._series = Series(self.home, options.name, self.run_id, keep)
        if self._is_random:
            self._warn(f"{RANDOM_DATA}, so the epochs are not measured on quite the same rows.")
        self._clock = time.monotonic()

    def __enter__(self) -> Self:
        self.begin()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.finish()
        self.close()

    def close(self) -> None:
        """Say that no more is stored, so that the epochs of an unfinished fold may be removed."""
        self.collect()
        self._presence = None

    def begin(self) -> None:
        """Say that training starts, so that the other folds wait for this one."""
        if isinstance(self.options.metric, str):
            with self._skipping("remembering the metric"):
                self.society.metric = self.options.metric
        if self.options.fold is not None:
            folds.begin(self.society, self.options.name, self.options.fold.number)
        self._clock = time.monotonic()

    def _room(self) -> Room:
        weights = weights_for(self.model, self._member.body) if self.options.weights else {}
        n_outputs = len(self._labels) * len(self._member.targets)
        optimizers = getattr(self._trainer, "optimizers", ())
        return Room(self.society, self.options, self.model, weights, n_outputs, optimizers)

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must hold for the run to go on. Give it back as ``state``."""
        state = {
            "run_id": self.run_id,
            "seconds": self._seconds,
            "step": self._step,
            "is_finished": self._is_finished,
        }
        return state | self._extras.state_dict()

    def read_again(self, val: Feed) -> None:
        """Go on with another validation loader. If it has other rows, the first is kept."""
        before = vars(self).copy()
        with self._skipping("the new validation loader"):
            try:
                self._read(val)
            except Exception:
                vars(self).update(before)
                raise

    def _read(self, val: Feed) -> None:
        """Take a validation loader, and refuse it unless it has the society's rows."""
        options = self.options
        require_whole_pass([planned_rows(val.loader)], val.loader, self._who)
        self._val = val
        self._batch = val.first()
        self._labelling = Labelling(self.society, val.loader, options.targets, self.model)
        self._find()
        self._inputs = val.unpack(self._batch)[0]  # type: ignore[misc]
        self._is_random = val.is_random()
        self._labels = read_labels(self._labelling, val, self.found, self.home.labels)
        self._describe(self.found)
        classes = self.society.classes
        targets = resolve_targets(classes, self._member.targets, options.name)
        require_home_rows(options.name, targets, self._labels, len(classes))
        validation = self.home.validation
        if validation is not None:
            if validation.folds is not None and len(self._labels) != len(validation.labels):
                raise LogifoldError(f"{self._who}: the society was made with Folds. Pass fold=fold too.")
            validation.require_same(self._labels, val.ids, options.name)
        self._is_trained = check_run(self.home, options.name, self.run_id, self._train, val.loader)

    @contextmanager
    def _evaluating(self) -> Iterator[nn.Module]:
        with stand_in(self.model, self._precision or Precision.of(self.model)) as twin:
            yield twin

    def watch_again(self) -> None:
        """See whether the step now gives other scores, as when a moving average has taken over."""
        with self._skipping("watching the step again"):
            self._find()

    def _find(self) -> None:
        """Watch how the model gives its scores."""
        options = self.options
        unpack = _own_unpack(options, self.model)
        with self._evaluating() as twin:
            width = len(self._labelling.targets)
            finder = Finder(
                twin, self._batch, self._who, width, unpack, options.outputs, options.kind, self._trainer
            )
            found = finder.find()
        self._describe(found)

    def _describe(self, found: Found) -> None:
        #: How the model gives its scores.
        self.found = found = self._labelling.applied(found)
        self._val.unpack = unpacker(found.call.layout, _own_unpack(self.options, self.model))
        name = self.options.name
        body = body_of(self.model, name, found, self._val)
        self._member = Member(name, name, self._labelling.targets, Head(found.kind), [body], "epoch")

    def _try_out(self) -> None:
        """Refuse now what would fail after an epoch, or after the last."""
        member = self._member
        with self._evaluating() as twin:
            network = bare_network(twin, self.found.is_whole)
            if self.options.weights or not self.found.is_returned:
                member.logits(member.body.run(network, few_rows(member.body, self._inputs)).nan_to_num())
            if self.options.views is None:
                return
            weights = weights_of(network)
        candidates = self._candidates()
        with same_random_state():
            candidates.put(member, [weights])
            require_sound(candidates, viewed(self.home, member, self.options.views))

    def _candidates(self, is_shared: bool = False) -> Candidates:
        runner = Runner(self.home, {self.options.name: self.model}, device=device_of(self.model))
        return Candidates(self.home, runner, self._val, self._train, is_shared)

    def _warn(self, message: str) -> None:
        self._series.warn_once("outputs", f"{self._who}: {message}")

    @contextmanager
    def _skipping(self, what: str) -> Iterator[None]:
        """Training is worth more than any one member."""
        try:
            yield
        except Exception as error:  # The user's own code runs here, and the disk may be full.
            cause = str(error) if isinstance(error, LogifoldError) else f"{type(error).__name__}: {error}"
            self._series.warn_once(what, f"{self._who} skips {what}: {cause}")

    def step(self, number: int | None = None) -> None:
        """Call it after each step of the optimizer, if ``average`` is to try a running mean too.

        Args:
            number: How many steps have been taken, if not one more than at the last call.
        """
        self._step = self._step + 1 if number is None else number
        with self._skipping("the running mean"):
            self._extras.step(self._step, network_for(self.model, self._member.body))

    def offer(
        self,
        epoch: int,
        step: int | None = None,
        *,
        outputs: Tensor | None = None,
        labels: Any = None,
        tag: str | None = None,
        wait: bool = True,
    ) -> Member | None:
        """Validate the model as it is now, and store it unless ``keep`` says otherwise.

        Args:
            epoch: From 0.
            step: The optimizer steps taken so far.
            outputs: The model's (rows, outputs) on the validation rows in order, if you have them already.
            labels: Those that you saw on these rows, which must not have changed.
            tag: What follows the run's name in the member's, if not ``epoch-003`` and so on.
            wait: Without it, a large model is written while training goes on. Then call `collect` before
                you save a checkpoint.

        Returns the member, if it has joined.
        """
        tag = tag or f"epoch-{epoch:03d}"
        self._seconds += time.monotonic() - self._clock
        self.collect()
        self._offered = repr(f"{self._series.label}/{tag}")
        self._last_step = epoch if step is None else step
        self._is_finished = False
        with self._skipping(self._offered):
            if labels is not None and not self._labelling.reader(as_column(labels)).equal(self._labels):
                raise LogifoldError("the validation loader no longer gives the rows that it gave at first.")
            self._room().require_one_more()
            member, logits = self._validate(outputs)
            lineage = replace(
                self.options.lineage, cost={"seconds": round(self._seconds, 3), "epochs": epoch + 1}
            )
            recipe = self.options.recipe | {"epochs": epoch + 1}
            member = replace(member, tag=tag, epoch=epoch, step=step, lineage=lineage, recipe=recipe)
            weights = [weights_for(self.model, body) for body in member.bodies]
            answers = Answers(logits, self._labels, self._val.ids, self._is_trained)
            self._writer.begin(partial(self._series.offer, member, answers), weights, wait)
        joined = None if self.is_writing else self.collect()
        self._clock = time.monotonic()
        return joined

    @property
    def is_writing(self) -> bool:
        """Whether the last epoch offered is still on its way to the disk."""
        return self._writer.is_busy

    def collect(self) -> Member | None:
        """Wait for that epoch. Returns its member if it joined, and has not been returned before."""
        with self._skipping(self._offered):
            return self._writer.collect()
        return None

    def has_stored(self, step: int) -> bool:
        """Whether the weights after so many steps are a member's."""
        return any((each.run_id, each.step) == (self.run_id, step) for each in self.home.members.values())

    def _validate(self, outputs: Tensor | None) -> tuple[Member, Tensor]:
        """The member with its proof, and its (rows, targets) logits."""
        if outputs is not None and len(outputs) != len(self._labels):
            outputs = None
        member, logits = self._answer(outputs)
        if member.mismatch is not None and outputs is not None:
            self.watch_again()
            if self.found.call.tap is not None:
                member, logits = self._answer(None)
        if member.mismatch is not None:
            self._warn(f"{member.name!r} will not vote on inputs, since it {member.mismatch}")
        return member, logits

    def _answer(self, outputs: Tensor | None) -> tuple[Member, Tensor]:
        member = self._member.with_body(precision=self._precision or Precision.of(self.model))
        with self._evaluating() as twin:
            network = bare_network(twin, self.found.is_whole)
            body = member.body
            if outputs is None:
                outputs = self._val.answers(lambda inputs: body.run(network, inputs), self._who)[0]
            if not are_numbers(outputs):
                raise LogifoldError("its outputs hold NaN or infinity.")
            logits = member.logits(outputs.cpu())
            if not self.options.weights:
                return replace(member, bodies=[]), logits
            inputs = few_rows(body, self._inputs)

            def run() -> Tensor:
                return member.logits(body.run(network, inputs))

            # Rows that change at each reading can only be compared with themselves.
            expected = run() if self._is_random or not body.call.by_rows else None
            if expected is None:
                rows = planned_rows(self._val.loader) or []
                expected = logits[rows[: count_inputs(inputs)]]
            fault = mismatch(member, expected, run, _NOT_REPEATED)
            body = with_proof(body, member.head.kind, network, None, self._inputs)
        return replace(member, bodies=[body], mismatch=fault), logits

    def finish(self, step: int | None = None, is_shared: bool = False) -> None:
        """Add the means, views and heads, and join the folds. Leaving the ``with`` block does this.

        Args:
            step: The optimizer steps taken in all.
            is_shared: Whether every other rank calls `assist` meanwhile.
        """
        options = self.options
        step = (self._last_step or 0) if step is None else step
        try:
            self.collect()
            if options.fold is not None and folds.has_finished(self.society, self.run_id, step):
                return
            # Without the running mean, which is let go, the same epochs would give other members.
            if options.has_extras and not self._is_finished:
                with same_random_state(), self._skipping("its means, views and heads"):
                    self._room().require_one_more()
                    self._add_extras(self._candidates(is_shared))
                    self._is_finished = True
        finally:
            if is_shared:
                dismiss()
        if options.fold is None:
            self.joined = self.run_id
            return
        with self._skipping("joining the folds"):
            number = options.fold.number
            self.joined = folds.finish(self.society, options.name, number, self.run_id, step, options.keeping)

    def _add_extras(self, candidates: Candidates) -> None:
        stored = (member for member in self.home.members.values() if member.run_id == self.run_id)
        epochs = [member for member in stored if not member.is_derived and self.home.is_whole(member)]
        epochs = [member for member in epochs if member.bodies and not member.mismatch]
        try:
            if epochs and not candidates.runner.obstacle(epochs[-1]):
                # A run that has trained no further makes the same members again, and those may stay.
                self._series.drop_derived(epochs[-1].number if self._last_step is None else math.inf)
                self._extras.add(candidates, epochs, self._skipping)
        finally:
            candidates.runner.networks.release()
            return_memory()


def assist(society: Membership, options: RunOptions, model: nn.Module, val: Feed, train: Any) -> None:
    """Run this rank's share of the passes with which rank 0 finishes. No file is read."""
    views = plan_views(options.views)[1]
    runner = Runner(society, {options.name: model, **views}, device=device_of(model))
    with same_random_state():
        Passes(runner, val, train, is_shared=True).serve(_own_unpack(options, model))
    runner.networks.release()


def _own_unpack(options: RunOptions, model: nn.Module) -> Unpack | None:
    return options.unpack or getattr(bare_network(model, whole=True), "_chart_unpack", None)


class Bystander:
    """Stands in for a `Run` on every process but the first, which stores for them all."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def step(self, *_: Any, **__: Any) -> None:
        """Nothing is done here."""

    offer = collect = finish = begin = close = state_dict = step
