"""Seeing whether a network gives the outputs that a member stored, and recording what proves it later."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from logifold.members.member import Body, Member, Transform
from logifold.members.probe import HALF_TOLERANCE, TOLERANCE, Answer, layouts_like, take_probe
from logifold.members.sharing import find_cuts
from logifold.models.batches import count_inputs, take_inputs
from logifold.models.state import device_of, same_random_state

#: Classes less likely than e to this power are all the same to a vote.
NEGLIGIBLE = -15.0
#: The rows on which a member is tried as it joins.
FEW_ROWS = 8

RANDOM_DATA = "The validation data changes each time that it is read, as under a random transform"


def differ(member: Member, first: Tensor, second: Tensor) -> bool:
    """Whether two runs' (rows, targets) logits are further apart than the member's precision explains."""
    is_half = first.itemsize == 2 or any(body.precision.is_half for body in member.bodies)
    first = first.float().cpu()
    second = second.float().cpu()
    ours, theirs = (logits.log_softmax(1).clamp(min=NEGLIGIBLE) for logits in (first, second))
    limit = (HALF_TOLERANCE if is_half else TOLERANCE) * first[ours > NEGLIGIBLE].abs().max() + 1e-5
    return first.shape != second.shape or not (ours - theirs).abs().max() <= limit


def mismatch(member: Member, stored: Tensor, run: Callable[[], Tensor], otherwise: str) -> str | None:
    """How ``run`` fails to give the (rows, targets) ``stored`` logits, and the likely cause.

    ``otherwise`` is the cause that is left when the network is repeatable.
    """
    again = run()
    if not differ(member, stored, again):
        return None
    if differ(member, again, run()):
        cause = "It is random or keeps state in evaluation mode, as with F.dropout without `training`"
    elif member.kind == "logits" and not differ(member, stored, again.softmax(1)):
        cause = "The stored outputs are the softmax of the network's. Store its logits"
    else:
        cause = otherwise
    return f"does not give the outputs that it stored. {cause}."


def few_rows(body: Body, inputs: Any) -> Any:
    """The first rows of a batch of raw inputs, or all if they cannot be run apart."""
    inputs = body.call.pick(inputs)
    return (
        take_inputs(inputs, torch.arange(min(FEW_ROWS, count_inputs(inputs))))
        if body.call.by_rows
        else inputs
    )


def probing(body: Body, network: nn.Module, transform: Transform | None) -> Answer:
    """`Body.run` for a trial: with no autocast, which would blur an edit, and leaving no trace."""
    device = device_of(network) or torch.device("cpu")

    def answer(inputs: Any) -> Tensor:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            stack.enter_context(same_random_state())
            stack.enter_context(body.precision.applied(device))
            stack.enter_context(torch.autocast(device.type, enabled=False))
            # A compiled network would compile again for these few rows.
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            return body.run(network, inputs, transform)

    return answer


def with_proof(body: Body, kind: str, network: nn.Module, transform: Transform | None, inputs: Any) -> Body:
    """The body with the probe and the cuts of this network. ``inputs`` is the first validation batch's."""
    answer = probing(body, network, transform)
    probe = take_probe(answer, layouts_like(body.call.pick(inputs)), kind)
    return replace(body, probe=probe, cuts=find_cuts(network, lambda: answer(few_rows(body, inputs))))
