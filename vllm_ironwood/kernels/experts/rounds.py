"""A round: the tiles whose intermediates are in VMEM together, and the tables that describe their rows."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from vllm_ironwood.costs.experts import ExpertTiles
from vllm_ironwood.kernels.experts.plan import Routing, TileList, find_members
from vllm_ironwood.kernels.experts.tokens import RoutedTokens
from vllm_ironwood.specs import LANES, SUBLANES

Ref = Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """What a round keeps about each row of each tile."""

    sources_smem: Ref  # i32[round_tiles, row_lanes]: the first line of its token
    destinations_smem: Ref  # i32[round_tiles, row_lanes]: the first line of its sums; a spare one for padding
    scales_vmem: Ref  # f32[round_tiles, row_lanes]: multiplies its token
    routing_weights_vmem: Ref  # f32[round_tiles, row_lanes]: multiplies its result
    inner_vmem: Ref  # [round_tiles, rows, width]: its intermediate

    @staticmethod
    def scratch(tiles: ExpertTiles, dtype: jnp.dtype) -> Any:
        """A `Rows` of shapes, for which Pallas hands the kernel a `Rows` of refs."""
        table = (tiles.round_tiles, tiles.row_lanes)
        addresses = pltpu.SMEM(table, jnp.int32)
        factors = pltpu.VMEM(table, jnp.float32)
        inner = pltpu.VMEM((tiles.round_tiles, tiles.rows, tiles.width), dtype)
        return Rows(addresses, addresses, factors, factors, inner)


@dataclass(frozen=True, kw_only=True)
class Round:
    """Its methods number its own tiles from 0."""

    tiles: ExpertTiles
    tile_list_smem: TileList
    rows: Rows
    layer: Array
    first_token: Array  # of the batch
    first_group: Array  # of the batch
    first_tile: Array
    count: Array  # of tiles
    width_block: Array
    is_first: Array  # in its batch
    is_last: Array

    def expert(self, tile: Array) -> Array:
        return self._group(tile) - self.first_group

    def expert_start(self, tile: Array) -> Array:
        """The first tile of this tile's expert: negative if an earlier round had it."""
        return self.tile_list_smem.starts[self._group(tile)] - self.first_tile

    def expert_stop(self, tile: Array) -> Array:
        """The first tile of the next expert that has any, or else `count`."""
        return jnp.minimum(self.tile_list_smem.starts[self._group(tile) + 1] - self.first_tile, self.count)

    def _group(self, tile: Array) -> Array:
        return self.tile_list_smem.groups[self.first_tile + tile]


def fill_tables(round: Round, routing_vmem: Routing, tokens: RoutedTokens) -> None:
    """Find the rows of eight tiles at a time, so that one tile's work hides another's latency."""
    tiles = round.tiles

    def fill(addresses_vmem: Ref, semaphore: Ref) -> None:
        def to_smem(eight: Any) -> list[Any]:
            tables = enumerate((round.rows.sources_smem, round.rows.destinations_smem))
            return [pltpu.make_async_copy(addresses_vmem.at[i, eight], smem.at[eight], semaphore) for i, smem in tables]

        @pl.loop(0, round.count, step=SUBLANES)
        def _(first: Array) -> None:
            routing = jax.tree.map(lambda vmem: vmem[...], routing_vmem)
            found = [_find_rows(round, routing, first + offset) for offset in range(SUBLANES)]
            token, weight, scale = (jnp.concatenate(parts) for parts in zip(*found, strict=True))
            eight = pl.ds(pl.multiple_of(first, SUBLANES), SUBLANES)
            addresses_vmem[0, eight] = tokens.first_line(round.first_token + jnp.maximum(token, 0))
            addresses_vmem[1, eight] = jnp.where(token < 0, tiles.batch_tokens, token) * (tiles.columns // LANES)
            round.rows.routing_weights_vmem[eight] = weight
            round.rows.scales_vmem[eight] = scale
            for copy in to_smem(eight):
                copy.start()

        @pl.loop(0, round.count, step=SUBLANES)
        def _(first: Array) -> None:
            for copy in to_smem(pl.ds(pl.multiple_of(first, SUBLANES), SUBLANES)):
                copy.wait()

    pl.run_scoped(fill, pltpu.VMEM((2, *round.rows.sources_smem.shape), jnp.int32), pltpu.SemaphoreType.DMA)


def _find_rows(round: Round, routing: Routing, tile: Array) -> list[Array]:
    first = (tile - round.expert_start(tile)) * round.tiles.rows
    return find_members(routing, expert=round.expert(tile), first=first, count=round.tiles.row_lanes)


def read_factors(table_vmem: Ref, tile: Array, *, rows: int) -> Array:
    """A tile's entries as a column, f32[rows, 1]. Stored as columns, they would take 128 times the room."""
    entries = table_vmem[pl.ds(tile, 1)]
    return jnp.broadcast_to(entries, (LANES, entries.shape[1])).T[:rows, :1]


def multiply_factors(table_vmem: Ref, tile: Array, column: Array) -> None:
    wide = jnp.broadcast_to(column, (len(column), LANES))
    table_vmem[pl.ds(tile, 1)] *= jnp.pad(wide, [(0, table_vmem.shape[1] - len(column)), (0, 0)]).T[:1]
