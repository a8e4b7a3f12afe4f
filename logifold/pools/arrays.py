"""Arrays saved by NumPy, PyTorch or safetensors. Nothing is ever unpickled."""

import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from logifold.errors import listing
from logifold.pools.files import File
from logifold.pools.rows import FileRows, identified_rows


def read_array(file: File) -> tuple[np.ndarray, FileRows]:
    """The file's array, shaped (rows, ...). That of a ``.npy`` file is mapped into memory, not read."""
    with file.reading():
        try:
            saved = _load(file)
            try:
                array = _as_array(_choose(saved, file), file)
                ids = _ids(saved, file)
            finally:
                if isinstance(saved, np.lib.npyio.NpzFile):
                    saved.close()
        except (ValueError, pickle.UnpicklingError) as error:
            if not any(sign in str(error) for sign in ("allow_pickle", "Python objects", "weights_only")):
                raise
            raise file.refusal(
                "the file is damaged, or holds Python objects whose unpickling could run code. Save a plain "
                "tensor or array instead; for names, `array.astype(str)`."
            ) from error
        if ids is None:
            return array, FileRows(file, len(array))
        if ids.shape != (len(array),):
            raise file.refusal(f"{len(array):,} rows have ids shaped {ids.shape}. Save one id per row.")
        return array, identified_rows(file, as_text(ids))


def as_text(array: np.ndarray) -> list[str]:
    """The entries of a (rows,) array of numbers, strings or UTF-8 bytes."""
    return [entry.decode() if isinstance(entry, bytes) else str(entry) for entry in array.tolist()]


def _load(file: File) -> Any:
    if file.format == "NumPy":
        return np.load(file.path, mmap_mode="r", allow_pickle=False)
    if file.format == "PyTorch":
        return torch.load(file.path, map_location="cpu", weights_only=True)
    return load_file(file.path)


def _choose(saved: Any, file: File) -> Any:
    if not isinstance(saved, Mapping):
        return saved
    keys = {str(key): key for key in saved}
    if file.key is None and len(keys) == 1:
        return saved[next(iter(saved))]
    if file.key not in keys:
        fault = f"holds {len(keys)} arrays" if file.key is None else f"has no array {file.key!r}"
        raise file.refusal(f"the file {fault}. Set {file.setting('key')} to one of: {listing(keys)}.")
    return saved[keys[file.key]]


def _ids(saved: Any, file: File) -> np.ndarray | None:
    # A manifest's default `id` reaches every file, including those with no room for ids.
    if not isinstance(saved, Mapping) or len(saved) == 1 or not isinstance(file.id, str):
        return None
    if file.id not in saved:
        raise file.refusal(
            f"the file has no array {file.id!r}. Set {file.setting('id')} to false or one of: "
            f"{listing(saved)}."
        )
    return _as_array(saved[file.id], file)


def _as_array(saved: Any, file: File) -> np.ndarray:
    if isinstance(saved, torch.Tensor):
        # NumPy lacks bfloat16 and the 8-bit floats, all of which float32 holds exactly.
        narrow = saved.is_floating_point() and saved.itemsize < 4 and saved.dtype != torch.float16
        saved = (saved.float() if narrow else saved).to_dense().numpy(force=True)
    elif isinstance(saved, list | tuple):
        if any(isinstance(entry, torch.Tensor | Mapping) for entry in saved):
            raise file.refusal("the file holds a list of batches. Join them with `torch.cat` and save that.")
        saved = np.array(saved)
    if not isinstance(saved, np.ndarray) or saved.dtype.kind not in "biufSU":
        found = saved.dtype if isinstance(saved, np.ndarray) else type(saved).__name__
        raise file.refusal(f"the file holds {found}. Save a plain array of real numbers or names.")
    if saved.ndim == 0 or saved.size == 0:
        raise file.refusal(f"the array is shaped {saved.shape}, so it has no rows. Save one row per input.")
    return saved
