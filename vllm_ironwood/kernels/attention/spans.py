"""The batch as the kernels see it. Tokens are split into tiles, and a span is the part of one sequence in one tile."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from vllm_ironwood.kernels.ragged import RaggedBatch

type Ref = Any


class Span(NamedTuple):
    start: Array  # its tokens in the batch are start:end
    end: Array
    position: Array  # of its first token, in the sequence
    next_seq: Array  # the sequence of token `end`

    @property
    def keys(self) -> Array:
        """How many its last token attends to."""
        return self.position + self.end - self.start


class Sequences(NamedTuple):
    """A `RaggedBatch` and the layer: arrays outside a kernel, and references to SMEM inside one."""

    starts: Ref  # i32[seqs + 1]
    context: Ref  # i32[seqs]
    req_indices: Ref  # i32[seqs]
    num_decodes: Ref  # i32[1]
    layer: Ref  # i32[1]

    @classmethod
    def of(cls, batch: RaggedBatch, layer: Array) -> "Sequences":
        scalars = batch.num_decodes, layer
        return cls(batch.starts, batch.context, batch.req_indices, *(jnp.reshape(x, 1) for x in scalars))

    def real_tokens(self) -> Array:
        return self.starts[self.starts.shape[0] - 1]

    def span(self, seq: Array, token: Array, tile_tokens: int) -> Span:
        """From `token`, which is in `seq`, to the end of the sequence or of the tile."""
        seq_end = self.starts[seq + 1]
        # A tile is a power of two, unless it is the whole bucket.
        end = jnp.minimum(seq_end, (token | (pl.next_power_of_2(tile_tokens) - 1)) + 1)
        position = self.context[seq] + token - self.starts[seq]
        return Span(token, end, position, jnp.where(end == seq_end, seq + 1, seq))
