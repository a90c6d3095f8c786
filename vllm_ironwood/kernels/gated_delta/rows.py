"""What the two kernels share: how they learn of their rows, and how they hold and move a row's data."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from vllm_ironwood.costs.gated_delta import vmem_limit_bytes
from vllm_ironwood.kernels.gated_delta.cache import StateSlots
from vllm_ironwood.kernels.ragged import RaggedBatch
from vllm_ironwood.kernels.target import Target

Ref = Any  # a Pallas reference, or a view of one


class Header(NamedTuple):
    layer: Array
    num_decodes: Array
    num_seqs: Array
    num_tokens: Array


class Row(NamedTuple):
    start: Array  # the row owns tokens start:stop
    stop: Array
    context: Array
    req_idx: Array
    read: Array
    stored: Array
    write: Array
    write_at: Array


def pack_table(layer: Array, batch: RaggedBatch, slots: StateSlots) -> Array:
    """The header, then each field of `Row` for every row: one array, because each costs a kernel a DMA's latency."""
    header = Header(layer, batch.num_decodes, batch.num_seqs, batch.starts[-1])
    starts = batch.starts
    rows = Row(
        starts[:-1], starts[1:], batch.context, batch.req_indices, slots.read, slots.stored, slots.write, slots.write_at
    )
    return jnp.concatenate([jnp.stack(header), *rows])


def read_header(table_smem: Ref) -> Header:
    return Header(*(table_smem[field] for field in range(len(Header._fields))))


def read_row(table_smem: Ref, index: Array) -> Row:
    first, fields = len(Header._fields), len(Row._fields)
    rows = (table_smem.shape[0] - first) // fields
    return Row(*(table_smem[first + field * rows + index] for field in range(fields)))


class Copy(NamedTuple):
    source: Ref
    destination: Ref
    needed: Array | bool = True


def start(copies: Iterable[Copy], semaphore: Ref) -> None:
    for source, destination, needed in copies:
        pl.when(needed)(pltpu.make_async_copy(source, destination, semaphore).start)


def wait(copies: Iterable[Copy], semaphore: Ref) -> None:
    for source, destination, needed in copies:
        pl.when(needed)(pltpu.make_async_copy(source, destination, semaphore).wait)


def fill_folded(x: Array, folded_vmem: Ref) -> Array:
    """`x`, [tokens, heads, 128], with the type and the rows of zeros that it needs to be stored in `folded_vmem`."""
    return jnp.pad(x, [(0, 0), (0, folded_vmem.shape[1] - x.shape[1]), (0, 0)]).astype(folded_vmem.dtype)


def vmem_limit(buffers: Iterable[pl.MemoryRef], target: Target) -> int:
    arrays = (buffer for buffer in buffers if buffer.memory_space == pltpu.VMEM)
    return vmem_limit_bytes(sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays), target.chip)


def in_hbm(x: Array) -> Array:
    """XLA likes to keep small operands in VMEM, which turns their DMAs into loops of loads and stores."""
    return pltpu.with_memory_space_constraint(x, pltpu.HBM)
