"""Follows how far a sequence has come into each of some runs of tokens: its bad words, or the markers of thinking.

A request's words lie end to end, and a flag beside each token says whether the output now ends with the part of the
word before it. A new token moves the flags along (the shift-and method), so the devices need no record of the output.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from vllm_ironwood.model.shapes import Shapes


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Words:
    """Every field is [seqs, capacity], in JAX or in NumPy."""

    token_ids: Any
    is_first: Any
    is_last: Any
    reached: Any

    @classmethod
    def abstract(cls, shapes: Shapes, seqs: int, *, capacity: int) -> "Words":
        shape = (seqs, capacity)
        flags = shapes.array(*shape, dtype=bool)
        return cls(shapes.array(*shape, dtype=jnp.int32), flags, flags, flags)

    @classmethod
    def of(cls, words: Sequence[Sequence[int]], *, output: Sequence[int], capacity: int) -> "Words":
        """One request's, after it has generated `output`."""
        token_ids = np.zeros((1, capacity), np.int32)
        is_first, is_last, reached = np.zeros((3, 1, capacity), bool)
        start = 0
        for word in map(list, words):
            end = start + len(word)
            token_ids[0, start:end] = word
            is_first[0, start] = is_last[0, end - 1] = True
            reached[0, start:end] = [n == 0 or list(output[-n:]) == word[:n] for n in range(len(word))]
            start = end
        return cls(token_ids, is_first, is_last, reached)

    def after(self, tokens: Array, *, sampled: Array) -> "Words":
        """tokens: i32[seqs, 1], which count where `sampled`."""
        matched = self.reached & (self.token_ids == tokens) & ~self.is_last
        reached = self.is_first | jnp.roll(matched, 1, axis=1)
        return replace(self, reached=jnp.where(sampled, reached, self.reached))

    def rule_out(self, logits: Array, own_ids: Array, *, applies: Array) -> Array:
        """Let no word be completed. Each pass takes one token per request: more are rare, and a scatter is slower."""

        def one_pass(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            logits, pending = carry
            token = pending.max(axis=1, keepdims=True)
            return jnp.where(own_ids == token, -jnp.inf, logits), jnp.where(pending == token, -1, pending)

        pending = jnp.where(applies & self.reached & self.is_last, self.token_ids, -1)
        return lax.while_loop(lambda carry: carry[1].max() >= 0, one_pass, (logits, pending))[0]
