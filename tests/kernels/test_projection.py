from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.instruments import INTERPRETER, compile_for_ironwood
from vllm_ironwood.kernels.matrix import FP8, ChannelMatrix, Matrix, round_to_fp8
from vllm_ironwood.kernels.projection import pallas, reference
from vllm_ironwood.kernels.target import Target

TOKENS = 288
INPUTS = 768
OUTPUTS = 2304  # two tiles on each axis


def block_scaled():
    """Two layers, of which the first is NaN; and the second in float64."""
    rng = np.random.default_rng(0)
    values = rng.normal(scale=50, size=(2, INPUTS, OUTPUTS)).astype(FP8)
    scales = rng.uniform(1e-4, 1e-3, size=(2, INPUTS // 128, OUTPUTS // 128)).astype(np.float32)
    values[0] = scales[0] = np.nan
    matrix = Matrix(jnp.asarray(values), jnp.asarray(scales))
    return matrix, values[1].astype(np.float64) * np.kron(scales[1], np.ones((128, 128)))


def inputs(dtype):
    return jnp.asarray(np.random.default_rng(1).normal(size=(TOKENS, INPUTS)), dtype)


@pytest.mark.parametrize("project", [reference.project, partial(pallas.project, target=INTERPRETER)])
@pytest.mark.parametrize(("dtype", "rounding"), [(jnp.float32, 0), (jnp.bfloat16, 2**-8)])
def test_block_scaled_weights_are_used_exactly(project, dtype, rounding):
    matrix, decoded = block_scaled()
    x = inputs(dtype)
    result = project(matrix, x, layer=jnp.int32(1))
    assert result.dtype == dtype
    np.testing.assert_allclose(np.float64(result), np.float64(x) @ decoded, rtol=rounding, atol=1e-5)


@pytest.mark.parametrize("project", [reference.project, partial(pallas.project, target=INTERPRETER)])
def test_weights_with_a_scale_for_each_channel_are_used_exactly(project):
    values = block_scaled()[0].values
    x = inputs(jnp.float32)[:16]
    scales = np.random.default_rng(2).uniform(1e-4, 1e-3, size=(2, 1, OUTPUTS)).astype(np.float32)
    result = project(ChannelMatrix(values, jnp.asarray(scales)), x, layer=jnp.int32(1))
    np.testing.assert_allclose(np.float64(result), np.float64(x) @ (np.float64(values[1]) * scales[1]), atol=1e-5)


def test_column_scales_and_fp8_activations_cost_a_few_percent():
    matrix, decoded = block_scaled()
    x = inputs(jnp.bfloat16)
    widened = Matrix(*round_to_fp8(matrix.decode(), axis=-2))
    exact = np.float64(x) @ decoded
    error = np.float64(reference.project(widened, x, layer=jnp.int32(1))) - exact
    assert 0.01 < np.linalg.norm(error) / np.linalg.norm(exact) < 0.05


@pytest.mark.compiler
@pytest.mark.parametrize(("tokens", "dtype"), [(1024, jnp.bfloat16), (16, jnp.float32)])
def test_it_compiles_for_ironwood_at_397b_shapes_without_decoding_a_copy(tokens, dtype):
    shape = jax.ShapeDtypeStruct
    matrix = Matrix(shape((45, 4096, 12288), FP8), shape((45, 32, 96), jnp.float32))
    compiled = compile_for_ironwood(
        lambda matrix, x, layer: pallas.project(matrix, x, layer=layer, target=Target()),
        matrix,
        shape((tokens, 4096), dtype),
        shape((), jnp.int32),
    )
    assert "block_scaled_projection" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 12288 / 8
