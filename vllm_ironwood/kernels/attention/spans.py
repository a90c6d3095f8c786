"""The batch as the kernels see it. Tokens are cut into tiles, and a span is the part of one row in one tile."""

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
    next_row: Array  # the row of token `end`

    @property
    def keys(self) -> Array:
        """How many its last token attends to."""
        return self.position + self.end - self.start


class Rows(NamedTuple):
    """A `RaggedBatch` and the layer: arrays outside a kernel, and references to SMEM inside one."""

    starts: Ref  # i32[rows + 1]
    context: Ref  # i32[rows]
    req_indices: Ref  # i32[rows]
    num_decodes: Ref  # i32[1]
    layer: Ref  # i32[1]

    @classmethod
    def of(cls, batch: RaggedBatch, layer: Array) -> "Rows":
        return cls(batch.starts, batch.context, batch.req_indices, batch.num_decodes.reshape(1), jnp.reshape(layer, 1))

    def real_tokens(self) -> Array:
        return self.starts[self.starts.shape[0] - 1]

    def span(self, row: Array, token: Array, tile_tokens: int) -> Span:
        """From `token`, which is in `row`, to the end of the row or of the tile."""
        row_end = self.starts[row + 1]
        # A tile is a power of two, unless it is the whole bucket.
        end = jnp.minimum(row_end, (token | (pl.next_power_of_2(tile_tokens) - 1)) + 1)
        position = self.context[row] + token - self.starts[row]
        return Span(token, end, position, jnp.where(end == row_end, row + 1, row))
