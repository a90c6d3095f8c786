"""The codec against the paper's figures, and attention over its pages against a NumPy form of it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.distortion import PAPER, best_distortion, inner_product_slope, served_distortion
from tests.kernels.test_attention import KERNEL, LAYER, REFERENCE, Shape, by_numpy, compile_397b, make_step
from tests.turboquant import FORMATS, rotation, through
from vllm_ironwood.kernels.attention import pallas, reference
from vllm_ironwood.kernels.attention.cache import PagedCache
from vllm_ironwood.kernels.ragged import RaggedBatch
from vllm_ironwood.kernels.target import Target
from vllm_ironwood.specs.codecs import CODECS
from vllm_ironwood.specs.paged_layout import PagedLayout

thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)

EXACT = Shape("float32", "float32", 2, 2, 128, 128, tokens=144, seqs=12, pages=40, decode_tokens=2)
SERVED = Shape("bfloat16", "float32", 3, 1, 256, 256, tokens=144, seqs=12, pages=24)
SMALL_BUCKET = Shape("float32", "float32", 2, 1, 256, 128, tokens=16, seqs=12, pages=40, decode_tokens=2)


@pytest.mark.parametrize("bits", PAPER)
def test_distortion_is_the_papers_and_the_served_codebook_is_near_the_best(bits):
    best = best_distortion(bits)
    assert best == pytest.approx(PAPER[bits], abs=0.005 if bits in (1, 3) else 0.001)  # it gives one to three digits
    assert best < served_distortion(bits) < 1.3 * best


def test_qjl_takes_the_bias_out_of_inner_products():
    assert inner_product_slope(CODECS["turboquant_3bit_qjl"]) == pytest.approx(1, abs=0.002)
    assert inner_product_slope(CODECS["turboquant_3bit_nc"]) < 0.99


@pytest.mark.parametrize(
    ("name", "least"),
    [("turboquant_4bit_nc", 3.8), ("turboquant_3bit_nc", 4.9), ("turboquant_3bit_qjl", 4.9), ("turboquant_2p5bit", 6)],
)
def test_a_page_is_this_many_times_smaller_than_in_bfloat16(name, least):
    assert PagedLayout(15, 1, 256, 256, "bfloat16").page_bytes / PagedLayout(15, 1, 256, 256, name).page_bytes >= least


def away_from_ties(name, shape, count, rng):
    """Keys and values, [count, head_dim], whose codes no rounding error can change, and what comes back of them."""
    turn = rotation(shape.head_dim, 0).astype(shape.dtype).astype(np.float64)
    k, v = (rng.standard_normal((2, 2 * count, shape.head_dim)) * rng.uniform(0.2, 2, (2 * count, 1))).astype(
        shape.dtype
    )
    low, high = (np.stack(through(name, k, v, turn=turn, nudge=nudge)) for nudge in (-1e-5, 1e-5))
    safe = np.flatnonzero((low == high).all(axis=(0, 2)))[:count]
    return np.stack([k, v])[:, safe], low[:, safe]


def packed_step(name, shape, **seqs):
    """A step over packed pages, and its result by NumPy. What was never written is random bits, with NaN for scales."""
    step = make_step(shape, **seqs)
    rng = np.random.default_rng(1)
    layout = dataclasses.replace(shape.layout, dtype=name)
    batch = step.batch
    codes, scales = layout.arrays(shape.pages).values()
    cache = PagedCache(
        rng.integers(256, size=codes.shape, dtype=np.uint8), np.full(scales.shape, np.nan, np.float32), layout.codec
    )
    contexts = np.where(np.arange(shape.seqs) < batch.num_seqs, batch.context, 0)
    earlier = contexts.sum()
    fresh = batch.starts[-1]
    given, restored = (
        vectors.reshape(2, earlier + fresh, -1)
        for vectors in away_from_ties(name, shape, (earlier + fresh) * shape.kv_heads, rng)
    )
    history = RaggedBatch(np.cumsum([0, *contexts]), 0 * contexts, batch.req_indices, np.int32(0), batch.num_seqs)
    write = jax.jit(functools.partial(reference.append_pages, layer=LAYER))
    cache = write(cache, k=given[0, :earlier], v=given[1, :earlier], page_table=step.page_table, batch=history)
    step.k[:fresh], step.v[:fresh] = given[:, earlier:]

    floats = dataclasses.replace(step, pages=step.pages.copy(), k=restored[0, earlier:], v=restored[1, earlier:])
    for start, (_, context, table) in zip(history.starts, step.sequences(), strict=False):
        columns, offsets = np.divmod(np.arange(context), shape.page_tokens)
        vectors = restored[:, start : start + context].reshape(2, context, shape.kv_heads, shape.head_dim)
        floats.pages[LAYER, table[columns], :, :, offsets] = vectors.swapaxes(0, 1)
    return (cache, step.q, step.k, step.v, step.page_table, LAYER, batch), by_numpy(floats)[0]


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("turboquant_4bit_nc", SERVED),
        ("turboquant_3bit_qjl", EXACT),
        thorough("turboquant_k8v4", SMALL_BUCKET),
        *(thorough(name, EXACT) for name in FORMATS if "qjl" not in name),
        *(thorough(name, SERVED) for name in FORMATS if "qjl" not in name and "4bit" not in name),
    ],
)
def test_the_reference_is_attention_over_restored_vectors_and_the_kernel_matches_it(name, shape):
    decodes = [(1, 1), (127, shape.decode_tokens), (1100, 1), (255, 1), *[(30, 1)] * 5]
    prefills = [(0, 1), (250, shape.tokens - 13)]
    arguments, expected = packed_step(name, shape, decodes=decodes, prefills=prefills)
    out, cache = REFERENCE(*arguments)
    kernel_out, kernel_cache = KERNEL(*arguments)
    # In bfloat16 the queries, keys, values, weights and results are each rounded once or twice more than with floats.
    allowed = (1e-5 if shape.dtype == "float32" else 2**-5) * np.abs(expected).max(axis=1, keepdims=True)
    assert (np.abs(np.asarray(out, np.float64) - expected) <= allowed).all()
    assert (np.abs(np.asarray(kernel_out, np.float64) - np.asarray(out, np.float64)) <= allowed).all()
    np.testing.assert_array_equal(kernel_cache.pages, cache.pages)
    np.testing.assert_allclose(kernel_cache.scales, cache.scales, rtol=1e-5)


@pytest.mark.parametrize("name", ["turboquant_k8v4", "turboquant_3bit_qjl"])
def test_a_vector_of_zeros_comes_back_as_zeros(name):
    (cache, q, k, v, *rest), _ = packed_step(name, SMALL_BUCKET, prefills=[(0, 2), (1, 1)])
    k[:2] = v[:2] = 0
    assert not jnp.any(REFERENCE(cache, q, k, v, *rest)[0][:2])


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("module", "name", "dtype", "tokens"),
    [
        (pallas, "turboquant_4bit_nc", "bfloat16", 1024),
        thorough(pallas, "turboquant_3bit_qjl", "float32", 16),
        (reference, "turboquant_4bit_nc", "bfloat16", 16),
        *(thorough(pallas, name, "bfloat16", 16) for name in FORMATS),
    ],
)
def test_the_397b_compiles_with_its_pool_unpadded_and_updated_in_place(module, name, dtype, tokens):
    attention = functools.partial(module.paged_attention, **({"target": Target()} if module is pallas else {}))
    memory, pool_bytes = compile_397b(attention, dtype=dtype, page_dtype=name, tokens=tokens)
    assert memory.alias_size_in_bytes == pool_bytes
    assert memory.temp_size_in_bytes < pool_bytes / 15 / 4
