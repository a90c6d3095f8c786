"""Turns a matrix as a checkpoint stores it into the form that the devices hold. Both are [outputs, inputs] here."""

import jax
import jax.numpy as jnp
from jax import Array

from vllm_ironwood.kernels.fp4 import Fp4Matrix, in_steps
from vllm_ironwood.kernels.matrix import Matrix, round_to_fp8
from vllm_ironwood.specs.formats import SCALE_BLOCK


def in_form_of(stack: Matrix, stored: Matrix) -> Matrix:
    if isinstance(stack, Fp4Matrix) and isinstance(stored, Fp4Matrix):
        return _transposed(in_steps(_transposed(stored))) if stack.takes_fp8 else stored
    if stack.scales is None:
        return Matrix(_transposed(stored).decode().mT.astype(stack.values.dtype)) if _is_quantised(stored) else stored
    assert stored.scales is not None
    if not _transposed(stored).takes_fp8:
        return Matrix(*round_to_fp8(stored.decode())) if stack.takes_fp8 else stored
    # The tensor has one scale, which was repeated for each output.
    blocks = jnp.repeat(stored.scales[..., ::SCALE_BLOCK, :], stack.scales.shape[-2], axis=-1)
    return stored if stack.takes_fp8 else Matrix(stored.values, blocks)


def unpack_table(stored: Fp4Matrix, *, dtype: jnp.dtype) -> Array:
    """A 4-bit head's values times their groups' scales, which is exact."""
    return _transposed(stored).unpacked().values.mT.astype(dtype)


def _is_quantised(matrix: Matrix) -> bool:
    return len(jax.tree.leaves(matrix)) > 1


def _transposed[M: Matrix](matrix: M) -> M:
    return jax.tree.map(lambda array: array.mT, matrix)
