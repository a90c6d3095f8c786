"""Draws a token by the Gumbel-max method, in two stages: a group of tokens by its total mass, then one of its members.

That needs noise for about 2,000 groups and 128 members instead of 248,320 tokens. The noise is a function of the seed
and the position alone, so a request's text depends neither on its batch nor on the number of devices.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.model.vocabulary import own_token_ids
from vllm_ironwood.parallel.mesh import ALL_AXES
from vllm_ironwood.runner.device.sampling.metadata import SamplingMetadata
from vllm_ironwood.runner.device.sampling.top import by_group, members, pick
from vllm_ironwood.specs import LANES


def draw(logits: Array, metadata: SamplingMetadata, *, peak: Array, cutoff: Array, positions: Array) -> Array:
    """logits: f32[seqs, slice]; `peak` and `cutoff`: a request's largest, and its least to draw. Gives i32[seqs, 1]."""

    def scores(logits: Array) -> Array:
        return jnp.where(logits >= cutoff, (logits - peak) / metadata.temperature, -jnp.inf)

    own_groups = logits.shape[1] // LANES
    first_id = own_token_ids(logits.shape[1])[0]
    noise = _noise(metadata, positions, count=LANES + own_groups * lax.axis_size(ALL_AXES))
    group_noise = lax.dynamic_slice_in_dim(noise, LANES + first_id // LANES, own_groups, axis=1)

    group_scores = jnp.log(by_group(jnp.sum, jnp.exp(scores(logits)))) + group_noise
    group = group_scores.argmax(axis=1, keepdims=True)
    token = first_id + LANES * group + (scores(members(logits, group)) + noise[:, :LANES]).argmax(axis=1, keepdims=True)

    bests, tokens = lax.all_gather((group_scores.max(axis=1, keepdims=True), token), ALL_AXES, axis=1, tiled=True)
    return pick(tokens, bests.argmax(axis=1, keepdims=True))


def _noise(metadata: SamplingMetadata, positions: Array, *, count: int) -> Array:
    def for_request(seed: Array, position: Array) -> Array:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        return jax.random.gumbel(jax.random.fold_in(key, position), (count,))

    seeds = jnp.concatenate([metadata.seed_high, metadata.seed_low], axis=1).view(jnp.uint32)
    return jax.vmap(for_request)(seeds, positions[:, 0])
