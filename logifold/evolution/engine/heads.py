"""Finding a network's last layer, and giving a child a new one."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from logifold.errors import LogifoldError
from logifold.evolution.engine.parents import Child
from logifold.evolution.engine.training import Training
from logifold.members.member import Head
from logifold.models.batches import same_tensors
from logifold.models.building import BUILDERS
from logifold.models.calling import Tap
from logifold.models.composite import HEADS, head_of
from logifold.models.state import Shell, weights_of
from logifold.voting.targets import ClassName


def find_head(child: Child, training: Training, head: str | None) -> tuple[str, Tensor]:
    """The path of the last layer that runs with one output per column, and its outputs on the sample."""
    if child.member.body.network["name"] == "folded":
        raise LogifoldError(
            f"{child.member.name!r} is the mean of folds, and has no one last layer. Add one fold's weights, "
            "from society.state_dict(name, fold=0), and make that the parent."
        )
    calls: list[tuple[str, Tensor]] = []
    layers = {path: layer for path, layer in child.net.named_modules() if isinstance(layer, HEADS)}
    if head is not None:
        layers = {head: head_of(child.net, head)}

    def note(path: str, layer: nn.Module, inputs: Any, outputs: Tensor) -> None:
        calls.append((path, outputs.clone()))

    hooks = [layer.register_forward_hook(partial(note, path)) for path, layer in layers.items()]
    try:
        child.sample(training)
    finally:
        for hook in hooks:
            hook.remove()
    member = child.member
    width = member.width
    call = member.body.call
    place = call.tap.layer if call.tap else call.place
    fitting = [each for each in calls if len(layers[each[0]].weight) in (width, 1 if width == 2 else width)]
    if not fitting:
        raise LogifoldError(
            f"The last layer of {member.name!r} cannot be found: "
            + (f"{head!r} is not a layer" if head else "there is no linear or convolutional layer")
            + f" that runs and has {width} outputs. Name the layer that gives the logits with `head`."
        )
    path, outputs = next((each for each in fitting if each[0] == place), fitting[-1])
    # A layer that runs twice gives no one table of outputs.
    return path, outputs if [each[0] for each in calls].count(path) == 1 else torch.empty(0)


def inheritance(old: list[list[ClassName]], new: list[list[ClassName]]) -> Tensor:
    """Per new target, equal shares of the old targets that it meets. Shape (new, old).

    >>> inheritance([["a"], ["b"], ["c"]], [["a", "c"], ["z"]])
    tensor([[0.5000, 0.0000, 0.5000],
            [0.0000, 0.0000, 0.0000]])
    """
    owner = {name: output for output, target in enumerate(old) for name in target}
    meets = torch.zeros(len(new), len(old))
    for row, target in enumerate(new):
        meets[row, [owner[name] for name in target if name in owner]] = 1
    return meets / meets.sum(1, keepdim=True).clamp(min=1)


@torch.no_grad()
def with_head(
    parent: Child, training: Training, targets: list[list[ClassName]], head: str | None
) -> tuple[Child, str, bool]:
    """A child whose new last layer starts from the parent's rows.

    Also returns that layer's path, and whether its outputs are the child's logits as they stand.
    """
    member = parent.member
    merge = member.head.merge
    path, outputs = find_head(parent, training, head)
    settings = member.body.network
    if settings["name"] in (*BUILDERS, "headed") and path == settings.get("head", "head"):
        network = {**settings, "outputs": len(targets)}
    else:
        network = {"name": "headed", "parent": settings, "head": path, "outputs": len(targets)}
    call = member.body.call
    kind = member.head.kind
    is_table = outputs.ndim == 2
    if is_table and (call.tap or not same_tensors(outputs, parent.sample(training))):
        # Whatever follows the layer, such as a sigmoid, was made for the old outputs. The child stops short.
        call = replace(call, tap=Tap(path)) if call.tap else replace(call, place=path or None)
        kind = "logits"
    elif call.tap and call.tap.operation:
        call = replace(call, tap=replace(call.tap, shape=[len(targets)]))
    child = parent.rebuilt(network, call, targets=targets, head=Head(kind))
    prefix = f"{path}." if path else ""
    replaced = f"{prefix}weight", f"{prefix}bias"
    Shell(child.net).load({key: x for key, x in weights_of(parent.net).items() if key not in replaced})
    shares = inheritance(member.targets, targets)
    before, after = head_of(parent.net, path), head_of(child.net, path)
    if merge:
        shares = shares @ inheritance([[i] for i in range(merge["width"])], merge["columns"])
    shares = shares[:, -len(before.weight) :].to(before.weight.dtype)
    after.weight.copy_((shares @ before.weight.flatten(1)).view(after.weight.shape))
    after.bias.copy_(0 if before.bias is None else shares @ before.bias)
    return child, path, is_table
