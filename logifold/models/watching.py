"""Watching one validation step: which tensors could be scores, where they came from, and what they met."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from logifold.models.batches import Key, copy_inputs, parts_of
from logifold.models.calling import Tap, has_shape, listening, run_step
from logifold.models.hooks import own_hooks, replaying, through_hooks
from logifold.models.layout import Selection
from logifold.models.state import device_of, plain_layers

Leaf = tuple[Key, ...]

_LOSSES = {"cross_entropy", "nll_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"}
_DECISIONS = {"argmax", "max", "topk", "argsort", "sort", "round"}
_SQUASHING = {"softmax", "sigmoid"}
#: Functions whose result is their argument in another shape, type or scale.
_RESTATING = {
    *_SQUASHING,
    *("log_softmax", "log_sigmoid", "exp", "log", "where", "__getitem__", "__get__"),
    *("view", "view_as", "reshape", "squeeze", "unsqueeze", "flatten", "contiguous", "clone", "detach"),
    *("to", "cpu", "cuda", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int"),
}
#: The other ranks are not watching, and would never answer.
_COLLECTIVES = {"all_reduce", "all_gather", "all_gather_into_tensor", "all_gather_single", "broadcast"}


@dataclass(eq=False)
class Scores:
    """A tensor that the weights made, with one column for each target.

    Attributes:
        values: (rows, outputs), or (rows,) for the second of two.
        leaves: Those of the batch that it came from.
        tap: The function that made it.
        is_squashed: Whether a softmax or a sigmoid came after the last weights.
    """

    values: Tensor
    leaves: frozenset[Leaf]
    tap: Tap
    is_squashed: bool


@dataclass(frozen=True)
class _Origin:
    """What is known of a tensor.

    Attributes:
        is_smooth: Whether the weights made it, with no decision since.
        scores: The latest that it came from.
        is_restated: Whether it is those scores, or else its one leaf, in another form.
        is_itself: Whether it is that very tensor.
    """

    leaves: frozenset[Leaf] = frozenset()
    is_smooth: bool = False
    scores: Scores | None = None
    is_squashed: bool = False
    is_restated: bool = False
    is_itself: bool = False


@dataclass(frozen=True)
class Meeting:
    """Some scores, or a decision on them, in one function with a leaf that holds one class for each row.

    Attributes:
        truth: What the step had made of that leaf, if that is more than another form of it.
    """

    scores: Scores
    leaf: Leaf
    is_decided: bool
    is_loss: bool
    truth: Tensor | None


@dataclass(frozen=True)
class LayerCall:
    """One call of the module or of a submodule.

    Attributes:
        arguments: Where in the batch they are, or ``None`` if the step made any of them.
        results: Per path in its result, the scores that are there, and whether as that very tensor.
    """

    layer: str
    turn: int
    arguments: Selection | None
    results: dict[Leaf, tuple[Scores, bool]]


def is_label_like(leaf: Any) -> bool:
    """Whether a tensor holds one whole number for each row, or one-hot rows."""
    if not isinstance(leaf, Tensor) or leaf.layout is not torch.strided or not leaf.ndim or leaf.is_complex():
        return False
    if leaf.numel() == len(leaf):
        return not leaf.is_floating_point() or bool((leaf == leaf.round()).all())
    return leaf.ndim == 2 and bool(((leaf == 1).sum(1) == 1).all() and ((leaf != 0).sum(1) == 1).all())


class _Collective(BaseException):
    pass


@dataclass
class Watch:
    """What one step did.

    Attributes:
        decided: The scores that entered a loss or a decision, whether or not they met labels.
        returned: What the step returned.
        error: What it raised instead.
        moment: The epoch and the step, if it asked for either.
    """

    meetings: list[Meeting] = field(default_factory=list)
    decided: list[Scores] = field(default_factory=list)
    calls: list[LayerCall] = field(default_factory=list)
    returned: Any = None
    error: Exception | None = None
    moment: list[int] | None = None
    origins: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)

    def scores_of(self, tensor: Any) -> Scores | None:
        """The scores of which a tensor that the step kept is a form."""
        origin = self.origins.get(tensor) if isinstance(tensor, Tensor) else None
        return origin.scores if origin is not None and origin.is_restated else None


def watch_step(module: nn.Module, batch: Any, width: int | None, trainer: Any = None) -> Watch:
    """Run a module's batch hooks and its ``validation_step``. Give it a copy, since its metrics will count.

    ``width`` is the number of targets, if it is known.
    """
    batch = copy_inputs(batch)
    watcher = _Watcher(batch, width, has_weights=next(module.parameters(), None) is not None)
    layers = {layer: path for path, layer in reversed(plain_layers(module).items())}
    with ExitStack() as stack:
        moment = [0, 0] if trainer is None else [trainer.current_epoch, trainer.global_step]
        shown = stack.enter_context(replaying(module, trainer, moment))
        for layer, path in layers.items():
            if "distributed_available_fn" in vars(layer):
                # A metric of torchmetrics would wait for the other ranks.
                layer.distributed_available_fn = bool  # type: ignore[assignment]
            elif hasattr(layer, "forward"):
                stack.enter_context(listening(layer, partial(watcher.hear, path, layer)))
        try:
            with watcher:
                hooked = through_hooks(
                    module, own_hooks(module), batch, device_of(module) or torch.device("cpu")
                )
                watcher.parts = {id(part): (path, part) for path, part in parts_of(hooked)}
                watcher.seen.returned = run_step(module, hooked)
        except _Collective:
            pass
        except Exception as error:  # The user's own code runs here, and may need more than it is shown.
            watcher.seen.error = error
    watcher.seen.moment = moment if shown.was_asked_the_time else None
    return watcher.seen


class _Watcher(TorchFunctionMode):
    def __init__(self, batch: Any, width: int | None, has_weights: bool) -> None:
        super().__init__()
        self.seen = Watch()
        self.width = width
        self.has_weights = has_weights
        #: By their ids, the parts of the batch as the step gets it, with their paths.
        self.parts: dict[int, tuple[Leaf, Any]] = {}
        self._label_rows = {path: len(leaf) for path, leaf in parts_of(batch) if is_label_like(leaf)}
        self._turns = Counter[Any]()
        self._is_paused = False
        for path, leaf in parts_of(batch):
            if isinstance(leaf, Tensor):
                self.seen.origins[leaf] = _Origin(frozenset([path]), is_restated=True)

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in _COLLECTIVES:
            raise _Collective
        given = [each for each in tree_leaves((arguments, keywords)) if isinstance(each, Tensor)]
        result = function(*arguments, **(keywords or {}))
        if not self._is_paused:
            self._note_meetings(name, given)
            made = arguments[0] if name == "__setitem__" else result
            for tensor in tree_leaves(made):
                if isinstance(tensor, Tensor) and not isinstance(tensor, nn.Parameter):
                    self._note(name, given, tensor, is_weighted=False, is_counted=tensor is result)
        return result

    def _origins(self, tensors: list[Tensor]) -> list[tuple[Tensor, _Origin]]:
        return [(tensor, self.seen.origins[tensor]) for tensor in tensors if tensor in self.seen.origins]

    def _note_meetings(self, name: str, given: list[Tensor]) -> None:
        origins = self._origins(given)
        scored = next((origin for _, origin in origins if origin.scores is not None), None)
        if scored is None or scored.scores is None:
            return
        if name in _LOSSES | {"argmax", "max", "topk"} and scored.is_restated:
            self.seen.decided.append(scored.scores)
        for tensor, origin in origins:
            leaf = next(iter(origin.leaves), ())
            is_plain = origin.scores is None and not origin.is_smooth and len(origin.leaves) == 1
            if is_plain and self._label_rows.get(leaf) == len(scored.scores.values):
                truth = None if origin.is_restated else tensor.clone()
                meeting = Meeting(scored.scores, leaf, not scored.is_smooth, name in _LOSSES, truth)
                self.seen.meetings.append(meeting)

    def _could_be_scores(self, tensor: Tensor) -> bool:
        if self.width is None:
            return tensor.is_floating_point() and tensor.ndim == 2
        return any(has_shape(tensor, shape) for shape in [[self.width], *([[], [1]] * (self.width == 2))])

    def _note(
        self, name: str, given: list[Tensor], made: Tensor, is_weighted: bool, is_counted: bool
    ) -> None:
        """Work out a tensor's origin from those of the tensors that it was made of."""
        is_scores_shaped = self._could_be_scores(made)
        tap = Tap(operation=name, shape=list(made.shape[1:]))
        tap = replace(tap, turn=self._turns[name, *tap.shape])
        self._turns[name, *tap.shape] += is_scores_shaped and is_counted
        pairs = self._origins(given)
        if made in self.seen.origins and name in _RESTATING and made is given[0]:
            return
        is_weighted = is_weighted or any(isinstance(tensor, nn.Parameter) for tensor in given)
        origins = [origin for _, origin in pairs]
        smooth = [(tensor, origin) for tensor, origin in pairs if origin.is_smooth]
        leaves = frozenset[Leaf]().union(*(origin.leaves for origin in origins))
        is_continuous = made.is_floating_point() and name not in _DECISIONS
        is_learnt = is_weighted or bool(smooth) or not (self.has_weights or leaves <= self._label_rows.keys())
        scores = None if is_weighted else next((each.scores for each in origins if each.scores), None)
        is_squashed = name in _SQUASHING or (not is_weighted and any(each.is_squashed for each in origins))
        origin = _Origin(leaves, is_continuous and is_learnt, scores, is_squashed)
        if not is_learnt:
            is_restated = name in _RESTATING | {"argmax"} and bool(pairs) and pairs[0][0] is given[0]
            origin = replace(origin, is_restated=is_restated and pairs[0][1].is_restated and scores is None)
        elif origin.is_smooth and not is_weighted and _restates(name, smooth, made):
            origin = replace(origin, scores=smooth[0][1].scores, is_restated=True)
        elif origin.is_smooth and is_scores_shaped:
            scores = Scores(made.detach().clone(), leaves, tap, is_squashed)
            origin = replace(origin, scores=scores, is_restated=True, is_itself=True)
        self.seen.origins[made] = origin

    def hear(
        self, path: str, layer: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], result: Any
    ) -> None:
        """Note a call of a layer that has just returned."""
        self._is_paused = True
        given: dict[Any, Any] = dict(enumerate(arguments))
        given.update(keywords)
        results = {}
        for item, tensor in parts_of(result):
            if not isinstance(tensor, Tensor):
                continue
            if tensor not in self.seen.origins:
                # TorchScript and compiled extensions work out of the mode's sight.
                sources = [part for _, part in parts_of(given) if isinstance(part, Tensor)]
                self._note("", sources, tensor, next(layer.parameters(), None) is not None, is_counted=False)
            origin = self.seen.origins[tensor]
            if origin.scores is not None and origin.is_restated:
                results[item] = origin.scores, origin.is_itself
        given = {key: part for key, part in given.items() if part is not None or isinstance(key, int)}
        are_the_batchs = bool(given) and all(id(part) in self.parts for part in given.values())
        located = (
            [[key, list(self.parts[id(part)][0])] for key, part in given.items()] if are_the_batchs else None
        )
        self.seen.calls.append(LayerCall(path, self._turns[path], located, results))
        self._turns[path] += 1
        self._is_paused = False


def _restates(name: str, smooth: list[tuple[Tensor, _Origin]], made: Tensor) -> bool:
    """Whether a function's result is the same scores as its smooth arguments."""
    if name not in _RESTATING or not smooth:
        return False
    source, first = smooth[0]
    if first.scores is None or not all(
        each.is_restated and each.scores is first.scores for _, each in smooth
    ):
        return False
    # One column of a softmax stands for the whole, where one of raw outputs may be a task of its own.
    return name != "__getitem__" or first.is_squashed or made.shape[1:].numel() == source.shape[1:].numel()
