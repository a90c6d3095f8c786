"""Reads batches of pieces into host memory."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from vllm_ironwood.checkpoint.files import DTYPES, StoredTensor
from vllm_ironwood.checkpoint.parts import Part
from vllm_ironwood.checkpoint.pieces import Piece, Wanted
from vllm_ironwood.checkpoint.storage import Read, Storage

MOST_READ_BYTES = 2**23  # so that a large tensor is read in parallel
SMALL_BYTES = 2**12  # half of an FP8 checkpoint's tensors are scales of 512 bytes, too small for a read each
ALIGNMENT_BYTES = 64  # a simulated device copies memory that is not so aligned

Shards = dict[int, np.ndarray]  # the devices' shares of an array, by their first element


class _Run(NamedTuple):
    """Stored elements, and where they go."""

    file: str
    offset_bytes: int
    dtype: np.dtype
    out: np.ndarray  # flat
    part: Part

    @property
    def elements(self) -> int:
        return 1 if self.part.fills else len(self.out)

    @property
    def end_bytes(self) -> int:
        return self.offset_bytes + self.elements * self.dtype.itemsize


def read_batches(
    storage: Storage, stored: Mapping[str, StoredTensor], batches: list[list[Piece]]
) -> Iterator[list[list[Shards]]]:
    """Yield the arrays of each piece of each batch. The batch after the next overwrites its matrices.

    Two buffers take turns, because fresh memory costs more than the reading does.
    """
    size_bytes = max(sum(piece.size_bytes for piece in batch if piece.layer is not None) for batch in batches)
    for batch, buffer in zip(batches, itertools.cycle([_aligned_buffer(size_bytes), _aligned_buffer(size_bytes)])):
        arrays = _lay_out(batch, buffer)
        pairs = [pair for piece, own in zip(batch, arrays, strict=True) for pair in zip(piece.arrays, own, strict=True)]
        _fill(storage, [run for wanted, shards in pairs for run in _runs(wanted, shards, stored)])
        yield arrays


def _aligned_buffer(size_bytes: int) -> np.ndarray:
    buffer = np.empty(size_bytes + ALIGNMENT_BYTES, np.uint8)
    return buffer[-buffer.ctypes.data % ALIGNMENT_BYTES :]


def _lay_out(batch: list[Piece], buffer: np.ndarray) -> list[list[Shards]]:
    """Only the layers of stacks borrow from `buffer`. A simulated device may keep the memory of any other array."""

    def borrow(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        nonlocal buffer
        array = np.ndarray(shape, dtype, buffer.data)
        buffer = buffer[array.nbytes :]
        return array

    return [[_shards(wanted, np.zeros if p.layer is None else borrow) for wanted in p.arrays] for p in batch]


def _fill(storage: Storage, runs: list[_Run]) -> None:
    """Most runs are read straight into place, and the rest are copied there."""
    reads, copied = [], []
    for run in runs:
        if run.dtype == run.out.dtype and run.out.nbytes > SMALL_BYTES and not run.part.fills:
            reads.append(Read(run.file, run.offset_bytes, run.out.view(np.uint8)))
        else:
            copied.append(run)
    groups = _neighbours(copied)
    spans = [_span(group) for group in groups]
    storage.read([short for read in reads + spans for short in _shorten(read)])
    for group, span in zip(groups, spans, strict=True):
        for run in group:
            found = np.frombuffer(span.out, run.dtype, run.elements, run.offset_bytes - span.offset_bytes)
            run.out[:] = 1 / found.astype(np.float32) if run.part.divides else found


def first_element(index: tuple[slice, ...] | None, shape: tuple[int, ...]) -> int:
    """The key of the share that `index` picks."""
    return int(np.ravel_multi_index([axis.start or 0 for axis in index or ()], shape))


def _shards(wanted: Wanted, allocate: Callable[..., np.ndarray]) -> Shards:
    shape, sharding = wanted.like.shape, wanted.like.sharding
    starts = {first_element(index, shape) for index in sharding.addressable_devices_indices_map(shape).values()}
    return {start: allocate(sharding.shard_shape(shape), wanted.like.dtype) for start in starts}


def _runs(wanted: Wanted, shards: Shards, stored: Mapping[str, StoredTensor]) -> Iterator[_Run]:
    flat, part_start = {start: shard.reshape(-1) for start, shard in shards.items()}, 0
    for part in wanted.parts:
        tensor, size = stored[part.name], (part.fills or math.prod(part.shape)) // part.of
        dtype = DTYPES[tensor.dtype]
        if dtype == np.uint8:  # raw bits: words of 4-bit values, or exponents
            dtype, size = wanted.like.dtype, size // wanted.like.dtype.itemsize
        part_end = part_start + size
        for start, shard in flat.items():
            if start < part_end and part_start < start + len(shard):
                first = max(part_start, start)
                skipped = 0 if part.fills else part.index * size + first - part_start
                offset_bytes = tensor.offset_bytes + skipped * dtype.itemsize
                yield _Run(tensor.file, offset_bytes, dtype, shard[first - start : part_end - start], part)
        part_start = part_end


def _neighbours(runs: list[_Run]) -> list[list[_Run]]:
    """Group the runs that only small gaps part."""
    groups: list[list[_Run]] = []
    for run in sorted(runs, key=lambda run: (run.file, run.offset_bytes)):
        if not groups or run.file != groups[-1][-1].file or run.offset_bytes > groups[-1][-1].end_bytes + SMALL_BYTES:
            groups.append([])
        groups[-1].append(run)
    return groups


def _span(runs: list[_Run]) -> Read:
    file, start = runs[0].file, runs[0].offset_bytes
    return Read(file, start, np.empty(max(run.end_bytes for run in runs) - start, np.uint8))


def _shorten(read: Read) -> Iterator[Read]:
    for start in range(0, len(read.out), MOST_READ_BYTES):
        yield Read(read.file, read.offset_bytes + start, read.out[start : start + MOST_READ_BYTES])
