"""The first half of a round: gather each tile's tokens, and leave SwiGLU of gate and up in VMEM.

A token comes by one DMA, two tiles ahead of its use. Those DMAs are issued in the same straight-line code as the
matmuls, where the scalar unit is idle.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from vllm_ironwood.kernels.experts.plan import Routing
from vllm_ironwood.kernels.experts.rounds import Ref, Round, fill_tables, multiply_factors, read_factors
from vllm_ironwood.kernels.experts.stream import WeightBuffers, WeightStream, multiply
from vllm_ironwood.kernels.experts.tokens import RoutedTokens
from vllm_ironwood.kernels.experts.weights import ExpertWeights
from vllm_ironwood.kernels.matrix import Matrix, round_to_fp8
from vllm_ironwood.specs import LANES


def run_gate_up(round: Round, weights_hbm: ExpertWeights, tokens_hbm: RoutedTokens, routing_vmem: Routing) -> None:
    matrices_hbm = weights_hbm.gate, weights_hbm.up

    def run(buffers: WeightBuffers, lines_vmem: Ref, semaphores: Ref) -> None:
        stream = WeightStream(round, matrices_hbm, buffers, block=(0, round.width_block))
        fill_tables(round, routing_vmem, tokens_hbm)
        gather = _Gather(round, tokens_hbm, lines_vmem, semaphores)
        pl.loop(0, 2)(lambda tile: gather.start(tile, unroll=False))

        @stream.for_each_tile
        def _(tile: Array, gate_vmem: Matrix, up_vmem: Matrix) -> None:
            gather.wait(tile)
            x = gather.read(tile)
            gather.start(tile + 2, unroll=True)
            gate, up = (multiply(x, block, column_block=round.width_block) for block in (gate_vmem, up_vmem))
            _store_swiglu(round, tile, gate=gate, up=up, as_fp8=tokens_hbm.is_fp8)

        pl.loop(0, 2)(gather.wait)

    pl.run_scoped(
        run,
        WeightBuffers.scratch(matrices_hbm, shape=(2, tokens_hbm.hidden, round.tiles.width), for_fp8=tokens_hbm.is_fp8),
        # With an odd number of lines from row to row, a strided load meets no bank conflict.
        pltpu.VMEM((2, round.tiles.rows * (tokens_hbm.token_lines | 1), LANES), jnp.uint32),
        pltpu.SemaphoreType.DMA((2,)),
    )


def _store_swiglu(round: Round, tile: Array, *, gate: Array, up: Array, as_fp8: bool) -> None:
    if as_fp8:
        scales = read_factors(round.rows.scales_vmem, tile, rows=round.tiles.rows)
        round.rows.inner_vmem[tile], inner_scales = round_to_fp8(jax.nn.silu(gate * scales) * (up * scales))
        multiply_factors(round.rows.routing_weights_vmem, tile, inner_scales)
    else:
        round.rows.inner_vmem[tile] = (jax.nn.silu(gate) * up).astype(round.rows.inner_vmem.dtype)


@dataclass(frozen=True)
class _Gather:
    """The permute. Even and odd tiles have a buffer each."""

    round: Round
    tokens_hbm: RoutedTokens
    lines_vmem: Ref  # u32[2, rows * pitch, 128]
    semaphores: Ref

    @property
    def pitch(self) -> int:
        return self.lines_vmem.shape[1] // self.round.tiles.rows

    def start(self, tile: Array, *, unroll: bool) -> None:
        # Past the end it fetches the last tile again: a branch would keep the DMAs from overlapping the matmuls.
        sources_smem = self.round.rows.sources_smem.at[jnp.minimum(tile, self.round.count - 1)]
        buffer = tile & 1

        @pl.loop(0, self.round.tiles.rows, unroll=unroll)
        def _(row: Array) -> None:
            token_hbm = self.tokens_hbm.words.at[pl.ds(sources_smem[row], self.tokens_hbm.token_lines)]
            row_vmem = self.lines_vmem.at[buffer, pl.ds(row * self.pitch, self.tokens_hbm.token_lines)]
            pltpu.make_async_copy(token_hbm, row_vmem, self.semaphores.at[buffer]).start()

    def wait(self, tile: Array) -> None:
        # A DMA semaphore counts bytes, so one wait for as many lines serves all the rows.
        as_many = self.lines_vmem.at[tile & 1, : self.round.tiles.rows * self.tokens_hbm.token_lines]
        pltpu.make_async_copy(as_many, as_many, self.semaphores.at[tile & 1]).wait()

    def read(self, tile: Array) -> Array:
        """The tile's tokens, [rows, hidden]."""
        rows = self.round.tiles.rows
        lines = [
            self.lines_vmem[tile & 1, pl.ds(line, rows, self.pitch)] for line in range(self.tokens_hbm.token_lines)
        ]
        return self.tokens_hbm.unpack(lines)
