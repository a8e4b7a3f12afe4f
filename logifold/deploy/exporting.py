"""A vote as graphs, a plan and a runner, which need neither Lightning nor logifold."""

import io
import json
import tempfile
from collections.abc import Mapping
from importlib.resources import files
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from logifold.deploy.compression import check_device
from logifold.deploy.graphs import Graph, head_matrix, plain_bodies, token_inputs, trace
from logifold.deploy.runner import FORMAT, Committee
from logifold.errors import LogifoldError, listing
from logifold.files import digest, local_path
from logifold.models.calling.batches import items_of, take_inputs
from logifold.report.output_folder import fill_folder, require_free
from logifold.report.results import write_files
from logifold.society.cascades import changed_since, compressed_committees
from logifold.society.inference.bodies import Body
from logifold.society.inference.checking import differ
from logifold.society.inference.loading import Build, Networks
from logifold.society.member import Member
from logifold.society.membership import Committee as Voters
from logifold.society.society import Society
from logifold.voting.rule import Rule
from logifold.voting.rules import DEFAULT_RULE
from logifold.voting.targets import owners

SUFFIXES = {"torch": "pt2", "onnx": "onnx"}
#: The rows on which an export is compared with the society.
CHECKED_ROWS = 32
#: Stands for the committee ``fast`` while that is up to date. No committee can have this name.
DEFAULT_COMMITTEE = ""


def export(
    society: Society | str | PathLike[str],
    inputs: Tensor | Mapping[str, Tensor] | tuple[Tensor, ...],
    out: str | PathLike[str],
    committee: Voters = DEFAULT_COMMITTEE,
    *,
    format: str = "torch",
    accuracy: float | None = None,
    build: Build | None = None,
    rule: str | Rule = DEFAULT_RULE,
    device: str | torch.device = "cpu",
) -> Path:
    """Write a vote into the folder ``out``, and return that. It is first tried against the society.

    Args:
        society: A society, or its folder.
        inputs: A batch of raw inputs. It fixes their type, and their shape but for the rows and the tokens.
        out: The folder. If anything fails, an earlier export there stays whole. Only an export's own
            files are replaced or deleted.
        committee: The name given to `compress`, any other committee, or ``None`` for all the active members.
            By default it is ``fast``, unless the members have changed since that was compressed.
        format: ``torch`` for ``torch.export``, or ``onnx``.
        accuracy: The accuracy wanted among the accepted answers.
        build: The networks that the society cannot rebuild, as for `LogifoldModule`.
        rule: ``glued``, ``refined``, or a `Glued` with your metric, costs or prior.
        device: Where the export runs, unless its runner is told otherwise.
    """
    society = society if isinstance(society, Society) else Society(society)
    check_format(format)
    committee = resolve_committee(society, committee)
    folder = check_export_folder(out)
    device = check_device(device)
    named: dict[Any, Any] = items_of(inputs) or {None: inputs}
    # A list is how a loader gives inputs and labels together.
    if isinstance(inputs, list) or not all(
        isinstance(x, Tensor) and x.ndim and len(x) for x in named.values()
    ):
        raise LogifoldError("`inputs` must be a batch of raw inputs: a tensor, or a dict or tuple of them.")
    if isinstance(rule, Rule) and rule.goal.prior == "adapt":
        raise LogifoldError(
            "An export answers each batch alone, so it cannot adapt. Estimate the mix once, and give that "
            "vote's `prior`, or prior.json, as the prior."
        )
    with society.snapshot(weights=True):
        networks, everyone = Networks(society, build), society.members
        if committee not in compressed_committees(society):
            committee = networks.runnable(society.select(committee))
        fitted = society.fit(rule, accuracy, committee)
        plan = fitted.exported()
        members = {stage["member"]: everyone[stage["member"]] for stage in plan["stages"]}
        for name, member in members.items():
            if obstacle := networks.obstacle(member):
                raise LogifoldError(
                    f"The member {name!r} cannot be exported: {obstacle}. Choose a committee without it."
                )
        for stage in plan["stages"]:
            targets = fitted.atlas.charts[stage["member"]]
            stage |= {
                "n_targets": len(targets),
                "group": (owners(targets, len(society.classes)) % (len(targets) + 1)).tolist(),
            }
        sample = take_inputs(inputs, torch.arange(min(CHECKED_ROWS, *map(len, named.values()))))
        contents = _graphs(plan, networks, members, sample, format)
        plan |= {
            "format": FORMAT,
            "classes": society.classes,
            "device": str(device),
            "promise": fitted.summary().get("promise"),
        }
        contents["runner.py"] = _runner()
        # The plan takes its name last, and the other files are named by their contents. So even a kill leaves
        # one export or the other.
        contents["committee.json"] = json.dumps(plan, indent=1).encode()
        with tempfile.TemporaryDirectory() as trial:
            write_files(Path(trial), contents)
            _compare(Path(trial), fitted, networks, members, sample)
    fill_folder(folder, contents, "an export")
    return folder


def check_export_folder(out: str | PathLike[str]) -> Path:
    """``out`` as a path, unless it is a URL or an export would replace what is not an export's."""
    folder = local_path(out, "`out`")
    require_free(folder, {"runner.py": _runner(), "committee.json": None}, "an export")
    return folder


