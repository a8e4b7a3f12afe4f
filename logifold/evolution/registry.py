"""The operations, as each registers itself from its file in ``operations/``."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from numbers import Real
from typing import Any, TypeVar

from logifold.errors import LogifoldError

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Setting:
    """A setting's type and help. A number may have a range: a test of it, and the words for what passes."""

    kind: Any
    help: str
    sound: Callable[[Any], bool] | None = None
    wanted: str = ""

    def check(self, owner: str, key: str, value: Any) -> None:
        """Refuse a number outside the range."""
        if self.sound and not (isinstance(value, Real) and math.isfinite(value) and self.sound(value)):
            raise LogifoldError(f"{owner}: `{key}` must be {self.wanted}, not {value!r}.")


#: The wanted accuracy of an operation, and of ``keep="coverage"``, unless another is given.
WANTED_ACCURACY = 0.95
ACCURACY = Setting(
    float,
    "The wanted accuracy, 0.95 by default.",
    lambda x: 0 <= x <= 1,
    "a fraction from 0 to 1, such as 0.99",
)
EPOCHS = Setting(int, "", lambda x: type(x) is int and x >= 0, "a whole number, 0 or more")
HEAD = Setting(str, "The last layer, if it is not found by itself.")


@dataclass(frozen=True)
class Operation:
    """A function of a society and, if it runs networks, of a ``training``. Other parameters are settings.

    Those without a default must be given, and ``parents`` is given as `members`. The function returns the
    member that it made, or what to tell the user.

    Attributes:
        sentence: If it makes a member, what stands between the child and its parents in the society's story.
        settings: Those that it brings, beyond the ones that all operations share.
        training_settings: Those that it takes for its ``training``.
        check: Refuses a step whose settings do not go together.
        targets: What its children will know, from the classes and the step's `targets`.
        names: The members that a step will make besides the one that it names.
    """

    name: str
    function: Callable[..., Any]
    sentence: str = ""
    settings: Mapping[str, Setting] = field(default_factory=dict)
    training_settings: Sequence[str] = ("epochs", "recipe", "keep", "emphasis", "training")
    check: Callable[[Any], None] = lambda step: None
    targets: Callable[[Sequence[Any], Any], Any] = lambda classes, targets: targets
    names: Callable[[Any], Iterable[str]] = lambda step: ()

    @property
    def trains(self) -> bool:
        """Whether it runs networks, and so needs the data."""
        return "training" in inspect.signature(self.function).parameters

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """The function's parameters, by the settings that give them."""
        settings = list(inspect.signature(self.function).parameters.values())[1 + self.trains :]
        return {"members" if one.name == "parents" else one.name: one for one in settings}

    def check_numbers(self, **given: Any) -> None:
        """Refuse a number outside its range."""
        for key, setting in {"epochs": EPOCHS, **self.settings}.items():
            if key in given:
                setting.check(self.name, key, given[key])

    def __call__(self, *arguments: Any, **given: Any) -> Any:
        """Call the function with those of the settings that are its own."""
        taken = {one.name: given[key] for key, one in self.parameters.items() if key in given}
        return self.function(*arguments, **taken)


_REGISTERED: dict[str, Operation] = {}


def register(name: str, **description: Any) -> Callable[[F], F]:
    """Make the decorated function an `Operation`, whose attributes are the keywords."""

    def add(function: F) -> F:
        if name in _REGISTERED:
            raise LogifoldError(f"Two operations are named {name!r}. Rename one.")
        _REGISTERED[name] = Operation(name, function, **description)
        return function

    return add


def all_operations() -> dict[str, Operation]:
    """Every operation, in the order of the names."""
    # By name, since the operations import this file.
    import_module("logifold.evolution.operations")
    return dict(sorted(_REGISTERED.items()))
