"""A single network, saved as its own library saves it."""

import tempfile
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from logifold.errors import LogifoldError, listing
from logifold.files import local_path
from logifold.members.member import Member
from logifold.members.runner import Build, Runner
from logifold.report.output_folder import fill_folder
from logifold.society.society import Society


def save_pretrained(
    society: Society | str | PathLike[str],
    out: str | PathLike[str],
    member: str | None = None,
    *,
    build: Build | None = None,
    tokenizer: Any = None,
) -> Path:
    """Write a network into the folder ``out`` by its own ``save_pretrained``, and return that folder.

    Args:
        society: A society, or its folder.
        out: Only what an earlier call wrote there is replaced.
        member: A member, or a run or committee whose best single network is meant. By default the best
            of all.
        build: The networks that the society cannot rebuild, as for `LogifoldModule`.
        tokenizer: A tokenizer or a processor to save beside it.
    """
    society = society if isinstance(society, Society) else Society(society)
    folder = local_path(out, "`out`")
    chosen = society.best_network(member)
    if chosen.n_folds or chosen.body.steps or chosen.head.merge:
        raise LogifoldError(
            f"{chosen.name!r} is more than one network's weights: it is a mean of folds, changes its inputs "
            "or merges its outputs. Export it, or name another member."
        )
    model = _library_model(Runner(society, build).copy(chosen), chosen)
    # An adapter alone would need the frozen layers from elsewhere.
    model = model.merge_and_unload() if hasattr(model, "merge_and_unload") else model
    config = getattr(model, "config", None)
    if config is not None and len(getattr(config, "id2label", None) or ()) == len(chosen.targets):
        config.id2label = {output: ", ".join(map(str, names)) for output, names in enumerate(chosen.targets)}
        config.label2id = {name: output for output, name in config.id2label.items()}
    with tempfile.TemporaryDirectory() as trial:
        for part in (model, tokenizer) if tokenizer is not None else (model,):
            part.save_pretrained(trial)
        fill_folder(folder, {path.name: path.read_bytes() for path in Path(trial).iterdir()}, "a network")
    return folder


def _library_model(network: nn.Module, member: Member) -> Any:
    """The outermost part that can save itself, which must hold every parameter."""
    model = next((layer for layer in network.modules() if hasattr(layer, "save_pretrained")), None)
    inside = set() if model is None else set(model.parameters())
    outside = [key for key, weight in network.named_parameters() if weight not in inside]
    if model is None or outside:
        raise LogifoldError(
            f"{member.name!r} has {listing(outside, 3)} outside any model with `save_pretrained`. "
            "society.state_dict() gives all its weights."
        )
    return model
