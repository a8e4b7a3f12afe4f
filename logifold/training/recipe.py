"""How a chart is trained: its optimizer, schedule and precision.

torch is imported inside the functions, so that the command line can list these settings without it.
"""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from logifold.errors import LogifoldError, listing
from logifold.setting import setting

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

OPTIMIZERS = ("adamw", "adam", "sgd", "muon")
SCHEDULES = ("one_cycle", "steps", "constant")


@dataclass
class Recipe:
    """The defaults suit most networks. The shipped configs have the paper's recipe and faster ones."""

    optimizer: str = setting(
        "adamw", "adamw, adam, sgd or muon. Muon trains the hidden weight matrices, and AdamW the rest."
    )
    lr: float = setting(1e-3, "The highest learning rate. Under muon, that of the biases, norms and head.")
    muon_lr: float = setting(
        0.1, "Under muon, the length of the longest step of a weight matrix, as a share of its norm."
    )
    momentum: float = setting(0.9, "Also Adam's first beta.")
    weight_decay: float = setting(
        0.01,
        "Decoupled under adamw and muon, added to the gradient under adam and sgd. Never on biases and "
        "norms.",
    )
    schedule: str = setting(
        "one_cycle",
        "one_cycle rises and falls to zero in straight lines; steps follows `milestones`; or constant.",
    )
    warmup: float = setting(0.1, "The share of the run over which one_cycle rises.")
    milestones: list[float] = setting(
        [0.4, 0.6, 0.8, 0.9],
        "Under steps, the rate is `lr` times `factors[i]` after the share `milestones[i]` of the run.",
    )
    factors: list[float] = field(default_factory=lambda: [0.1, 0.01, 0.001, 0.0005])
    label_smoothing: float = setting(
        0.0, "It caps a chart's certainty, and so leaves the refined vote's highest levels empty."
    )

    def __post_init__(self) -> None:
        for key, choices in (("optimizer", OPTIMIZERS), ("schedule", SCHEDULES)):
            if getattr(self, key) not in choices:
                raise LogifoldError(f"There is no {key} {getattr(self, key)!r}. Choose {listing(choices)}.")
        for key in ("lr", "muon_lr", "weight_decay"):
            if not 0 <= getattr(self, key) < math.inf:
                raise LogifoldError(f"The recipe's `{key}` must be 0 or more, not {getattr(self, key)!r}.")
        for key in ("momentum", "warmup", "label_smoothing"):
            if not 0 <= getattr(self, key) < 1:
                raise LogifoldError(
                    f"The recipe's `{key}` must be at least 0 and below 1, not {getattr(self, key)!r}."
                )
        shares = [0, *self.milestones, 1]
        if len(self.milestones) != len(self.factors) or shares != sorted(shares) or min([0, *self.factors]):
            raise LogifoldError(
                "The recipe's `milestones` must be rising shares of the run, from 0 to 1, with one of "
                f"`factors` (0 or more) for each, not {self.milestones} and {self.factors}."
            )


def rate_factor(recipe: Recipe, step: int, total_steps: float | None) -> float:
    """The multiple of the learning rate at a step, from 0. A run of unknown length has a constant rate.

    >>> [rate_factor(Recipe(warmup=0.2), step, 5) for step in range(6)]
    [0.5, 1.0, 0.75, 0.5, 0.25, 0.0]
    """
    if recipe.schedule == "constant" or total_steps is None or not 0 < total_steps < math.inf:
        return 1.0
    if recipe.schedule == "steps":
        return [1.0, *recipe.factors][sum(step >= share * total_steps for share in recipe.milestones)]
    peak = int(recipe.warmup * total_steps)
    return max(0.0, min((step + 1) / (peak + 1), (total_steps - step) / (total_steps - peak)))


def configure(
    recipe: Recipe, net: "nn.Module", total_steps: float | None, precision: str = "32-true"
) -> dict[str, Any]:
    """One optimizer and its schedule, as ``LightningModule.configure_optimizers`` returns them."""
    from torch.optim.lr_scheduler import LambdaLR

    optimizer = _optimizer(recipe, net, precision)
    # A lambda stays out of the scheduler's state, which so loads with weights_only=True.
    scheduler = LambdaLR(optimizer, lambda step: rate_factor(recipe, step, total_steps))
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def _optimizer(recipe: Recipe, net: "nn.Module", precision: str) -> "Optimizer":
    from torch import nn, optim

    from logifold.training.optimizers import Muon

    weights = [weight for weight in net.parameters() if weight.requires_grad]
    if not weights:
        raise LogifoldError("The network has no trainable parameter. Unfreeze at least its head.")
    hidden = set()
    if recipe.optimizer == "muon":
        kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
        hidden = {id(layer.weight) for layer in [m for m in net.modules() if isinstance(m, kinds)][:-1]}
    groups: list[dict[str, Any]] = [
        {"params": [w for w in weights if id(w) in hidden], "muon": True, "lr": recipe.muon_lr},
        {"params": [w for w in weights if id(w) not in hidden and w.ndim > 1]},
        {"params": [w for w in weights if w.ndim <= 1], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    fused = all(w.is_floating_point() and w.device.type in ("cpu", "cuda") for w in weights)
    shared: dict[str, Any] = {"lr": recipe.lr, "weight_decay": recipe.weight_decay, "fused": fused}
    optimizer: Optimizer
    if recipe.optimizer == "muon":
        optimizer = Muon(groups, momentum=recipe.momentum, bf16=precision.startswith("bf16"), **shared)
    elif recipe.optimizer == "sgd":
        # The fused kernel fails on a weight that got no gradient in the first step, as under LayerDrop.
        shared["fused"] = False
        optimizer = optim.SGD(groups, momentum=recipe.momentum, nesterov=recipe.momentum > 0, **shared)
    else:
        kind = optim.AdamW if recipe.optimizer == "adamw" else optim.Adam
        optimizer = kind(groups, betas=(float(recipe.momentum), 0.999), **shared)
    # Under mixed precision, Lightning refuses to clip for an optimizer that unscales its own gradients.
    vars(optimizer)["_step_supports_amp_scaling"] = False
    return optimizer


def best_precision(accelerator: str) -> str:
    """``bf16-mixed`` where the hardware computes in bfloat16, else ``32-true``: emulation is far slower."""
    import torch

    if accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available():
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif accelerator == "cpu" or (accelerator == "auto" and not torch.backends.mps.is_available()):
        native = torch.cpu._is_avx512_bf16_supported()
    else:
        native = False
    return "bf16-mixed" if native else "32-true"
