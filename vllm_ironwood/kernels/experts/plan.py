"""Which tokens make up each tile, found without a sort.

Lay a batch's tokens out in lines of 128. An expert's members are numbered down the first lane, then down the second,
and so on, and each run of `rows` numbers is a tile. XLA only counts members. The kernel finds the member that has a
given number in two steps, its lane and then its line, for all rows of a tile at once.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.costs.experts import ExpertTiles
from vllm_ironwood.kernels.experts.tokens import RoutedTokens, pad_to_multiple
from vllm_ironwood.specs import LANES, SUBLANES


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Routing:
    """The routing, with each batch's tokens in lines. Inside the kernel it is one batch's."""

    experts: Array  # i32[batches, top_k, lines, 128], counted from this device's first
    routing_weights: Array  # f32[batches, top_k, lines, 128]
    scales: Array  # f32[batches, lines, 128]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TileList:
    """The tiles of all groups in order. A group is one expert in one batch."""

    starts: Array  # i32[groups + 1]: group g owns tiles starts[g]:starts[g + 1]
    groups: Array  # i32[tiles]: each tile's group, and the last group for those past the end


def lay_out_routing(tokens: RoutedTokens, *, first_expert: Array, tiles: ExpertTiles) -> Routing:
    def in_lines(array: Array, *, padding: int) -> Array:
        array = array.reshape(*array.shape[:-1], -1, tiles.batch_tokens)
        array = pad_to_multiple(array, SUBLANES * LANES, axis=array.ndim - 1, value=padding)
        return jnp.moveaxis(array.reshape(*array.shape[:-1], -1, LANES), -3, 0)

    expert_ids, routing_weights, scales = tokens.routing()
    experts = in_lines(expert_ids - first_expert, padding=-1)
    return Routing(experts, in_lines(routing_weights, padding=0), in_lines(scales, padding=0))


def list_tiles(routing: Routing, *, local_experts: int, tiles: ExpertTiles) -> TileList:
    is_member = _picks(routing, local_experts).any(axis=2)
    counts = -(-is_member.sum(axis=(2, 3)).reshape(-1) // tiles.rows)
    starts = jnp.where(jnp.tri(len(counts) + 1, len(counts), -1, bool), counts, 0).sum(axis=1)
    # The kernel plans eight tiles at a time, so it looks a little past the last.
    listed = jnp.arange(len(routing.experts) * tiles.batch_tiles + SUBLANES)
    return TileList(starts, (starts[1:-1] <= listed[:, None]).sum(axis=1))


def find_places(routing: Routing, tile_list: TileList, *, local_experts: int, tiles: ExpertTiles) -> Array:
    """The inverse of `find_members`: each choice's row among all tiles, or -1, as i32[top_k, tokens]."""
    picks = _picks(routing, local_experts)
    is_member = picks.any(axis=2).astype(jnp.float32)
    line_ends = _lower_triangle(is_member.shape[2]) @ is_member
    in_lane = line_ends[:, :, -1:]
    lane_starts = in_lane @ _lower_triangle(LANES).T - in_lane
    first_rows = tile_list.starts[:-1].reshape(-1, local_experts, 1, 1) * tiles.rows
    row_ends = first_rows + (lane_starts + line_ends).astype(jnp.int32)
    places = jnp.where(picks, row_ends[:, :, None], 0).sum(axis=1) - 1
    places = places.reshape(*places.shape[:2], -1)[:, :, : tiles.batch_tokens]
    return places.swapaxes(0, 1).reshape(places.shape[1], -1)


def find_members(routing: Routing, *, expert: Array, first: Array, count: int) -> list[Array]:
    """Return the tokens, routing weights and scales of `expert`'s members from number `first` on, each [1, count].

    `count` is a multiple of 128. Past the last member the token is -1, and the rest means nothing.
    """
    picked = routing.experts == expert
    is_member = picked.any(axis=0).astype(jnp.float32)
    routing_weights = jnp.where(picked, routing.routing_weights, 0).sum(axis=0)
    line_ends = jnp.dot(_lower_triangle(len(is_member)), is_member).astype(jnp.int32)  # members so far in the lane
    lane_ends = (_lower_triangle(LANES) * _sum_lines(is_member)).sum(axis=1, keepdims=True).astype(jnp.int32)

    def find(numbers: Array) -> tuple[Array, Array, Array]:
        is_earlier = lane_ends <= numbers
        lane = _sum_lines(is_earlier.astype(jnp.int32))
        number_in_lane = numbers - jnp.where(is_earlier, lane_ends, 0).max(axis=0, keepdims=True)
        line = _sum_lines((_take_lanes(line_ends, lane) <= number_in_lane).astype(jnp.int32))
        is_line = lax.broadcasted_iota(jnp.int32, is_member.shape, 0) == line
        weight, scale = (
            _sum_lines(jnp.where(is_line, _take_lanes(a, lane), 0)) for a in (routing_weights, routing.scales)
        )
        return jnp.where(lane < LANES, line * LANES + lane, -1), weight, scale

    found = [find(first + offset + lax.broadcasted_iota(jnp.int32, (1, LANES), 1)) for offset in range(0, count, LANES)]
    return [jnp.concatenate(parts, axis=1) for parts in zip(*found, strict=True)]


def _picks(routing: Routing, local_experts: int) -> Array:
    """bool[batches, local_experts, top_k, lines, 128]."""
    return routing.experts[:, None] == jnp.arange(local_experts)[:, None, None, None]


def _sum_lines(array: Array) -> Array:
    return array.sum(axis=0, keepdims=True)


def _take_lanes(array: Array, lanes: Array) -> Array:
    lanes = jnp.broadcast_to(jnp.minimum(lanes, LANES - 1), array.shape)
    return jnp.take_along_axis(array, lanes, axis=1, mode="promise_in_bounds")


def _lower_triangle(size: int) -> Array:
    row, column = (lax.broadcasted_iota(jnp.int32, (size, size), axis) for axis in (0, 1))
    return (row >= column).astype(jnp.float32)
