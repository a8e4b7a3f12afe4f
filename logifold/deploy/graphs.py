"""Tensor code as files of graphs, for ``torch.export`` or ONNX."""

import io
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from logifold.errors import LogifoldError
from logifold.files import digest

SUFFIXES = {"torch": "pt2", "onnx": "onnx"}
#: The rows of a graph's example. One row would fix the size of the batch.
EXAMPLE_ROWS = 2
#: What tracing notes of where a node came from: files, lines of source, and the classes of modules.
_ORIGINS = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "from_node", "custom")

#: Per input, the axes whose size is free, as `torch.export.export` takes them.
FreeAxes = Sequence[Mapping[int, Any]]


class _Function(nn.Module):
    """Of the tensors that a function can reach, its graph holds only those that it uses."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: Tensor) -> Any:
        return self.function(*tensors)


class Graphs:
    """The graphs of one export.

    Attributes:
        files: Each one's bytes, under a name that is made from them.
        free_widths: Per file, the positions of the inputs whose second axis may have any size.
    """

    def __init__(self, format: str) -> None:
        self.format = format
        self.files: dict[str, bytes] = {}
        self.free_widths: dict[str, set[int]] = {}

    def add(
        self, kind: str, code: Callable[..., Any], example: Sequence[Tensor], free: FreeAxes, refusal: str
    ) -> str:
        """Trace a module or a function of tensors, and return its file's name.

        Args:
            kind: The start of the name.
            code: Gives a tensor, or a tuple of them.
            example: Its inputs. The file keeps them, so they must hold nobody's data.
            free: Their axes that may have other sizes.
            refusal: The error if it cannot be traced, with ``{cause}`` in it.
        """
        module = code if isinstance(code, nn.Module) else _Function(code)
        try:
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                # A first plain call settles whatever the code works out once and keeps.
                module.eval()(*example)
                program = torch.export.export(module, tuple(example), dynamic_shapes=(tuple(free),))
                inputs = program.graph.find_nodes(op="placeholder")[-len(example) :]
                widths = [node.meta["val"].shape[1:2] for node in inputs]
                content = _as_onnx(program) if self.format == "onnx" else _as_archive(program)
        except Exception as error:  # The user's own code runs here, and may raise anything.
            cause = str(error).strip().partition("\n")[0]
            raise LogifoldError(refusal.replace("{cause}", cause)) from error
        name = f"{kind}-{digest(content)[:12]}.{SUFFIXES[self.format]}"
        self.files[name] = content
        self.free_widths[name] = {
            position for position, width in enumerate(widths) if width and not str(width[0]).isdecimal()
        }
        return name


def _as_archive(program: torch.export.ExportedProgram) -> bytes:
    # Conditions and autocast have inner graphs.
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for holder in (module, *module.graph.nodes):
                for key in _ORIGINS:
                    holder.meta.pop(key, None)
    file = io.BytesIO()
    torch.export.save(program, file)
    return file.getvalue()


def _as_onnx(program: torch.export.ExportedProgram) -> bytes:
    # It remarks on every scalar's empty shape, about which a user can do nothing.
    log = logging.getLogger("onnx_ir")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        converted = torch.onnx.export(program, verbose=False)
    finally:
        log.setLevel(level)
    assert converted is not None
    model = converted.model_proto
    _drop_remarks(model)
    return model.SerializeToString()


def _drop_remarks(message: Any) -> None:
    """Drop them from a protocol buffer, and from all the messages inside it."""
    for field, value in message.ListFields():
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                _drop_remarks(inner)
