"""Members' networks as graphs for ``torch.export`` or ONNX."""

import io
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from logifold.errors import LogifoldError
from logifold.models.composite import read_logits
from logifold.society.inference.bodies import Body, shared_bodies
from logifold.society.inference.loading import Networks
from logifold.society.inference.running import run_member
from logifold.society.member import Member

#: What tracing notes of where a node came from: files, lines of source, and the classes of modules.
_ORIGINS = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "from_node", "custom")


def plain_bodies(networks: Networks, members: Mapping[str, Member], inputs: Any) -> dict[str, Body]:
    """The shared bodies of the members whose last layer gives their logits as they are."""
    plain = {}
    for name, body in shared_bodies(networks, members, inputs).items():
        member = members[name]
        width = networks.module(member).get_submodule(body.head).out_features
        if member.kind == "logits" and member.merge is None and width == len(member.targets):
            plain[name] = body
    uses = Counter(plain.values())
    return {name: body for name, body in plain.items() if uses[body] > 1}


def head_matrix(head: Any) -> np.ndarray:
    """A linear layer as (outputs, features + 1), with the bias last."""
    bias = head.weight.new_zeros(len(head.weight)) if head.bias is None else head.bias
    return torch.cat([head.weight, bias[:, None]], dim=1).detach().float().numpy()


class Graph(nn.Module):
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


def token_inputs(example: Mapping[Any, Tensor]) -> list[Any]:
    """The keys of the inputs that may be (rows, tokens): integer tables, and masks of their width."""
    tables = {key: tensor for key, tensor in example.items() if tensor.ndim == 2 and tensor.shape[1] > 1}
    widths = {tensor.shape[1] for tensor in tables.values() if tensor.dtype in (torch.int32, torch.int64)}
    return [key for key, tensor in tables.items() if tensor.shape[1] in widths]


def trace(
    graph: Graph, example: Mapping[Any, Tensor], format: str, tokens: Collection[Any]
) -> tuple[bytes, set[Any]]:
    """The graph's file, and those of the ``tokens`` inputs that it takes at any width."""
    tensors = tuple(example.values())
    shapes = tuple(
        {0: torch.export.Dim.DYNAMIC} | ({1: torch.export.Dim.AUTO} if key in tokens else {})
        for key in example
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            # A first plain call settles how the inputs are passed, which tracing could not try out.
            graph.eval()(*tensors)
            program = torch.export.export(graph, tensors, dynamic_shapes=(shapes,))
            given = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")][-len(tensors) :]
            free = {
                key
                for key, x in zip(example, given, strict=True)
                if key in tokens and not str(x.shape[1]).isdecimal()
            }
            if format == "onnx":
                converted: Any = torch.onnx.export(program, verbose=False)
                model = converted.model_proto
                _strip_onnx(model)
                return model.SerializeToString(), free
            _strip_program(program)
            torch.export.save(program, file := io.BytesIO())
            return file.getvalue(), free
    # The user's own code runs here, and may raise anything.
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise LogifoldError(
            f"The member {graph.member.name!r} cannot be exported ({cause}). "
            "Its network and preprocessing must take these inputs and must not branch on their values. "
            "Change it, or compress without it."
        ) from error


def _strip_program(program: torch.export.ExportedProgram) -> None:
    """Drop the nodes' origins, also from the inner graphs of conditions and of autocast."""
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for holder in (module, *module.graph.nodes):
                for key in _ORIGINS:
                    holder.meta.pop(key, None)


def _strip_onnx(message: Any) -> None:
    """Drop the remarks from a protocol buffer, and from all the messages inside it."""
    for field, value in message.ListFields():
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                _strip_onnx(inner)
