"""The sum of each token's rows in plain JAX: the definition."""

import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.specs import LANES

HIGH_HALF = 0xFFFF0000


def pack_rows(rows: Array) -> Array:
    """Round f32[rows, hidden] to bfloat16, as u32[rows, hidden / 2]. A line of words holds two blocks of 128 columns.

    In a bfloat16 array two rows share each word, so no DMA could fetch just one of them.
    """
    bits = lax.bitcast_convert_type(rows.astype(jnp.bfloat16).astype(jnp.float32), jnp.uint32)
    blocks = jnp.split(bits, rows.shape[1] // LANES, axis=1)
    return jnp.concatenate([low >> 16 | high for low, high in zip(blocks[::2], blocks[1::2], strict=True)], axis=1)


def unpack_words(words: Array) -> tuple[Array, Array]:
    """The float32 values of the earlier block of columns, and of the later one."""
    low, high = words << 16, words & jnp.uint32(HIGH_HALF)
    return lax.bitcast_convert_type(low, jnp.float32), lax.bitcast_convert_type(high, jnp.float32)


def row_sum(words: Array, *, places: Array) -> Array:
    """Return bf16[tokens, hidden], summed in float32.

    words: from `pack_rows`; places: i32[top_k, tokens], each token's rows, or -1 for none.
    """

    def add(total: Array, place: Array) -> tuple[Array, None]:
        rows = jnp.stack(unpack_words(words[place].reshape(len(place), -1, LANES)), axis=2).reshape(total.shape)
        return total + jnp.where(place[:, None] >= 0, rows, 0), None

    zeros = jnp.zeros((places.shape[1], 2 * words.shape[1]), jnp.float32)
    return lax.scan(add, zeros, places)[0].astype(jnp.bfloat16)
