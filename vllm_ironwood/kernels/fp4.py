"""4-bit weight matrices: how they are held, and in plain JAX what they decode to."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.kernels.matrix import FP8, ChannelMatrix, Matrix
from vllm_ironwood.specs import VALUES_PER_WORD, Form
from vllm_ironwood.specs.formats import STEPS_PER_WORD

MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # of the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6
SIGN = 8  # of a code; the three bits below it number the magnitude
FP8_ONE = 0x38
STEP_RANGE = 64  # between a column's largest and smallest scale: 6 x 64 still fits FP8
MOST_STEPS = 49  # six doublings, and the one more that `in_steps` may add


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fp4Matrix(Matrix):
    """E2M1 values, a scale for each group of a column's inputs, and often one for the column.

    values: u32[..., inputs / 8, outputs], the first input in the low bits; scales: f32[..., 1, outputs].

    In the exact form `groups` is a checkpoint's scales, [..., inputs / group, outputs] in E4M3 or E8M0.

    In the stepped form, for FP8 activations, a scale is a byte to add to the value's FP8 bits, eight for a doubling.
    `groups` is u32[..., inputs / group / 4, outputs]. The rows of each word's four groups are interleaved, so that
    one addition of words scales four weights.
    """

    groups: Array = field(kw_only=True)

    @property
    def sides(self) -> tuple[int, int]:
        return self.values.shape[-2] * VALUES_PER_WORD, self.values.shape[-1]

    @property
    def takes_fp8(self) -> bool:
        return self.groups.dtype == jnp.uint32

    @property
    def group(self) -> int:
        return self.sides[0] // self.groups.shape[-2] // (STEPS_PER_WORD if self.takes_fp8 else 1)

    @property
    def weight_bytes(self) -> float:
        return 1 / 2 + 1 / self.group

    def unpacked(self) -> Matrix:
        """bfloat16 holds the product of a value and its group's scale exactly."""
        codes = _split_words(self.values, bits=4)
        if self.takes_fp8:
            codes = _transpose_rows(codes, self.group, STEPS_PER_WORD)
            values = _stepped(codes, jnp.repeat(_split_words(self.groups, bits=8), self.group, axis=-2))
        else:
            values = _stepped(codes, 0) * jnp.repeat(self.groups.astype(jnp.float32), self.group, axis=-2)
        return Matrix(values.astype(jnp.bfloat16), self.scales)

    def decode(self) -> Array:
        return self.unpacked().decode()


def matrix_of(arrays: dict[str, Any], form: Form) -> Matrix:
    """From arrays that are named as in `Form.arrays`."""
    return (Fp4Matrix if form.format.group else ChannelMatrix if form.is_by_channel else Matrix)(**arrays)


def in_steps(exact: Fp4Matrix) -> Fp4Matrix:
    """The nearest stepped form. A value changes only if its group's scale is below the column's range."""
    *stack, _, outputs = exact.values.shape
    codes = _split_words(exact.values, bits=4).reshape(*stack, -1, exact.group, outputs)
    values = _stepped(codes, 0)
    # A group of zeros may have been given any scale.
    scales = jnp.where(values.any(axis=-2, keepdims=True), exact.groups.astype(jnp.float32)[..., None, :], 0)
    largest = scales.max(axis=-3, keepdims=True)
    unit = jnp.where(largest > 0, largest, 1) / STEP_RANGE
    ratios = scales / unit
    wanted = values * ratios
    codes = jnp.where(ratios < 1, codes & SIGN | sum(jnp.abs(wanted) > point for point in MIDPOINTS), codes)

    # Adding bits makes 1.5, 3 and 6 up to a step too small, so the next step may suit a group better.
    steps = lax.bitcast_convert_type(jnp.maximum(ratios, 1).astype(FP8), jnp.uint8).astype(jnp.int32) - FP8_ONE
    same, higher = (jnp.square(_stepped(codes, steps + more) - wanted).sum(axis=-2, keepdims=True) for more in (0, 1))
    steps += higher < same
    # What error remains should not shrink the column as a whole.
    energy, overlap = ((wanted * other).sum(axis=(-3, -2)) for other in (wanted, _stepped(codes, steps)))
    columns = unit[..., 0, :, :] * jnp.where(energy > 0, energy / overlap, 0)[..., None, :]

    interleaved = _transpose_rows(codes.reshape(*stack, -1, outputs), STEPS_PER_WORD, exact.group)
    return Fp4Matrix(
        join_words(interleaved, bits=4),
        columns if exact.scales is None else columns * exact.scales,
        groups=join_words(steps[..., 0, :], bits=8),
    )


def _stepped(codes: Array, steps: Array | int) -> Array:
    """The FP8 numbers, in float32, whose bits are `steps` above those of the E2M1 `codes`."""
    number = codes & (SIGN - 1)
    magnitude = jnp.where(number < 2, number * (FP8_ONE - 8), FP8_ONE + 4 * (number - 2))
    bits = ((codes & SIGN) << 4 | magnitude) + steps
    return lax.bitcast_convert_type(bits.astype(jnp.uint8), FP8).astype(jnp.float32)


def _split_words(words: Array, *, bits: int) -> Array:
    """Each row of words becomes a row for each of its fields."""
    fields = words[..., None, :] >> jnp.arange(0, 32, bits, dtype=jnp.uint32)[:, None] & (2**bits - 1)
    return fields.astype(jnp.int32).reshape(*words.shape[:-2], -1, words.shape[-1])


def join_words(rows: Array, *, bits: int) -> Array:
    fields = rows.astype(jnp.uint32).reshape(*rows.shape[:-2], -1, 32 // bits, rows.shape[-1])
    return (fields << jnp.arange(0, 32, bits, dtype=jnp.uint32)[:, None]).sum(axis=-2)


def _transpose_rows(rows: Array, runs: int, length: int) -> Array:
    """Every `runs` runs of `length` rows become `length` runs of `runs` rows."""
    return rows.reshape(*rows.shape[:-2], -1, runs, length, rows.shape[-1]).swapaxes(-3, -2).reshape(rows.shape)
