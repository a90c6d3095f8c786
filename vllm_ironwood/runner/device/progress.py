"""How far each request has come. A step is launched before the last one's tokens are known, so the devices track it."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.kernels import RaggedBatch
from vllm_ironwood.model.shapes import Shapes
from vllm_ironwood.runner.batch import Batch


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Progress:
    """The same on all devices. A request's entries mean nothing until its prompt ends."""

    tokens: Array  # i32[total_seqs, decode_tokens]: the inputs of its next decode: the last sample, then the drafts
    computed: Array  # i32[total_seqs]: that decode's context length

    @classmethod
    def abstract(cls, shapes: Shapes) -> "Progress":
        tokens = shapes.array(shapes.deployment.total_seqs, shapes.deployment.decode_tokens, dtype=jnp.int32)
        return cls(tokens, computed=shapes.array(shapes.deployment.total_seqs, dtype=jnp.int32))

    def contexts(self, batch: Batch) -> Array:
        """Each sequence's context length, i32[ranks, max_num_seqs]."""
        return jnp.where(is_decode(batch), self.computed[global_req_indices(batch)], batch.prefill_context)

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
    """bool[ranks, max_num_seqs]."""
    return jnp.arange(batch.req_indices.shape[1]) < batch.num_decodes[:, None]


def global_req_indices(batch: Batch) -> Array:
    """Each sequence's request index among all ranks', i32[ranks, max_num_seqs]. Padding gets one out of range."""
    ranks, max_num_seqs = batch.req_indices.shape
    is_real = jnp.arange(max_num_seqs) < batch.num_seqs[:, None]
    return jnp.where(is_real, max_num_seqs * jnp.arange(ranks)[:, None] + batch.req_indices, ranks * max_num_seqs)


def look_up(token_ids: Array, table: Array) -> Array:
    """Fill in the tokens that the host has not seen."""
    return jnp.where(token_ids < 0, table.reshape(-1)[jnp.maximum(~token_ids, 0)], token_ids)
