"""A projection by 4-bit weights, or FP8 ones with their stored scales, which XLA would first decode into a copy.

The grid is (token tiles, output tiles, input tiles), and Pallas double-buffers the tiles of both operands. The float32
sum stays in VMEM over the last axis. Values are widened without loss, and a scale that would round them multiplies
the product instead, so the stored numbers are used exactly.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from vllm_ironwood.costs.projection import projection_tiles
from vllm_ironwood.kernels.fp4 import Fp4Matrix
from vllm_ironwood.kernels.matrix import Matrix
from vllm_ironwood.kernels.projection import reference
from vllm_ironwood.kernels.target import Target
from vllm_ironwood.kernels.widen import multiply_fp4
from vllm_ironwood.specs import SCALE_BLOCK


def project(matrix: Matrix, x: Array, *, layer: Array, target: Target) -> Array:
    """See `reference.project`."""
    is_fp4 = isinstance(matrix, Fp4Matrix)
    if not is_fp4 and (matrix.scales is None or matrix.takes_fp8):
        # XLA feeds these forms to the matrix unit straight from the stack, and fuses their neighbours in.
        return reference.project(matrix, x, layer=layer)
    inputs, outputs = matrix.sides
    rows, depth, columns = projection_tiles(len(x), inputs, outputs, is_fp4=is_fp4)

    def tile_of(stack: Array) -> Any:
        if stack.shape[1] == 1:
            return pl.BlockSpec((None, 1, columns), lambda t, o, i, layer: (layer[0], 0, o))
        return pl.BlockSpec((None, stack.shape[1] * depth // inputs, columns), lambda t, o, i, layer: (layer[0], i, o))

    tiles = jax.tree.map(tile_of, matrix)
    if not is_fp4:
        assert matrix.scales is not None
        by_column = jnp.repeat(matrix.scales[layer], outputs // matrix.scales.shape[2], axis=1)
        by_block = jnp.broadcast_to(by_column, (inputs // SCALE_BLOCK, outputs))
        column_scales = by_block.reshape(inputs // depth, -1, outputs)
        scales_tile: Any = pl.BlockSpec((None, depth // SCALE_BLOCK, columns), lambda t, o, i, layer: (i, 0, o))
        matrix = Matrix(matrix.values, column_scales)
        tiles = Matrix(tiles.values, scales_tile)
    return pl.pallas_call(
        partial(_kernel, multiply=multiply_fp4 if is_fp4 else _multiply_blocks),
        name="fp4_projection" if is_fp4 else "block_scaled_projection",
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(len(x) // rows, outputs // columns, inputs // depth),
            in_specs=[pl.BlockSpec((rows, depth), lambda t, o, i, layer: (t, i)), tiles],
            out_specs=pl.BlockSpec((rows, columns), lambda t, o, i, layer: (t, o)),
            scratch_shapes=[pltpu.VMEM((rows, columns), jnp.float32)],
        ),
        out_shape=jax.ShapeDtypeStruct((len(x), outputs), x.dtype),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
        interpret=target.interpret,
    )(jnp.reshape(layer, 1).astype(jnp.int32), x, matrix)


def _multiply_blocks(x: Array, tile_vmem: Matrix) -> Array:
    assert tile_vmem.scales is not None
    values = tile_vmem.values[...].astype(x.dtype)
    scales = tile_vmem.scales[...]
    blocks = zip(jnp.split(x, len(scales), axis=1), jnp.split(values, len(scales)), strict=True)
    return reduce(jnp.add, (reference.dot(*pair) * scales[row : row + 1] for row, pair in enumerate(blocks)))


def _kernel(
    _layer_smem: jax.Ref,
    x_vmem: jax.Ref,
    tile_vmem: Matrix,
    out_vmem: jax.Ref,
    sum_vmem: jax.Ref,
    *,
    multiply: Callable[..., Array],
) -> None:
    total = jnp.where(pl.program_id(2) == 0, 0.0, sum_vmem[...]) + multiply(x_vmem[...], tile_vmem)
    sum_vmem[...] = total

    @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
    def _finish() -> None:
        out_vmem[...] = total.astype(out_vmem.dtype)
