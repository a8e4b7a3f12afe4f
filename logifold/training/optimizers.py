"""Muon (Keller Jordan and others) for a whole network, as one optimizer."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw


def orthogonalize(matrix: Tensor, steps: int = 3) -> Tensor:
    """Push the singular values of a (rows, columns) matrix towards 1, by Newton-Schulz iteration."""
    tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if tall else matrix
    wide = wide / wide.norm().clamp(min=1e-12)
    for _ in range(steps):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), wide, beta=3.4445)
    return wide.T if tall else wide


class Muon(torch.optim.Optimizer):
    """Orthogonalized momentum for the groups marked ``muon``, and AdamW for the others.

    A Muon weight never grows past its first norm, and a step moves it by about ``lr`` times that norm. So
    one rate suits layers of every size, and there is no weight decay to tune.

    It orthogonalizes in float32 unless ``bf16`` is set. `torch.optim.Muon` always uses bfloat16, which many
    CPUs only emulate.
    """

    def __init__(
        self,
        groups: Iterable[dict[str, Any]],
        lr: float,
        momentum: float,
        weight_decay: float,
        fused: bool,
        bf16: bool = False,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "fused": fused}
        super().__init__(groups, {**defaults, "muon": False})
        # Not in the groups, which a checkpoint overwrites: a run may resume on other hardware.
        self.defaults["dtype"] = torch.bfloat16 if bf16 else torch.float32

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if group["muon"]:
                for weight in weights:
                    self._muon(weight, weight.grad, group)
            elif weights:
                self._adamw(weights, group)
        return loss

    def _muon(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state["velocity"] = torch.zeros_like(weight)
            # A layer that starts at zero may grow to the norm of PyTorch's usual start.
            state["radius"] = float(weight.norm()) or (len(weight) / 3) ** 0.5
        velocity = state["velocity"].mul_(group["momentum"]).add_(gradient)
        # The order of the columns does not matter, and this one is a view of a channels-last weight.
        direction = gradient.add(velocity, alpha=group["momentum"]).movedim(1, -1)
        matrix = orthogonalize(direction.flatten(1).to(self.defaults["dtype"]))
        length = group["lr"] * state["radius"] / min(matrix.shape) ** 0.5
        weight.add_(matrix.reshape(direction.shape).movedim(-1, 1), alpha=-length)
        weight.mul_((state["radius"] / weight.norm()).clamp(max=1))

    def _adamw(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                device = weight.device if group["fused"] else "cpu"
                state["step"] = torch.zeros((), dtype=torch.float32, device=device)
                state["mean"], state["square"] = torch.zeros_like(weight), torch.zeros_like(weight)
        adamw(
            weights,
            [weight.grad for weight in weights if weight.grad is not None],
            [state["mean"] for state in states],
            [state["square"] for state in states],
            [],
            [state["step"] for state in states],
            fused=group["fused"],
            amsgrad=False,
            beta1=group["momentum"],
            beta2=0.99,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )
