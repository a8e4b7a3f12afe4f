"""A vote as graphs, a plan and a runner, which need neither Lightning nor logifold."""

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
from torch import Tensor

from logifold.deploy.compression import check_device
from logifold.deploy.graphs import SUFFIXES, Graphs
from logifold.deploy.networks import Key, MemberGraphs, as_batch
from logifold.deploy.rules import trace_rule
from logifold.deploy.runner import FORMAT, Committee
from logifold.errors import LogifoldError, listing
from logifold.files import local_path
from logifold.members.runner import Build, Runner
from logifold.report.output_folder import fill_folder, require_free
from logifold.report.results import write_files
from logifold.society.cascades import changed_since, compressed_committees
from logifold.society.membership import Committee as Voters
from logifold.society.society import Society
from logifold.voting.outputs import LazyLogits
from logifold.voting.rule import Rule
from logifold.voting.rules import DEFAULT_RULE

#: Stands for the committee ``fast`` while that is up to date. No committee can have this name.
DEFAULT_COMMITTEE = ""


def export(
    society: Society | str | PathLike[str],
    inputs: Any,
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
        inputs: A batch, or its raw inputs. It fixes their type, and their shape but for the rows and tokens.
        out: The folder. If anything fails, an earlier export there stays whole. Only an export's own
            files are replaced or deleted.
        committee: The name given to `compress`, any other committee, or ``None`` for all the active members.
            By default it is ``fast``, unless the members have changed since that was compressed.
        format: ``torch`` for ``torch.export``, or ``onnx``.
        accuracy: The accuracy wanted among the accepted answers.
        build: The networks that the society cannot rebuild, as for `LogifoldModule`.
        rule: A rule's name, a `Glued` with your metric, costs or prior, or a `Rule` of your own.
        device: Where the export runs, unless its runner is told otherwise.
    """
    society = society if isinstance(society, Society) else Society(society)
    check_format(format)
    committee = resolve_committee(society, committee)
    folder = check_export_folder(out)
    device = check_device(device)
    if isinstance(rule, Rule) and rule.goal.adapts:
        raise LogifoldError(
            "An export answers each batch alone, so it cannot adapt. Estimate the mix once, and give that "
            "vote's `prior`, or prior.json, as the prior."
        )
    with society.snapshot(weights=True):
        runner = Runner(society, build)
        if committee not in compressed_committees(society):
            committee = runner.runnable(society.select(committee))
        fitted = society.fit(rule, accuracy, committee)
        graphs = Graphs(format)
        plan = trace_rule(fitted, graphs)
        members = MemberGraphs(runner, [stage["member"] for stage in plan["stages"]], inputs)
        ways, plan["inputs"] = members.trace(graphs)
        for stage in plan["stages"]:
            stage |= ways[stage["member"]]
        plan |= {
            "format": FORMAT,
            "classes": society.classes,
            "device": str(device),
            "promise": fitted.summary().get("promise"),
            "estimated_threshold": fitted.summary().get("estimated_threshold"),
        }
        contents = dict(graphs.files)
        contents["runner.py"] = _runner()
        # The plan takes its name last, and the other files are named by their contents. So even a kill leaves
        # one export or the other.
        contents["committee.json"] = json.dumps(plan, indent=1).encode()
        with tempfile.TemporaryDirectory() as trial:
            write_files(Path(trial), contents)
            _compare(Path(trial), fitted, members)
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


def _compare(folder: Path, rule: Rule, members: MemberGraphs) -> None:
    """Load the export as its user will. Try the batch, one row of it, and fewer tokens."""
    try:
        committee = Committee(folder)
        sample = members.inputs.sample
        batches = [sample, {key: tensor[:1] for key, tensor in sample.items()}]
        if free := [wanted["key"] for wanted in committee.plan["inputs"] if wanted["shape"] == [None]]:
            batches.append({key: tensor[:, :-1] if key in free else tensor for key, tensor in sample.items()})
        for batch in batches:
            _compare_batch(committee, rule, members, batch)
    except LogifoldError:
        raise
    except Exception as error:  # A runtime may refuse a graph with an error of any type.
        cause = " ".join(str(error).split())[:300]
        raise _refusal(f"cannot be loaded and run ({cause})", "network or rule") from error


def _compare_batch(
    committee: Committee, rule: Rule, members: MemberGraphs, tensors: Mapping[Key, Tensor]
) -> None:
    batch = as_batch(tensors)
    ask, n_rows = committee.asker(batch)
    logits = {
        stage["member"]: torch.tensor(ask(stage, np.arange(n_rows))) for stage in committee.plan["stages"]
    }
    for name, values in logits.items():
        if members.differs(name, tensors, values):
            raise _refusal(f"of {name!r} does not give that member's outputs", "network")
    # On the export's own logits, so that a row at a threshold falls on the same side in both.
    vote = rule.vote(LazyLogits(rule.atlas.charts, n_rows, lambda name, rows: logits[name][rows]))
    answers = committee(batch)
    for field in ("probabilities", "confidence"):
        if not np.allclose(answers[field], getattr(vote, field), atol=1e-3):
            raise _refusal(f"does not give the society's {field}", "rule")


def _refusal(fault: str, culprit: str) -> LogifoldError:
    return LogifoldError(
        f"The export {fault}, so nothing was written. Change that {culprit}, or try the other format."
    )
