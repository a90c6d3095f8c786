"""The index and the headers of safetensors files.

We read the format here, because the library copies each tensor through a memory map while it holds Python's lock.
Reading straight into the array that goes to a device runs in parallel, leaves no file mapped, and works on a bucket.
"""

import json
import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from vllm_ironwood.checkpoint.storage import FETCH_AGAIN, Read, Storage

INDEX_FILE = "model.safetensors.index.json"
DTYPES: dict[str, np.dtype] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "U8": np.dtype(np.uint8),
}
LENGTH_BYTES = 8  # a file starts with its header's length
MOST_HEADER_BYTES = 100_000_000  # the format's limit


class StoredTensor(NamedTuple):
    file: str
    offset_bytes: int
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]


def list_tensors(storage: Storage) -> dict[str, StoredTensor]:
    """Read every shard's header. Raise ValueError for a shard that is missing, cut short or damaged."""
    shards = _shards(storage)
    starts = _read_each(storage, {file: min(size, LENGTH_BYTES) for file, size in shards.items()})
    lengths = {file: int.from_bytes(start, "little") for file, start in starts.items()}
    for file, length in lengths.items():
        if length > min(shards[file] - LENGTH_BYTES, MOST_HEADER_BYTES):
            raise ValueError(f"{storage.location}/{file} is truncated, or is not a safetensors file; {FETCH_AGAIN}.")
    tensors: dict[str, StoredTensor] = {}
    for file, header in _read_each(storage, lengths, offset_bytes=LENGTH_BYTES).items():
        tensors |= _parse_header(header, location=storage.location, file=file, file_bytes=shards[file])
    return tensors


def _shards(storage: Storage) -> dict[str, int]:
    """Each shard's size."""
    sizes, location = storage.file_bytes(), storage.location
    if INDEX_FILE not in sizes:
        if files := sorted(file for file in sizes if file.endswith(".safetensors") and "/" not in file):
            return {file: sizes[file] for file in files}
        raise ValueError(f"{location} holds no .safetensors file; add the weights, or pass --load-format dummy.")
    index = _read_each(storage, {INDEX_FILE: sizes[INDEX_FILE]})[INDEX_FILE]
    try:
        files = sorted(set(json.loads(index)["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{location}/{INDEX_FILE} is not JSON with a weight_map; {FETCH_AGAIN}.") from None
    if missing := [file for file in files if file not in sizes]:
        raise ValueError(
            f"{location} lacks {len(missing)} of its {len(files)} shards, first {missing[0]}; {FETCH_AGAIN}."
        )
    return {file: sizes[file] for file in files}


def _read_each(storage: Storage, lengths: dict[str, int], *, offset_bytes: int = 0) -> dict[str, bytes]:
    reads = [Read(file, offset_bytes, np.empty(length, np.uint8)) for file, length in lengths.items()]
    storage.read(reads)
    return {read.file: read.out.tobytes() for read in reads}


def _parse_header(header: bytes, *, location: str, file: str, file_bytes: int) -> dict[str, StoredTensor]:
    tensors, data_start, data_bytes = {}, LENGTH_BYTES + len(header), 0
    try:
        for name, entry in json.loads(header).items():
            if name != "__metadata__":
                (start, end), dtype, shape = entry["data_offsets"], entry["dtype"], tuple(entry["shape"])
                if start < 0 or (dtype in DTYPES and end - start != math.prod(shape) * DTYPES[dtype].itemsize):
                    raise ValueError(name)
                tensors[name] = StoredTensor(file, data_start + start, dtype, shape)
                data_bytes = max(data_bytes, end)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{location}/{file} has a damaged header; {FETCH_AGAIN}.") from None
    if file_bytes < (needed_bytes := data_start + data_bytes):
        raise ValueError(f"{location}/{file} is truncated, at {file_bytes:,} of {needed_bytes:,} bytes; {FETCH_AGAIN}.")
    return tensors
