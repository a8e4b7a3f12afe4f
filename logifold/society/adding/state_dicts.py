"""Reading other people's weights without unpickling them, and loading them strictly.

Keys may differ by the prefixes of DDP and ``torch.compile``, and by one that all share. Tied weights may be
saved once, and batch norm's count may be absent. Of several state dicts, only one under ``state_dict`` is
taken.
"""

import pickle
import warnings
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from logifold.errors import LogifoldError, listing
from logifold.models.state import Shell, as_weights, plain_key, weights_of


class _Ignored:
    """Takes the place of a hyperparameter, so that none of its own class's code runs."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _PlainDict:
    """Takes the place of a subclass of dict, which torch's reader would not fill."""

    def __new__(cls, *arguments: Any) -> Any:
        return {}


_IGNORED = {
    "argparse": ("Namespace",),
    "builtins": ("bool", "dict", "float", "int", "list", "str", "tuple"),
    "numpy": ("dtype", "ndarray"),
    "numpy._core.multiarray": ("_reconstruct", "scalar"),
    "numpy.core.multiarray": ("_reconstruct", "scalar"),
    "omegaconf.base": ("ContainerMetadata", "Metadata"),
    "omegaconf.dictconfig": ("DictConfig",),
    "omegaconf.listconfig": ("ListConfig",),
    "omegaconf.nodes": ("AnyNode", "BooleanNode", "FloatNode", "IntegerNode", "PathNode", "StringNode"),
    "pathlib": ("PosixPath", "WindowsPath"),
    "pathlib._local": ("PosixPath", "WindowsPath"),
    "typing": ("Any",),
}
_DICTS = (
    "collections.defaultdict",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning.pytorch.utilities.parsing.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
)
#: What ``save_hyperparameters`` commonly leaves in a checkpoint. No file can add to this list.
_SAFE: list[Any] = [
    *((_Ignored, f"{module}.{name}") for module, names in _IGNORED.items() for name in names),
    *((_PlainDict, name) for name in _DICTS),
]
_RESAVE = (
    "If you trust the file, load it yourself and pass the state dict, or save that alone with torch.save."
)


@dataclass(frozen=True)
class Saved:
    """A state dict, and how far its run had come if it says so."""

    tensors: Mapping[str, Tensor]
    epoch: int | None = None
    step: int | None = None


def read_saved(source: Path | Mapping[str, Any], who: str) -> Saved:
    """The weights in a checkpoint, state dict or safetensors file. ``who`` names the chart and the file."""
    content = _read(source, who) if isinstance(source, Path) else source
    if _is_state(content):
        return Saved(as_weights(content))
    entries = content if isinstance(content, Mapping) else {}
    found = [key for key, value in entries.items() if _is_state(value)]
    if "state_dict" in entries:
        found = [key for key in found if key == "state_dict"]
    if len(found) > 1:
        raise LogifoldError(
            f"{who} holds several state dicts, under {listing(found)}. Pass or save the one that you mean."
        )
    if not found:
        raise LogifoldError(f"{who} holds no state dict of tensors alone. Save `model.state_dict()`.")
    epoch, step = (n if type(n) is int else None for n in (entries.get("epoch"), entries.get("global_step")))
    return Saved(as_weights(entries[found[0]]), epoch, step)


def _is_state(content: Any) -> bool:
    return (
        isinstance(content, Mapping)
        and bool(content)
        and all(isinstance(key, str) for key in content)
        and all(isinstance(value, Tensor) or key.endswith("_extra_state") for key, value in content.items())
    )


def _read(path: Path, who: str) -> Any:
    if not path.is_file():
        raise LogifoldError(f"{who}: there is no such file. Correct the path.")
    with torch.serialization.safe_globals(_SAFE), warnings.catch_warnings(action="ignore"):
        try:
            if path.suffix.lower() == ".safetensors":
                return load_file(path)
            if zipfile.is_zipfile(path):
                _require_intact(path)
            return torch.load(path, map_location="cpu", weights_only=True)
        except PermissionError as error:
            raise LogifoldError(
                f"{who}: there is no permission to read the file. Make it readable."
            ) from error
        # The libraries meet damaged bytes with errors of nearly every type.
        except Exception as error:
            raise LogifoldError(f"{who} {_fault(path, error)}") from error


def _require_intact(path: Path) -> None:
    """torch writes a checksum for each tensor, unless told not to, and never reads it back."""
    with zipfile.ZipFile(path) as archive:
        if any(entry.CRC for entry in archive.infolist()) and archive.testzip() is not None:
            raise ValueError("a checksum does not match")


