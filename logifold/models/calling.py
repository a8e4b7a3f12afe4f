"""How a network is called on its inputs, and where its scores come out."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode

from logifold.errors import LogifoldError, listing
from logifold.models.batches import Key, part_at
from logifold.models.hooks import own_hooks, replaying, through_hooks
from logifold.models.layout import Layout, Selection, select, split_batch
from logifold.models.state import MisfitError, device_of, plain_layers

_SPREADS = "_logifold_spreads"


@dataclass(frozen=True)
class Tap:
    """Where in a call the scores are.

    Attributes:
        layer: The submodule that returns them, or the network itself if empty.
        item: Their path in what it returns.
        operation: In place of those, the torch function that makes them.
        shape: With it, that of one row. Results of other shapes are not counted.
        turn: How many earlier calls of that layer or function to pass over.
    """

    layer: str = ""
    item: list[Key] = field(default_factory=list)
    operation: str | None = None
    shape: list[int] = field(default_factory=list)
    turn: int = 0


@dataclass(frozen=True)
class Call:
    """What is done with a network to get its scores. The default is ``forward`` on the inputs.

    Attributes:
        layout: That of the batches that it was validated on.
        hooks: The module's batch hooks that come first.
        layer: The submodule that is called, if not the network itself.
        arguments: What that is given of the batch: by position, by keyword, or spread as its signature
            allows. By default it is the inputs, spread.
        replays: Whether ``validation_step`` is run in place of that, as far as the scores.
        moment: The epoch and the step that the hooks and ``validation_step`` are told, if they ask.
        tap: Where the scores are. Without one they are the result, or its entry or submodule ``place``.
        by_rows: Whether some rows of a batch can be run without the others.
    """

    layout: Layout | None = None
    hooks: list[str] | None = None
    layer: str = ""
    arguments: Selection | None = None
    replays: bool = False
    moment: list[int] = field(default_factory=lambda: [0, 0])
    tap: Tap | None = None
    place: str | None = None
    by_rows: bool = True

    @classmethod
    def read(cls, data: Mapping[str, Any]) -> "Call":
        """The inverse of ``asdict``."""
        layout = data.get("layout") and Layout(**data["layout"])
        tap = data.get("tap") and Tap(**data["tap"])
        return cls(**{**data, "layout": layout, "tap": tap})

    @property
    def needs_batch(self) -> bool:
        """Whether the inputs are first put back into a whole batch."""
        return self.hooks is not None or self.replays or self.arguments is not None

    def pick(self, given: Any) -> Any:
        """The inputs in whatever a user gives."""
        return given if self.layout is None else self.layout.pick(given)

    def require_fit(self, network: nn.Module) -> None:
        """Refuse a module that lacks what is called."""
        lacking = [name for name in self.hooks or () if name not in own_hooks(network)]
        layers = {self.layer, self.tap.layer if self.tap else ""}
        lacking += sorted(layers - plain_layers(network).keys())
        if lacking:
            raise MisfitError(f"its run went through {listing(lacking)}, which that module lacks")


def call_network(network: nn.Module, inputs: Any, call: Call = Call(), blank: int = 0) -> Tensor:
    """The network's (rows, outputs) scores on picked inputs. ``blank`` fills the rest of their batch."""
    if not call.needs_batch:
        return _scores(network, inputs, call)
    assert call.layout is not None
    is_plain = call.hooks is None and not call.replays
    if is_plain and isinstance(inputs, Tensor) and call.arguments == [[0, call.layout.inputs[0][1]]]:
        # The usual case needs no batch around its one tensor.
        return _scores(network, inputs, replace(call, arguments=None))
    if is_plain and isinstance(inputs, Mapping) and isinstance(call.layout.inputs[0][0], int):
        # Keywords for the inputs of a tuple, which only the signature can place.
        return _scores(network, inputs, replace(call, arguments=None))
    batch = call.layout.fill(inputs, blank)
    # An empty list of hooks is a record that does not say which ran.
    hooks = [] if call.hooks is None else call.hooks or own_hooks(network)
    if not hooks and not call.replays:
        return (
            _scores(network, batch, call)
            if call.arguments
            else _scores(network, inputs, Call(place=call.place))
        )
    with replaying(network, moment=call.moment):
        batch = through_hooks(network, hooks, batch, device_of(network) or torch.device("cpu"))
        return call_on_batch(network, batch, call)


def call_on_batch(network: nn.Module, batch: Any, call: Call) -> Tensor:
    """The same on a whole batch that has been through the hooks. Call it while `replaying`."""
    is_whole = call.replays or call.arguments is not None
    return _scores(network, batch if is_whole else split_batch(batch)[0], call)


class _Found(BaseException):
    """Ends a call at its scores. No ``except Exception`` in the user's code can hold it up."""


def _scores(network: nn.Module, given: Any, call: Call) -> Tensor:
    if call.tap is None:
        return _guessed_scores(network, given, call)
    if call.tap.layer == call.layer and not call.replays and call.tap.operation is None:
        return part_at(_run(network, given, call), call.tap.item)
    found: list[Tensor] = []

    def stop(scores: Tensor) -> None:
        found.append(scores)
        raise _Found

    with suppress(_Found), _tidy_tracer(), tapping(network, call.tap, stop):
        _run(network, given, call)
    if not found:
        raise LogifoldError(
            f"{type(network).__name__} no longer makes its scores where it did when it joined."
        )
    return found[0]


