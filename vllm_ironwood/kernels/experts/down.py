"""The second half of a round: multiply by down, and add each row to its token's float32 sums in VMEM.

The sums of a large batch do not fit at full width, so each sweep over the experts makes one block of columns. A token's
sums lie on consecutive lines, which makes adding a row a load, an add and a store of whole registers. A tile's rows
are added while the matrix unit works on the next tile.
"""

from dataclasses import dataclass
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
from vllm_ironwood.specs import LANES, SUBLANES


def parked_sums_shape(tiles: ExpertTiles, *, hidden: int) -> jax.ShapeDtypeStruct:
    """Where the sums wait in HBM between rounds, by sweep. After the tokens come spare lines for padding rows."""
    lines = (tiles.batch_tokens + SUBLANES) * tiles.columns // LANES
    return jax.ShapeDtypeStruct((hidden // tiles.columns, lines, LANES), jnp.float32)


def run_down(round: Round, down_hbm: Matrix, out_hbm: Ref, parked_hbm: Ref) -> None:
    tiles = round.tiles

    def run(buffers: WeightBuffers, sums_vmem: Ref, staged_vmem: Ref) -> None:
        sums = _Sums(round, sums_vmem, staged_vmem)

        @pl.loop(0, parked_hbm.shape[0])
        def _(sweep: Array) -> None:
            stream = WeightStream(round, (down_hbm,), buffers, block=(round.width_block, sweep))
            pl.when(round.is_first)(sums.clear)
            pl.when(~round.is_first)(lambda: pltpu.sync_copy(parked_hbm.at[sweep], sums_vmem))
            staged_vmem[...] = jnp.zeros_like(staged_vmem)  # what the first tile adds, having none before it

            @stream.for_each_tile
            def _(tile: Array, down_vmem: Matrix) -> None:
                y = multiply(round.rows.inner_vmem[tile], down_vmem, column_block=sweep)
                sums.add_staged(jnp.maximum(tile - 1, 0), unroll=True)
                sums.stage(y * read_factors(round.rows.routing_weights_vmem, tile, rows=tiles.rows))

            pl.when(round.count > 0)(lambda: sums.add_staged(round.count - 1, unroll=False))
            pl.when(~round.is_last)(lambda: pltpu.sync_copy(sums_vmem, parked_hbm.at[sweep]))
            pl.when(round.is_last)(lambda: sums.write(out_hbm, sweep))

    block_shape = (tiles.down_buffers, tiles.width, tiles.columns)
    pl.run_scoped(
        run,
        WeightBuffers.scratch((down_hbm,), shape=block_shape, for_fp8=round.rows.inner_vmem.dtype == FP8),
        pltpu.VMEM(parked_hbm.shape[1:], jnp.float32),
        # With an odd number of lines from row to row, a strided store meets no bank conflict.
        pltpu.VMEM((tiles.rows * (tiles.columns // LANES | 1), LANES), jnp.float32),
    )


@dataclass(frozen=True)
class _Sums:
    """The unpermute, for one block of columns."""

    round: Round
    sums_vmem: Ref  # f32[(batch_tokens + spare) * lines, 128]
    staged_vmem: Ref  # f32[rows * pitch, 128]: one tile's results, laid out like the sums

    @property
    def lines(self) -> int:
        return self.round.tiles.columns // LANES

    @property
    def pitch(self) -> int:
        return self.staged_vmem.shape[0] // self.round.tiles.rows

    def clear(self) -> None:
        size = self.round.tiles.output_rows * self.lines

        @pl.loop(0, self.round.tiles.batch_tokens * self.lines, step=size)
        def _(first: Array) -> None:
            self.sums_vmem[pl.ds(pl.multiple_of(first, size), size)] = jnp.zeros((size, LANES), jnp.float32)

    def stage(self, y: Array) -> None:
        for line, columns in enumerate(jnp.split(y, self.lines, axis=1)):
            self.staged_vmem[pl.ds(line, len(y), self.pitch)] = columns

    def add_staged(self, tile: Array, *, unroll: bool) -> None:
        # The compiler keeps a load behind any earlier store to the sums. A tile's tokens differ: load eight first.
        destinations_smem = self.round.rows.destinations_smem.at[tile]

        @pl.loop(0, self.round.tiles.rows, step=SUBLANES, unroll=unroll)
        def _(first: Array) -> None:
            totals = []
            for row in (first + offset for offset in range(SUBLANES)):
                place = pl.ds(pl.multiple_of(destinations_smem[row], self.lines), self.lines)
                totals.append((place, self.sums_vmem[place] + self.staged_vmem[pl.ds(row * self.pitch, self.lines)]))
            for place, total in totals:
                self.sums_vmem[place] = total

    def write(self, out_hbm: Ref, sweep: Array) -> None:
        """Turn the sums back into rows of the output's type, and send them out through two buffers."""
        tiles = self.round.tiles
        size = tiles.output_rows
        chunks = tiles.batch_tokens // tiles.output_rows

        def run(out_vmem: Ref, semaphores: Ref) -> None:
            def send(chunk: Array | int) -> Any:
                tokens = pl.ds(pl.multiple_of(self.round.first_token + chunk * size, size), size)
                block_hbm = out_hbm.at[tokens, block_slice(sweep, tiles.columns, out_hbm.shape[1])]
                return pltpu.make_async_copy(out_vmem.at[chunk & 1], block_hbm, semaphores.at[chunk & 1])

            @pl.loop(0, chunks)
            def _(chunk: Array) -> None:
                pl.when(chunk >= 2)(lambda: send(chunk - 2).wait())
                first = chunk * size * self.lines
                blocks = [self.sums_vmem[pl.ds(first + line, size, self.lines)] for line in range(self.lines)]
                out_vmem[chunk & 1] = jnp.concatenate(blocks, axis=1).astype(out_vmem.dtype)
                send(chunk).start()

            for chunk in range(chunks)[-2:]:
                send(chunk).wait()

        pl.run_scoped(run, pltpu.VMEM((2, size, tiles.columns), out_hbm.dtype), pltpu.SemaphoreType.DMA((2,)))
