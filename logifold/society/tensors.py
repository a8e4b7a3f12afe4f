"""Tensors on disk, named by their contents.

A *pack* is a safetensors file whose keys are the digests of its tensors. A *reference* is ``PACK/DIGEST``.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from logifold.errors import DamageError
from logifold.society.files import Transaction, digest, fingerprint, stamp

#: Smaller tensors stay in their own member's pack. Sharing a zero bias or a step count would save nothing,
#: and would let one damaged file take unrelated members with it.
SHARED_FROM_BYTES = 1024

References = dict[str, str]


def tensor_digest(tensor: Tensor) -> str:
    """Names a tensor by its type, shape and bytes."""
    raw = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return digest(f"{tensor.dtype}{list(tensor.shape)}".encode(), raw.data)


def contents(references: Mapping[str, str]) -> dict[str, str]:
    """The digests alone, which are equal for equal tensors wherever they are stored."""
    return {key: reference.rpartition("/")[2] for key, reference in references.items()}


class TensorStore:
    """A folder of packs. Every tensor is checked against its digest as it is read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._sound: dict[str, tuple[object, set[str]]] = {}

    def put(
        self, files: Transaction, tensors: Mapping[str, Tensor], stored: Iterable[str] = ()
    ) -> References:
        """Stage one pack of the tensors that are not already among the ``stored`` references."""
        digests = {key: tensor_digest(tensor) for key, tensor in tensors.items()}
        known = {reference.rpartition("/")[2]: reference for reference in stored}
        references, new = {}, {}
        for key, tensor in tensors.items():
            reference = known.get(digests[key]) if tensor.nbytes >= SHARED_FROM_BYTES else None
            if reference is not None:
                with suppress(DamageError):
                    self.verify([reference])
                    references[key] = reference
                    continue
            # safetensors takes neither tied nor channels-last tensors.
            new[digests[key]] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        pack = fingerprint(sorted(new))
        if new:
            files.write(self._path(pack), save(new))
        return {key: references.get(key, f"{pack}/{digests[key]}") for key in tensors}

    def get(self, references: Mapping[str, str]) -> dict[str, Tensor]:
        """Read tensors, opening each pack once."""
        found = {}
        for pack, wanted in _by_pack(references.values()).items():
            path, sound = self._path(pack), self._known_sound(pack)
            try:
                with safe_open(path, framework="pt") as file:
                    for key in wanted:
                        # The copy lets go of the file, which safetensors maps into memory.
                        found[key] = file.get_tensor(key).clone()
                        if key not in sound and tensor_digest(found[key]) != key:
                            raise SafetensorError("a checksum does not match")
            except FileNotFoundError:
                raise DamageError(f"{path} is missing. Restore it from a copy.") from None
            except SafetensorError as error:
                raise DamageError(f"{path} is damaged ({error}). Restore it from a copy.") from error
            sound.update(wanted)
        return {key: found[name] for key, name in contents(references).items()}

    def verify(self, references: Iterable[str]) -> None:
        """Raise `DamageError` unless the tensors can be read. An unchanged file is not read twice."""
        for pack, wanted in _by_pack(references).items():
            self.get({key: f"{pack}/{key}" for key in wanted - self._known_sound(pack)})

    def keep_only(self, references: Iterable[str]) -> None:
        """Delete the packs that none of the references names."""
        used = _by_pack(references)
        for path in self.folder.glob("*.safetensors"):
            if path.stem not in used:
                path.unlink()

    def _known_sound(self, pack: str) -> set[str]:
        current = stamp(self._path(pack))
        if pack not in self._sound or self._sound[pack][0] != current:
            self._sound[pack] = current, set()
        return self._sound[pack][1]

    def _path(self, pack: str) -> Path:
        if not re.fullmatch("[0-9a-f]{32}", pack):
            raise DamageError(f"{self.folder.parent} names {pack!r}, which is no file of a society.")
        return self.folder / f"{pack}.safetensors"


def _by_pack(references: Iterable[str]) -> dict[str, set[str]]:
    packs = defaultdict(set)
    for reference in references:
        pack, _, key = reference.rpartition("/")
        packs[pack].add(key)
    return packs
