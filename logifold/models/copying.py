"""Copying a user's module so that the copy runs its own weights, and never the original's."""

from copy import copy, deepcopy
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import prune
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset


def bare_network(module: nn.Module, whole: bool = False) -> nn.Module:
    """The network inside a compiled or data-parallel wrapper, or inside a `Chart` that is not ``whole``."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return bare_network(module.module, whole)
    inner = getattr(module, "_orig_mod", None if whole else getattr(module, "_charted_network", None))
    return module if inner is None else bare_network(inner, whole)


def is_compiled(network: nn.Module) -> bool:
    """Whether ``torch.compile`` has been applied to any part of it."""
    return any(
        hasattr(layer, "_orig_mod")
        or layer._compiled_call_impl is not None
        or hasattr(vars(layer).get("forward"), "_torchdynamo_orig_callable")
        for layer in network.modules()
    )


class _Detaching(TorchFunctionMode):
    """Copies the tensors that ``deepcopy`` refuses: lazy buffers, and those still in a step's graph."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and is_lazy(arguments[0]):
            kind: Any = type(arguments[0])
            return kind(device=arguments[0].device, dtype=arguments[0].dtype)
        if function is Tensor.__deepcopy__ and arguments[0].grad_fn is not None:
            return arguments[0].detach().clone()
        return function(*arguments, **(keywords or {}))


def copy_network(module: nn.Module, shares_weights: bool = False) -> nn.Module:
    """An uncompiled and unpruned copy. It shares data sets, and what Python cannot copy, such as a lock.

    ``deepcopy`` alone leaves compiled methods and closures bound to the original. ``functional_call`` needs
    no copy, but would swap the weights of a module that the user may be running.
    """
    # Lightning leaves a module's Trainer out of its copies.
    held = [value for layer in module.modules() for name, value in vars(layer).items() if name != "_trainer"]
    shared: list[Any] = [value for value in held if isinstance(value, Dataset | DataLoader)]
    if shares_weights and not prune.is_pruned(module):
        shared += [weight for weight in module.parameters() if not is_lazy(weight)]
    copies = {id(value): value for value in shared}
    with _Detaching():
        try:
            twin = deepcopy(module, copies)
        except Exception:  # The user's own classes take part, and may raise anything.
            copies = {id(value): value for value in shared} | _uncopyable(module, held)
            twin = deepcopy(module, copies)
    for layer in list(twin.modules()):
        for name, child in list(layer._modules.items()):
            layer._modules[name] = getattr(child, "_orig_mod", child)
        # accelerate wraps `forward` in autocast, where a member has a precision of its own.
        if (forward := vars(layer).pop("_original_forward", None)) is not None:
            vars(layer)["forward"] = forward
            if getattr(forward, "__func__", None) is type(layer).forward:
                del vars(layer)["forward"]
        if "_compiler_ctx" in vars(layer):
            vars(layer)["_compiler_ctx"] = None
        for hook in list(layer._forward_pre_hooks.values()):
            if isinstance(hook, prune.BasePruningMethod):
                prune.remove(layer, hook._tensor_name)
        tables: list[dict[Any, Any]] = [vars(layer), layer._forward_hooks, layer._forward_pre_hooks]
        for table in tables:
            table.update({key: _rebound(f, copies) for key, f in table.items() if type(f) is FunctionType})
    return twin


def _uncopyable(module: nn.Module, held: list[Any]) -> dict[int, Any]:
    """By their ids, what stands in for the attributes that have no deep copy."""
    kept = {id(part): part for part in (*module.modules(), *module.parameters(), *module.buffers())}
    found = {}
    for value in held:
        try:
            deepcopy(value, dict(kept))
        except Exception:
            found[id(value)] = copy(value) if isinstance(value, dict | list) else value
    return found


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
