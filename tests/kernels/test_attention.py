import dataclasses
import functools

import jax
import ml_dtypes
import numpy as np
import pytest

from tests.kernels.instruments import INTERPRETER, compile_for_ironwood
from vllm_ironwood.kernels.attention import pallas, reference
from vllm_ironwood.kernels.attention.cache import KEYS, VALUES, PagedCache
from vllm_ironwood.kernels.ragged import RaggedBatch
from vllm_ironwood.kernels.target import Target
from vllm_ironwood.specs.paged_layout import PagedLayout

FP8 = "float8_e4m3fn"
LAYER = 1
COLUMNS = 256


@dataclasses.dataclass(frozen=True)
class Shape:
    """What is fixed when a program compiles."""

    dtype: str
    page_dtype: str
    group: int
    kv_heads: int
    head_dim: int
    page_tokens: int
    tokens: int
    seqs: int
    pages: int
    decode_tokens: int = 1

    @property
    def layout(self):
        return PagedLayout(2, self.kv_heads, self.head_dim, self.page_tokens, self.page_dtype)


EXACT = Shape("float32", "float32", 3, 2, 128, 128, tokens=272, seqs=80, pages=150, decode_tokens=3)
SERVED = Shape("bfloat16", FP8, 2, 2, 256, 256, tokens=144, seqs=6, pages=90)
ONE_HEAD = Shape("bfloat16", "bfloat16", 1, 1, 128, 1024, tokens=528, seqs=4, pages=8, decode_tokens=6)
WIDE_GROUP = Shape("float32", FP8, 16, 1, 128, 512, tokens=16, seqs=20, pages=8)


@dataclasses.dataclass
class Step:
    """One call's inputs. Whatever the operation must not read is NaN, or an index far out of range."""

    shape: Shape
    pages: np.ndarray
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    page_table: np.ndarray
    batch: RaggedBatch

    def sequences(self):
        for seq in range(self.batch.num_seqs):
            tokens = slice(self.batch.starts[seq], self.batch.starts[seq + 1])
            yield tokens, self.batch.context[seq], self.page_table[self.batch.req_indices[seq]]


def make_step(shape, *, decodes=(), prefills=()):
    """Sequences are (context, length)."""
    rng = np.random.default_rng(0)
    seqs = [*decodes, *prefills]
    pages = np.full(shape.layout.arrays(shape.pages)["pages"].shape, np.nan, shape.page_dtype)
    page_table = np.full((shape.seqs + 1, COLUMNS), 10**6, np.int32)
    context, req_indices = np.full((2, shape.seqs), 10**6, np.int32)
    req_indices[: len(seqs)] = rng.permutation(shape.seqs + 1)[: len(seqs)]
    free = list(rng.permutation(shape.pages))
    for seq, (before, length) in enumerate(seqs):
        context[seq] = before
        for column, first in enumerate(range(0, before + length, shape.page_tokens)):
            page_table[req_indices[seq], column] = page = free.pop()
            written = pages[LAYER, page, :, :, : max(before - first, 0)]
            written[...] = rng.standard_normal(written.shape, np.float32)
    lengths = [length for _, length in seqs] + [0] * (shape.seqs - len(seqs))
    starts = np.cumsum([0, *lengths], dtype=np.int32)

    def activations(heads):
        values = rng.standard_normal((shape.tokens, heads * shape.head_dim), np.float32)
        values[starts[-1] :] = np.nan
        return values.astype(shape.dtype)

    q = activations(shape.kv_heads * shape.group)
    k = activations(shape.kv_heads)
    v = activations(shape.kv_heads)
    batch = RaggedBatch(starts, context, req_indices, np.int32(len(decodes)), np.int32(len(seqs)), shape.decode_tokens)
    return Step(shape, pages, q, k, v, page_table, batch)


