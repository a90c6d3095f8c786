"""Weight matrices, plain or FP8, and the rounding of activations to FP8."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

FP8 = jnp.float8_e4m3fn
FP8_MAX = 448.0


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrix:
    """A stack of matrices that multiply from the right. A scale multiplies the block of values that it covers.

    Three forms exist: plain values with no scales; FP8 with a checkpoint's 128 x 128 blocks, for activations of any
    type; and FP8 with one scale per column, for which the activations are rounded to FP8 too.
    `ChannelMatrix` and `Fp4Matrix` add more.
    """

    values: Array  # [..., inputs, outputs]
    scales: Array | None = None  # f32[..., inputs / block rows, outputs / block columns]

    @property
    def sides(self) -> tuple[int, int]:
        """Its inputs and outputs."""
        return self.values.shape[-2], self.values.shape[-1]

    @property
    def weight_bytes(self) -> float:
        """Of one weight, without the scales that cover whole blocks or columns."""
        return self.values.dtype.itemsize

    @property
    def takes_fp8(self) -> bool:
        """Whether there is one scale per column."""
        return self.scales is not None and self.scales.shape[-2:] == (1, self.values.shape[-1])

    def unpacked(self) -> "Matrix":
        """The same numbers, with a value for each weight."""
        return self

    def decode(self) -> Array:
        """The numbers that the matrix stands for, in float32."""
        values = self.values.astype(jnp.float32)
        if self.scales is None:
            return values
        *stack, inputs, outputs = values.shape
        rows, columns = self.scales.shape[-2:]
        blocks = values.reshape(*stack, rows, inputs // rows, columns, outputs // columns)
        return (blocks * self.scales[..., :, None, :, None]).reshape(values.shape)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ChannelMatrix(Matrix):
    """FP8 with one scale per column, for activations of any type. Only projections take it."""

    @property
    def takes_fp8(self) -> bool:
        return False


def round_to_fp8(x: Array, *, axis: int = -1) -> tuple[Array, Array]:
    """Return FP8 values and the float32 scales that multiply them, one for each vector along `axis`."""
    x = x.astype(jnp.float32)
    largest = jnp.max(jnp.abs(x), axis=axis, keepdims=True)
    scales = jnp.where(largest > 0, largest / FP8_MAX, 1.0)
    # This FP8 type has no infinity: a value past its range would become NaN.
    return jnp.clip(x / scales, -FP8_MAX, FP8_MAX).astype(FP8), scales
