"""Turns a stored layer into what one device holds of it. Every matrix here is [..., outputs, inputs], as stored."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.checkpoint.unpack import decoded, packed, transposed
from vllm_ironwood.kernels.fp4 import Fp4Matrix, in_steps
from vllm_ironwood.kernels.matrix import FP8, FP8_MAX, Matrix, round_to_fp8
from vllm_ironwood.specs import SCALE_BLOCK, Encoding, Form, Format, MatrixSpec, TableSpec
from vllm_ironwood.specs.weight import INPUTS, OUTPUTS, Interleaved, ShardSpec


def convert_layer(arrays: Mapping[str, Array], *, weight: MatrixSpec, encoding: Encoding, form: Form) -> Matrix:
    """Each of `arrays` is [1, the weight's names, ...]. Call it inside `shard_map`."""
    is_kept = encoding.format is form.format
    matrix = packed(arrays, encoding.format) if is_kept else Matrix(decoded(arrays, encoding, outputs=weight.shape[0]))
    if not weight.local_experts:
        matrix = jax.tree.map(lambda array: array.reshape(1, -1, array.shape[-1]), matrix)
    if rows := weight.interleaved:
        matrix = jax.tree.map(lambda array: _own_rows(array, rows), matrix)
    if weight.shard:
        matrix = _own_shard(matrix, weight.shard, size=weight.whole_sides[weight.shard.axis])
    return _in_form(matrix, form)


def convert_head(
    arrays: Mapping[str, Array], *, weight: TableSpec, encoding: Encoding, scales_apart: bool
) -> list[Array]:
    """A quantised head's rows, and their scales if those stay apart. The rows then lose nothing in bfloat16."""
    if not scales_apart:
        return [decoded(arrays, encoding, outputs=weight.shape[0])[0, 0]]
    matrix = transposed(transposed(packed(arrays, encoding.format)).unpacked())
    assert matrix.scales is not None
    return [matrix.values[0, 0], matrix.scales[0, 0, :, 0]]


def _own_rows(array: Array, rows: Interleaved) -> Array:
    step = rows.repeats * sum(rows.widths) // array.shape[OUTPUTS]  # the outputs that an element covers
    ends = [end // step for end in itertools.accumulate(rows.widths)]
    runs = jnp.split(array.reshape(rows.repeats, -1, array.shape[-1]), ends[:-1], axis=1)
    return jnp.concatenate([runs[index].reshape(1, -1, array.shape[-1]) for index in rows.taken], axis=1)


def _own_shard(matrix: Matrix, shard: ShardSpec, *, size: int) -> Matrix:
    """A shard of the inputs is not contiguous on disk, so each device is given the whole matrix and slices it."""

    def take(array: Array) -> Array:
        step = size // array.shape[shard.axis]  # the weights that an element covers
        padding = [(0, 0)] * array.ndim
        padding[shard.axis] = 0, (sum(run.size for run in shard.runs) - size) // step
        filler = int(array.dtype == jnp.float8_e8m0fnu)  # MXFP4's scales have no zero, and would get NaN
        array = jnp.pad(array, padding, constant_values=filler)
        start = 0
        parts = []
        for run in shard.runs:
            first = lax.axis_index("tp") * run.number // shard.devices
            width = run.width // step
            length = run.each(shard.devices) * width
            parts.append(lax.dynamic_slice_in_dim(array, start + first * width, length, shard.axis))
            start += run.number * width
        return jnp.concatenate(parts, axis=shard.axis)

    if shard.axis == INPUTS and _is_scaled_by_output(matrix):
        return replace(jax.tree.map(take, replace(matrix, scales=None)), scales=matrix.scales)
    return jax.tree.map(take, matrix)


def _in_form(matrix: Matrix, form: Form) -> Matrix:
    """`matrix` is in the form's format already, or else unquantised."""
    if form.format is Format.PLAIN:
        return Matrix(matrix.values.astype(form.dtype))
    if isinstance(matrix, Fp4Matrix):
        return transposed(in_steps(transposed(matrix))) if form.takes_fp8 else matrix
    if form.takes_fp8:
        return matrix if _is_scaled_by_output(matrix) else Matrix(*round_to_fp8(matrix.decode()))
    if matrix.scales is None:
        return Matrix(*round_to_fp8(matrix.decode())) if form.is_by_channel else _round_to_blocks(matrix.values)
    if form.format is Format.FP8_TENSOR:  # its one scale was read for each output
        blocks = matrix.values.shape[INPUTS] // SCALE_BLOCK
        return Matrix(matrix.values, jnp.repeat(matrix.scales[..., ::SCALE_BLOCK, :], blocks, axis=-1))
    return matrix


def _is_scaled_by_output(matrix: Matrix) -> bool:
    return matrix.scales is not None and matrix.scales.shape[OUTPUTS] == matrix.values.shape[OUTPUTS]


def _round_to_blocks(values: Array) -> Matrix:
    *stack, outputs, inputs = values.shape
    blocks = values.reshape(*stack, outputs // SCALE_BLOCK, SCALE_BLOCK, inputs // SCALE_BLOCK, SCALE_BLOCK)
    largest = jnp.abs(blocks).max(axis=(-3, -1), keepdims=True).astype(jnp.float32)
    # XLA would multiply by the reciprocal. Weights midway between two FP8 numbers would then not go as other tools' do.
    scales = jnp.where(largest > 0, largest / lax.optimization_barrier(jnp.full_like(largest, FP8_MAX)), 1.0)
    rounded = jnp.clip(blocks / scales, -FP8_MAX, FP8_MAX).astype(FP8)
    return Matrix(rounded.reshape(values.shape), scales[..., 0, :, 0])
