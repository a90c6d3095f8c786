import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.instruments import INTERPRETER, compile_for_ironwood, ironwood_devices
from vllm_ironwood.kernels.row_sum import pallas, reference
from vllm_ironwood.kernels.target import Target


def make_inputs(tokens, top_k=3):
    """Row 0 is NaN and belongs to nobody. The first token has no row, and the second has all that it can."""
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((40, 512), np.float32)
    rows[0] = np.nan
    places = np.where(rng.random((top_k, tokens)) < 0.3, rng.integers(1, 40, (top_k, tokens)), -1).astype(np.int32)
    places[:, 0] = -1
    places[:, 1] = 1 + np.arange(top_k)
    return rows, places


def test_the_reference_sums_the_rounded_rows():
    rows, places = make_inputs(48)
    rounded = rows.astype(jnp.bfloat16).astype(np.float32)
    expected = np.where(places[..., None] >= 0, rounded[places], 0).sum(axis=0).astype(jnp.bfloat16)
    np.testing.assert_array_equal(reference.row_sum(reference.pack_rows(rows), places=places), expected)


def test_the_kernel_matches_the_reference_with_two_tiles_on_each_of_two_subcores(monkeypatch):
    monkeypatch.setattr(pallas, "subcores_for", lambda *_, **__: 2)
    rows, places = make_inputs(64)
    words = reference.pack_rows(rows)
    kernel = functools.partial(pallas.row_sum, target=INTERPRETER)
    actual = jax.jit(kernel, compiler_options={"xla_backend_optimization_level": 0})(words, places=places)
    assert np.isfinite(np.float32(actual)).all()
    np.testing.assert_array_equal(actual, reference.row_sum(words, places=places))


@pytest.mark.compiler
def test_the_kernel_compiles_for_the_sparse_cores_at_the_397b_shapes():
    shapes = jax.ShapeDtypeStruct((94208, 2048), jnp.uint32), jax.ShapeDtypeStruct((10, 8192), jnp.int32)
    with jax.sharding.use_abstract_mesh(jax.sharding.Mesh(ironwood_devices()[:1], "device").abstract_mesh):
        compiled = compile_for_ironwood(lambda w, places: pallas.row_sum(w, places=places, target=Target()), *shapes)
    assert 'async_execution_thread="sparsecore"' in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**21


def test_shapes_that_the_sparse_cores_cannot_take_are_refused():
    with pytest.raises(ValueError, match="cannot sum 16 rows of 512"):
        pallas.row_sum(np.zeros((8, 256), np.uint32), places=np.zeros((16, 32), np.int32), target=Target())
