"""Reads batches of pieces into host memory."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jax import ShapeDtypeStruct

from vllm_ironwood.checkpoint.headers import DTYPES, StoredTensor
from vllm_ironwood.checkpoint.parts import Part
from vllm_ironwood.checkpoint.pieces import Piece, Wanted
from vllm_ironwood.checkpoint.storage import Read, Storage

MOST_READ_BYTES = 2**23  # so that a large tensor is read in parallel
SMALL_BYTES = 2**12  # half of an FP8 checkpoint's tensors are scales of 512 bytes, too small for a read each
ALIGNMENT_BYTES = 64  # a simulated device copies memory that is not so aligned

Shards = dict[int, np.ndarray]  # the devices' shards of an array, by their first element


class _Run(NamedTuple):
    """Stored elements, and where they go."""

    file: str
    offset_bytes: int
    tensor: StoredTensor
    dtype: np.dtype
    out: np.ndarray  # flat
    part: Part

    @property
    def elements(self) -> int:
        """A single number fills all of `out`."""
        return min(len(self.out), math.prod(self.tensor.shape))

    @property
    def end_bytes(self) -> int:
        return self.offset_bytes + self.elements * self.dtype.itemsize


def read_batches(
    storage: Storage, stored: Mapping[str, StoredTensor], batches: list[list[Piece]]
) -> Iterator[list[dict[str, Shards]]]:
    """Yield the arrays of each piece of each batch. The batch after the next overwrites its matrices.

    Two buffers take turns, because fresh memory costs more than the reading does.
    """
    size_bytes = max(sum(piece.size_bytes for piece in batch if piece.layer is not None) for batch in batches)
    for batch, buffer in zip(batches, itertools.cycle([_aligned_buffer(size_bytes), _aligned_buffer(size_bytes)])):
        arrays = _lay_out(batch, buffer)
        pairs = [(p.arrays[role], shards) for p, own in zip(batch, arrays, strict=True) for role, shards in own.items()]
        runs = [run for wanted, shards in pairs for run in _runs(wanted, shards, stored)]
        _fill(storage, runs)
        for run in runs:
            if run.part.fault_in and (fault := run.part.fault_in(run.out)):
                raise ValueError(f"{run.tensor.stored_name} {fault}.")
        yield arrays


def _aligned_buffer(size_bytes: int) -> np.ndarray:
    buffer = np.empty(size_bytes + ALIGNMENT_BYTES, np.uint8)
    return buffer[-buffer.ctypes.data % ALIGNMENT_BYTES :]


def _lay_out(batch: list[Piece], buffer: np.ndarray) -> list[dict[str, Shards]]:
    """Only the layers of stacks borrow from `buffer`. A simulated device may keep the memory of any other array."""

    def borrow(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        nonlocal buffer
        array = np.ndarray(shape, dtype, buffer.data)
        buffer = buffer[array.nbytes :]
        return array

    return [
        {role: _shards(own.like, np.zeros if piece.layer is None else borrow) for role, own in piece.arrays.items()}
        for piece in batch
    ]


def _fill(storage: Storage, runs: list[_Run]) -> None:
    """Most runs are read straight into place, and the rest are copied there."""
    reads = []
    copied = []
    for run in runs:
        if run.dtype == run.out.dtype and run.out.nbytes > SMALL_BYTES and run.elements == len(run.out):
            reads.append(Read(run.file, run.offset_bytes, run.out.view(np.uint8)))
        else:
            copied.append(run)
    groups = _neighbours(copied)
    spans = [_span(group) for group in groups]
    storage.read([short for read in reads + spans for short in _shorten(read)])
    for group, span in zip(groups, spans, strict=True):
        for run in group:
            run.out[:] = np.frombuffer(span.out, run.dtype, run.elements, run.offset_bytes - span.offset_bytes)


def first_element(index: tuple[slice, ...] | None, shape: tuple[int, ...]) -> int:
    """The key of the shard that `index` picks."""
    return int(np.ravel_multi_index([axis.start or 0 for axis in index or ()], shape))


def _shards(like: ShapeDtypeStruct, allocate: Callable[..., np.ndarray]) -> Shards:
    indices = like.sharding.addressable_devices_indices_map(like.shape).values()
    starts = {first_element(index, like.shape) for index in indices}
    return {start: allocate(like.sharding.shard_shape(like.shape), like.dtype) for start in starts}


def _runs(wanted: Wanted, shards: Shards, stored: Mapping[str, StoredTensor]) -> Iterator[_Run]:
    """A tensor that is not stored has no run: its default is written here."""
    size = math.prod(wanted.part.array.shape)
    for start, shard in shards.items():
        flat = shard.reshape(-1)
        for index in range(start // size, min(-(-(start + len(flat)) // size), len(wanted.names))):
            skipped = max(start - index * size, 0)
            out = flat[index * size + skipped - start : (index + 1) * size - start]
            if not (tensor := stored.get(wanted.names[index])):
                out[:] = wanted.part.default
                continue
            is_raw = tensor.dtype == "U8" or out.dtype == np.uint32  # words of 4-bit values, or exponents
            dtype = out.dtype if is_raw else DTYPES[tensor.dtype]
            yield _Run(tensor.file, tensor.offset_bytes + skipped * dtype.itemsize, tensor, dtype, out, wanted.part)


def _neighbours(runs: list[_Run]) -> list[list[_Run]]:
    """Group the runs that only small gaps part."""
    groups: list[list[_Run]] = []
    for run in sorted(runs, key=lambda run: (run.file, run.offset_bytes)):
        if not groups or run.file != groups[-1][-1].file or run.offset_bytes > groups[-1][-1].end_bytes + SMALL_BYTES:
            groups.append([])
        groups[-1].append(run)
    return groups


def _span(runs: list[_Run]) -> Read:
    start = runs[0].offset_bytes
    return Read(runs[0].file, start, np.empty(max(run.end_bytes for run in runs) - start, np.uint8))


def _shorten(read: Read) -> Iterator[Read]:
    for start in range(0, len(read.out), MOST_READ_BYTES):
        yield Read(read.file, read.offset_bytes + start, read.out[start : start + MOST_READ_BYTES])
