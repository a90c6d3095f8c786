"""The definition of a projection."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.kernels.fp4 import Fp4Matrix
from vllm_ironwood.kernels.matrix import Matrix, round_to_fp8


def project(matrix: Matrix, x: Array, *, layer: Array) -> Array:
    """Return x [tokens, inputs] times layer `layer` of the stack [layers, inputs, outputs], in x's type."""
    if isinstance(matrix, Fp4Matrix):
        return dot(x.astype(jnp.float32), jax.tree.map(lambda stack: stack[layer], matrix).decode()).astype(x.dtype)
    if matrix.scales is None:
        return dot(x, matrix.values[layer]).astype(x.dtype)
    values = matrix.values[layer]
    scales = matrix.scales[layer]
    if matrix.takes_fp8:
        rounded, token_scales = round_to_fp8(x)
        return (dot(rounded, values) * token_scales * scales).astype(x.dtype)
    return dot(x.astype(jnp.float32), Matrix(values, scales).decode()).astype(x.dtype)


def dot(x: Array, y: Array) -> Array:
    """A product summed in float32. Unless told otherwise, a TPU would round float32 operands to bfloat16."""
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    return jnp.dot(x, y, precision=precision, preferred_element_type=jnp.float32)
