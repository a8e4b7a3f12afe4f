"""Where a pool's outputs wait: in memory up to a budget, and on disk past it.

A ``.npy`` file is read in place, so a NaN deep in a large one is refused only when the vote reaches it. Any
other is read whole once, and then kept in a temporary file.
"""

import os
import tempfile
import weakref
from collections.abc import Callable
from typing import IO

import numpy as np
import torch
from torch import Tensor

from logifold.pools.arrays import read_array
from logifold.pools.files import File
from logifold.pools.outputs import array_logits
from logifold.voting.outputs import CHUNK_VALUES

#: The bytes of logits that one pool holds in memory.
MEMORY_BUDGET = 256 * 2**20

#: Gives (rows, targets) logits for a slice of a file's rows, or for a (rows,) tensor of positions.
Reader = Callable[[slice | Tensor], Tensor]


class OutputCache:
    """Hands out a `Reader` for each file.

    Every read from disk maps the file afresh and lets it go, since the pages of a map that stays open count
    as the process's memory.
    """

    def __init__(self) -> None:
        self.free_bytes = MEMORY_BUDGET
        self.spill: IO[bytes] | None = None

    def put_array(self, array: np.ndarray, file: File, *, kind: str, n_targets: int) -> Reader:
        """Keep a file's array. A ``.npy`` file that does not fit stays in place, and is checked when read."""
        size = len(array) * n_targets * (array.itemsize if kind == "logits" else 8)
        if size <= self.free_bytes or not isinstance(array, np.memmap):
            return self.put(array_logits(array, file, kind=kind, n_targets=n_targets), file)
        shape = array.shape
        if shape[1:] != (n_targets,):
            # One column for two targets passes; any other shape is refused, and named in full.
            array_logits(array, file, kind=kind, n_targets=n_targets)

        def read(rows: slice | Tensor) -> Tensor:
            assert isinstance(rows, slice), "a .npy file has no ids, so it is never reordered"
            mapped, _ = read_array(file)
            if mapped.shape != shape:
                raise file.refusal("the file changed while it was in use. Start again.")
            return array_logits(mapped[rows], file, kind=kind, n_targets=n_targets, first_row=rows.start or 0)

        read(slice(0, max(1, CHUNK_VALUES // 64 // n_targets)))
        return read

    def put(self, logits: Tensor, file: File) -> Reader:
        """Keep (rows, targets) logits. Those that do not fit go to a temporary file that has no name."""
        if logits.nbytes <= self.free_bytes:
            self.free_bytes -= logits.nbytes
            return logits.__getitem__
        array = logits.numpy()
        dtype = array.dtype
        shape = array.shape
        try:
            if self.spill is None:
                self.spill = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self.spill.close)
            offset = self.spill.seek(0, os.SEEK_END)
            array.tofile(self.spill)
            self.spill.flush()
        except OSError as error:
            raise file.refusal(
                f"the outputs do not fit in the temporary folder ({error}). Point TMPDIR at a larger disk, "
                "or save them as .npy, which is read in place."
            ) from error

        def read(rows: slice | Tensor) -> Tensor:
            assert self.spill is not None
            mapped = np.memmap(self.spill, dtype, "r", offset, shape)
            return torch.from_numpy(np.array(mapped[rows if isinstance(rows, slice) else rows.numpy()]))

        return read
