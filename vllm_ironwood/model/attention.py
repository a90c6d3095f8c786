"""Gated grouped-query attention over the paged cache. Weights are stacked over the attention layers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from vllm_ironwood.kernels import Matrix, PagedCache
from vllm_ironwood.model.norm import by_head, rms_norm
from vllm_ironwood.model.step import Step
from vllm_ironwood.parallel.rank import add_up, all_tokens


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttentionWeights:
    query: Matrix
    gate: Matrix
    key: Matrix
    value: Matrix
    out: Matrix
    query_norm: Array
    key_norm: Array
    key_scale: Matrix | None = None  # f32[layers, 1, kv_heads]: FP8 pages hold the keys divided by it
    value_scale: Matrix | None = None


def attention(
    weights: AttentionWeights, cache: PagedCache, x: Array, *, layer: Array, cache_layer: Array, step: Step
) -> tuple[Array, PagedCache]:
    """x and the result: [own tokens, hidden]. `layer` indexes the weights, and `cache_layer` the pages."""
    project = partial(step.project, layer=layer)
    x = all_tokens(x, step.kernels)
    q = _norm_and_rotate(weights.query_norm[layer], project(weights.query, x), step)
    q = _scaled(q, weights.key_scale, layer=layer).astype(x.dtype).reshape(len(x), -1)
    k, v = keys_and_values(weights, x, layer=layer, step=step)
    mixed, cache = step.kernels.paged_attention(
        cache, q, k=k, v=v, page_table=step.page_table, layer=cache_layer, batch=step.batch
    )
    gate = jax.nn.sigmoid(project(weights.gate, x).astype(jnp.float32))
    gated = _scaled(mixed, weights.value_scale, layer=layer) * gate
    return add_up(project(weights.out, gated.astype(x.dtype)), step.kernels), cache


def keys_and_values(weights: AttentionWeights, x: Array, *, layer: Array, step: Step) -> tuple[Array, Array]:
    """As they go into the pages."""
    project = partial(step.project, layer=layer)
    k = _norm_and_rotate(weights.key_norm[layer], project(weights.key, x), step)
    k = _scaled(k, weights.key_scale, layer=layer, by=jnp.divide).astype(x.dtype).reshape(len(x), -1)
    v = _scaled(project(weights.value, x), weights.value_scale, layer=layer, by=jnp.divide)
    return k, v.astype(x.dtype)


def _norm_and_rotate(norm: Array, flat: Array, step: Step) -> Array:
    """Normalise each head, and rotate it to its token's position. The result is f32[tokens, heads, head_dim]."""
    normed = rms_norm(1 + norm, by_head(flat, step.model.attention.head_dim), eps=step.model.norm_eps)
    return step.rotation.apply(normed)


def _scaled(x: Array, scales: Matrix | None, *, layer: Array, by: Callable[..., Array] = jnp.multiply) -> Array:
    """Apply each KV head's scale to the heads of x that go with it."""
    if scales is None:
        return x
    own = scales.values[layer, 0]
    return by(x.reshape(len(x), len(own), -1), own[:, None]).reshape(x.shape)
