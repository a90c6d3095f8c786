"""The delta rule over one chunk of tokens, as matrix products.

With S the state before the chunk, c[i] the decay from its start through token i, and d[i, j] = beta[j] times the decay
after token j through token i, the errors e, of which beta * e are the corrected values, solve a triangular system:

    (I + strictly_lower(K K^T * d)) e = V - c K S
    out = c Q S + lower(Q K^T * d) e
    S' = c[-1] S + (K^T * d[-1]) e
"""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


def advance_chunk(
    state: Array,  # f32[value_heads, key_dim, value_dim]
    q: Array,  # [key_heads, tokens, key_dim], in the type that the matrix unit is to be given
    k: Array,  # [key_heads, tokens, key_dim], likewise
    v: Array,  # f32[value_heads, tokens, value_dim]
    *,
    log_decay: Array,  # f32[value_heads, 1, tokens]
    beta: Array,  # f32[value_heads, 1, tokens]
) -> tuple[Array, Array]:
    """Return the outputs and the state after the chunk. A token with zero `log_decay` and `beta` changes nothing."""
    dtype = q.dtype
    row, column = _indices(q.shape[1])

    def per_value_head(x: Array) -> Array:
        return jnp.repeat(x, len(v) // len(k), axis=0)

    from_start, between = _decays(log_decay, dtype)
    between = between * beta
    queries_and_keys = jnp.concatenate([q, k], axis=1)
    k_columns = k.swapaxes(1, 2)
    qk, kk = jnp.split(_dot(queries_and_keys, k_columns), 2, axis=1)
    inverse = invert_unit_lower(per_value_head(jnp.where(row > column, -kk, 0)) * between, dtype)

    q_read, k_read = jnp.split(_dot(per_value_head(queries_and_keys), state.astype(dtype)), 2, axis=1)
    errors = _dot(inverse, (v - from_start * k_read).astype(dtype)).astype(dtype)
    to_outputs = per_value_head(jnp.where(row >= column, qk, 0)) * between
    to_state = per_value_head(k_columns.astype(jnp.float32)) * between[:, -1:]
    out, change = jnp.split(_dot(jnp.concatenate([to_outputs, to_state], axis=1).astype(dtype), errors), 2, axis=1)
    return from_start * q_read + out, from_start[:, -1:] * state + change


def invert_unit_lower(below: Array, dtype: DTypeLike) -> Array:
    """(I - below)^-1 for a stack of strictly lower triangular matrices, by Gauss-Jordan elimination in blocks.

    Diagonal blocks hold their own inverses, and double in size with each product; what lies under them is eliminated
    along. For unit keys no entry ever exceeds 1, whereas the powers in a Neumann series reach 1e36 when keys repeat.
    """
    size = below.shape[-1]
    row, column = _indices(size)
    identity = (row == column).astype(dtype)
    x = jnp.where(row == column, identity, below.astype(dtype))
    for level in range(size.bit_length() - 1):
        joins_two_blocks = ((row ^ column) >> level == 1) & (row > column)
        x = _dot(jnp.where(joins_two_blocks, 0, x), jnp.where(joins_two_blocks, x, identity)).astype(dtype)
    return x


def _decays(log_decay: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """The decay through token i from the chunk's start, [heads, i, 1], and from after token j <= i, [heads, i, j]."""
    heads, _, tokens = log_decay.shape
    row, column = _indices(tokens)
    # Each span is summed by itself. A difference of running sums would lose small decays that follow a huge one.
    through = jnp.where(column <= row, log_decay * math.log2(math.e), 0)
    after = jnp.broadcast_to((row > column).astype(dtype), (heads, tokens, tokens))
    return jnp.exp2(through.sum(axis=2, keepdims=True)), jnp.exp2(_dot(through.astype(dtype), after))


def _indices(size: int) -> tuple[Array, Array]:
    return lax.broadcasted_iota(jnp.int32, (size, size), 0), lax.broadcasted_iota(jnp.int32, (size, size), 1)


def _dot(a: Array, b: Array) -> Array:
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum("hij,hjk->hik", a, b, precision=precision, preferred_element_type=jnp.float32)
