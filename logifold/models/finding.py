"""Finding how a module gives its scores, from what its own validation step does with one batch.

The scores are what the step returns under ``logits``, or else the tensor with a column for each target that
meets the labels in an argmax, a metric or a loss. The inputs are the parts of the batch that they came from.
If ``forward`` or a submodule gives them straight from the batch, the member is that call. Otherwise it is the
step, run as far as the scores with zeros for labels. Scores that depend on the labels are refused.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from logifold.errors import LogifoldError, listing
from logifold.models.batches import (
    copy_inputs,
    count_inputs,
    has_rows,
    is_column,
    items_of,
    part_at,
    parts_of,
    same_tensors,
    take_inputs,
    to_device,
    with_part,
)
from logifold.models.calling import Call, Tap, call_network, find_outputs, listening
from logifold.models.copying import bare_network
from logifold.models.hooks import overrides, own_hooks, replaying, through_hooks
from logifold.models.layout import UNPACK, Layout, Unpack, form_of, labelled, locate, selection_of
from logifold.models.state import device_of, dtype_of, plain_layers, same_random_state
from logifold.models.watching import Leaf, Meeting, Scores, Watch, is_label_like, watch_step
from logifold.voting.outputs import read_logits

#: A key of what the step returns, a submodule, or a function of what the step returns.
Outputs = str | Callable[[Any], Tensor] | None

_LABEL_NAMES = ("labels", "label", "target", "targets", "y")
_SAY_WHERE = (
    "Return {'logits': ...} from validation_step, or name the submodule that gives them with `outputs`"
)


@dataclass(frozen=True)
class Found:
    """How a module gives its scores.

    Attributes:
        kind: What they are.
        is_whole: Whether the call is one of the whole module, where a `Chart` usually gives its network.
        is_returned: Whether `returned_scores` finds them in what ``validation_step`` returns.
        tap: Or else where they are in that step, if a layer gives them in its only call.
        may_change: Whether the step asks for the epoch, so that a later one may do something else.
        truth: Gives the (labels,) outputs that the step takes some labels for, if it changes them.
    """

    call: Call
    kind: str
    is_whole: bool = False
    is_returned: bool = False
    tap: Tap | None = None
    may_change: bool = False
    truth: Callable[[list[Any]], Tensor] | None = None


def returned_scores(result: Any, outputs: Outputs) -> Tensor | None:
    """The scores in what ``validation_step`` has returned, if they are there."""
    return outputs(result) if callable(outputs) else find_outputs(result, outputs)


@dataclass
class Finder:
    """Finds the `Call` of a module. Use it with gradients off, in the precision of the validation.

    Attributes:
        module: A copy in evaluation mode, since its metrics will count.
        batch: The first of the validation loader.
        width: The number of targets, if it is known.
        trainer: That of the fit, whose step must then run.
    """

    module: nn.Module
    batch: Any
    who: str
    width: int | None = None
    unpack: Unpack | None = None
    outputs: Outputs = None
    kind: str | None = None
    trainer: Any = None

    def find(self) -> Found:
        """Watch the step if there is one. What cannot be run again is refused."""
        is_chart = bare_network(self.module) is not self.module
        methods = (getattr(self.module, name) for name in ("forward", "validation_step") if is_chart)
        is_plain_chart = is_chart and all(each.__module__.startswith("logifold.") for each in methods)
        if is_plain_chart and not own_hooks(self.module):
            return replace(self.unwatched(), is_returned=not isinstance(self.outputs, str))
        if not overrides(self.module, "validation_step") or self._unpack_computes_inputs():
            return self.unwatched()
        seen = self._watch(self.batch)
        returned = returned_scores(seen.returned, self.outputs) if seen.error is None else None
        scores = self._scores(seen, returned)
        found = None if scores is None else self._watched(seen, scores, is_needed=returned is None)
        if found is None or scores is None:
            self._require_fallback(seen)
            return replace(self.unwatched(seen), is_returned=returned is not None)
        # A user who names a kind gives outputs of it later, and a chart's `build` is its plain network.
        if self.kind not in (None, "logits") or (is_chart and not found.call.hooks):
            with suppress(LogifoldError):
                plain = self.unwatched()
                found = replace(plain, truth=found.truth) if self._agrees(plain, scores) else found
        is_returned = returned is not None and _alike(returned, self._run(found))
        return replace(found, is_returned=is_returned, may_change=seen.moment is not None)

    def _watch(self, batch: Any) -> Watch:
        with same_random_state():
            batch = to_device(batch, None, dtype_of(self.module))
            return watch_step(self.module, batch, self.width, self.trainer)

    def _run(self, found: Found, blank: int = 0, rows: Tensor | None = None) -> Tensor:
        """The (rows, outputs) of a call on the batch, as a member will be run."""
        network = self.module if found.is_whole else bare_network(self.module)
        inputs = copy_inputs(self.inputs(found.call))
        inputs = inputs if rows is None else take_inputs(inputs, rows)
        with same_random_state():
            return call_network(
                network, to_device(inputs, device_of(network), dtype_of(network)), found.call, blank
            )

    def inputs(self, call: Call) -> Any:
        """What a member with this call is given of the batch."""
        is_located = call.layout is not None and call.layout.inputs
        return call.pick(self.batch) if is_located else labelled(self.batch, self.unpack)[0]

    def _unpack_computes_inputs(self) -> bool:
        with suppress(Exception):
            return self.unpack is not None and not locate(self.batch, self.unpack(self.batch)[0])
        return False

    def unwatched(self, seen: Watch | None = None) -> Found:
        """The call of a module that shows no scores: ``forward`` on the inputs of a pair, or of `unpack`."""
        place = self.outputs if isinstance(self.outputs, str) else None
        try:
            layout = Layout.of(self.batch, self.unpack)
            found = Found(self._with_hooks(Call(layout, place=place)), self.kind or "logits")
            found = replace(found, is_whole=bool(found.call.hooks))
            if place is not None:
                found = self._at_place(found, place)
            elif seen is not None:
                self._run(found)
        except Exception as error:  # The user's own code runs here, and may raise anything.
            if seen is None or (isinstance(error, LogifoldError) and place is not None):
                raise
            raise LogifoldError(
                f"{self.who}: validation_step shows no scores with one column for each of the {self.width} "
                f"targets, and `forward` on the batch's inputs gives none either ({type(error).__name__}: "
                f"{error}). {_SAY_WHERE}. Or pass {UNPACK}."
            ) from error
        return replace(found, call=replace(found.call, by_rows=has_rows(self.inputs(found.call))))

    def _with_hooks(self, call: Call) -> Call:
        """The call with the module's batch hooks, if they change its inputs."""
        names = own_hooks(self.module)
        if not names or call.layout is None or not call.layout.inputs:
            return call
        with replaying(self.module), same_random_state():
            device = device_of(self.module) or torch.device("cpu")
            hooked = through_hooks(self.module, names, copy_inputs(self.batch), device)
        inputs = labelled(hooked, self.unpack)[0]
        if same_tensors(inputs, call.pick(self.batch)):
            return call
        return replace(call, hooks=names, arguments=locate(hooked, inputs) or None)

    def _at_place(self, found: Found, place: str) -> Found:
        """``place`` is an entry of what ``forward`` returns, or a submodule, which it need not call."""
        layers = plain_layers(self.module if found.is_whole else bare_network(self.module))
        is_layer = place in layers
        results: list[Any] = []
        with ExitStack() as stack, suppress(LogifoldError, NotImplementedError):
            stack.enter_context(
                listening(layers[""], lambda *call: results.append(find_outputs(call[2], place)))
            )
            if is_layer:
                stack.enter_context(listening(layers[place], lambda *call: results.append(call[2])))
            self._run(found)
        if any(isinstance(result, Tensor) for result in results):
            return found
        if not is_layer:
            raise LogifoldError(
                f"{self.who}: `outputs` names {place!r}, which is no submodule, and no key of what "
                "validation_step or `forward` returns."
            )
        return replace(found, call=replace(found.call, layer=place, place=None))

    def _require_fallback(self, seen: Watch) -> None:
        """`forward` stands in for a step that computes nothing, and never for one that failed to show it."""
        if seen.error is not None and self.trainer is not None and not (self.outputs or self.unpack):
            raise LogifoldError(
                f"{self.who}: validation_step fails before it has made any scores "
                f"({type(seen.error).__name__}: {seen.error}). If it works in a fit, pass {UNPACK} to use "
                "`forward` in its place."
            ) from seen.error

    def _scores(self, seen: Watch, returned: Tensor | None) -> Scores | None:
        """Those that the user names or returns, or else those that the step judges."""
        if returned is not None:
            return seen.scores_of(returned)
        results = [
            (call.layer, item, scores) for call in seen.calls for item, (scores, _) in call.results.items()
        ]
        if isinstance(self.outputs, str):
            return next((scores for layer, item, scores in results if self.outputs in (layer, *item)), None)
        meetings = [each for each in seen.meetings if each.leaf not in each.scores.leaves]
        judged = [each.scores for each in meetings if each.is_decided]
        if judged:
            return judged[0]
        # Scores that have met the labels before their loss, as under ArcFace, count as they are in it.
        judged = [each.scores for each in seen.meetings if each.is_loss] or [each.scores for each in meetings]
        # An auxiliary head's loss may come first, but `forward` gives the main head first.
        leading = next((scores for layer, _, scores in results if not layer and scores in judged), None)
        kept = [seen.scores_of(part) for _, part in parts_of(seen.returned)]
        last = [scores for *_, scores in reversed(results)]
        return next(filter(None, [leading, *judged, *seen.decided, *kept, *last]), None)

    def _meeting(self, seen: Watch, scores: Scores) -> Meeting | None:
        """The one that shows the labels of some scores."""
        meetings = [each for each in seen.meetings if each.is_loss or each.leaf not in scores.leaves]
        return max(
            meetings, key=lambda each: (each.scores is scores, each.is_loss, each.is_decided), default=None
        )

    def _labels(self, seen: Watch, scores: Scores) -> Leaf:
        """Where in the batch the labels are."""
        with suppress(Exception):
            ((_, path),) = locate(self.batch, self.unpack(self.batch)[1])  # type: ignore[misc]
            return tuple(path)
        if (meeting := self._meeting(seen, scores)) is not None:
            return meeting.leaf
        leaves = {path: leaf for path, leaf in parts_of(self.batch) if path and path not in scores.leaves}
        columns = [path for path, leaf in leaves.items() if is_label_like(leaf) or is_column(leaf)]
        columns = [path for path in columns if len(leaves[path]) == len(scores.values)]
        named = [path for path in columns if path[-1] in _LABEL_NAMES]
        numbers = [path for path in columns if is_label_like(leaves[path])]
        second = [path for path in columns if path == (1,) and len(items_of(self.batch)) == 2]
        for paths in (named, numbers, second, columns):
            if len(paths) == 1:
                return paths[0]
        if not columns:
            raise LogifoldError(
                f"{self.who}: no part of a validation batch holds one class per row. Multi-label data and "
                "regression are not supported."
            )
        raise LogifoldError(f"{self.who}: the labels could be at any of {listing(columns)}. Pass {UNPACK}.")

    def _watched(self, seen: Watch, scores: Scores, is_needed: bool) -> Found | None:
        """The plainest call that gives the scores again from the fewest inputs."""
        labels = self._labels(seen, scores)
        if labels in scores.leaves:
            raise self._depends_on_labels()
        others = _beside(self.batch, labels)
        needed = [path for path in others if any(leaf[: len(path)] == path for leaf in scores.leaves)]
        selections = [selection_of(paths) for paths in (needed, others) if paths]
        is_unpacked = True
        with suppress(Exception):
            given = self.unpack(self.batch)  # type: ignore[misc]
            selections.insert(0, locate(self.batch, given[0]))
            is_unpacked = _alike(given[1], part_at(self.batch, labels))
        for selection in selections:
            layout = Layout(form_of(self.batch), selection, list(labels), needs_unpack=not is_unpacked)
            for found in self._calls(seen, scores, layout):
                if self._agrees(found, scores):
                    return self._completed(self._narrowed(found, scores, needed), seen, scores)
        if not is_needed:
            return None
        try:
            self._run(found)
        except Exception as error:  # The user's own code runs here, and may raise anything.
            raise LogifoldError(
                f"{self.who}: validation_step cannot be run again on the inputs alone "
                f"({type(error).__name__}: {error}). Move what makes the scores into `forward`."
            ) from error
        raise self._depends_on_labels()

    def _depends_on_labels(self) -> LogifoldError:
        return LogifoldError(
            f"{self.who}: the scores in validation_step depend on the labels, as under a margin such as "
            f"ArcFace's, and new inputs have none. Compute them without the labels too. {_SAY_WHERE}."
        )

    def _calls(self, seen: Watch, scores: Scores, layout: Layout) -> Iterator[Found]:
        """The calls that might give the scores, the plainest first."""
        taps = [
            (call, Tap(call.layer, list(item), turn=call.turn), is_itself)
            for call in reversed(seen.calls)
            for item, (result, is_itself) in call.results.items()
            if result is scores
        ]
        kind = _kind(scores.values, scores.is_squashed)
        start = Call(layout, own_hooks(self.module) or None, moment=seen.moment or [0, 0])
        inner = [tap for _, tap, is_itself in taps if is_itself]
        for call, tap, is_itself in sorted(taps, key=lambda each: not each[2]):
            if call.arguments is None:
                continue
            # Many models compute a loss only if they are given labels.
            fewer = [
                [key, path] for key, path in call.arguments if isinstance(key, int) or path != layout.labels
            ]
            for arguments in [fewer, call.arguments] if fewer != call.arguments else [fewer]:
                plain = replace(start, layer=call.layer, arguments=arguments, tap=replace(tap, turn=0))
                for deeper in inner[:1] * (not is_itself):
                    yield Found(replace(plain, tap=replace(deeper, turn=0)), kind, True)
                for each in [kind] if is_itself else ["logits", "probs"]:
                    yield Found(plain, each, True)
        for tap in [*inner[:1], scores.tap]:
            yield Found(replace(start, replays=True, tap=tap), kind, True)

    def _agrees(self, found: Found, scores: Scores) -> bool:
        """Whether a call gives the scores, whatever stands in the places that are no input."""
        wanted = read_logits(scores.values, _kind(scores.values, scores.is_squashed)).log_softmax(1)
        with suppress(Exception):
            runs = (self._run(found, blank) for blank in range(1 + found.call.needs_batch))
            return all(_alike(read_logits(run, found.kind).log_softmax(1), wanted) for run in runs)
        return False

    def _narrowed(self, found: Found, scores: Scores, needed: list[Leaf]) -> Found:
        """Leave out each input that left no trace in the scores, if they stay the same without it."""
        assert found.call.layout is not None
        layout = found.call.layout
        paths = [tuple(path) for _, path in layout.inputs]
        for path in [path for path in paths if path not in needed and self.unpack is None]:
            fewer = [other for other in paths if other != path]
            trial = replace(
                found, call=replace(found.call, layout=replace(layout, inputs=selection_of(fewer)))
            )
            if fewer and self._agrees(trial, scores):
                found = trial
                paths = fewer
        return found

    def _completed(self, found: Found, seen: Watch, scores: Scores) -> Found:
        call = found.call
        if not call.hooks and not call.replays:
            call = replace(call, moment=[0, 0])
        if call.hooks and self._agrees(trial := replace(found, call=replace(call, hooks=None)), scores):
            with replaying(self.module), same_random_state():
                hooked = through_hooks(self.module, call.hooks, copy_inputs(self.batch), torch.device("cpu"))
            call = trial.call if same_tensors(call.pick(hooked), call.pick(self.batch)) else call
        found = replace(found, call=replace(call, by_rows=self._goes_by_rows(found, len(scores.values))))
        assert call.tap is not None
        n_calls = sum(each.layer == call.tap.layer for each in seen.calls)
        if n_calls == 1 and call.tap.operation is None:
            found = replace(found, tap=call.tap)
        meeting = self._meeting(seen, scores)
        if meeting is not None and (meeting.is_loss or meeting.is_decided) and is_label_like(meeting.truth):
            found = replace(found, truth=lambda labels: self._truth(meeting, seen, labels))
        return found

    def _goes_by_rows(self, found: Found, n_rows: int) -> bool:
        inputs = self.inputs(found.call)
        if not has_rows(inputs) or count_inputs(inputs) != n_rows:
            return False
        rows = torch.arange(n_rows)[-2:]
        with suppress(Exception):
            return _alike(self._run(found, rows=rows), self._run(found)[-2:])
        return False

    def _truth(self, meeting: Meeting, seen: Watch, labels: list[Any]) -> Tensor:
        """Watch the step on the first batch again, with these labels in the place of its own."""
        own = part_at(self.batch, meeting.leaf)
        turn = seen.meetings.index(meeting)
        found = []
        for part in torch.tensor(labels).split(len(own)):
            filled = part[torch.arange(len(own)) % len(part)].to(own).view_as(own)
            with torch.no_grad():
                truth = self._watch(with_part(self.batch, meeting.leaf, filled)).meetings[turn].truth
            assert truth is not None
            found.append((truth.flatten() if truth.numel() == len(own) else truth.argmax(1))[: len(part)])
        return torch.cat(found).long().cpu()


