"""Children with their parent's targets: cloned, fine-tuned, widened or scaled."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from logifold.errors import LogifoldError
from logifold.evolution import engine
from logifold.evolution.registry import HEAD, Setting, register
from logifold.training.recipe import Recipe

if TYPE_CHECKING:
    from logifold.members.member import Member
    from logifold.society.society import Society


#: Wide layers are rounded to a multiple of this, which vector units and tensor cores run best.
_WIDTH_STEP = 16
_ADVERSARIAL = Setting(
    float, "The step of the fast gradient sign method.", lambda x: x >= 0, "a step of 0 or more, such as 0.01"
)
_FACTOR = "By how much to widen or scale, 2 by default."
_WIDENING = {"factor": Setting(float, _FACTOR, lambda x: 1 < x <= 64, "above 1 and at most 64"), "head": HEAD}
_SCALING = {"factor": Setting(float, _FACTOR, lambda x: x > 0, "positive"), "head": HEAD}


@register("clone", sentence="was trained from fresh weights as a clone of")
def clone(
    society: Society, training: engine.Training, parent: str | None = None, *, name: str | None = None
) -> Member:
    """Train the parent's network anew from fresh weights, with the parent's recipe where that is known."""
    return engine.train_copy(society, training, "clone", parent, _fresh, name=name, epochs=10)


def _fresh(parent: engine.Child) -> engine.Child:
    from logifold.models.building import build_keys
    from logifold.models.reference.fast import Whitening

    parent = replace(parent, is_fresh=True)
    if build_keys(parent.member.body.network):
        # The module in `build` may be the trained one. Layers that its owner froze stay as they are.
        for layer in parent.net.modules():
            reset = getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None)
            if reset and all(weight.requires_grad for weight in layer.parameters()):
                reset()
        return parent
    child = parent.rebuilt(parent.member.body.network)
    for path, layer in child.net.named_modules():
        if isinstance(layer, Whitening):
            layer.load_state_dict(parent.net.get_submodule(path).state_dict())
    return child


@register("fine_tune", sentence="was fine-tuned from", settings={"adversarial": _ADVERSARIAL})
def fine_tune(
    society: Society,
    training: engine.Training,
    parent: str | None = None,
    *,
    adversarial: float = 0.0,
    name: str | None = None,
) -> Member:
    """Train a copy of a chart further, with the parent's recipe where that is known.

    With ``adversarial``, half of each batch moves that far along the sign of its loss's gradient.
    """
    change = partial(replace, adversarial=adversarial)
    options = {"recipe": Recipe(lr=1e-4) if adversarial else None, "adversarial": adversarial}
    return engine.train_copy(society, training, "fine_tune", parent, change, name=name, **options)


@register("widen", sentence="was widened from", settings=_WIDENING)
def widen(
    society: Society,
    training: engine.Training,
    parent: str | None = None,
    *,
    factor: float = 2.0,
    head: str | None = None,
    name: str | None = None,
) -> Member:
    """Give a copy of a chart more hidden units, keeping its function. It trains only if `epochs` is set.

    A reference network with ``widths`` grows in every layer. Any other gains units before its last layer.
    """
    options: dict[str, Any] = {"factor": factor, "head": head}
    change = partial(_wider, training=training, **options)
    return engine.train_copy(society, training, "widen", parent, change, name=name, epochs=0, **options)


@register("scale", sentence="was scaled from", settings=_SCALING, training_settings=["training"])
def scale(
    society: Society,
    training: engine.Training,
    parent: str | None = None,
    *,
    factor: float = 2.0,
    head: str | None = None,
    name: str | None = None,
) -> Member:
    """Multiply the logits of a copy of a chart, which changes its certainty and none of its answers."""
    from logifold.models.composite import head_of

    job = engine.ChildTraining(
        society, training, "scale", parents=[parent], name=name, epochs=0, factor=factor, head=head
    )
    if job.done:
        return job.done
    source = engine.choose_parent(society, parent, training)
    job.epochs = 0
    child = engine.Child.of(society, source, training)
    wanted = (child.sample(training) * factor).softmax(1)
    path = engine.find_head(child, training, head)[0]
    for tensor in head_of(child.net, path).parameters():
        tensor.detach().mul_(factor)
    if source.head.merge or not child.sample(training).softmax(1).allclose(wanted, atol=1e-2):
        raise LogifoldError(
            f"The logits of {source.name!r} are merged, or are not those of its layer {path!r}, so they "
            "cannot be scaled. Name its last layer with `head`, or specialize it first."
        )
    return job.train(child, [source])


def grows_throughout(member: Member) -> bool:
    """Whether widening reaches every layer of the member's network."""
    return not member.n_folds and bool(member.body.network.get("widths"))


def _wider(parent: engine.Child, training: engine.Training, factor: float, head: str | None) -> engine.Child:
    from logifold.models.composite import head_of
    from logifold.models.state import Shell, weights_of

    network = parent.member.body.network
    old = weights_of(parent.net)
    if grows_throughout(parent.member):

        def grown(width: int) -> int:
            step = _WIDTH_STEP if width >= 2 * _WIDTH_STEP else 1
            return max(width, step * round(width * factor / step))

        sizes = {"widths": list(map(grown, network["widths"]))}
        sizes |= {"hidden": grown(network["hidden"])} if "hidden" in network else {}  # type: ignore[dict-item]
        child = parent.rebuilt({**network, **sizes})
    else:
        path = engine.find_head(parent, training, head)[0]
        units = math.ceil(head_of(parent.net, path).weight.shape[1] * (factor - 1))
        child = parent.rebuilt({"name": "widened", "parent": network, "head": path, "units": units})
        prefix = f"{path}." if path else ""
        for key in ("weight", "bias"):
            if prefix + key in old:
                old[f"{prefix}1.{key}"] = old.pop(prefix + key)
    shell = Shell(child.net)
    shell.load({key: old.pop(key) for key in shell.extras})
    slots = shell.slots
    for key, tensor in old.items():
        # The old units come first, and hear nothing from the new ones until training says so.
        if tensor.ndim > 1:
            slots[key][: len(tensor)] = 0
        slots[key][tuple(map(slice, tensor.shape))] = tensor
    return child
