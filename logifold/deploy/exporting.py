"""A compressed committee as graphs, a plan and a runner, which need neither Lightning nor logifold."""

import io
import json
import warnings
from collections import Counter
from collections.abc import Mapping
from importlib.resources import files
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from logifold.deploy.runner import FORMAT
from logifold.errors import LogifoldError, listing
from logifold.models.calling.batches import items_of
from logifold.models.composite import read_logits
from logifold.report.results import write_files
from logifold.society.cascades import compressed_committees
from logifold.society.inference.bodies import Body, shared_bodies
from logifold.society.inference.loading import Build, Networks
from logifold.society.inference.running import run_member
from logifold.society.member import Member
from logifold.society.society import Society
from logifold.voting.cascade.rule import Cascade

SUFFIXES = {"torch": "pt2", "onnx": "onnx"}


def export(
    society: Society | str | PathLike[str],
    inputs: Tensor | Mapping[str, Tensor] | tuple[Tensor, ...],
    out: str | PathLike[str],
    committee: str = "fast",
    *,
    format: str = "torch",
    accuracy: float | None = None,
    build: Build | None = None,
) -> Path:
    """Write a compressed committee into the folder ``out``, and return that.

    Args:
        society: A society, or its folder.
        inputs: A batch of raw inputs. It fixes their type, and their shape but for the number of rows.
        out: The folder.
        committee: The name given to `compress`.
        format: ``torch`` for ``torch.export``, or ``onnx``.
        accuracy: The accuracy wanted among the accepted answers.
        build: The networks that the society cannot rebuild, as for `LogifoldModule`.
    """
    society = society if isinstance(society, Society) else Society(society)
    check_format(format)
    named: dict[Any, Any] = items_of(inputs) or {None: inputs}
    # A list is how a loader gives inputs and labels together.
    if isinstance(inputs, list) or not all(
        isinstance(x, Tensor) and x.ndim and len(x) for x in named.values()
    ):
        raise LogifoldError("`inputs` must be a batch of raw inputs: a tensor, or a dict or tuple of them.")
    rule = compressed_rule(society, committee, accuracy)
    networks, everyone = Networks(society, build), society.members
    members = {stage.chart: everyone[stage.chart] for stage in rule.stages}
    for name, member in members.items():
        if obstacle := networks.obstacle(member):
            raise LogifoldError(f"The member {name!r} cannot be exported: {obstacle}. Compress without it.")
    # Zeros, since a graph's file keeps its example, and two rows, since one would fix the batch's size.
    example = {key: torch.zeros(2, *x.shape[1:], dtype=x.dtype) for key, x in named.items()}
    bodies = _plain_bodies(networks, members, inputs)

    contents: dict[str, bytes] = {}
    stages, heads, graphs = [], dict[str, Any](), dict[str | Body, str]()
    for number, (stage, group) in enumerate(zip(rule.stages, rule.groups.tolist(), strict=True)):
        member, body = members[stage.chart], bodies.get(stage.chart)
        network, key = networks.copy(member), body or stage.chart
        if body is not None:
            heads[f"head-{number}"] = _matrix(network.get_submodule(body.head))
            network.set_submodule(body.head, nn.Identity())
        if key not in graphs:
            graphs[key] = f"network-{len(graphs)}.{SUFFIXES[format]}"
            graph = _Graph(
                network,
                member,
                transform=networks.transform(member),
                keys=list(example),
                bare=body is not None,
            )
            contents[graphs[key]] = _trace(graph, tuple(example.values()), format)
        stages.append(
            {
                "member": stage.chart,
                "network": graphs[key],
                "head": body and f"head-{number}",
                "n_targets": len(member.targets),
                "group": group,
                "threshold": stage.threshold,
                "weights": stage.weights,
            }
        )
    plan = {
        "format": FORMAT,
        "classes": society.classes,
        "inputs": [
            {"key": key, "shape": x.shape[1:], "dtype": str(x.dtype).removeprefix("torch.")}
            for key, x in example.items()
        ],
        "stages": stages,
        "accept_from": 0.0 if rule.promise is None else rule.promise.threshold,
        **rule.summary(),
    }
    np.savez(matrices := io.BytesIO(), **heads)
    contents["heads.npz"] = matrices.getvalue()
    contents["runner.py"] = files("logifold.deploy").joinpath("runner.py").read_bytes()
    contents["committee.json"] = json.dumps(plan, indent=1).encode()
    write_files(folder := Path(out).expanduser(), contents)
    return folder


