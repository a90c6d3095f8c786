"""The largest logits of a vocabulary that is spread over the devices."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from vllm_ironwood.model.vocabulary import own_token_ids
from vllm_ironwood.parallel.mesh import ALL_AXES
from vllm_ironwood.specs import LANES, SUBLANES


def by_group(reduce: Callable[..., Array], logits: Array) -> Array:
    """Reduce each group of LANES tokens: [seqs, slice] to [seqs, groups]."""
    return reduce(_tiles(logits), axis=3).swapaxes(1, 2).reshape(len(logits), -1)


def members(logits: Array, groups: Array) -> Array:
    """The logits of some of each request's groups, i32[seqs, n], as [seqs, n * LANES]."""
    tiles = _tiles(logits)
    _, count, height, _ = tiles.shape
    tile, row = jnp.divmod(jnp.arange(len(logits))[:, None], height)
    return tiles.reshape(-1, LANES)[(tile * count + groups) * height + row].reshape(len(logits), -1)


def _tiles(logits: Array) -> Array:
    """[seqs / 8, groups, 8, LANES], which is the order that a TPU stores them in. Any other would cost two copies."""
    logits = with_layout_constraint(logits, Layout(major_to_minor=(0, 1)))
    return logits.reshape(-1, math.gcd(len(logits), SUBLANES), logits.shape[1] // LANES, LANES).swapaxes(1, 2)


def top_logits(logits: Array, count: int, *, named: int) -> tuple[Array, Array]:
    """Each request's `count` largest logits, falling, and the token ids of the first `named`, on all devices."""
    # The largest logits all lie in the groups that have the largest maxima, so only those groups are ranked.
    _, best_groups = lax.top_k(by_group(jnp.max, logits), min(count, logits.shape[1] // LANES))
    values, columns = lax.top_k(members(logits, best_groups), count)
    group, member = jnp.divmod(columns[:, :named], LANES)
    ids = own_token_ids(logits.shape[1])[0] + LANES * pick(best_groups, group) + member

    values, ids = lax.all_gather((values, ids), ALL_AXES, axis=1, tiled=True)
    values, columns = lax.top_k(values, count)
    device, column = jnp.divmod(columns[:, :named], count)
    return values, pick(ids, device * named + column)


def likeliest(logits: Array) -> Array:
    """Each request's token with the largest logit, i32[seqs, 1], on all devices."""
    value = logits.max(axis=1, keepdims=True)
    token = own_token_ids(logits.shape[1])[0] + logits.argmax(axis=1, keepdims=True)
    values, ids = lax.all_gather((value, token), ALL_AXES, axis=1, tiled=True)
    return pick(ids, values.argmax(axis=1, keepdims=True))


def pick(table: Array, columns: Array) -> Array:
    """table[row, columns[row, i]]."""
    return jnp.take_along_axis(table, columns, axis=1, mode="clip")
