"""A vote as graphs, a plan and a runner, which need neither Lightning nor logifold.

The folder holds ``network-*`` and ``head-*`` graphs, their shared ``weights-*`` under ONNX, the rule's
``vote-*``, ``gate-*`` and ``update-*``, which always run on the CPU, any ``tokenizer-*.json``, and the plan.
Graphs are traced on the CPU, so that a machine without the exporter's device can load them.
"""

import json
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from importlib.resources import files
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logifold.deploy.choosing import DEFAULT_COMMITTEE, EXPORTED, Chooser, require_committee
from logifold.deploy.comparing import standing
from logifold.deploy.compression import Aim, check_device
from logifold.deploy.graphs import FORMATS, Graphs
from logifold.deploy.networks import Key, MemberGraphs, as_batch
from logifold.deploy.rules import trace_rule
from logifold.deploy.runner import FORMAT, Committee
from logifold.deploy.texts import Texts
from logifold.errors import LogifoldError, listing
from logifold.files import digest, local_path
from logifold.members.runner import Build, Runner
from logifold.report.output_folder import fill_folder, require_free
from logifold.report.results import write_files
from logifold.society.cascades import save_cascade, weights_digest
from logifold.society.membership import Committee as Voters
from logifold.society.society import Society
from logifold.voting.outputs import LazyLogits
from logifold.voting.rule import Rule, check_accuracy
from logifold.voting.rules import DEFAULT_RULE, make_rule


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
    device: str | torch.device | None = None,
    loss: float | None = None,
    budget: float | None = None,
    tokenizer: Any = None,
) -> Path:
    """Choose a vote, certify it, try it against the society, and write it into the folder ``out``.

    It prints how the vote does beside the export that it replaces, and returns the folder.

    Args:
        society: A society, or its folder.
        inputs: A batch, or its raw inputs. It fixes their type, and their shape but for the rows and tokens.
            With a ``tokenizer``, a list of strings will do.
        out: The folder. If anything fails, an earlier export there stays whole. Only an export's own
            files are replaced or deleted.
        committee: The name given to `compress`, any other committee, or ``None`` for all the active members.
            By default it is ``fast`` while that is up to date. Otherwise a cascade is chosen from the members
            of now, and saved as the committee ``exported``.
        format: ``torch`` for ``torch.export``, or ``onnx``.
        accuracy: The accuracy wanted among the accepted answers.
        build: The networks that the society cannot rebuild, as for `LogifoldModule`.
        rule: A rule's name, a `Glued` with your metric, costs or prior, or a `Rule` of your own.
        device: Where members are timed and the export runs, unless its runner is told otherwise. By default
            it is where the inputs are, or the CPU for ONNX.
        loss: As for `compress`. With it, a cascade is chosen from the committee's members.
        budget: Likewise, the milliseconds that an input may take on average.
        tokenizer: A fast tokenizer of transformers, or one of ``tokenizers``. The runner then takes strings.
    """
    society = society if isinstance(society, Society) else Society(society)
    check_format(format)
    aim = None if loss is None and budget is None else Aim(loss, budget)
    require_committee(society, committee)
    folder = check_export_folder(out)
    device = check_device(device, None if format == "onnx" else inputs)
    if (rule := make_rule(rule, society.metric)).goal.adapts:
        raise LogifoldError(
            "An export answers each batch alone, so it cannot adapt. Estimate the mix once, and give that "
            "vote's `prior`, or prior.json, as the prior."
        )
    texts = None if tokenizer is None else Texts(tokenizer)
    inputs = inputs if texts is None else texts.batch(inputs)
    with society.snapshot(weights=True):
        runner = Runner(society, build)
        chooser = Chooser(society, rule, check_accuracy(accuracy), runner, inputs, build, device)
        fitted, stages = chooser.fit(committee, aim)
        contents, names = _contents(society, fitted, runner, inputs, Graphs(format), texts, device)
        sentences = [f"{folder} holds the vote of {listing(names)}.", *standing(society, fitted, folder)]
    fill_folder(folder, contents, "an export")
    if stages:
        # A society that cannot be written to can still be shipped.
        with suppress(LogifoldError):
            save_cascade(society, EXPORTED, stages, is_exported=True)
    if accepting := fitted.summary().get("promise") or fitted.summary().get("estimated_threshold"):
        sentences.append(accepting["message"])
    print(*sentences, *[texts] if texts else [], sep="\n")
    return folder


def _contents(
    society: Society,
    rule: Rule,
    runner: Runner,
    inputs: Any,
    graphs: Graphs,
    texts: Texts | None,
    device: torch.device,
) -> tuple[dict[str, bytes], list[str]]:
    """The files of a fitted rule's export, which have been tried, and the members in it."""
    plan = trace_rule(rule, graphs)
    names = [stage["member"] for stage in plan["stages"]]
    members = MemberGraphs(runner, names, inputs)
    ways, plan["inputs"] = members.trace(graphs)
    for stage in plan["stages"]:
        stage |= ways[stage["member"]] | {"digest": weights_digest(society.members[stage["member"]])}
    plan |= {
        "format": FORMAT,
        "classes": society.classes,
        "device": str(device),
        "promise": rule.summary().get("promise"),
        "estimated_threshold": rule.summary().get("estimated_threshold"),
        "borrowed": {file: keys for file, keys in graphs.borrowed.items() if keys},
        "tokenizer": None,
    }
    contents = dict(graphs.files)
    if texts is not None:
        content = texts.attach(plan["inputs"], members.inputs.sample)
        plan["tokenizer"] = f"tokenizer-{digest(content)[:12]}.json"
        contents[plan["tokenizer"]] = content
    contents["runner.py"] = _runner()
    # The plan takes its name last, and the other files are named by their contents. So even a kill leaves
    # one export or the other.
    contents["committee.json"] = json.dumps(plan, indent=1).encode()
    with tempfile.TemporaryDirectory() as trial:
        write_files(Path(trial), contents)
        # A GPU rounds otherwise than the CPU, on which the society answers here.
        _compare(Path(trial), rule, members, "cpu" if graphs.format == "torch" else None)
    return contents, names


def check_export_folder(out: str | PathLike[str]) -> Path:
    """``out`` as a path, unless it is a URL or an export would replace what is not an export's."""
    folder = local_path(out, "`out`")
    require_free(folder, {"runner.py": _runner(), "committee.json": None}, "an export")
    return folder


def _runner() -> bytes:
    return files("logifold.deploy").joinpath("runner.py").read_bytes()


def check_format(format: str) -> None:
    """Refuse a format that is unknown, or whose packages are not installed."""
    if format not in FORMATS:
        raise LogifoldError(f"There is no format {format!r}. Choose {listing(FORMATS)}.")
    if format == "onnx" and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise LogifoldError("The format onnx needs more packages: pip install 'logifold[onnx]'.")


def _compare(folder: Path, rule: Rule, members: MemberGraphs, device: str | None) -> None:
    """Load the export as its user will. Try the batch, one row of it, and fewer tokens."""
    try:
        committee = Committee(folder, device=device)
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
