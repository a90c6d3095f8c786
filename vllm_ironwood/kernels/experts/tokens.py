"""Tokens and their routing in one array of 32-bit words: what crosses the links, and what the kernel reads.

The array is made of lines of 128 words, and holds one message for each sender. A message is its tokens, each on a few
whole lines so that one DMA fetches it, and then their routing. Where n values fit in a word, a line holds n
consecutive blocks of 128 columns, the first in the low bits.
"""

import functools
import itertools
from dataclasses import dataclass, field, replace
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.kernels.matrix import FP8, round_to_fp8
from vllm_ironwood.specs import LANES, SUBLANES


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RoutedTokens:
    """The messages of one or more senders. Concatenating `words` concatenates the tokens."""

    NO_ROW: ClassVar[int] = 2**32 - 1  # a row of these words picks no expert

    words: Array  # u32[senders * message_lines, 128]
    sender_tokens: int = field(metadata={"static": True})
    hidden: int = field(metadata={"static": True})
    top_k: int = field(metadata={"static": True})
    dtype: jnp.dtype = field(metadata={"static": True})  # of the activations before any rounding
    is_fp8: bool = field(metadata={"static": True})

    @property
    def value_dtype(self) -> jnp.dtype:
        return jnp.dtype(FP8) if self.is_fp8 else self.dtype

    @property
    def token_lines(self) -> int:
        return -(-self.hidden * self.value_dtype.itemsize // (4 * LANES))

    @property
    def message_lines(self) -> int:
        routing_lines = -(-self.sender_tokens * (2 * self.top_k + 1) // LANES)
        return -(-(self.sender_tokens * self.token_lines + routing_lines) // SUBLANES) * SUBLANES

    @property
    def senders(self) -> int:
        return self.words.shape[0] // self.message_lines

    @property
    def count(self) -> int:
        return self.senders * self.sender_tokens

    def first_line(self, token: Array) -> Array:
        routing_lines = self.message_lines - self.sender_tokens * self.token_lines
        return token * self.token_lines + lax.div(token, self.sender_tokens) * routing_lines

    def token_words(self) -> Array:
        """Each token's lines side by side, u32[count, token_lines * 128]."""
        lines = self.words.reshape(-1, self.message_lines, LANES)[:, : self.sender_tokens * self.token_lines]
        return lines.reshape(self.count, -1)

    def unpack(self, lines: list[Array]) -> Array:
        """Turn the lines of some tokens, each u32[rows, 128], into their unscaled values, [rows, hidden]."""
        bits = 8 * self.value_dtype.itemsize
        blocks = [(words >> low).astype(f"uint{bits}") for words in lines for low in range(0, 32, bits)]
        return lax.bitcast_convert_type(jnp.concatenate(blocks, axis=1)[:, : self.hidden], self.value_dtype)

    def routing(self) -> tuple[Array, Array, Array]:
        """Expert ids, i32[top_k, count]; their weights, f32[top_k, count]; and the tokens' scales, f32[count]."""
        words = self._routing_words()
        floats = lax.bitcast_convert_type(words[self.top_k :], jnp.float32)
        return lax.bitcast_convert_type(words[: self.top_k], jnp.int32), floats[:-1], floats[-1]

    def as_rows(self) -> Array:
        """Each token's lines and then its routing, so that tokens can be sent one by one."""
        return jnp.concatenate([self.token_words(), pad_to_multiple(self._routing_words().T, LANES, axis=1)], axis=1)

    def from_rows(self, rows: Array) -> "RoutedTokens":
        """One message of such rows."""
        token_words, routing, _ = jnp.split(rows, [width := self.token_lines * LANES, width + 2 * self.top_k + 1], 1)
        return replace(self, words=_message(token_words, routing.T), sender_tokens=len(rows))

    def joined(self) -> "RoutedTokens":
        """Of messages that `vmap` has stacked."""
        return replace(self, words=self.words.reshape(-1, LANES))

    def _routing_words(self) -> Array:
        lines = self.words.reshape(-1, self.message_lines, LANES)[:, self.sender_tokens * self.token_lines :]
        fields = 2 * self.top_k + 1
        words = lines.reshape(self.senders, -1)[:, : fields * self.sender_tokens]
        return words.reshape(self.senders, fields, self.sender_tokens).swapaxes(0, 1).reshape(fields, self.count)


def pack_tokens(x: Array, *, expert_ids: Array, routing_weights: Array, as_fp8: bool) -> RoutedTokens:
    """Make one sender's message, from x: [tokens, hidden], and its routing, in i32 and f32[tokens, top_k]."""
    tokens, hidden = x.shape
    values, scales = round_to_fp8(x) if as_fp8 else (x, jnp.ones((tokens, 1), jnp.float32))
    routing = jnp.concatenate(
        [lax.bitcast_convert_type(part.T, jnp.uint32) for part in (expert_ids, routing_weights, scales)]
    )
    return RoutedTokens(_message(_pack_words(values), routing), tokens, hidden, expert_ids.shape[1], x.dtype, as_fp8)


def _message(token_words: Array, routing: Array) -> Array:
    routing_lines = pad_to_multiple(routing.reshape(-1), LANES, axis=0).reshape(-1, LANES)
    return pad_to_multiple(jnp.concatenate([token_words.reshape(-1, LANES), routing_lines]), SUBLANES, axis=0)


def _pack_words(values: Array) -> Array:
    # Shifting blocks of columns costs XLA a fifth of what a bitcast between widths does, which interleaves them.
    bits = 8 * values.dtype.itemsize
    per_word = 32 // bits
    values = lax.bitcast_convert_type(pad_to_multiple(values, per_word * LANES, axis=1), f"uint{bits}")
    blocks = jnp.split(values, values.shape[1] // LANES, axis=1)
    shifted = [block.astype(jnp.uint32) << (index % per_word * bits) for index, block in enumerate(blocks)]
    lines = [functools.reduce(jnp.bitwise_or, line) for line in itertools.batched(shifted, per_word)]
    return jnp.concatenate(lines, axis=1)


def pad_to_multiple(array: Array, multiple: int, *, axis: int, value: int = 0) -> Array:
    padding = [(0, -size % multiple if index == axis else 0) for index, size in enumerate(array.shape)]
    return jnp.pad(array, padding, constant_values=value)
