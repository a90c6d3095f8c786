"""Vision attention in plain JAX: the definition. Queries go a few at a time, so memory is linear in the patches."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.costs.vision import VISION_QUERIES


def vision_attention(q: Array, *, k: Array, v: Array, starts: Array, ends: Array) -> Array:
    """q and the result: [queries, heads, head_dim]; k and v: [keys, heads, head_dim].

    Query i sees the keys starts[i]:ends[i]. One that sees none is padding, and gets zeros.
    """
    precision = lax.Precision.HIGHEST if q.dtype == jnp.float32 else None
    key = jnp.arange(len(k))
    v = jnp.where(jnp.isfinite(v), v, 0)  # or a zero weight would still pass a NaN on

    def attend(q: Array, starts: Array, ends: Array) -> Array:
        sees = (starts[:, None] <= key) & (key < ends[:, None])
        scores = jnp.einsum("qhd,khd->hqk", q, k, precision=precision, preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(scores / math.sqrt(q.shape[-1]), where=sees)
        return jnp.einsum("hqk,khd->qhd", weights, v.astype(jnp.float32), precision=precision).astype(q.dtype)

    def unless_padding(some: tuple[Array, Array, Array]) -> Array:
        return lax.cond((some[1] < some[2]).any(), attend, lambda q, *_: jnp.zeros_like(q), *some)

    size = math.gcd(len(q), VISION_QUERIES)
    return lax.map(unless_padding, tuple(x.reshape(-1, size, *x.shape[1:]) for x in (q, starts, ends))).reshape(q.shape)
