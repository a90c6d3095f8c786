"""How far each seat has come. A step is launched before the last one's tokens are known, so the devices keep track."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.kernels.ragged import RaggedBatch
from vllm_ironwood.model.shapes import Shapes
from vllm_ironwood.runner.batch import Batch


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Progress:
    """The same on all devices. A seat's entries mean nothing until its prompt ends."""

    tokens: Array  # i32[seats, decode_tokens]: its next decode row, which is the last sample and then the drafts
    computed: Array  # i32[seats]: that row's context

    @classmethod
    def abstract(cls, shapes: Shapes) -> "Progress":
        seats, tokens = shapes.deployment.total_seqs, shapes.deployment.decode_tokens
        return cls(shapes.array(seats, tokens, dtype=jnp.int32), shapes.array(seats, dtype=jnp.int32))

    def contexts(self, batch: Batch) -> Array:
        """Each row's, as i32[ranks, rows]."""
        return jnp.where(is_decode(batch), self.computed[row_seats(batch)], batch.prefill_context)

    def own_sequences(self, batch: Batch) -> RaggedBatch:
        rank = lax.axis_index("dp")
        return RaggedBatch(
            starts=batch.starts[rank],
            context=self.contexts(batch)[rank],
            req_indices=batch.req_indices[rank],
            num_decodes=batch.num_decodes[rank],
            num_seqs=batch.num_seqs[rank],
            decode_tokens=self.tokens.shape[1],
        )


def is_decode(batch: Batch) -> Array:
    """bool[ranks, rows]."""
    return jnp.arange(batch.req_indices.shape[1]) < batch.num_decodes[:, None]


def row_seats(batch: Batch) -> Array:
    """Each row's seat among those of all ranks, i32[ranks, rows]. Padding rows get one out of range."""
    ranks, seats = batch.req_indices.shape
    is_real = jnp.arange(seats) < batch.num_seqs[:, None]
    return jnp.where(is_real, seats * jnp.arange(ranks)[:, None] + batch.req_indices, ranks * seats)


def look_up(token_ids: Array, table: Array) -> Array:
    """Fill in the tokens that the host has not seen."""
    return jnp.where(token_ids < 0, table.reshape(-1)[jnp.maximum(~token_ids, 0)], token_ids)
