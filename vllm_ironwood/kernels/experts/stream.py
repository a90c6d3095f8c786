"""The weights' way from HBM into the matrix unit: the only module of the kernel that knows their forms."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from vllm_ironwood.kernels.experts.rounds import Ref, Round
from vllm_ironwood.kernels.experts.tokens import pad_to_multiple
from vllm_ironwood.kernels.fp4 import Fp4Matrix
from vllm_ironwood.kernels.matrix import FP8, Matrix
from vllm_ironwood.kernels.projection.reference import dot
from vllm_ironwood.kernels.widen import multiply_fp4
from vllm_ironwood.specs import LANES


def prepare_scales(matrix: Matrix, layer: Array) -> Matrix:
    """Keep only this layer's block scales, padded to whole lines. XLA would otherwise pad a copy of every layer's."""
    if matrix.scales is None or matrix.takes_fp8 or isinstance(matrix, Fp4Matrix):
        return matrix
    return Matrix(matrix.values, pad_to_multiple(lax.dynamic_slice_in_dim(matrix.scales, layer, 1), LANES, axis=3))


def multiply(x: Array, block_vmem: Matrix, *, column_block: Array) -> Array:
    """x times one block of a matrix, in float32. Scales multiply the products, so that no weight is ever rounded."""
    if isinstance(block_vmem, Fp4Matrix):
        return multiply_fp4(x, block_vmem)
    values = block_vmem.values[...].astype(x.dtype)
    if block_vmem.scales is None:
        return dot(x, values)
    scales = block_vmem.scales[...]
    if x.dtype != FP8:
        scales = _scales_by_column(scales, lines=values.shape[1] // LANES, column_block=column_block)
    groups = zip(jnp.split(x, len(scales), axis=1), jnp.split(values, len(scales)), strict=True)
    return functools.reduce(jnp.add, (dot(*pair) * scales[row : row + 1] for row, pair in enumerate(groups)))


def _scales_by_column(scales: Array, *, lines: int, column_block: Array) -> Array:
    lanes = (jnp.full(scales.shape, column_block * lines + line) for line in range(lines))
    return jnp.concatenate([jnp.take_along_axis(scales, at, axis=1, mode="promise_in_bounds") for at in lanes], axis=1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WeightBuffers:
    blocks_vmem: tuple[Matrix, ...]  # each [buffers, rows, columns]
    semaphores: Ref  # [buffers], a power of two

    @staticmethod
    def scratch(matrices: tuple[Matrix, ...], *, shape: tuple[int, int, int], for_fp8: bool) -> "WeightBuffers":
        buffers, rows, columns = shape
        scales = pltpu.VMEM((buffers, 1, columns) if for_fp8 else (buffers, rows // LANES, LANES), jnp.float32)

        def block(matrix: Matrix) -> Matrix:
            def piece(array: Ref) -> Any:
                return pltpu.VMEM((buffers, pl.cdiv(array.shape[2] * rows, matrix.sides[0]), columns), array.dtype)

            if isinstance(matrix, Fp4Matrix):
                return jax.tree.map(piece, matrix)
            return Matrix(piece(matrix.values), None if matrix.scales is None else scales)

        return WeightBuffers(tuple(map(block, matrices)), pltpu.SemaphoreType.DMA((buffers,)))


@dataclass
class WeightStream:
    """Brings in the same block of every expert that has a tile in the round, ahead of use. Making one starts it."""

    round: Round
    matrices_hbm: tuple[Matrix, ...]
    buffers: WeightBuffers
    block: tuple[Any, Any]

    def __post_init__(self) -> None:
        self._lead = self.buffers.semaphores.shape[0] - 1
        self._first_unfetched = lax.fori_loop(0, self._lead, self._fetch, jnp.int32(0))

    def for_each_tile(self, work: Callable[..., None]) -> None:
        """Call `work(tile, *blocks_vmem)` for the round's tiles in order."""

        def visit_expert(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            visit, start, unfetched = carry
            unfetched = self._fetch(visit + self._lead, unfetched)
            stop = self.round.expert_stop(start)
            for copy in self._copies(visit, expert=0):
                copy.wait()
            blocks_vmem = jax.tree.map(lambda vmem: vmem.at[visit & self._lead], self.buffers.blocks_vmem)
            pl.loop(start, stop)(lambda tile: work(tile, *blocks_vmem))
            return visit + 1, stop, unfetched

        first = jnp.int32(0)
        lax.while_loop(lambda carry: carry[1] < self.round.count, visit_expert, (first, first, self._first_unfetched))

    def _fetch(self, visit: Array, tile: Array) -> Array:
        """Start on the weights of this tile's expert, if there is such a tile, and return the next expert's tile."""
        expert = self.round.expert(tile)

        @pl.when(tile < self.round.count)
        def _() -> None:
            for copy in self._copies(visit, expert=expert):
                copy.start()

        return self.round.expert_stop(tile)

    def _copies(self, visit: Array, *, expert: Array | int) -> list[Any]:
        buffer = visit & self._lead

        def copy(hbm: Ref, vmem: Ref) -> Any:
            layer = self.round.layer if hbm.shape[0] > 1 else 0
            rows, columns = map(block_slice, self.block, vmem.shape[1:], hbm.shape[2:])
            source = hbm.at[layer, expert, rows, columns]
            return pltpu.make_async_copy(source, vmem.at[buffer], self.buffers.semaphores.at[buffer])

        return list(map(copy, jax.tree.leaves(self.matrices_hbm), jax.tree.leaves(self.buffers.blocks_vmem)))


def block_slice(index: Array, size: int, whole: int) -> Any:
    """Block `index` of an axis, or all of an axis that is not split."""
    return slice(None) if size == whole else pl.ds(pl.multiple_of(index * size, size), size)
