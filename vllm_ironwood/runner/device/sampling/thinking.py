"""The thinking budget: once a request has thought for so many tokens, the end of its thinking is forced.

The count moves on with each sampled token, so it is exact in the middle of drafts and before the host has seen them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vllm_ironwood.model.shapes import Shapes
from vllm_ironwood.runner.device.sampling.metadata import INT32_MAX
from vllm_ironwood.specs import ThinkingMarkers

NOT_THINKING = -1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Thinking:
    """The arrays are JAX's or NumPy's."""

    budget: Any  # i32[seqs, 1]
    thought: Any  # i32[seqs, 1]: the tokens since the start marker, those in the prompt too
    recent: Any  # i32[seqs, longest marker]: the last tokens
    markers: ThinkingMarkers = field(metadata={"static": True})

    @classmethod
    def abstract(cls, shapes: Shapes, seqs: int, markers: ThinkingMarkers) -> "Thinking":
        column = shapes.array(seqs, 1, dtype=jnp.int32)
        return cls(column, column, shapes.array(seqs, markers.longest, dtype=jnp.int32), markers)

    @classmethod
    def of(cls, budget: int | None, token_ids: Sequence[int], markers: ThinkingMarkers) -> "Thinking":
        """One request's, after its prompt and whatever it has generated."""
        tokens = np.concatenate([np.full(markers.longest, -1), token_ids]).astype(np.int32)
        start = _last_index(tokens, markers.start)
        is_thinking = start > _last_index(tokens, markers.end)
        thought = len(tokens) - start - len(markers.start) if is_thinking else NOT_THINKING
        budget = INT32_MAX if budget is None else min(budget, INT32_MAX)
        recent = tokens[None, -markers.longest :]
        return cls(np.array([[budget]], np.int32), np.array([[thought]], np.int32), recent, markers)

    def forced_tokens(self) -> Array:
        """i32[seqs, 1]: each request's next token, or -1 where it is free."""
        marker = self.markers.forced_end
        token = jnp.int32(marker[0])
        for done in range(1, len(marker)):
            token = jnp.where(_ends_with(self.recent, marker[:done]), marker[done], token)
        return jnp.where(self.thought >= self.budget, token, -1)

    def after(self, tokens: Array, *, sampled: Array) -> "Thinking":
        """tokens: i32[seqs, 1], which count where `sampled`."""
        recent = jnp.concatenate([self.recent[:, 1:], tokens], axis=1)
        goes_on = (self.thought != NOT_THINKING) & ~_ends_with(recent, self.markers.end)
        thought = jnp.select([_ends_with(recent, self.markers.start), goes_on], [0, self.thought + 1], NOT_THINKING)
        return replace(
            self, thought=jnp.where(sampled, thought, self.thought), recent=jnp.where(sampled, recent, self.recent)
        )


def _ends_with(recent: Array, marker: Sequence[int]) -> Array:
    return (recent[:, -len(marker) :] == jnp.array(marker)).all(axis=1, keepdims=True)


def _last_index(tokens: np.ndarray, marker: Sequence[int]) -> int:
    windows = np.lib.stride_tricks.sliding_window_view(tokens, len(marker))
    return int(np.flatnonzero((windows == marker).all(axis=1)).max(initial=-1))
