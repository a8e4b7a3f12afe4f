"""Tensors on disk, named by their contents.

A *pack* is a safetensors file whose keys are the digests of its tensors. A *reference* is ``PACK/DIGEST``.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor

from logifold.errors import DamageError
from logifold.files import Transaction, fingerprint, stamp, tensor_digest
from logifold.members.member import References

#: Smaller tensors stay in their own member's pack. Sharing a zero bias or a step count would save nothing,
#: and would let one damaged file take unrelated members with it.
SHARED_FROM_BYTES = 1024

_PACK = "[0-9a-f]{32}"


def contents(references: Mapping[str, str]) -> dict[str, str]:
    """The digests alone, which are equal for equal tensors wherever they are stored."""
    return {key: reference.rpartition("/")[2] for key, reference in references.items()}


class Hold(dict[str, Tensor]):
    """Packs mapped into memory, which takes none until they are read. A copy holds nothing."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Hold, ()


class TensorStore:
    """A folder of packs. Every tensor is checked against its digest as it is read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        #: By digest, where a tensor was last seen, so that `put` need not store it again.
        self.seen: dict[str, str] = {}
        self._sound: dict[str, tuple[object, set[str]]] = {}
        self._held = WeakValueDictionary[str, Tensor]()

    def put(self, files: Transaction, tensors: Mapping[str, Tensor], share: bool = False) -> References:
        """Stage one pack of the tensors. With ``share``, those that are stored already are left out of it."""
        digests = {key: tensor_digest(tensor) for key, tensor in tensors.items()}
        references, new = {}, {}
        for key, tensor in tensors.items():
            reference = self.seen.get(digests[key]) if share and tensor.nbytes >= SHARED_FROM_BYTES else None
            if reference is not None and self.intact([reference]):
                references[key] = reference
            else:
                # safetensors takes neither tied nor channels-last tensors.
                new[digests[key]] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        pack = fingerprint(sorted(new))
        if new:
            files.write(self._path(pack), save(new))
        return {key: references.get(key, f"{pack}/{digests[key]}") for key in tensors}

    def get(self, references: Mapping[str, str]) -> dict[str, Tensor]:
        """Read tensors, opening each pack once."""
        found: dict[str, Tensor] = {}
        for pack, wanted in by_pack(references.values()).items():
            path, sound = self._path(pack), self._known_sound(pack)
            try:
                found |= self._read(pack, wanted)
                if any(tensor_digest(found[key]) != key for key in wanted - sound):
                    raise SafetensorError("a checksum does not match")
            except (OSError, RuntimeError, KeyError, SafetensorError) as error:
                fault = f"damaged ({error})" if path.exists() else "missing"
                raise DamageError(f"{path} is {fault}. Restore it from a copy.") from error
            sound.update(wanted)
        return {key: found[name] for key, name in contents(references).items()}

    def _read(self, pack: str, keys: set[str]) -> dict[str, Tensor]:
        try:
            with safe_open(self._path(pack), framework="pt") as file:
                # The copy lets go of the file, which safetensors maps into memory.
                return {key: file.get_tensor(key).clone() for key in keys}
        # torch opens the file a second time, and has its own error for one that has just gone.
        except (OSError, RuntimeError):
            if (held := self._held.get(pack)) is None or self._path(pack).exists():
                raise
            tensors = load(held.numpy().tobytes())
            return {key: tensors[key] for key in keys}

    def hold(self, references: Iterable[str]) -> Hold:
        """Keep tensors readable for as long as the result lives, even if a writer deletes their packs."""
        hold = Hold()
        for pack in by_pack(references):
            with suppress(OSError, RuntimeError, DamageError):
                if (held := self._held.get(pack)) is None:
                    path = self._path(pack)
                    held = torch.from_file(str(path), False, path.stat().st_size, dtype=torch.uint8)
                hold[pack] = self._held[pack] = held
        return hold

    def verify(self, references: Iterable[str]) -> None:
        """Raise `DamageError` unless the tensors can be read. An unchanged file is not read twice."""
        for pack, wanted in by_pack(references).items():
            self.get({key: f"{pack}/{key}" for key in wanted - self._known_sound(pack)})

    def intact(self, references: list[str]) -> bool:
        """Whether the tensors are sound and on the disk, not merely held."""
        with suppress(DamageError):
            self.verify(references)
            return all(self._path(pack).exists() for pack in by_pack(references))
        return False

    def keep_only(self, packs: set[str]) -> None:
        """Delete every other pack."""
        for name in os.listdir(self.folder) if self.folder.exists() else ():  # noqa: PTH208
            is_pack = re.fullmatch(rf"{_PACK}\.safetensors", name)
            if is_pack and name.removesuffix(".safetensors") not in packs:
                # Windows refuses while a reader holds it. The next removal tries again.
                with suppress(PermissionError):
                    (self.folder / name).unlink()

    def _known_sound(self, pack: str) -> set[str]:
        current = stamp(self._path(pack))
        if current is None and pack not in self._held:
            return set()
        if pack not in self._sound or self._sound[pack][0] != current:
            self._sound[pack] = current, set()
        return self._sound[pack][1]

    def _path(self, pack: str) -> Path:
        if not re.fullmatch(_PACK, pack):
            raise DamageError(f"{self.folder.parent} names {pack!r}, which is no file of a society.")
        return self.folder / f"{pack}.safetensors"


def by_pack(references: Iterable[str]) -> dict[str, set[str]]:
    """The digests that the references name in each pack."""
    packs = defaultdict(set)
    for reference in references:
        pack, _, key = reference.rpartition("/")
        packs[pack].add(key)
    return packs
