"""Makes a `Matrix` of a format's tensors, on the devices. Every matrix here is [..., outputs, inputs], as stored."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vllm_ironwood.kernels import Matrix
from vllm_ironwood.kernels.fp4 import Fp4Matrix
from vllm_ironwood.specs import SCALE_BLOCK, VALUES_PER_WORD, Encoding, Format

MIDDLE = 8  # the zero point of symmetric weights
ONES = 0x11111111
IN_ORDER = tuple(range(VALUES_PER_WORD))
AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # where in its word each of eight outputs lies


def packed(arrays: Mapping[str, Array], format: Format) -> Matrix:
    """For the formats that the kernels take."""
    scales = 1 / arrays["divisors"] if "divisors" in arrays else arrays.get("scales")
    if format.group:
        return Fp4Matrix(arrays["values"], scales, groups=arrays["groups"])
    return Matrix(arrays["values"], scales)


def decoded(arrays: Mapping[str, Array], encoding: Encoding, *, outputs: int) -> Array:
    """The numbers that the tensors stand for: in float32, unless they are not quantised."""
    if encoding.format is Format.PLAIN:
        return arrays["values"]
    if encoding.format.is_integer:
        return _integers(arrays, encoding, outputs=outputs)
    if encoding.format is Format.FP8_BLOCKS:  # the last blocks need not be whole
        values = arrays["values"].astype(jnp.float32)
        scales = arrays["scales"].repeat(SCALE_BLOCK, axis=-2).repeat(SCALE_BLOCK, axis=-1)
        return values * scales[..., :outputs, : values.shape[-1]]
    return transposed(packed(arrays, encoding.format)).decode().mT


def transposed[M: Matrix](matrix: M) -> M:
    return jax.tree.map(lambda array: array.mT, matrix)


def _integers(arrays: Mapping[str, Array], encoding: Encoding, *, outputs: int) -> Array:
    """A weight is (value - zero point) x scale. Each group of a column's inputs has its own zero point and scale."""
    format = encoding.format
    # INT4 has GPTQ's tensors, transposed.
    stored = (arrays[role] for role in ("values", "zeros", "scales"))
    values, zeros, scales = (array.mT if format is Format.INT4 else array for array in stored)
    if format is Format.GPTQ:  # the first version stores each zero point less one, by a subtraction of whole words
        zeros += ONES
    values = _nibbles(values, AWQ_PLACES) if format is Format.AWQ else _nibbles(values.mT, IN_ORDER).mT
    zeros = _nibbles(zeros, AWQ_PLACES if format is Format.AWQ else IN_ORDER)
    groups = arrays["order"][..., None]
    zeros, scales = (jnp.take_along_axis(array[..., :outputs], groups, axis=-2) for array in (zeros, scales))
    values = values[..., : groups.shape[-2], :outputs]
    return ((values - (MIDDLE if encoding.symmetric else zeros)) * scales).mT


def _nibbles(words: Array, places: tuple[int, ...]) -> Array:
    """Each word on the last axis becomes eight numbers."""
    nibbles = words[..., None] >> 4 * np.array(places, np.uint32) & 15
    return nibbles.astype(jnp.int8).reshape(*words.shape[:-1], -1)
