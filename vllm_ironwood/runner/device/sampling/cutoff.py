"""min-p, top-k and top-p, in vLLM's order, as one cutoff per request: the smallest logit that may be drawn.

A small top-k is answered from the request's largest logits. Any other request searches the bits of the cutoff, one
pass over the logits each. Which way a request takes depends on its own parameters alone, never on the batch.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.parallel.mesh import ALL_AXES
from vllm_ironwood.runner.device.sampling.metadata import SamplingMetadata
from vllm_ironwood.runner.device.sampling.top import pick

SIGN_BIT = 2**31


def cutoff(logits: Array, top: Array, metadata: SamplingMetadata, *, draws: Array) -> Array:
    """`top` holds each request's largest logits, falling. The result is [seqs, 1], and is right where `draws`."""
    peak = top[:, :1]
    small_k = (metadata.top_k > 0) & (metadata.top_k <= top.shape[1])

    def mass(values: Array, floor: Array) -> Array:
        return jnp.where(values >= floor, jnp.exp((values - peak) / metadata.temperature), 0)

    def search_top_k() -> Array:
        return _search(lambda trial: _total(logits >= trial), goal=metadata.top_k)

    def search_top_p() -> Array:
        goal = metadata.top_p * _total(mass(logits, floor))
        return _search(lambda trial: _total(mass(logits, jnp.maximum(floor, trial))), goal=goal)

    floor = peak + metadata.temperature * jnp.log(metadata.min_p)
    floor = jnp.where(small_k, jnp.maximum(floor, pick(top, metadata.top_k - 1)), floor)
    floor = _raise(floor, search_top_k, where=draws & ~small_k & (metadata.top_k > 0))
    floor = _raise(floor, search_top_p, where=draws & ~small_k & (metadata.top_p < 1))

    running = jnp.cumsum(mass(top, floor), axis=1)
    completes_nucleus = jnp.where(running >= metadata.top_p * running[:, -1:], top, -jnp.inf).max(axis=1, keepdims=True)
    floor = jnp.where(small_k & (metadata.top_p < 1), jnp.maximum(floor, completes_nucleus), floor)
    return jnp.minimum(floor, peak)


def _raise(floor: Array, search: Callable[[], Array], *, where: Array) -> Array:
    """A search runs only in the steps where some request needs it. It gives NaN where nothing is filtered out."""
    return lax.cond(where.any(), lambda: jnp.where(where, jnp.fmax(floor, search()), floor), lambda: floor)


def _total(values: Array) -> Array:
    return lax.psum(values.sum(axis=1, keepdims=True), ALL_AXES)


def _search(amount_from: Callable[[Array], Array], *, goal: Array) -> Array:
    """The largest float32 from which on the amount still reaches `goal`."""

    def try_bit(bit: Array, key: Array) -> Array:
        trial = key | (jnp.uint32(SIGN_BIT) >> bit.astype(jnp.uint32))
        return jnp.where(amount_from(_float_of(trial)) >= goal, trial, key)

    return _float_of(lax.fori_loop(0, 32, try_bit, jnp.zeros(goal.shape, jnp.uint32)))


def _float_of(key: Array) -> Array:
    """The float32 values in rising order, as `key` rises."""
    sign = jnp.uint32(SIGN_BIT)
    return jnp.where(key >= sign, key - sign, ~key).view(jnp.float32)
