"""Finding a network's last layer, and giving a child a new one."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from logifold.errors import LogifoldError
from logifold.evolution.engine.parents import Child
from logifold.evolution.engine.training import Training
from logifold.models.building import BUILDERS
from logifold.models.calling.state import Shell, weights_of
from logifold.models.composite import HEADS, head_of
from logifold.voting.targets import ClassName


def find_head(child: Child, training: Training, head: str | None) -> tuple[str, Tensor]:
    """The path of the last layer that runs with one output per column, and its outputs on the sample."""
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
    width = member.merge["width"] if member.merge else len(member.targets)
    fitting = [call for call in calls if len(layers[call[0]].weight) in (width, 1 if width == 2 else width)]
    if not fitting:
        raise LogifoldError(
            f"The last layer of {member.name!r} cannot be found: "
            + (f"{head!r} is not a layer" if head else "there is no linear or convolutional layer")
            + f" that runs and has {width} outputs. Name the layer that gives the logits with `head`."
        )
    path, outputs = next((call for call in fitting if call[0] == member.place), fitting[-1])
    # A layer that runs twice gives no one table of outputs.
    return path, outputs if [call[0] for call in calls].count(path) == 1 else torch.empty(0)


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
    member, (path, outputs) = parent.member, find_head(parent, training, head)
    assert member.network is not None
    if member.network["name"] in (*BUILDERS, "headed") and path == member.network.get("head", "head"):
        network = {**member.network, "outputs": len(targets)}
    else:
        network = {"name": "headed", "parent": member.network, "head": path, "outputs": len(targets)}
    changes: dict[str, Any] = {"targets": targets, "merge": None}
    is_table = outputs.ndim == 2
    if is_table and not (
        outputs.shape == (logits := parent.sample(training)).shape and outputs.equal(logits)
    ):
        # Whatever follows the layer, such as a sigmoid, was made for the old outputs. The child stops short.
        changes |= {"place": path or None, "kind": "logits"}
    child = parent.rebuilt(network, **changes)
    prefix = f"{path}." if path else ""
    replaced = f"{prefix}weight", f"{prefix}bias"
    Shell(child.net).load({key: x for key, x in weights_of(parent.net).items() if key not in replaced})
    shares = inheritance(member.targets, targets)
    before, after = head_of(parent.net, path), head_of(child.net, path)
    if member.merge:
        shares = shares @ inheritance([[i] for i in range(member.merge["width"])], member.merge["columns"])
    shares = shares[:, -len(before.weight) :].to(before.weight.dtype)
    after.weight.copy_((shares @ before.weight.flatten(1)).view(after.weight.shape))
    after.bias.copy_(0 if before.bias is None else shares @ before.bias)
    return child, path, is_table
