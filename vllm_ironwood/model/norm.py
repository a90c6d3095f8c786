"""Root-mean-square normalisation."""

import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.specs import SUBLANES


def rms_norm(scale: Array, x: Array, *, eps: float) -> Array:
    """Normalise the last axis and multiply by `scale`. The result is float32."""
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * scale


def centred_norm(weight: Array, x: Array, *, eps: float) -> Array:
    """Qwen3.5's usual norm, whose weight is stored as its distance from one. The result has x's type."""
    return rms_norm(1 + weight, x, eps=eps).astype(x.dtype)


def input_norm(weight: Array, x: Array, *, eps: float) -> Array:
    """`centred_norm` on the way into a mixer or a feed-forward, which then sees zeros for NaN and infinity.

    In a page or a state they would reach earlier tokens too, since a weight of zero does not hide them. The residual
    stream keeps them, so their own token still comes out as not finite, and fails its request if it is accepted.
    """
    return centred_norm(weight, jnp.where(jnp.isfinite(x), x, 0), eps=eps)


def by_head(x: Array, head_dim: int) -> Array:
    """[tokens, heads * head_dim] as [tokens / 8, 8, heads, head_dim].

    A TPU stores 8 tokens to a tile. With them on an axis of their own, XLA leaves the tiles as they are.
    """
    return x.reshape(len(x) // SUBLANES, SUBLANES, -1, head_dim)
