import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.instruments import INTERPRETER, compile_for_ironwood
from vllm_ironwood.kernels.target import Target
from vllm_ironwood.kernels.vision_attention import pallas, reference


def inputs(frames, *, keys, queries, dtype=np.float32, head_dim=72):
    """The frames lie end to end, and NaN follows them."""
    rng = np.random.default_rng(0)
    count = sum(frames)
    q, k, v = np.full((3, keys, 2, head_dim), np.nan, dtype)
    q[:count], k[:count], v[:count] = rng.standard_normal((3, count, 2, head_dim)) * [[[[3]]], [[[1]]], [[[1]]]]
    starts, ends = np.zeros((2, keys), np.int32)
    ends[:count] = np.repeat(np.cumsum(frames), frames)
    starts[:count] = ends[:count] - np.repeat(frames, frames)
    return {"q": q[queries], "k": k, "v": v, "starts": starts[queries], "ends": ends[queries]}


def test_the_reference_is_a_softmax_within_each_frame():
    given = inputs([4, 36, 8], keys=64, queries=slice(64))
    expected = np.zeros(given["q"].shape)
    for frame in (slice(0, 4), slice(4, 40), slice(40, 48)):
        q, k, v = (given[name][frame].astype(np.float64) for name in "qkv")
        weights = np.exp(np.einsum("qhd,khd->hqk", q, k) / 72**0.5)
        expected[frame] = np.einsum("hqk,khd->qhd", weights / weights.sum(axis=2, keepdims=True), v)
    np.testing.assert_allclose(reference.vision_attention(**given), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("frames", "keys", "queries", "changes"),
    [
        ([4, 36, 8], 128, slice(128), {"head_dim": 64}),
        ([500, 1100, 200], 2560, slice(512, 2560), {}),
        ([20, 2100, 300], 3072, slice(1024, 3072), {"dtype": jnp.bfloat16}),
        ([], 128, slice(128), {"head_dim": 128}),
    ],
    ids=["one tile", "whole, partial and empty tiles", "bfloat16", "only padding"],
)
def test_the_kernel_matches_the_reference(frames, keys, queries, changes):
    given = inputs(frames or [0], keys=keys, queries=queries, **changes)
    actual = jax.jit(functools.partial(pallas.vision_attention, target=INTERPRETER))(**given)
    # In bfloat16 the queries are rounded once more, and scores reach 12.
    limit = 1e-5 if actual.dtype == np.float32 else 12 * 2**-8
    expected = np.asarray(reference.vision_attention(**given), np.float32)
    np.testing.assert_allclose(np.asarray(actual, np.float32), expected, atol=limit, equal_nan=False)


@pytest.mark.compiler
@pytest.mark.parametrize(("keys", "dtype"), [(65536, jnp.bfloat16), (1024, jnp.float32)])
def test_the_kernel_compiles_for_ironwood_in_memory_that_is_linear_in_the_patches(keys, dtype):
    def attend(q, k, v, starts, ends):
        q, k, v = (flat.reshape(-1, 16, 72) for flat in (q, k, v))
        return pallas.vision_attention(q, k=k, v=v, starts=starts, ends=ends, target=Target()).reshape(len(q), -1)

    q, k = (jax.ShapeDtypeStruct((count, 1152), dtype) for count in (keys // 8, keys))
    edges = jax.ShapeDtypeStruct((keys // 8,), jnp.int32)
    compiled = compile_for_ironwood(attend, q, k, k, edges, edges)
    assert compiled.as_text().count("tpu_custom_call") == 1
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * k.size * k.dtype.itemsize
