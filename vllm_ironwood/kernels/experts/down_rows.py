"""The second half of a round when the SparseCores make the sums: multiply by down, and write each tile's rows out."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from vllm_ironwood.costs.experts import ExpertTiles
from vllm_ironwood.kernels.experts.rounds import Ref, Round, read_factors
from vllm_ironwood.kernels.experts.stream import WeightBuffers, WeightStream, block_slice, multiply
from vllm_ironwood.kernels.matrix import FP8, Matrix
from vllm_ironwood.kernels.row_sum.reference import pack_rows


def rows_shape(tiles: ExpertTiles, *, batches: int, hidden: int) -> jax.ShapeDtypeStruct:
    """Room for any routing's tiles, end to end, as `pack_rows` gives them."""
    return jax.ShapeDtypeStruct((batches * tiles.batch_tiles * tiles.rows, hidden // 2), jnp.uint32)


def run_down_rows(round: Round, down_hbm: Matrix, words_hbm: Ref) -> None:
    tiles = round.tiles

    def run(buffers: WeightBuffers, words_vmem: Ref, semaphores: Ref) -> None:
        @pl.loop(0, down_hbm.values.shape[3] // tiles.columns)
        def _(sweep: Array) -> None:
            def send(tile: Array) -> Any:
                own_rows = pl.ds(pl.multiple_of((round.first_tile + tile) * tiles.rows, tiles.rows), tiles.rows)
                block_hbm = words_hbm.at[own_rows, block_slice(sweep, tiles.columns // 2, words_hbm.shape[1])]
                return pltpu.make_async_copy(words_vmem.at[tile & 1], block_hbm, semaphores.at[tile & 1])

            @WeightStream(round, (down_hbm,), buffers, block=(0, sweep)).for_each_tile
            def _(tile: Array, down_vmem: Matrix) -> None:
                pl.when(tile >= 2)(lambda: send(tile - 2).wait())
                y = multiply(round.rows.inner_vmem[tile], down_vmem, column_block=sweep)
                words_vmem[tile & 1] = pack_rows(
                    y * read_factors(round.rows.routing_weights_vmem, tile, rows=tiles.rows)
                )
                send(tile).start()

            pl.loop(jnp.maximum(round.count - 2, 0), round.count)(lambda tile: send(tile).wait())

    block_shape = (tiles.down_buffers, tiles.width, tiles.columns)
    pl.run_scoped(
        run,
        WeightBuffers.scratch((down_hbm,), shape=block_shape, for_fp8=round.rows.inner_vmem.dtype == FP8),
        pltpu.VMEM((2, tiles.rows, tiles.columns // 2), jnp.uint32),
        pltpu.SemaphoreType.DMA((2,)),
    )
