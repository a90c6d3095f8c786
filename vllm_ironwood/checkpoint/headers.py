"""The headers of safetensors files.

We read the format here, because the library copies each tensor through a memory map while it holds Python's lock.
Reading straight into the array that goes to a device runs in parallel, leaves no file mapped, and works on a bucket.
"""

import json
import math
from collections.abc import Mapping
from typing import NamedTuple

import ml_dtypes
import numpy as np

from vllm_ironwood.checkpoint.storage import FETCH_AGAIN, Read, Storage

DTYPES: dict[str, np.dtype] = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "I64": np.dtype(np.int64),
    "I32": np.dtype(np.int32),
    "U8": np.dtype(np.uint8),
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
LENGTH_BYTES = 8  # a file starts with its header's length
MOST_HEADER_BYTES = 100_000_000  # the format's limit


class StoredTensor(NamedTuple):
    file: str
    offset_bytes: int
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    stored_name: str = ""  # once it is renamed: of this tensor, or of the stack that it is a part of


Header = dict[str, StoredTensor]


class DamagedFile(ValueError):
    """The file was read, and is truncated or not what its name says."""


def read_headers(storage: Storage, sizes: Mapping[str, int]) -> dict[str, Header]:
    """The header of each file in `sizes`."""
    starts = read_each(storage, {file: min(size, LENGTH_BYTES) for file, size in sizes.items()})
    lengths = {file: int.from_bytes(start, "little") for file, start in starts.items()}
    for file, length in lengths.items():
        if length > min(sizes[file] - LENGTH_BYTES, MOST_HEADER_BYTES):
            detail = "" if sizes[file] else ": it is empty, or a link to a file that is gone"
            raise DamagedFile(
                f"{storage.location}/{file} is truncated, or is not a safetensors file{detail}; {FETCH_AGAIN}."
            )
    return {
        file: _parse(header, location=storage.location, file=file, file_bytes=sizes[file])
        for file, header in read_each(storage, lengths, offset_bytes=LENGTH_BYTES).items()
    }


def read_each(storage: Storage, lengths: Mapping[str, int], *, offset_bytes: int = 0) -> dict[str, bytes]:
    reads = [Read(file, offset_bytes, np.empty(length, np.uint8)) for file, length in lengths.items()]
    storage.read([read for read in reads if len(read.out)])
    return {read.file: read.out.tobytes() for read in reads}


def _parse(header: bytes, *, location: str, file: str, file_bytes: int) -> Header:
    tensors = {}
    data_start = needed_bytes = LENGTH_BYTES + len(header)
    try:
        for name, entry in json.loads(header).items():
            if name != "__metadata__":
                start, end = entry["data_offsets"]
                tensors[name] = tensor = StoredTensor(file, data_start + start, entry["dtype"], tuple(entry["shape"]))
                dtype = DTYPES.get(tensor.dtype)
                if start < 0 or (dtype is not None and end - start != math.prod(tensor.shape) * dtype.itemsize):
                    raise ValueError(name)
                needed_bytes = max(needed_bytes, data_start + end)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedFile(f"{location}/{file} has a damaged header; {FETCH_AGAIN}.") from None
    if file_bytes < needed_bytes:
        raise DamagedFile(
            f"{location}/{file} is truncated, at {file_bytes:,} of {needed_bytes:,} bytes; {FETCH_AGAIN}."
        )
    return tensors