def _run(network: nn.Module, given: Any, call: Call) -> Any:
    if call.replays:
        return run_step(network, given)
    layer = network.get_submodule(call.layer)
    if call.arguments is None:
        return _spread(layer, given)
    if call.tap is None:
        return _spread(layer, select(given, call.arguments))
    positional = [part_at(given, path) for key, path in call.arguments if isinstance(key, int)]
    keywords = {key: part_at(given, path) for key, path in call.arguments if isinstance(key, str)}
    return layer(*positional, **keywords)


def run_step(module: Any, batch: Any) -> Any:
    """Call ``validation_step`` as Lightning does, but not as the first batch, on which many log pictures."""
    wanted = inspect.signature(module.validation_step).parameters.values()
    required = [
        each for each in wanted if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
    ]
    return module.validation_step(*(batch, 1, 0)[: max(len(required), min(len(wanted), 2))])


@contextmanager
def _tidy_tracer() -> Iterator[None]:
    """``torch.export`` keeps a stack of the modules that it is in, and an exception leaves them on it."""
    stack = getattr(getattr(get_proxy_mode(), "tracer", None), "module_stack", {})
    depth = len(stack)
    try:
        yield
    finally:
        while len(stack) > depth:
            stack.popitem()


@contextmanager
def listening(
    layer: nn.Module, listener: Callable[[tuple[Any, ...], dict[str, Any], Any], None]
) -> Iterator[None]:
    """Tell a listener each call's arguments, keywords and result. A hook would miss ``layer.forward(x)``."""
    state = vars(layer)
    forward = layer.forward

    @wraps(forward, updated=())
    def heard(*arguments: Any, **keywords: Any) -> Any:
        result = forward(*arguments, **keywords)
        if not vars(heard)["is_over"]:
            listener(arguments, keywords, result)
        return result

    vars(heard).update(is_over=False, before=state.get("forward"))
    state["forward"] = heard
    try:
        yield
    finally:
        vars(heard)["is_over"] = True
        # Two callbacks stop listening in the order in which they began.
        while getattr(state.get("forward"), "is_over", False):
            before = state.pop("forward").before
            if before is not None:
                state["forward"] = before


class _Operations(TorchFunctionMode):
    def __init__(self, tap: Tap, listener: Callable[[Any], None]) -> None:
        super().__init__()
        self.tap = tap
        self.listener = listener

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **(keywords or {}))
        if getattr(function, "__name__", "") == self.tap.operation and has_shape(result, self.tap.shape):
            self.listener(result)
        return result


def has_shape(result: Any, shape: list[int]) -> bool:
    """Whether it is a tensor of real numbers whose rows have this shape."""
    is_real = isinstance(result, Tensor) and result.is_floating_point()
    return is_real and result.ndim == len(shape) + 1 and list(result.shape[1:]) == shape


@contextmanager
def tapping(network: nn.Module, tap: Tap, listener: Callable[[Tensor], None]) -> Iterator[None]:
    """Give a listener the scores when they are made."""
    turns = iter(range(tap.turn + 1))

    def hear(result: Any) -> None:
        if next(turns, None) == tap.turn:
            listener(part_at(result, tap.item))

    if tap.operation is not None:
        context: Any = _Operations(tap, hear)
    else:
        context = listening(network.get_submodule(tap.layer), lambda _, __, result: hear(result))
    with context:
        yield


def find_outputs(result: Any, place: str | None = None) -> Tensor | None:
    """The entry of a dict or an output object named ``place``, by default ``logits``."""
    key = place or "logits"
    found = result.get(key) if isinstance(result, Mapping) else getattr(result, key, None)
    return found if isinstance(found, Tensor) else None


def _guessed_scores(network: nn.Module, given: Any, call: Call) -> Tensor:
    """The scores of a network that has no step to watch."""
    caught: list[Any] = []
    with ExitStack() as stack:
        if call.place and call.place in (layers := plain_layers(network)):
            stack.enter_context(listening(layers[call.place], lambda _, __, result: caught.append(result)))
        result = _run(network, given, call)
    for found in (find_outputs(result, call.place), caught[0] if len(caught) == 1 else None, result):
        if isinstance(found, Tensor):
            return found
    raise LogifoldError(
        f"{type(network).__name__} returns a {type(result).__name__} in which its outputs cannot be found. "
        f"Make it return a tensor, or a dict with the key {call.place or 'logits'!r}."
    )


def _spread(network: nn.Module, inputs: Any) -> Any:
    """A dict or a tuple is spread over the arguments of a ``forward`` that takes several."""
    if isinstance(inputs, Mapping):
        if _takes(network, **inputs):
            return network(**inputs)
        named = {key: part for key, part in inputs.items() if key in _signature(network).parameters}
        return network(**named) if named and _takes(network, **named) else network(inputs)
    if not (isinstance(inputs, list | tuple) and _takes(network, *inputs)):
        return network(inputs)
    # forward(pair, scale=1) and forward(left, right=None) look alike until one is tried. The outcome is
    # kept, since a call that fails cannot be traced.
    if _takes(network, inputs) and _SPREADS not in vars(network):
        with suppress(AttributeError, TypeError):
            return network(inputs)
    result = network(*inputs)
    vars(network)[_SPREADS] = True
    return result


def _signature(network: nn.Module) -> inspect.Signature:
    return inspect.signature(getattr(network, "_orig_mod", network).forward)


def _takes(network: nn.Module, /, *arguments: Any, **keywords: Any) -> bool:
    try:
        _signature(network).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True