def check_format(format: str) -> None:
    """Refuse a format that is unknown, or whose packages are not installed."""
    if format not in SUFFIXES:
        raise LogifoldError(f"There is no format {format!r}. Choose {listing(SUFFIXES)}.")
    if format == "onnx" and not (find_spec("onnx") and find_spec("onnxscript")):
        raise LogifoldError("The format onnx needs more packages: pip install 'logifold[onnx]'.")


def compressed_rule(society: Society, committee: str, accuracy: float | None) -> Cascade:
    """The committee's fitted cascade, which it must have."""
    compressed = compressed_committees(society)
    if not isinstance(committee, str) or committee not in compressed:
        remedy = f"It has {listing(compressed)}." if compressed else "Make one with `logifold compress`."
        raise LogifoldError(f"The society has no compressed committee {committee!r}. {remedy}")
    return cast(Cascade, society.fit(accuracy=accuracy, committee=committee))


def _plain_bodies(networks: Networks, members: Mapping[str, Member], inputs: Any) -> dict[str, Body]:
    """The shared bodies of the members whose last layer gives their logits as they are."""
    plain = {}
    for name, body in shared_bodies(networks, members, inputs).items():
        member = members[name]
        width = networks.module(member).get_submodule(body.head).out_features
        if member.kind == "logits" and member.merge is None and width == len(member.targets):
            plain[name] = body
    uses = Counter(plain.values())
    return {name: body for name, body in plain.items() if uses[body] > 1}


def _matrix(head: Any) -> np.ndarray:
    """A linear layer as (outputs, features + 1), with the bias last."""
    bias = head.weight.new_zeros(len(head.weight)) if head.bias is None else head.bias
    return torch.cat([head.weight, bias[:, None]], dim=1).detach().float().numpy()


class _Graph(nn.Module):
    """From raw inputs to a member's float32 logits, or to its body's features."""

    def __init__(
        self, network: nn.Module, member: Member, *, transform: Any, keys: list[Any], bare: bool
    ) -> None:
        super().__init__()
        self.network, self.member, self.transform = network, member, transform
        self.keys, self.bare = keys, bare

    def forward(self, *tensors: Tensor) -> Tensor:
        inputs = dict(zip(self.keys, tensors, strict=True))
        given = tensors[0] if None in inputs else tensors if 0 in inputs else inputs
        outputs = run_member(self.member, self.network, given, self.transform)
        return (outputs if self.bare else read_logits(outputs, self.member.kind, self.member.merge)).float()


def _trace(graph: _Graph, example: tuple[Tensor, ...], format: str) -> bytes:
    shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in example),)
    try:
        with warnings.catch_warnings(action="ignore"):
            # A first plain call settles how the inputs are passed, which tracing could not try out.
            graph.eval()(*example)
            program = torch.export.export(graph, example, dynamic_shapes=shapes)
            if format == "onnx":
                converted: Any = torch.onnx.export(program, verbose=False)
                return converted.model_proto.SerializeToString()
            torch.export.save(program, file := io.BytesIO())
            return file.getvalue()
    # The user's own code runs here, and may raise anything.
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise LogifoldError(
            f"The member {graph.member.name!r} cannot be exported ({cause}). "
            "Its network and preprocessing must take these inputs and must not branch on their values. "
            "Change it, or compress without it."
        ) from error
