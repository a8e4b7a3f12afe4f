"""Tensors on disk, named by their contents.

A *pack* is a safetensors file whose keys are the digests of its tensors. A *reference* is ``PACK/DIGEST``.
"""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from safetensors import SafetensorError, deserialize, safe_open
from safetensors.torch import load, save
from torch import Tensor

from logifold.errors import DamageError
from logifold.files import Transaction, fingerprint, stamp, tensor_bytes, tensor_digest, transaction
from logifold.members.member import References

#: Smaller tensors stay in their own member's pack. Sharing a zero bias or a step count would save nothing,
#: and would let one damaged file take unrelated members with it.
SHARED_FROM_BYTES = 1024

#: Tensors are read about so many bytes at a time, since the pages of an open file count as memory too.
PART_BYTES = 2**23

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
        self._sizes: dict[str, tuple[object, dict[str, int]]] = {}
        #: By pack and stamp, since a pack keeps its name when it shrinks.
        self._held = WeakValueDictionary[tuple[str, object], Tensor]()

    def put(self, files: Transaction, tensors: Mapping[str, Tensor], share: bool = False) -> References:
        """Stage one pack of the tensors. With ``share``, those that are stored already are left out of it."""
        digests = {key: tensor_digest(tensor) for key, tensor in tensors.items()}
        references = {}
        new = {}
        for key, tensor in tensors.items():
            reference = self.seen.get(digests[key]) if share and tensor.nbytes >= SHARED_FROM_BYTES else None
            if reference is not None and self.intact([reference]):
                references[key] = reference
            else:
                new[digests[key]] = tensor
        pack = fingerprint(sorted(new))
        if new:
            files.write(self._path(pack), _pieces(new))
        return {key: references.get(key, f"{pack}/{digests[key]}") for key in tensors}

    def get(self, references: Mapping[str, str]) -> dict[str, Tensor]:
        """Read tensors."""
        return {key: tensor for part in self.parts(references) for key, tensor in self._get(part).items()}

    def parts(self, references: Mapping[str, str]) -> Iterator[References]:
        """The references in their order, cut where their tensors pass `PART_BYTES`."""
        sizes = {pack: self.sizes(pack) for pack in by_pack(references.values())}
        part: References = {}
        size = 0
        for key, reference in references.items():
            pack, _, name = reference.rpartition("/")
            part[key] = reference
            size += sizes[pack].get(name, 0)
            if size >= PART_BYTES:
                yield part
                part = {}
                size = 0
        if part:
            yield part

    def mapped(self, reference: str) -> Tensor:
        """One tensor. A large one stays in its file, so that some of its rows cost no copy of them all."""
        return self._get({"": reference}, copied_up_to=PART_BYTES)[""]

    def _get(self, references: Mapping[str, str], copied_up_to: float = math.inf) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for pack, wanted in by_pack(references.values()).items():
            path = self._path(pack)
            sound = self._known_sound(pack)
            try:
                found |= self._read(pack, wanted, copied_up_to)
                if any(tensor_digest(found[key]) != key for key in wanted - sound):
                    raise SafetensorError("a checksum does not match")
            except (OSError, RuntimeError, KeyError, SafetensorError) as error:
                fault = f"damaged ({error})" if path.exists() else "missing"
                raise DamageError(f"{path} is {fault}. Restore it from a copy.") from error
            sound.update(wanted)
        return {key: found[name] for key, name in contents(references).items()}

    def _read(self, pack: str, keys: set[str], copied_up_to: float) -> dict[str, Tensor]:
        path = self._path(pack)
        while True:
            before = stamp(path)
            try:
                with safe_open(path, framework="pt") as file:
                    tensors = {key: file.get_tensor(key) for key in keys}
                # A copy lets go of the file, which safetensors maps into memory.
                tensors |= {key: each.clone() for key, each in tensors.items() if each.nbytes <= copied_up_to}
                # The file is opened twice, for its index and its data, and may have shrunk in between.
                if stamp(path) == before:
                    return tensors
            except (OSError, RuntimeError, SafetensorError):
                if stamp(path) != before:
                    continue
                for (name, version), held in list(self._held.items()):
                    is_earlier = name == pack and version != before
                    if is_earlier and keys <= (tensors := load(held.numpy().tobytes())).keys():
                        return {key: tensors[key] for key in keys}
                raise

    def hold(self, references: Iterable[str]) -> Hold:
        """Keep tensors readable for as long as the result lives, even if a writer deletes them."""
        hold = Hold()
        for pack in by_pack(references):
            with suppress(OSError, RuntimeError, DamageError):
                path = self._path(pack)
                version = stamp(path)
                if version is None:
                    hold |= {name: held for (name, _), held in list(self._held.items()) if name == pack}
                    continue
                if (held := self._held.get((pack, version))) is None:
                    held = torch.from_file(str(path), False, version[1], dtype=torch.uint8)
                hold[pack] = self._held[pack, version] = held
        return hold

    def sizes(self, pack: str) -> dict[str, int]:
        """The bytes of each tensor in a pack on the disk, by its digest. An unreadable pack has none."""
        try:
            path = self._path(pack)
            current = stamp(path)
            if pack not in self._sizes or self._sizes[pack][0] != current:
                with path.open("rb") as file:
                    length = int.from_bytes(file.read(8), "little")
                    index = json.loads(file.read(min(length, path.stat().st_size)))
                spans = {key: entry["data_offsets"] for key, entry in index.items()}
                self._sizes[pack] = current, {key: end - start for key, (start, end) in spans.items()}
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return {}
        return self._sizes[pack][1]

    def size(self, references: Iterable[str]) -> int:
        """The bytes that some tensors take, each counted once."""
        packs = ((self.sizes(pack), keys) for pack, keys in by_pack(references).items())
        return sum(sizes.get(key, 0) for sizes, keys in packs for key in keys)

    def verify(self, references: Iterable[str]) -> None:
        """Raise `DamageError` unless the tensors can be read. An unchanged file is not read twice."""
        for pack, wanted in by_pack(references).items():
            for part in self.parts({key: f"{pack}/{key}" for key in wanted - self._known_sound(pack)}):
                self._get(part, copied_up_to=0)

    def intact(self, references: list[str]) -> bool:
        """Whether the tensors are sound and on the disk, not merely held."""
        with suppress(DamageError):
            self.verify(references)
            return all(keys <= self.sizes(pack).keys() for pack, keys in by_pack(references).items())
        return False

    def packs(self) -> dict[str, Path]:
        """Those on the disk. Any other file in the folder is the user's."""
        names = os.listdir(self.folder) if self.folder.exists() else ()  # noqa: PTH208
        matches = (re.fullmatch(rf"({_PACK})\.safetensors", name) for name in names)
        return {match[1]: self.folder / match[0] for match in matches if match}

    def surplus(self, used: Mapping[str, set[str]]) -> int:
        """The bytes that `keep_only` would free, but for a line in an index for each tensor."""
        total = 0
        for pack, path in self.packs().items():
            if pack in used:
                total += sum(size for key, size in self.sizes(pack).items() if key not in used[pack])
            else:
                total += path.stat().st_size
        return total

    def keep_only(self, used: Mapping[str, set[str]]) -> None:
        """Delete all tensors but these, given by pack. What cannot go now goes at the next removal.

        A pack shrinks under its own name and in one step, so every reference to what stays remains true.
        """
        packs = self.packs()
        # These go first, which makes room for the others' new files.
        for pack in packs.keys() - used.keys():
            # Windows refuses while a reader holds it.
            with suppress(PermissionError):
                packs[pack].unlink()
        for pack in packs.keys() & used.keys():
            if used[pack] < self.sizes(pack).keys():
                with suppress(OSError, DamageError), transaction(self.folder.parent) as files:
                    files.write(packs[pack], _pieces(self.get({key: f"{pack}/{key}" for key in used[pack]})))

    def _known_sound(self, pack: str) -> set[str]:
        current = stamp(self._path(pack))
        if current is None and all(name != pack for name, _ in list(self._held)):
            return set()
        if pack not in self._sound or self._sound[pack][0] != current:
            self._sound[pack] = current, set()
        return self._sound[pack][1]

    def _path(self, pack: str) -> Path:
        if not re.fullmatch(_PACK, pack):
            raise DamageError(f"{self.folder.parent} names {pack!r}, which is no file of a society.")
        return self.folder / f"{pack}.safetensors"


def _pieces(tensors: Mapping[str, Tensor]) -> Iterator[bytes | memoryview]:
    """A safetensors file, a tensor at a time.

    Its own writers copy all the tensors first, or leave a file that only its owner can read.
    """
    kinds = {tensor.dtype for tensor in tensors.values()}
    names = {kind: deserialize(save({"": torch.empty(0, dtype=kind)}))[0][1]["dtype"] for kind in kinds}
    # The widest types come first, so that every tensor is aligned.
    keys = sorted(tensors, key=lambda key: (-tensors[key].itemsize, key))
    index = {}
    end = 0
    for key in keys:
        tensor = tensors[key]
        span = [end, end + tensor.nbytes]
        index[key] = {"dtype": names[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
        end = span[1]
    header = json.dumps(index, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    yield from (tensor_bytes(tensors[key]) for key in keys)


def by_pack(references: Iterable[str]) -> dict[str, set[str]]:
    """The digests that the references name in each pack."""
    packs = defaultdict(set)
    for reference in references:
        pack, _, key = reference.rpartition("/")
        packs[pack].add(key)
    return packs
