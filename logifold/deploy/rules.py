"""The rule's half of an export: from the members' logits to the answers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from logifold.deploy.graphs import EXAMPLE_ROWS, Graphs
from logifold.voting.outputs import LazyLogits, Logits
from logifold.voting.routing import tracing
from logifold.voting.rule import Rule, Staged
from logifold.voting.vote import Vote


@tracing()
@torch.no_grad()
def trace_rule(rule: Rule, graphs: Graphs) -> dict[str, Any]:
    """Add a fitted rule's graphs, and return the part of the plan that names them and their members."""
    refusal = (
        f"The rule {type(rule).__name__} cannot be exported ({{cause}}). Its `forward` must use only tensor "
        "operations, must not branch on the logits' values, and must count rows by `shape[0]`, not `len`."
    )
    logits = {name: torch.zeros(EXAMPLE_ROWS, len(targets)) for name, targets in rule.atlas.charts.items()}
    rows = Dim("rows")
    code = rule.exported()
    finish: Callable[..., Vote]
    if isinstance(code, Staged):
        state = code.start[:, None].repeat(1, EXAMPLE_ROWS)
        files = {}
        for number in sorted(set(code.twins)):
            given = [code.settings[number], state, logits[code.charts[number]]]
            axes = [{}, {1: rows}, {0: rows}]
            files[number] = {
                "gate": graphs.add("gate", partial(code.gate, number), given[:2], axes[:2], refusal),
                "update": graphs.add("update", partial(code.update, number), given, axes, refusal),
            }
        stages: list[dict[str, Any]] = [
            {"member": name, "settings": settings.tolist(), **files[twin]}
            for name, settings, twin in zip(code.charts, code.settings, code.twins, strict=True)
        ]
        start = code.start.tolist()
        finish = code.finish
        example = [state]
        free = [{1: rows}]
    else:
        # A graph takes its number of rows from an input, so it needs one even if no chart has a say.
        names = _charts_read(code, logits) or list(logits)[:1]
        stages = [{"member": name} for name in names]
        start = None
        finish = partial(_on_tensors, code, list(logits), names)
        example = [logits[name] for name in names]
        free = [{0: rows}] * len(names)
    vote = graphs.add("vote", lambda *given: tuple(_tensors(finish(*given)).values()), example, free, refusal)
    answers = {
        field: {"shape": tensor.shape[1:], "dtype": str(tensor.dtype).removeprefix("torch.")}
        for field, tensor in _tensors(finish(*example)).items()
    }
    return {"rule": rule.name, "stages": stages, "start": start, "vote": vote, "answers": answers}


def _charts_read(vote: Callable[[Logits], Vote], logits: Logits) -> list[str]:
    """The charts that a vote looks at. No other has to be shipped."""
    seen = set()

    def read(name: str, rows: slice) -> Tensor:
        seen.add(name)
        return logits[name][rows].clone()

    vote(LazyLogits(logits, EXAMPLE_ROWS, read))
    return [name for name in logits if name in seen]


def _on_tensors(vote: Callable[[Logits], Vote], charts: list[str], names: list[str], *logits: Tensor) -> Vote:
    """The vote on the logits of the charts that are named. It still sees every chart's name."""
    given = dict(zip(names, logits, strict=True))
    return vote(LazyLogits(charts, logits[0].shape[0], lambda name, rows: given[name]))


def _tensors(vote: Vote) -> dict[str, Tensor]:
    return {field: value for field, value in vars(vote).items() if isinstance(value, Tensor)}
