"""Multiplies by 4-bit weights inside a kernel. They are widened in registers, on their way to the matrix unit."""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import tpu as pltpu

from vllm_ironwood.kernels.fp4 import Fp4Matrix
from vllm_ironwood.kernels.matrix import FP8
from vllm_ironwood.kernels.projection.reference import dot
from vllm_ironwood.specs import LANES
from vllm_ironwood.specs.formats import STEPS_PER_WORD


def multiply_fp4(x: Array, block_vmem: Fp4Matrix) -> Array:
    """x @ block.decode(), in float32. x is FP8 if the block takes it."""
    values = pltpu.bitcast(block_vmem.values[...], jnp.float4_e2m1fn)
    groups = block_vmem.groups[...]
    if block_vmem.takes_fp8:
        product = dot(_interleave(x, group=block_vmem.group), _add_steps(values, groups))
    else:
        product = dot(x, _scale(values, groups).astype(x.dtype))
    return product if block_vmem.scales is None else product * block_vmem.scales[...]


def _scale(values: Array, scales: Array) -> Array:
    """In bfloat16, which rounds nothing. Words are repeated in a third of the instructions that their halves take."""
    high = lax.bitcast_convert_type(scales.astype(jnp.float32), jnp.uint32)
    pairs = jnp.repeat(high | high >> 16, len(values) // len(scales) // 2, axis=0)
    return values.astype(jnp.bfloat16) * pltpu.bitcast(pairs, jnp.bfloat16)


def _add_steps(values: Array, steps: Array) -> Array:
    """No byte carries into the next."""
    words = pltpu.bitcast(values.astype(FP8), jnp.uint32)
    return pltpu.bitcast(words + jnp.repeat(steps, len(words) // len(steps), axis=0), FP8)


def _interleave(x: Array, *, group: int) -> Array:
    """Put x's columns in the order of the stepped form's rows."""
    words = pltpu.bitcast(x, jnp.uint32)
    lane = lax.broadcasted_iota(jnp.int32, (len(words), LANES), 1)
    within = lax.rem(lane, STEPS_PER_WORD * group)
    source = lane - within + lax.rem(within, STEPS_PER_WORD) * group + lax.div(within, STEPS_PER_WORD)
    lines = jnp.split(words, x.shape[1] // LANES, axis=1)
    moved = [jnp.take_along_axis(line, source, axis=1, mode="promise_in_bounds") for line in lines]
    return pltpu.bitcast(jnp.concatenate(moved, axis=1), FP8)
