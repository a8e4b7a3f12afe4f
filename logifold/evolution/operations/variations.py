"""Children with their parent's targets: cloned, fine-tuned, widened or scaled."""

import json
import math

import torch

from logifold.errors import LogifoldError
from logifold.evolution.engine.child_module import ChildModule
from logifold.evolution.engine.child_training import ChildTraining
from logifold.evolution.engine.heads import find_head
from logifold.evolution.engine.parents import Child, choose_parent, inherited_recipe
from logifold.evolution.engine.training import Training
from logifold.models.calling.state import weights_of
from logifold.models.composite import head_of
from logifold.models.reference.fast import Whitening
from logifold.society.member import Member
from logifold.society.society import Society
from logifold.training.recipe import Recipe

#: Wide layers are rounded to a multiple of this, which vector units and tensor cores run best.
_WIDTH_STEP = 16


def clone(
    society: Society, training: Training, parent: str | None = None, *, name: str | None = None
) -> Member:
    """Train the parent's network anew from fresh weights, with the parent's recipe where that is known."""
    source = choose_parent(society, parent)
    call = ChildTraining(
        society, training, "clone", [parent], name, {}, 10, inherited_recipe(society, source)
    )
    if call.done:
        return call.done
    with call.seeded():
        child = Child.of(society, source, training)
        if '"name": "custom"' in json.dumps(source.network):
            # The module in `build` may be the trained one. Layers that its owner froze stay as they are.
            for layer in child.net.modules():
                reset = getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None)
                if reset and all(weight.requires_grad for weight in layer.parameters()):
                    reset()
        else:
            old, child = child.net, child.rebuilt(source.network or {})
            for path, layer in child.net.named_modules():
                if isinstance(layer, Whitening):
                    layer.load_state_dict(old.get_submodule(path).state_dict())
        return call.train(child, [source])


def fine_tune(
    society: Society,
    training: Training,
    parent: str | None = None,
    *,
    adversarial: float = 0.0,
    name: str | None = None,
) -> Member:
    """Train a copy of a chart further, with the parent's recipe where that is known.

    With ``adversarial``, half of each batch moves that far along the sign of its loss's gradient.
    """
    source = choose_parent(society, parent)
    recipe = Recipe(lr=1e-4) if adversarial else inherited_recipe(society, source)
    call = ChildTraining(
        society, training, "fine_tune", [parent], name, {"adversarial": adversarial}, 3, recipe
    )
    if call.done:
        return call.done

    def adjust(module: ChildModule) -> None:
        module.adversarial = adversarial

    with call.seeded():
        return call.train(Child.of(society, source, training), [source], adjust=adjust)


def widen(
    society: Society,
    training: Training,
    parent: str | None = None,
    *,
    factor: float = 2.0,
    head: str | None = None,
    name: str | None = None,
) -> Member:
    """Give a copy of a chart more hidden units, keeping its function. It trains only if `epochs` is set.

    A reference network with ``widths`` grows in every layer. Any other gains units before its last layer.
    """
    source = choose_parent(society, parent)
    recipe = inherited_recipe(society, source)
    call = ChildTraining(
        society, training, "widen", [parent], name, {"factor": factor, "head": head}, 0, recipe
    )
    if call.done:
        return call.done
    with call.seeded():
        return call.train(_wider(Child.of(society, source, training), training, factor, head), [source])


def scale(
    society: Society,
    training: Training,
    parent: str | None = None,
    *,
    factor: float = 2.0,
    head: str | None = None,
    name: str | None = None,
) -> Member:
    """Multiply the logits of a copy of a chart, which changes its certainty and none of its answers."""
    call = ChildTraining(
        society, training, "scale", [parent], name, {"factor": factor, "head": head}, 0, Recipe()
    )
    if call.done:
        return call.done
    source, call.epochs = choose_parent(society, parent), 0
    child = Child.of(society, source, training)
    wanted, path = (child.sample(training) * factor).softmax(1), find_head(child, training, head)[0]
    with torch.no_grad():
        for tensor in head_of(child.net, path).parameters():
            tensor.mul_(factor)
    if source.merge or not child.sample(training).softmax(1).allclose(wanted, atol=1e-2):
        raise LogifoldError(
            f"The logits of {source.name!r} are merged, or are not those of its layer {path!r}, so they "
            "cannot be scaled. Name its last layer with `head`, or specialize it first."
        )
    return call.train(child, [source])


def grows_throughout(member: Member) -> bool:
    """Whether widening reaches every layer of the member's network."""
    return bool((member.network or {}).get("widths"))


@torch.no_grad()
def _wider(parent: Child, training: Training, factor: float, head: str | None) -> Child:
    network, old = parent.member.network or {}, weights_of(parent.net)
    if grows_throughout(parent.member):

        def grown(width: int) -> int:
            step = _WIDTH_STEP if width >= 2 * _WIDTH_STEP else 1
            return max(width, step * round(width * factor / step))

        sizes = {"widths": list(map(grown, network["widths"]))}
        sizes |= {"hidden": grown(network["hidden"])} if "hidden" in network else {}  # type: ignore[dict-item]
        child = parent.rebuilt({**network, **sizes})
    else:
        path = find_head(parent, training, head)[0]
        units = math.ceil(head_of(parent.net, path).weight.shape[1] * (factor - 1))
        child = parent.rebuilt({"name": "widened", "parent": network, "head": path, "units": units})
        prefix = f"{path}." if path else ""
        for key in ("weight", "bias"):
            if prefix + key in old:
                old[f"{prefix}1.{key}"] = old.pop(prefix + key)
    slots = weights_of(child.net)
    for key, tensor in old.items():
        # The old units come first, and hear nothing from the new ones until training says so.
        if tensor.ndim > 1:
            slots[key][: len(tensor)] = 0
        slots[key][tuple(map(slice, tensor.shape))] = tensor
    return child
