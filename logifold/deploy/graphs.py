"""Tensor code as files of graphs, for ``torch.export`` or ONNX."""

import io
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from logifold.errors import LogifoldError
from logifold.files import digest, fingerprint, tensor_digest

FORMATS = ("torch", "onnx")
#: The rows of a graph's example. One row would fix the size of the batch.
EXAMPLE_ROWS = 2
#: What tracing notes of where a node came from: files, lines of source, and the classes of modules.
_ORIGINS = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "from_node", "custom")
#: Smaller tensors are not worth sharing, and ONNX needs those that give shapes inside the graph.
SHARED_FROM_BYTES = 1024
#: Each tensor in a file of weights starts at a multiple of this, so that it can be mapped into memory.
_ALIGNMENT = 64

#: A file, with a key or an offset in it. An empty name stands for the graph's own file.
Place = tuple[str, str]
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
        borrowed: Per torch file, the weights that it leaves out, each with the file and key that hold it.
        free_widths: Per file, the positions of the inputs whose second axis may have any size.
    """

    def __init__(self, format: str) -> None:
        self.format = format
        self.files: dict[str, bytes] = {}
        self.borrowed: dict[str, dict[str, Place]] = {}
        self.free_widths: dict[str, set[int]] = {}
        #: By its digest, where each of the networks' tensors is stored.
        self._places: dict[str, Place] = {}

    def add(
        self, kind: str, code: Callable[..., Any], example: Sequence[Tensor], free: FreeAxes, refusal: str
    ) -> str:
        """Trace a module or a function of tensors, and return its file's name.

        Args:
            kind: The start of the name.
            code: Gives a tensor, or a tuple of them.
            example: Its inputs. The file keeps only their shapes and types.
            free: Their axes that may have other sizes.
            refusal: The error if it cannot be traced, with ``{cause}`` in it.
        """
        module = code if isinstance(code, nn.Module) else _Function(code)
        blank = tuple(torch.zeros_like(tensor) for tensor in example)
        # The rule's graphs run on another device than the networks, and also without them.
        is_shared = kind in ("network", "head")
        try:
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                _settle(module.eval(), blank, example)
                program = torch.export.export(module, tuple(example), dynamic_shapes=(tuple(free),))
                program.example_inputs = blank, {}
                inputs = program.graph.find_nodes(op="placeholder")[-len(example) :]
                widths = [node.meta["val"].shape[1:2] for node in inputs]
                name = (self._add_onnx if self.format == "onnx" else self._add_archive)(
                    kind, program, is_shared
                )
        except Exception as error:  # The user's own code runs here, and may raise anything.
            cause = str(error).strip().partition("\n")[0]
            raise LogifoldError(refusal.replace("{cause}", cause)) from error
        self.free_widths[name] = {
            position for position, width in enumerate(widths) if width and not str(width[0]).isdecimal()
        }
        return name

    def _add_archive(self, kind: str, program: torch.export.ExportedProgram, is_shared: bool) -> str:
        own: dict[str, Place] = {}
        borrowed: dict[str, Place] = {}
        weights = program.state_dict if is_shared else {}
        unread = _unread_weights(program)
        for key, tensor in list(weights.items()):
            if tensor.layout != torch.strided or tensor.nbytes < SHARED_FROM_BYTES:
                continue
            if key in unread:
                weights[key] = _stand_in(tensor)
                continue
            content = tensor_digest(tensor)
            if place := self._places.get(content) or own.get(content):
                borrowed[key] = place
                weights[key] = _stand_in(tensor)
            else:
                own[content] = "", key
        archive = _as_archive(program)
        name = f"{kind}-{digest(archive, fingerprint(borrowed).encode())[:12]}.pt2"
        self.files[name] = archive
        self.borrowed[name] = {key: (file or name, other) for key, (file, other) in borrowed.items()}
        self._places |= {content: (name, key) for content, (_, key) in own.items()}
        return name

    def _add_onnx(self, kind: str, program: torch.export.ExportedProgram, is_shared: bool) -> str:
        model = _as_onnx(program)
        if is_shared:
            self._move_out(
                [each for each in model.graph.initializer if len(each.raw_data) >= SHARED_FROM_BYTES]
            )
        content = model.SerializeToString()
        name = f"{kind}-{digest(content)[:12]}.onnx"
        self.files[name] = content
        return name

    def _move_out(self, tensors: list[Any]) -> None:
        """Point ONNX tensors at files of weights. Those that are in none yet make a new one."""
        contents = [digest(tensor.raw_data) for tensor in tensors]
        pack = bytearray()
        offsets: dict[str, int] = {}
        for tensor, content in zip(tensors, contents, strict=True):
            if content not in self._places and content not in offsets:
                offsets[content] = len(pack)
                pack += tensor.raw_data
                pack += bytes(-len(pack) % _ALIGNMENT)
        if pack:
            name = f"weights-{digest(memoryview(pack))[:12]}.bin"
            self.files[name] = bytes(pack)
            self._places |= {content: (name, str(offset)) for content, offset in offsets.items()}
        for tensor, content in zip(tensors, contents, strict=True):
            values = (*self._places[content], str(len(tensor.raw_data)))
            for key, value in zip(("location", "offset", "length"), values, strict=True):
                tensor.external_data.add(key=key, value=value)
            tensor.data_location = tensor.EXTERNAL
            tensor.ClearField("raw_data")


def _settle(module: nn.Module, blank: Sequence[Tensor], example: Sequence[Tensor]) -> None:
    """Have the code work out whatever it keeps from its first call: from nobody's data, if it can."""
    try:
        module(*blank)
    except Exception:  # A text model may insist on its special tokens.
        module(*example)


def _unread_weights(program: torch.export.ExportedProgram) -> set[str]:
    """The keys of those that no operation takes, such as what a head keeps for learning new classes."""
    keys = {**program.graph_signature.inputs_to_parameters, **program.graph_signature.inputs_to_buffers}
    inputs = program.graph.find_nodes(op="placeholder")
    return {keys[node.name] for node in inputs if node.name in keys and not node.users}


def _stand_in(weight: Tensor) -> Tensor:
    """What an archive holds in place of a weight that it leaves out."""
    empty = weight.new_zeros(1)
    return nn.Parameter(empty, False) if isinstance(weight, nn.Parameter) else empty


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


def _as_onnx(program: torch.export.ExportedProgram) -> Any:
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
    return model


def _drop_remarks(message: Any) -> None:
    """Drop them from a protocol buffer, and from all the messages inside it."""
    for field, value in message.ListFields():
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                _drop_remarks(inner)