def _fault(path: Path, error: Exception) -> str:
    if "TorchScript" in str(error):
        return f"is a TorchScript program, and loading it would run its code. {_RESAVE}"
    is_pickle = isinstance(error, pickle.UnpicklingError)
    if is_pickle and (zipfile.is_zipfile(path) or "GLOBAL" in str(error)):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        objects = listing(sorted(names), 3) or "other than tensors"
        return f"holds Python objects ({objects}), and unpickling them could run code. {_RESAVE}"
    cause = "" if is_pickle or not str(error) else f" ({str(error).splitlines()[0].split('. ')[0]:.120})"
    return f"is damaged, or was not saved by torch or safetensors{cause}. Copy or save it again."


def load_strictly(shell: Shell, saved: Mapping[str, Tensor], who: str) -> None:
    """Give every tensor of the network its saved value, and leave no saved tensor unused.

    The keys may differ by what compiling and data parallelism add, and by one prefix that all of them share.
    """
    slots = weights_of(shell.module)
    loaded = {key: saved[name] for key, name in _pair_keys(slots, saved, who).items()}
    first: dict[object, str] = {}
    for key, tensor in loaded.items():
        slot = slots[key]
        is_alike = tensor.shape == slot.shape and tensor.is_floating_point() == slot.is_floating_point()
        if not is_alike and key not in shell.extras and not shell.may_resize(key, tensor):
            raise LogifoldError(
                f"{who} does not fit the network: {key} is saved as {tensor.dtype} {tuple(tensor.shape)}, "
                f"not {slot.dtype} {tuple(slot.shape)}. Give the network the sizes that it was trained with."
            )
        if (twin := first.setdefault(_identity(slot), key)) != key and not torch.equal(tensor, loaded[twin]):
            raise LogifoldError(
                f"{who} does not fit the network, which ties {twin} to {key} though they are saved apart. "
                "Give the network as it was trained."
            )
    # safetensors keeps one key of each tied group.
    filled = {key: loaded[first[_identity(slot)]] for key, slot in slots.items() if _identity(slot) in first}
    shell.load(filled)


def _identity(tensor: Tensor) -> object:
    return (tensor.data_ptr(), tensor.shape, tensor.stride()) if tensor.numel() else id(tensor)


def _pair_keys(slots: Mapping[str, Tensor], saved: Iterable[str], who: str) -> dict[str, str]:
    """For the network's keys, the saved ones: the plainest reading that leaves no key over."""
    misfits: list[tuple[list[str], list[str]]] = []
    for unwrap in (plain_key, _without_parallel):
        ours, theirs = {unwrap(key): key for key in slots}, {unwrap(key): key for key in saved}
        if misfits and (len(ours) < len(slots) or len(theirs) < len(list(saved))):
            break
        shifts = [("", ""), *((p, "") for p in _prefixes(theirs)), *(("", p) for p in _prefixes(ours))]
        for before_ours, before_theirs in shifts:
            offered = {before_theirs + key: name for key, name in theirs.items()}
            pairs = {key: offered[before_ours + k] for k, key in ours.items() if before_ours + k in offered}
            filled = {_identity(slots[key]) for key in pairs}
            # Old checkpoints lack BatchNorm's count, on which no answer depends.
            missing = [
                key
                for key, slot in slots.items()
                if _identity(slot) not in filled and not key.endswith("num_batches_tracked")
            ]
            unused = sorted(set(saved) - set(pairs.values()))
            if not missing and not unused:
                return pairs
            misfits.append((missing, unused))
    missing, unused = min(misfits, key=lambda misfit: len(misfit[0]) + len(misfit[1]))
    faults = [f"it lacks {listing(missing, 3)}"] if missing else []
    faults += [f"the network has no place for {listing(unused, 3)}"] if unused else []
    raise LogifoldError(
        f"{who} does not fit the network: {', and '.join(faults)}. As `network`, give the module that was "
        "saved, such as the whole LightningModule."
    )


def _without_parallel(key: str) -> str:
    *path, leaf = plain_key(key).split(".")
    return ".".join([*(part for part in path if part != "module"), leaf])


def _prefixes(keys: Iterable[str]) -> list[str]:
    """The paths to the first and the last key. One that all keys share is among them."""
    keys = list(keys)
    return list(dict.fromkeys(k[: i + 1] for k in keys[:1] + keys[-1:] for i, c in enumerate(k) if c == "."))
