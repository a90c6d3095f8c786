"""How one device's tokens divide into sequences."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from vllm_ironwood.kernels.arguments import check_array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RaggedBatch:
    """Sequences in order: decodes, then prefills, then padding. Tokens from `starts[-1]` on are padding.

    A decode adds 1 to `decode_tokens` tokens. A prefill is a chunk of a prompt, of any length from 1. A padding
    sequence has no tokens, and its other entries mean nothing.
    """

    starts: Array  # i32[seqs + 1]: sequence s owns tokens starts[s]:starts[s + 1]
    context: Array  # i32[seqs]: the sequence's tokens before this step
    req_indices: Array  # i32[seqs]: its request index, which picks its page table and replay buffer
    num_decodes: Array  # i32[]
    num_seqs: Array  # i32[]: decodes and prefills
    decode_tokens: int = field(default=1, metadata={"static": True})  # 1 + the number of draft tokens

    def check(self) -> None:
        check_array("batch.context", self.context, "int32", seqs=None)
        check_array("batch.starts", self.starts, "int32", seqs_plus_one=len(self.context) + 1)
        check_array("batch.req_indices", self.req_indices, "int32", seqs=len(self.context))

    def token_sequences(self, tokens: int) -> Array:
        """Each token's sequence, i32[tokens]. Padding tokens get the last one."""
        ended = jnp.arange(tokens)[:, None] >= self.starts[None, 1:-1]
        return ended.sum(axis=1, dtype=jnp.int32)

    def token_is_real(self, tokens: int) -> Array:
        return jnp.arange(tokens) < self.starts[-1]

    def token_positions(self, tokens: int) -> Array:
        """Each token's index in its sequence, i32[tokens]. Padding tokens get 0."""
        offsets = (self.context - self.starts[:-1])[self.token_sequences(tokens)]
        return jnp.where(self.token_is_real(tokens), jnp.arange(tokens) + offsets, 0)
