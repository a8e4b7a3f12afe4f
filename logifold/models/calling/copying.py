"""Copying a user's module so that the copy runs its own weights, and never the original's."""

from copy import deepcopy
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from logifold.errors import LogifoldError


class UncopyableError(LogifoldError):
    """A module holds something that Python cannot copy, such as a lock or an open file."""


def bare_network(module: nn.Module, hooked: bool = False) -> nn.Module:
    """The network inside a compiled or data-parallel wrapper, or inside a `Chart` that is not ``hooked``."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return bare_network(module.module, hooked)
    inner = getattr(module, "_orig_mod", None if hooked else getattr(module, "_charted_network", None))
    return module if inner is None else bare_network(inner, hooked)


def copy_network(module: nn.Module) -> nn.Module:
    """An uncompiled copy. ``deepcopy`` alone leaves compiled methods and closures bound to the original."""
    held = [value for layer in module.modules() for value in vars(layer).values()]
    # What a module remembers of its last step may still be part of that step's graph, which has no copy.
    copies: dict[int, Any] = {id(x): x.detach().clone() for x in held if isinstance(x, Tensor) and x.grad_fn}
    try:
        copy = deepcopy(module, copies)
    except Exception as error:  # The user's own classes take part, and may raise anything.
        raise UncopyableError(
            f"{type(module).__name__} cannot be copied ({error}). Pass a function that makes it."
        ) from error
    for layer in list(copy.modules()):
        for name, child in layer._modules.items():
            layer._modules[name] = getattr(child, "_orig_mod", child)
        if "_compiler_ctx" in vars(layer):
            vars(layer)["_compiler_ctx"] = None
        tables: list[dict[Any, Any]] = [vars(layer), layer._forward_hooks, layer._forward_pre_hooks]
        for table in tables:
            table.update({key: _rebound(f, copies) for key, f in table.items() if type(f) is FunctionType})
    return copy


def _rebound(value: Any, copies: dict[int, Any]) -> Any:
    """The same value, with every copied object that it refers to replaced by its copy."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, MethodType):
        return MethodType(value.__func__, copies.get(id(value.__self__), value.__self__))
    if not isinstance(value, FunctionType):
        return value
    if hasattr(value, "_torchdynamo_orig_callable"):
        return _rebound(value._torchdynamo_orig_callable, copies)
    cells = tuple(CellType() for _ in value.__closure__ or ())
    copies[id(value)] = twin = FunctionType(value.__code__, value.__globals__, value.__name__, None, cells)
    vars(twin).update(vars(value))
    twin.__defaults__ = tuple(_rebound(default, copies) for default in value.__defaults__ or ())
    twin.__kwdefaults__ = value.__kwdefaults__
    for cell, old in zip(cells, value.__closure__ or (), strict=True):
        if old != CellType():
            cell.cell_contents = _rebound(old.cell_contents, copies)
    return twin
