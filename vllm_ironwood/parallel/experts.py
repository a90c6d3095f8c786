"""Expert parallelism: every device sees every token, runs its own experts, and sends the sums home."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.costs.dispatch import Exchange
from vllm_ironwood.costs.experts import micro_batch_tokens
from vllm_ironwood.kernels.experts.tokens import RoutedTokens, pack_tokens
from vllm_ironwood.kernels.experts.weights import ExpertWeights
from vllm_ironwood.kernels.select import Kernels
from vllm_ironwood.parallel.mesh import ALL_AXES
from vllm_ironwood.parallel.routes import route_to_experts


def run_experts(
    weights: ExpertWeights, x: Array, *, expert_ids: Array, shares: Array, layer: Array, kernels: Kernels
) -> Array:
    """Return the share-weighted sum over each token's experts, wherever they live. Call it inside `shard_map`.

    x: [tokens, hidden], this device's own; expert_ids: i32[tokens, top_k], counted over all devices, or -1 for a
    padding token, which gets zeros; shares: f32[tokens, top_k].
    """
    devices, as_fp8 = lax.axis_size(ALL_AXES), weights.gate.takes_fp8
    has_kernel = "all_to_all" not in kernels.references
    exchange = Exchange(
        has_kernel, kernels.chip, devices, len(x), x.shape[1], expert_ids.shape[1], x.dtype.itemsize, as_fp8
    )
    if exchange.prefers_all_to_all:
        return route_to_experts(weights, x, expert_ids=expert_ids, shares=shares, layer=layer, kernels=kernels)
    first_expert = lax.axis_index(ALL_AXES) * weights.local_experts

    def gather(x: Array, expert_ids: Array, shares: Array) -> RoutedTokens:
        own = pack_tokens(x, expert_ids=expert_ids, shares=shares, as_fp8=as_fp8)
        return replace(own, words=kernels.all_gather(own.words, axes=ALL_AXES))

    size = micro_batch_tokens(kernels.chip, own_tokens=len(x), devices=devices)
    parts = [slice(start, start + size) for start in range(0, len(x), size)]
    waiting, sums = [gather(x[part], expert_ids[part], shares[part]) for part in parts], []
    while waiting:
        partial = kernels.routed_experts(weights, waiting.pop(0), first_expert=first_expert, layer=layer)
        if waiting:  # XLA would otherwise wait for the next part before it starts the experts on this one
            partial, waiting[0] = lax.optimization_barrier((partial, waiting[0]))
        sums.append(kernels.reduce_scatter(partial, axes=ALL_AXES))
    return jnp.concatenate(sums)


def run_own_experts(
    weights: ExpertWeights, x: Array, *, expert_ids: Array, shares: Array, layer: Array, kernels: Kernels
) -> Array:
    """This device's part of that sum, where every device has all tokens already."""

    def pack(x: Array, expert_ids: Array, shares: Array) -> RoutedTokens:
        return pack_tokens(x, expert_ids=expert_ids, shares=shares, as_fp8=weights.gate.takes_fp8)

    # The kernel sizes its tiles for one device of as many as there are messages.
    messages = math.gcd(lax.axis_size(ALL_AXES), len(x))
    tokens = jax.vmap(pack)(*(array.reshape(messages, -1, array.shape[1]) for array in (x, expert_ids, shares)))
    first_expert = lax.axis_index(ALL_AXES) * weights.local_experts
    return kernels.routed_experts(weights, tokens.joined(), first_expert=first_expert, layer=layer)
