"""The largest logits of a vocabulary that is spread over the devices."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from vllm_ironwood.model.vocabulary import own_token_ids
from vllm_ironwood.parallel.mesh import ALL_AXES
from vllm_ironwood.specs.tiles import LANES, SUBLANES


def by_group(reduce: Callable[..., Array], logits: Array) -> Array:
    """Reduce each group of LANES tokens: [rows, slice] to [rows, groups]."""
    return reduce(_tiles(logits), axis=3).swapaxes(1, 2).reshape(len(logits), -1)


def members(logits: Array, groups: Array) -> Array:
    """The logits of some of each row's groups, i32[rows, n], as [rows, n * LANES]."""
    _, count, height, _ = (tiles := _tiles(logits)).shape
    tile, row = jnp.divmod(jnp.arange(len(logits))[:, None], height)
    return tiles.reshape(-1, LANES)[(tile * count + groups) * height + row].reshape(len(logits), -1)


def _tiles(logits: Array) -> Array:
    """[rows / 8, groups, 8, LANES], which is the order that a TPU stores them in. Any other would cost two copies."""
    logits = with_layout_constraint(logits, Layout(major_to_minor=(0, 1)))
    return logits.reshape(-1, math.gcd(len(logits), SUBLANES), logits.shape[1] // LANES, LANES).swapaxes(1, 2)


def top_logits(logits: Array, count: int, *, named: int) -> tuple[Array, Array]:
    """Return each row's `count` largest logits, falling, and the token ids of the first `named`, on all devices."""
    # The largest logits all lie in the groups that have the largest maxima, so only those groups are ranked.
    _, best_groups = lax.top_k(by_group(jnp.max, logits), min(count, logits.shape[1] // LANES))
    values, places = lax.top_k(members(logits, best_groups), count)
    group, member = jnp.divmod(places[:, :named], LANES)
    ids = own_token_ids(logits.shape[1])[0] + LANES * pick(best_groups, group) + member

    values, ids = lax.all_gather((values, ids), ALL_AXES, axis=1, tiled=True)
    values, places = lax.top_k(values, count)
    device, place = jnp.divmod(places[:, :named], count)
    return values, pick(ids, device * named + place)


def likeliest(logits: Array) -> Array:
    """Each row's token with the largest logit, i32[rows, 1], on all devices."""
    own = logits.max(axis=1, keepdims=True), own_token_ids(logits.shape[1])[0] + logits.argmax(axis=1, keepdims=True)
    values, ids = lax.all_gather(own, ALL_AXES, axis=1, tiled=True)
    return pick(ids, values.argmax(axis=1, keepdims=True))


def pick(table: Array, places: Array) -> Array:
    """table[row, places[row, i]]."""
    return jnp.take_along_axis(table, places, axis=1, mode="clip")
