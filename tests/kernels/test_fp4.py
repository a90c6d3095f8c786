import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental import pallas as pl

from tests.compile.kernel_cases import stack_of
from tests.kernels.instruments import INTERPRETER, compile_for_ironwood
from tests.recipes import compress_fp4
from vllm_ironwood.kernels.fp4 import MOST_STEPS, Fp4Matrix, in_steps
from vllm_ironwood.kernels.matrix import FP8
from vllm_ironwood.kernels.projection import pallas, reference
from vllm_ironwood.kernels.target import Target
from vllm_ironwood.kernels.widen import multiply_fp4
from vllm_ironwood.specs.formats import Form, Format

decode = jax.jit(Fp4Matrix.decode)
stepped = jax.jit(in_steps)


def packed(weights, format):
    """Return the library's packing of `weights`, [outputs, inputs], and the numbers that it decodes that to."""
    tensors, numbers = compress_fp4(weights, format)
    groups = tensors["weight_scale"].view(torch.uint8).numpy().view(FP8 if format == "NVFP4" else jnp.float8_e8m0fnu)
    scales = np.full((1, len(weights)), 1 / tensors["weight_global_scale"].item(), "f") if format == "NVFP4" else None
    return Fp4Matrix(tensors["weight_packed"].numpy().view(np.uint32).T, scales, groups=groups.T), numbers.numpy().T


def gaussian(inputs=256):
    return torch.randn(128, inputs, generator=torch.Generator().manual_seed(0))


def relative_errors(found, true):
    """Of each column."""
    return np.linalg.norm(found - true, axis=0) / np.linalg.norm(true, axis=0)


@pytest.mark.parametrize("format", ["NVFP4", "MXFP4"])
def test_a_kernel_widens_every_weight_to_what_the_library_and_the_reference_decode(format):
    def widened(matrix, dtype):
        def kernel(x_vmem, matrix_vmem, out_vmem):
            out_vmem[...] = multiply_fp4(x_vmem[...], matrix_vmem)

        result = jax.ShapeDtypeStruct(matrix.sides, jnp.float32)
        return pl.pallas_call(kernel, result, interpret=INTERPRETER.interpret)(np.eye(256, dtype=dtype), matrix)

    exact, numbers = packed(gaussian(), format)
    np.testing.assert_allclose(decode(exact), numbers, rtol=2**-22)
    np.testing.assert_array_equal(widened(exact, jnp.bfloat16), decode(exact))
    np.testing.assert_array_equal(widened(stepped(exact), FP8), decode(stepped(exact)))


# FP8's steps are about 9% apart, and a weight is off by half of one or so. A power of two moves only the zeros.
@pytest.mark.parametrize(("format", "limit"), [("NVFP4", 0.06), ("MXFP4", 0.002)])
def test_steps_stay_near_the_stored_weights_and_shrink_no_column(format, limit):
    exact, numbers = packed(gaussian(), format)
    found = np.asarray(decode(stepped(exact)))
    assert relative_errors(found, numbers).max() < limit
    np.testing.assert_allclose((found * numbers).sum(axis=0), np.square(numbers).sum(axis=0), rtol=1e-5)


@pytest.mark.parametrize("format", ["NVFP4", "MXFP4"])
def test_steps_cope_with_groups_of_zeros_and_with_scales_of_any_spread(format):
    weights = gaussian() * 2.0 ** -(torch.arange(256) // 32 * 2.0)
    weights[0] = 0
    weights[1, :32] = 0
    exact, numbers = packed(weights, format)
    exact.groups[: 32 // exact.group, 1] = 256  # as large as it can be, and it must not crowd out the others
    matrix = stepped(exact)
    found = np.asarray(decode(matrix))
    assert np.ascontiguousarray(matrix.groups).view(np.uint8).max() <= MOST_STEPS
    assert not found[:, 0].any()
    assert relative_errors(found[:, 1:], numbers[:, 1:]).max() < 0.08


@pytest.mark.parametrize(("format", "inputs"), [("NVFP4", 1024), ("MXFP4", 384)])
def test_the_projection_matches_its_reference_and_the_librarys_numbers(format, inputs):
    matrix, numbers = packed(gaussian(inputs), format)
    stack = jax.tree.map(lambda array: np.stack([np.zeros_like(array), array]), matrix)
    x = np.random.default_rng(0).standard_normal((16, inputs), np.float32) / inputs**0.5
    for project in (reference.project, functools.partial(pallas.project, target=INTERPRETER)):
        np.testing.assert_allclose(jax.jit(project)(stack, x, layer=1), x.astype(float) @ numbers, atol=1e-5)


@pytest.mark.compiler
@pytest.mark.parametrize(("format", "inputs", "outputs"), [(Format.NVFP4, 4096, 12288), (Format.MXFP4, 128, 4096)])
def test_the_projection_compiles_for_the_397b_and_copies_no_weights(format, inputs, outputs):
    matrix = stack_of(Form(format, "bfloat16"), inputs, outputs, leading=(45,))

    def call(matrix, x, layer):
        return pallas.project(matrix, x, layer=layer, target=Target())

    compiled = compile_for_ironwood(call, matrix, jax.ShapeDtypeStruct((64, inputs), jnp.bfloat16), np.int32(0))
    assert compiled.memory_analysis().temp_size_in_bytes < inputs * outputs / 32
