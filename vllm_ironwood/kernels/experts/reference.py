"""The routed experts in plain JAX: the definition."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.kernels.experts.tokens import RoutedTokens
from vllm_ironwood.kernels.experts.weights import ExpertWeights
from vllm_ironwood.kernels.matrix import Matrix, round_to_fp8

# An expert takes its tokens this many at a time, so that the work follows the routing while shapes stay static.
TILE_TOKENS = 64


def routed_experts(weights: ExpertWeights, tokens: RoutedTokens, *, first_expert: Array, layer: Array) -> Array:
    """Return each token's weighted sum over those of its experts that are here, [tokens.count, hidden].

    `weights` holds the experts from `first_expert` on. A token that picked none of them gets zeros, whatever it holds.
    """
    words = tokens.token_words()
    expert_ids, routing_weights, scales = tokens.routing()

    def add_expert(expert: Array, total: Array) -> Array:
        picked = expert_ids == first_expert + expert
        weight = jnp.where(picked, routing_weights, 0).sum(axis=0)
        is_member = picked.any(axis=0)
        members = jnp.flatnonzero(is_member, size=tokens.count + TILE_TOKENS, fill_value=tokens.count)

        def add_tile(step: Array, total: Array) -> Array:
            tile = lax.dynamic_slice_in_dim(members, step * TILE_TOKENS, TILE_TOKENS)
            x = tokens.unpack(jnp.split(words[tile], tokens.token_lines, axis=1))
            y = _swiglu(jax.tree.map(lambda stack: stack[layer, expert], weights), x, scales=scales[tile, None])
            return total.at[tile].add(weight[tile, None] * y, mode="drop")

        return lax.fori_loop(0, -(-is_member.sum() // TILE_TOKENS), add_tile, total)

    total = jnp.zeros((tokens.count, tokens.hidden), jnp.float32)
    return lax.fori_loop(0, weights.local_experts, add_expert, total).astype(tokens.dtype)


def _swiglu(expert: ExpertWeights, x: Array, *, scales: Array) -> Array:
    """One expert on x * scales. All is float32, but for the intermediate, which is rounded as x was."""
    inner = jax.nn.silu(_multiply(x, expert.gate) * scales) * (_multiply(x, expert.up) * scales)
    inner, inner_scales = round_to_fp8(inner) if expert.down.takes_fp8 else (inner.astype(x.dtype), 1.0)
    return _multiply(inner, expert.down) * inner_scales


def _multiply(x: Array, matrix: Matrix) -> Array:
    """x @ matrix.decode(). Scaling the products instead lets a TPU multiply narrow types exactly, in one pass."""
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    matrix = matrix.unpacked()
    x = x.astype(jnp.float32)
    values = matrix.values.astype(jnp.float32)
    if matrix.scales is None:
        return jnp.dot(x, values, precision=precision)
    groups, blocks = matrix.scales.shape
    x = x.reshape(len(x), groups, -1)
    values = values.reshape(groups, -1, values.shape[1])
    products = jnp.einsum("rgi,gio->gro", x, values, precision=precision)
    return (products * jnp.repeat(matrix.scales, values.shape[2] // blocks, axis=1)[:, None]).sum(axis=0)