def by_numpy(step):
    """Dense attention in float64, one sequence at a time."""
    shape = step.shape
    pages = step.pages.copy()
    out = np.zeros(step.q.shape)
    limit = float(ml_dtypes.finfo(shape.page_dtype).max)
    for tokens, context, table in step.sequences():
        positions = np.arange(context + tokens.stop - tokens.start)
        ids = table[positions // shape.page_tokens]
        offsets = positions % shape.page_tokens
        for kind, fresh in ((KEYS, step.k), (VALUES, step.v)):
            vectors = fresh[tokens].astype(np.float32).reshape(-1, shape.kv_heads, shape.head_dim)
            pages[LAYER, ids[context:], kind, :, offsets[context:]] = vectors.clip(-limit, limit)
        k, v = pages[LAYER, ids, :, :, offsets].astype(np.float64).transpose(1, 2, 0, 3)[:, :, None]
        q = step.q[tokens].astype(np.float64).reshape(-1, shape.kv_heads, shape.group, shape.head_dim)
        scores = q.transpose(1, 2, 0, 3) @ k.swapaxes(-1, -2) / np.sqrt(shape.head_dim)
        scores[..., positions > positions[context:, None]] = -np.inf
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        out[tokens] = (weights @ v / weights.sum(axis=-1, keepdims=True)).transpose(2, 0, 1, 3).reshape(len(q), -1)
    return out, pages


def calling(attention):
    def call(cache, q, k, v, page_table, layer, batch):
        return attention(cache, q, k=k, v=v, page_table=page_table, layer=layer, batch=batch)

    return call


REFERENCE = jax.jit(calling(reference.paged_attention))
KERNEL = jax.jit(
    calling(functools.partial(pallas.paged_attention, target=INTERPRETER)),
    compiler_options={"xla_backend_optimization_level": 0},  # it runs for far less time than it compiles
)
either = pytest.mark.parametrize("attention", [REFERENCE, KERNEL], ids=["reference", "kernel"])


def run(attention, step):
    out, cache = attention(PagedCache(step.pages), step.q, step.k, step.v, step.page_table, LAYER, step.batch)
    assert out.dtype == step.q.dtype
    return np.asarray(out, np.float64), np.asarray(cache.pages)


def assert_same(step, actual, expected, *, float32_error=3e-6):
    """Errors are relative to each token's largest result. In bfloat16, weights and results are each rounded once."""
    error = float32_error if step.shape.dtype == "float32" else 2**-7
    allowed = error * np.abs(expected[0]).max(axis=1, keepdims=True)
    assert (np.abs(actual[0] - expected[0]) <= allowed).all()
    assert actual[1].tobytes() == expected[1].tobytes()


STEPS = {
    "mixed": lambda: make_step(
        EXACT,
        decodes=[(1, 1), (127, 3), (1023, 2), (2300, 1), (700, 3), (511, 1)],
        prefills=[(0, 1), (0, 130), (1000, 100), (255, 2)],
    ),
    "more windows than a round, and a decode across tiles": lambda: make_step(
        EXACT, decodes=[(30 + seq % 2, 3) for seq in range(43)]
    ),
    "past one piece of the page table": lambda: make_step(EXACT, decodes=[(128 * 128 + 200, 2)]),
    "FP8 pages, steps of many sizes": lambda: make_step(
        SERVED, decodes=[(8191 + 1500, 1), (7000 - 4096, 1), (4500, 1)], prefills=[(2048 + 1024 + 100, 141)]
    ),
    "a long prompt after drafts": lambda: make_step(ONE_HEAD, decodes=[(1021, 6), (40, 2)], prefills=[(777, 519)]),
    "more sequences than tokens": lambda: make_step(WIDE_GROUP, decodes=[(512, 1), (9, 1)], prefills=[(505, 14)]),
}


@pytest.mark.parametrize("name", STEPS)
def test_the_reference_is_dense_attention_and_the_kernel_matches_it(name):
    step = STEPS[name]()
    expected = run(REFERENCE, step)
    assert_same(step, expected, by_numpy(step))
    assert_same(step, run(KERNEL, step), expected)


@either
def test_an_empty_batch_gives_zeros_and_changes_no_bit_of_the_cache(attention):
    step = make_step(SERVED)
    step.pages = np.random.default_rng(0).integers(256, size=step.pages.shape, dtype=np.uint8).view(FP8)
    out, pages = run(attention, step)
    assert not out.any()
    assert pages.tobytes() == step.pages.tobytes()


@either
def test_fp8_pages_saturate(attention):
    step = make_step(WIDE_GROUP, prefills=[(0, 1)])
    step.v[0, :3] = 1000, -np.inf, 470
    assert run(attention, step)[0][0, :3].tolist() == [448, -448, 448]


@either
def test_chunking_a_prompt_differently_changes_nothing(attention):
    whole = make_step(WIDE_GROUP, prefills=[(505, 16)])
    head = make_step(WIDE_GROUP, prefills=[(505, 15)])
    head = dataclasses.replace(whole, batch=head.batch)
    head_out, pages = run(attention, head)
    last = make_step(WIDE_GROUP, decodes=[(520, 1)])
    last = dataclasses.replace(whole, pages=pages, batch=last.batch, **{x: getattr(whole, x)[::-1] for x in "qkv"})
    last_out, pages = run(attention, last)
    assert_same(whole, (np.concatenate([head_out[:15], last_out[:1]]), pages), run(attention, whole))


@pytest.mark.parametrize("scores", [(-300, -300), (38, 42), (0, 300), (300, 0)])
def test_scores_far_outside_the_range_of_an_exponential_are_handled(scores):
    step = make_step(EXACT, decodes=[(1100, 2)], prefills=[(1100, 5)])
    # The first component of every query picks out an offset that changes with each 1,024 keys.
    step.q[:, :: EXACT.head_dim] = np.sqrt(EXACT.head_dim)
    step.k[:, :: EXACT.head_dim] = scores[-1]
    for _, context, table in step.sequences():
        for position in range(0, context, EXACT.page_tokens):
            keys = step.pages[LAYER, table[position // EXACT.page_tokens], KEYS]
            keys[:, : context - position, 0] = scores[position // 1024]
    # Float32 holds a score of 300 to 3e-5.
    assert_same(step, run(KERNEL, step), by_numpy(step), float32_error=3e-4)


def test_a_sequence_full_of_nan_leaves_the_others_alone():
    step = make_step(EXACT, decodes=[(900, 1), (3, 1), (4, 1), (5, 1), (6, 1)], prefills=[(0, 9), (2, 20)])
    expected = by_numpy(step)[0]
    healthy = np.ones(EXACT.tokens, bool)
    for tokens, _, table in list(step.sequences())[::5]:
        step.pages[LAYER, table[table < EXACT.pages]] = np.nan
        step.q[tokens] = step.k[tokens] = step.v[tokens] = np.nan
        healthy[tokens] = False
    np.testing.assert_allclose(run(KERNEL, step)[0][healthy], expected[healthy], atol=1e-5)


def compile_397b(attention, *, dtype, page_dtype, tokens):
    """Every layer in a loop, as the model calls it. Return the program's memory and the pool's size."""
    layout = PagedLayout(15, 2, 256, 256, page_dtype)
    pages = 2400

    def layers(cache, q, k, page_table, batch):
        def layer(index, state):
            return calling(attention)(state[1], state[0], k, k, page_table, index, batch)

        return jax.lax.fori_loop(0, 15, layer, (q, cache))

    def ints(*shape):
        return np.zeros(shape, np.int32)

    q, k = (jax.ShapeDtypeStruct((tokens, heads * 256), dtype) for heads in (32, 2))
    cache = PagedCache(**layout.arrays(pages), codec=layout.codec)
    batch = RaggedBatch(ints(65), ints(64), ints(64), ints(), ints())
    compiled = compile_for_ironwood(layers, cache, q, k, ints(64, 4096), batch, donate_argnums=0)
    return compiled.memory_analysis(), pages * layout.page_bytes


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("module", "dtype", "page_dtype", "tokens"),
    [
        (pallas, "bfloat16", FP8, 1024),
        pytest.param(pallas, "bfloat16", "bfloat16", 16, marks=pytest.mark.thorough),
        pytest.param(pallas, "float32", "float32", 16, marks=pytest.mark.thorough),
        (reference, "bfloat16", FP8, 16),
    ],
)
def test_the_397b_compiles_with_its_pool_unpadded_and_updated_in_place(module, dtype, page_dtype, tokens):
    keywords = {"target": Target()} if module is pallas else {}
    attention = functools.partial(module.paged_attention, **keywords)
    memory, pool_bytes = compile_397b(attention, dtype=dtype, page_dtype=page_dtype, tokens=tokens)
    assert memory.alias_size_in_bytes == pool_bytes
    assert memory.temp_size_in_bytes < pool_bytes / 15 / 4


def test_the_reference_does_not_copy_an_fp8_pool_on_a_cpu():
    step = make_step(SERVED)
    pool = jax.ShapeDtypeStruct(SERVED.layout.arrays(1000)["pages"].shape, FP8)
    program = jax.jit(calling(reference.paged_attention), donate_argnums=0)
    compiled = program.lower(PagedCache(pool), step.q, step.k, step.v, step.page_table, LAYER, step.batch).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < pool.size / 20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head_dim": 64}, "use a multiple of 128"),
        ({"page_tokens": 48}, "pages of 48 tokens"),
        ({"tokens": 20}, "multiple of 16"),
        ({"dtype": "float16"}, "use bfloat16 or float32"),
    ],
)
def test_an_unsupported_shape_is_refused_with_the_remedy(change, message):
    with pytest.raises(ValueError, match=message):
        run(KERNEL, make_step(dataclasses.replace(WIDE_GROUP, **change)))