def _beside(batch: Any, labels: Leaf) -> list[Leaf]:
    """The largest parts of a batch that do not hold the labels."""
    return [
        (*labels[:depth], key)
        for depth in range(len(labels))
        for key in items_of(part_at(batch, labels[:depth]))
        if key != labels[depth] and isinstance(key, str | int)
    ]


def _kind(scores: Tensor, is_squashed: bool) -> str:
    """What (rows, outputs) scores are. Log-probabilities serve as logits."""
    values = scores.float().reshape(len(scores), -1)
    are_shares = bool(((values >= 0) & (values <= 1)).all())
    add_up = is_squashed if values.shape[1] == 1 else bool(((values.sum(1) - 1).abs() < 0.01).all())
    return "probs" if are_shares and add_up else "logits"


def _alike(first: Any, second: Any) -> bool:
    """Whether two tensors hold the same numbers, but for their shapes and for rounding."""
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return first is second
    is_half = torch.is_autocast_enabled(first.device.type) or 2 in (first.itemsize, second.itemsize)
    ours, theirs = (
        each.detach().cpu().float().flatten().nan_to_num().clamp(min=-100) for each in (first, second)
    )
    limit = (0.05 if is_half else 0.002) * theirs.abs().max() if first.is_floating_point() else 0
    return ours.shape == theirs.shape and bool((ours - theirs).abs().max() <= limit)
