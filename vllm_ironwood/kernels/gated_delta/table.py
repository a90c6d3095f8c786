"""The batch and its state slots as one table in SMEM, because each further array costs a kernel a DMA's latency."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from vllm_ironwood.kernels.gated_delta.cache import StateSlots
from vllm_ironwood.kernels.gated_delta.copies import Ref
from vllm_ironwood.kernels.ragged import RaggedBatch


class Header(NamedTuple):
    layer: Array
    num_decodes: Array
    num_seqs: Array
    num_tokens: Array


class Sequence(NamedTuple):
    start: Array  # the sequence owns tokens start:stop
    stop: Array
    context: Array
    req_idx: Array
    read: Array
    stored: Array
    write: Array
    write_at: Array


def pack_table(layer: Array, batch: RaggedBatch, slots: StateSlots) -> Array:
    """The header, then each field of `Sequence` for every sequence."""
    header = Header(layer, batch.num_decodes, batch.num_seqs, batch.starts[-1])
    seqs = Sequence(batch.starts[:-1], batch.starts[1:], batch.context, batch.req_indices, **vars(slots))
    return jnp.concatenate([jnp.stack(header), *seqs])


def read_header(table_smem: Ref) -> Header:
    return Header(*(table_smem[field] for field in range(len(Header._fields))))


def read_sequence(table_smem: Ref, index: Array) -> Sequence:
    first = len(Header._fields)
    seqs = (table_smem.shape[0] - first) // len(Sequence._fields)
    return Sequence(*(table_smem[first + field * seqs + index] for field in range(len(Sequence._fields))))
