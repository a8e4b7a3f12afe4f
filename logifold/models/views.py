"""Views: small changes of the inputs, through which one network gives several opinions."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from logifold.errors import LogifoldError, listing, suggestion
from logifold.models.batches import map_tensors

View = Callable[[Any], Any]
BUILT_IN = ("mirror", "shift")
#: The directions of a shift, down and across.
_SHIFTS = {"se": (1, 1), "nw": (-1, -1)}


def plan_views(views: Any) -> tuple[dict[str, list[dict[str, Any]]], dict[str, View]]:
    """Each member's name and steps for what `Harvest` takes, and the user's functions by name.

    >>> list(plan_views(["mirror"])[0]), plan_views({"same": abs})[0]
    (['mirror'], {'same': [{'name': 'own view', 'view': 'same'}]})
    """
    entries = [views] if isinstance(views, str | Mapping) else views or []
    if not isinstance(entries, list | tuple) or not all(isinstance(one, str | Mapping) for one in entries):
        raise LogifoldError(
            f"`views` must be a list such as ['mirror', 'shift'], or a dict from names to functions of a "
            f"batch of inputs, not {views!r:.80}."
        )
    names = [one for one in entries if isinstance(one, str)]
    own = {name: view for one in entries if isinstance(one, Mapping) for name, view in one.items()}
    for name in set(names) - set(BUILT_IN):
        raise LogifoldError(
            f"There is no view {name!r}. {suggestion(name, BUILT_IN)} Or pass {{name: function}}."
        )
    if wrong := [
        name for name, view in own.items() if not (isinstance(name, str) and name and callable(view))
    ]:
        raise LogifoldError(f"The view {listing(wrong)} must be a name with a function of a batch of inputs.")
    mirror = [{"name": "mirror"}]
    plans: dict[str, list[dict[str, Any]]] = {"mirror": list(mirror)} if "mirror" in names else {}
    for key, by in _SHIFTS.items() if "shift" in names else ():
        plans[f"shift-{key}"] = shift = [{"name": "shift", "by": list(by)}]
        if "mirror" in names:
            plans[f"mirror-shift-{key}"] = mirror + shift
    if taken := [name for name in own if name in plans]:
        raise LogifoldError(f"The view {listing(taken)} is given twice. Rename your own.")
    return plans | {name: [{"name": "own view", "view": name}] for name in own}, own


def function_keys(steps: list[dict[str, Any]]) -> list[str]:
    """The keys in ``build`` of the user's views and transform among some steps of preprocessing."""
    return [step.get("view") or step["run"] for step in steps if step["name"] in ("own view", "custom")]


def built_in_view(step: Mapping[str, Any]) -> View:
    """The function of a step, which changes every image among the inputs and nothing else."""

    def view(inputs: Any) -> Any:
        found = []

        def change(tensor: Tensor) -> Tensor:
            if tensor.ndim not in ((3, 4, 5) if tensor is inputs else (4, 5)):
                return tensor
            found.append(tensor)
            last = tensor.ndim > 3 and tensor.shape[-1] in (1, 3, 4) and tensor.shape[-3] not in (1, 3, 4)
            down, across = (-3, -2) if last else (-2, -1)
            if step["name"] == "mirror":
                return tensor.flip(across)
            for axis, sign in zip((down, across), step["by"], strict=True):
                side = tensor.shape[axis]
                source = torch.arange(side, device=tensor.device) - sign * max(side // 32, 1)
                tensor = tensor.index_select(axis, source.clamp(0, side - 1))
            return tensor

        changed = map_tensors(inputs, change)
        if not found:
            raise LogifoldError(
                f"The view {step['name']!r} takes images, and these inputs hold no tensor shaped (rows, "
                "channels, height, width). Pass a function of your own, as in views={'noise': add_noise}."
            )
        return changed

    return view