def _runner() -> bytes:
    return files("logifold.deploy").joinpath("runner.py").read_bytes()


def check_format(format: str) -> None:
    """Refuse a format that is unknown, or whose packages are not installed."""
    if format not in SUFFIXES:
        raise LogifoldError(f"There is no format {format!r}. Choose {listing(SUFFIXES)}.")
    if format == "onnx" and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise LogifoldError("The format onnx needs more packages: pip install 'logifold[onnx]'.")


def resolve_committee(society: Society, committee: Voters) -> Voters:
    """Who is to be exported. A cascade that is older than the members has to be named."""
    if not isinstance(committee, str) or committee != DEFAULT_COMMITTEE:
        _require_committee(society, committee)
        return committee
    _require_committee(society, "fast")
    if changed := changed_since(society, "fast"):
        raise LogifoldError(
            f"The committee 'fast' is older than the members: {listing(changed, 3)} joined, or began or "
            "ceased to vote, after it was compressed. Run `compress` again, or export it as it is by setting "
            "`committee` to 'fast'."
        )
    return "fast"


def _require_committee(society: Society, committee: Voters) -> None:
    """Refuse a name that stands for nobody, as the default does until `compress` has run."""
    try:
        society.select(committee)
    except LogifoldError as error:
        compressed = compressed_committees(society)
        remedy = f"It has {listing(compressed)}." if compressed else "Make one with `logifold compress`."
        raise LogifoldError(
            f"The society has no compressed committee {committee!r}. {remedy} To export the whole vote, set "
            "`committee` to None, or null in a command."
        ) from error


def _graphs(
    plan: dict[str, Any], networks: Networks, members: Mapping[str, Member], inputs: Any, format: str
) -> dict[str, bytes]:
    """The files of the networks and of their last layers. The plan is told where each is."""
    # Zeros, since a graph's file keeps its example, and two rows, since one would fix the batch's size.
    example = {
        key: torch.zeros(2, *x.shape[1:], dtype=x.dtype)
        for key, x in (items_of(inputs) or {None: inputs}).items()
    }
    bodies, free = plain_bodies(networks, members, inputs), set(token_inputs(example))
    contents, heads, graphs = dict[str, bytes](), dict[str, Any](), dict[str | Body, str]()
    for number, stage in enumerate(plan["stages"]):
        member, body = members[stage["member"]], bodies.get(stage["member"])
        network, key = networks.copy(member), body or member.name
        if body is not None:
            heads[f"head-{number}"] = head_matrix(network.get_submodule(body.head))
            network.set_submodule(body.head, nn.Identity())
        if key not in graphs:
            graph = Graph(
                network,
                member,
                transform=networks.transform(member),
                keys=list(example),
                bare=body is not None,
            )
            content, free = trace(graph, example, format, free)
            graphs[key] = f"network-{digest(content)[:12]}.{SUFFIXES[format]}"
            contents[graphs[key]] = content
        stage |= {"network": graphs[key], "head": body and f"head-{number}"}
    np.savez(matrices := io.BytesIO(), **heads)
    plan["heads"] = f"heads-{digest(matrices.getvalue())[:12]}.npz"
    plan["inputs"] = [
        {
            "key": key,
            "shape": [None] if key in free else x.shape[1:],
            "dtype": str(x.dtype).removeprefix("torch."),
        }
        for key, x in example.items()
    ]
    return contents | {plan["heads"]: matrices.getvalue()}


def _compare(
    folder: Path, rule: Rule, networks: Networks, members: Mapping[str, Member], inputs: Any
) -> None:
    """Load the export as its user will. Try the batch, one row of it, and fewer tokens."""

    def refuse(fault: str) -> LogifoldError:
        return LogifoldError(
            f"The export {fault}, so nothing was written. Change that network, or try the other format."
        )

    try:
        committee = Committee(folder)
        tried = [inputs, take_inputs(inputs, torch.arange(1))]
        if free := [wanted["key"] for wanted in committee.plan["inputs"] if wanted["shape"] == [None]]:
            cut = {
                key: x[:, :-1] if key in free else x
                for key, x in (items_of(inputs) or {None: inputs}).items()
            }
            tried.append(cut[None] if None in cut else tuple(cut.values()) if 0 in cut else cut)
        for batch in tried:
            ask, n_rows = committee.asker(batch)
            logits = {
                stage["member"]: torch.tensor(ask(stage, np.arange(n_rows)).T)
                for stage in committee.plan["stages"]
            }
            for name, member in members.items():
                if differ(member, networks.logits(member, [batch]), logits[name]):
                    raise refuse(f"of {name!r} does not give that member's outputs")
            # On the export's own logits, so that a row at a threshold falls on the same side in both.
            vote = rule.vote_lazily(lambda name, rows, logits=logits: logits[name][rows], n_rows)  # type: ignore[misc]
            if not np.allclose(committee(batch)["probabilities"], vote.probabilities, atol=1e-3):
                raise refuse("does not give the society's probabilities")
    except LogifoldError:
        raise
    except Exception as error:  # A runtime may refuse a graph with an error of any type.
        raise refuse(f"cannot be loaded and run ({' '.join(str(error).split())[:300]})") from error
