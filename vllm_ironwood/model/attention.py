"""Gated grouped-query attention over the paged cache. Weights are stacked over the attention layers."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from vllm_ironwood.kernels.attention.cache import PagedCache
from vllm_ironwood.kernels.matrix import Matrix
from vllm_ironwood.model.norm import by_head, rms_norm
from vllm_ironwood.model.shapes import Shapes
from vllm_ironwood.model.step import Step
from vllm_ironwood.parallel.rank import add_up, all_rows
from vllm_ironwood.specs.model import ModelSpec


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

    @classmethod
    def abstract(cls, model: ModelSpec, shapes: Shapes) -> "AttentionWeights":
        layers, spec, shares = model.attention_layers, model.attention, shapes.shares()
        query_width, kv_width = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        return cls(
            query=shares.matrix("q_proj", layers, model.hidden, query_width),
            gate=shares.matrix("q_proj", layers, model.hidden, query_width),
            key=shares.matrix("k_proj", layers, model.hidden, kv_width),
            value=shares.matrix("v_proj", layers, model.hidden, kv_width),
            out=shares.matrix("o_proj", layers, query_width, model.hidden),
            query_norm=shapes.float32(layers, spec.head_dim),
            key_norm=shapes.float32(layers, spec.head_dim),
        )


def attention(
    weights: AttentionWeights, cache: PagedCache, x: Array, *, layer: Array, cache_layer: Array, step: Step
) -> tuple[Array, PagedCache]:
    """x and the result: [own rows, hidden]. `layer` indexes the weights, and `cache_layer` the pages."""
    project, x = partial(step.kernels.project, layer=layer), all_rows(x, step.kernels)
    q = _placed(weights.query_norm[layer], project(weights.query, x), step)
    k, v = keys_and_values(weights, x, layer=layer, step=step)
    mixed, cache = step.kernels.paged_attention(
        cache, q, k=k, v=v, page_table=step.page_table, layer=cache_layer, batch=step.batch
    )
    gate = jax.nn.sigmoid(project(weights.gate, x).astype(jnp.float32))
    return add_up(project(weights.out, (mixed * gate).astype(x.dtype)), step.kernels), cache


def keys_and_values(weights: AttentionWeights, x: Array, *, layer: Array, step: Step) -> tuple[Array, Array]:
    project = partial(step.kernels.project, layer=layer)
    return _placed(weights.key_norm[layer], project(weights.key, x), step), project(weights.value, x)


def _placed(norm: Array, flat: Array, step: Step) -> Array:
    """Normalise each head, and turn it to its token's position."""
    normed = rms_norm(1 + norm, by_head(flat, step.model.attention.head_dim), eps=step.model.norm_eps)
    return step.rotation.apply(normed).astype(flat.dtype).reshape(flat.shape)
