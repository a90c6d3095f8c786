"""The thinking budget: once a request has thought for so many tokens, the end of its thinking is forced.

The count moves on with each sampled token, so it is exact in the middle of drafts and before the host has seen them.
The markers are data, so that the programs can be compiled without the tokenizer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vllm_ironwood.model.shapes import Shapes
from vllm_ironwood.runner.device.sampling.metadata import INT32_MAX
from vllm_ironwood.runner.device.sampling.top import pick
from vllm_ironwood.runner.device.sampling.words import Words
from vllm_ironwood.specs import MAX_MARKER_TOKENS, ThinkingMarkers

NOT_THINKING = -1
PADDING, START, END, FORCED_END = range(4)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Thinking:
    """The arrays are JAX's or NumPy's."""

    budget: Any  # i32[seqs, 1]
    thought: Any  # i32[seqs, 1]: the tokens since the start marker, those in the prompt too
    markers: Words
    kinds: Any  # beside each token of `markers`, the marker that it belongs to

    @classmethod
    def abstract(cls, shapes: Shapes, seqs: int) -> "Thinking":
        column = shapes.array(seqs, 1, dtype=jnp.int32)
        markers = Words.abstract(shapes, seqs, capacity=MAX_MARKER_TOKENS)
        return cls(column, column, markers, kinds=markers.token_ids)

    @classmethod
    def of(cls, budget: int | None, token_ids: Sequence[int], markers: ThinkingMarkers) -> "Thinking":
        """One request's, after its prompt and whatever it has generated."""
        tokens = np.concatenate([np.full(MAX_MARKER_TOKENS, -1), token_ids])
        start = _last_index(tokens, markers.start)
        is_thinking = all(start > _last_index(tokens, end) for end in (markers.end, markers.tool_call) if end)
        thought = len(tokens) - start - len(markers.start) if is_thinking else NOT_THINKING
        lengths = list(map(len, markers))
        kinds = np.repeat([START, END, FORCED_END, END, PADDING], [*lengths, MAX_MARKER_TOKENS - sum(lengths)])
        return cls(
            budget=np.array([[INT32_MAX if budget is None else min(budget, INT32_MAX)]], np.int32),
            thought=np.array([[thought]], np.int32),
            markers=Words.of([marker for marker in markers if marker], output=token_ids, capacity=MAX_MARKER_TOKENS),
            kinds=kinds[None].astype(np.int32),
        )

    def forced_tokens(self) -> Array:
        """i32[seqs, 1]: each request's next token, or -1 where it is free. A marker that is begun is continued."""
        reached = jnp.where(self.markers.reached & (self.kinds == FORCED_END), jnp.arange(MAX_MARKER_TOKENS), 0)
        token = pick(self.markers.token_ids, reached.max(axis=1, keepdims=True))
        return jnp.where(self.thought >= self.budget, token, -1)

    def after(self, tokens: Array, *, sampled: Array) -> "Thinking":
        """tokens: i32[seqs, 1], which count where `sampled`."""
        completed = self.markers.reached & self.markers.is_last & (self.markers.token_ids == tokens)
        starts, ends = ((completed & (self.kinds == kind)).any(axis=1, keepdims=True) for kind in (START, END))
        goes_on = (self.thought != NOT_THINKING) & ~ends
        thought = jnp.select([~sampled, starts, goes_on], [self.thought, 0, self.thought + 1], NOT_THINKING)
        return replace(self, thought=thought, markers=self.markers.after(tokens, sampled=sampled))


def _last_index(tokens: np.ndarray, marker: Sequence[int]) -> int:
    windows = np.lib.stride_tricks.sliding_window_view(tokens, len(marker))
    return int(np.flatnonzero((windows == marker).all(axis=1)).max(initial=-1))
