"""A checkpoint as a trainer's sparse patches have changed it. The files are vLLM's, of its `sparse_disk` transport.

The checkpoint is never written. The patches are merged in host memory, and laid over what is read from it.
"""

import hashlib
import json
import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vllm_ironwood.checkpoint.headers import DTYPES, LENGTH_BYTES, Header, StoredTensor, read_headers
from vllm_ironwood.checkpoint.storage import Folder, Read, Storage

FORMAT = "sparse_disk/1"


class Patch(NamedTuple):
    indices: np.ndarray  # into the flat tensor, rising
    values: np.ndarray  # u8[indices, bytes of an element]

    def then(self, later: "Patch") -> "Patch":
        indices, firsts = np.unique(np.concatenate([later.indices, self.indices]), return_index=True)
        return Patch(indices, np.concatenate([later.values, self.values])[firsts])


def with_patches_of(path: Path, earlier: Mapping[str, Patch], stored: Header) -> dict[str, Patch]:
    """Raise ValueError if the file is missing or damaged, or patches what the checkpoint does not have."""
    if not path.is_file():
        raise ValueError(f"There is no {path}; publish each version before the update, where every host can read it.")
    try:
        later = list(_read_patches(path, stored))
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError):
        raise ValueError(f"{path} is no {FORMAT} file; write it with vLLM's save_sparse_patches().") from None
    return {**earlier, **{name: earlier[name].then(own) if name in earlier else own for name, own in later}}


def digest_of(patches: Mapping[str, Patch]) -> str:
    hashed = hashlib.sha256()
    for name, patch in sorted(patches.items()):
        hashed.update(name.encode() + patch.indices.astype(np.int64).tobytes() + patch.values.tobytes())
    return hashed.hexdigest()[:16]


def _read_patches(path: Path, stored: Header) -> Iterator[tuple[str, Patch]]:
    folder = Folder(path.parent)
    header = read_headers(folder, {path.name: path.stat().st_size})[path.name]
    with path.open("rb") as file:
        metadata = json.loads(file.read(int.from_bytes(file.read(LENGTH_BYTES), "little")))["__metadata__"]
    if metadata["format"] != FORMAT:
        raise KeyError(FORMAT)
    arrays = {name: np.empty(tensor.shape, DTYPES[tensor.dtype]) for name, tensor in header.items()}
    folder.read([Read(path.name, header[name].offset_bytes, own.view(np.uint8)) for name, own in arrays.items()])
    taken = dict.fromkeys(header, 0)
    for entry in json.loads(metadata["patches"]):
        name = entry["name"]
        keys = f"{entry['group']}.indices", f"{entry['group']}.values"
        start = taken[keys[0]]
        taken[keys[0]] += entry["count"]
        indices, values = (arrays[key][start : start + entry["count"]] for key in keys)
        patched = StoredTensor(path.name, 0, header[keys[1]].dtype, tuple(entry["shape"]))
        if fault := _fault(stored.get(name), patched, indices, counts={entry["count"], len(values)}):
            raise ValueError(f"{path} patches {name}, {fault}; patch the checkpoint that the server started from.")
        yield name, Patch(indices, values.view(np.uint8).reshape(len(values), values.itemsize))


def _fault(tensor: StoredTensor | None, patched: StoredTensor, indices: np.ndarray, *, counts: set[int]) -> str | None:
    if tensor is None:
        return "which the checkpoint does not have"
    if (patched.dtype, patched.shape) != (tensor.dtype, tensor.shape):
        return f"as {patched.dtype} {list(patched.shape)}, and it is {tensor.dtype} {list(tensor.shape)}"
    if indices.dtype.kind != "i" or counts != {len(indices)}:
        return "without an integer index for each value"
    is_within = (indices >= 0).all() and int(indices.max(initial=-1)) < math.prod(tensor.shape)
    return None if is_within and (np.diff(indices) > 0).all() else "at indices that do not rise, or lie outside it"


class Patched:
    """A `Storage`."""

    def __init__(self, base: Storage, stored: Header, patches: Mapping[str, Patch]) -> None:
        self.location = base.location
        self.file_bytes = base.file_bytes
        self._base = base
        self._by_file: dict[str, list[tuple[int, Patch]]] = {}  # with their tensors' offsets, rising
        for name in sorted(patches, key=stored.__getitem__):
            self._by_file.setdefault(stored[name].file, []).append((stored[name].offset_bytes, patches[name]))

    def read(self, reads: Sequence[Read]) -> None:
        self._base.read(reads)
        for read in reads:
            patches = self._by_file.get(read.file, [])
            first, last = (
                bisect_right(patches, offset_bytes, key=lambda placed: placed[0])
                for offset_bytes in (read.offset_bytes, read.offset_bytes + len(read.out))
            )
            for offset_bytes, patch in patches[max(first - 1, 0) : last]:
                _lay_over(read.out, patch, shift_bytes=offset_bytes - read.offset_bytes)


def _lay_over(out: np.ndarray, patch: Patch, *, shift_bytes: int) -> None:
    """The patched tensor starts `shift_bytes` into `out`. A read may start or end within an element."""
    width = patch.values.shape[1]
    start, end = np.searchsorted(patch.indices, [-shift_bytes // width, (len(out) - shift_bytes) // width + 1])
    places = patch.indices[start:end, None].astype(np.int64) * width + np.arange(width) + shift_bytes
    is_read = (places >= 0) & (places < len(out))
    out[places[is_read]] = patch.values[start:end][is_read]
