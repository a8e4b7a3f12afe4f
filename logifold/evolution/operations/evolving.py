"""The search, as a step that chooses other operations by itself."""

from functools import partial
from typing import Any

from logifold import evolution
from logifold.errors import LogifoldError
from logifold.evolution.registry import Setting, register

_BUDGETS = {
    "minutes": Setting(float, "For evolve, the budget unless `epochs` is.", lambda x: x > 0, "positive"),
    "epochs": Setting(int, "", lambda x: x >= 1, "1 or more"),
}


def check_budget(minutes: float | None, epochs: float | None) -> None:
    """Refuse anything but one positive budget."""
    if (minutes is None) == (epochs is None):
        raise LogifoldError("evolve needs one budget: give either `minutes` or `epochs`.")
    key, budget = ("epochs", epochs) if minutes is None else ("minutes", minutes)
    _BUDGETS[key].check("evolve", key, budget)


@register(
    "evolve",
    settings=_BUDGETS,
    training_settings=["recipe", "emphasis", "training"],
    check=lambda step: check_budget(step.minutes, step.epochs),
    targets=lambda classes, _: list(classes),
)
def _evolve(
    society: Any, training: Any, minutes: Any = None, epochs: Any = None, name: str = "evolve"
) -> str:
    say = partial(print, flush=True)
    records = evolution.evolve(society, training, minutes=minutes, epochs=epochs, name=name, say=say)
    kept = sum(record["kept"] for record in records)
    return f"{kept} of {len(records)} children kept; {len(society.active)} charts are active."
