import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from tests.compile.kernel_cases import stack_of
from tests.kernels.instruments import INTERPRETER, compile_for_ironwood, ironwood_devices
from vllm_ironwood.costs.experts import pick_tiles, sparse_core_tiles
from vllm_ironwood.doctor.noise import Noise
from vllm_ironwood.kernels.experts import pallas, reference
from vllm_ironwood.kernels.experts.plan import Routing, find_members
from vllm_ironwood.kernels.experts.stream import WeightStream
from vllm_ironwood.kernels.experts.tokens import pack_tokens
from vllm_ironwood.kernels.experts.weights import ExpertWeights
from vllm_ironwood.kernels.matrix import FP8, Matrix, round_to_fp8
from vllm_ironwood.kernels.target import Target
from vllm_ironwood.specs.formats import Form, Format

LAYERS = 2
LAYER = 1
EXPERTS = 12
LOCAL_EXPERTS = 4
FIRST_EXPERT = 4
TOP_K = 3
WHERE = {"first_expert": FIRST_EXPERT, "layer": LAYER}


def make_weights(form, dtype, *, hidden=384, width=256):
    """Return weights in which the other layer is NaN, and the numbers that this layer's three matrices stand for."""
    rng = np.random.default_rng(0)
    matrices = []
    numbers = []
    for inputs, outputs in ((hidden, width), (hidden, width), (width, hidden)):
        normal = rng.standard_normal((LAYERS, LOCAL_EXPERTS, inputs, outputs), np.float32)
        if form == "plain":
            values = (normal * inputs**-0.5).astype(dtype)
            scales = None
            full_scales = 1
        elif form == "columns":
            values, scales = (np.array(part) for part in round_to_fp8(normal * inputs**-0.5, axis=-2))
            full_scales = scales[LAYER]
        else:
            values = (normal * 64).astype(ml_dtypes.float8_e4m3fn)
            scales = rng.uniform(0.5, 1.5, (LAYERS, LOCAL_EXPERTS, inputs // 128, outputs // 128)) / 64 * inputs**-0.5
            scales = scales.astype(np.float32)
            full_scales = scales[LAYER].repeat(128, axis=1).repeat(128, axis=2)
        numbers.append(values[LAYER].astype(np.float64) * full_scales)
        for stack in (values,) if scales is None else (values, scales):
            stack[1 - LAYER] = np.nan
        matrices.append(Matrix(values, scales))
    return ExpertWeights(*matrices), numbers


def make_fp4_weights(format, *, takes_fp8):
    noise = Noise()
    form = Form(format, "float32", takes_fp8)
    return ExpertWeights(*(noise.matrix(form, LOCAL_EXPERTS, *sides) for sides in [(384, 256)] * 2 + [(256, 384)]))


def make_inputs(dtype, *, tokens, real, choices=range(EXPERTS), hidden=384):
    """`real` of the tokens pick among `choices`. The rest, always token 0 among them, are padding full of NaN."""
    rng = np.random.default_rng(1)
    x = rng.standard_normal((tokens, hidden)) * rng.uniform(0.5, 2, (tokens, 1))
    expert_ids = np.stack([rng.choice(choices, TOP_K, replace=False) for _ in range(tokens)]).astype(np.int32)
    routing_weights = rng.dirichlet(np.ones(TOP_K), tokens).astype(np.float32)
    padding = np.append(rng.permutation(np.arange(1, tokens))[real:], 0)
    x[padding] = np.nan
    routing_weights[padding] = np.nan
    expert_ids[padding] = -1
    return x.astype(dtype), expert_ids, routing_weights


@functools.partial(jax.jit, static_argnames=("as_fp8", "senders"))
def gather(x, expert_ids, routing_weights, *, as_fp8, senders=2):
    parts = zip(*(jnp.split(array, senders) for array in (x, expert_ids, routing_weights)), strict=True)
    messages = [
        pack_tokens(x, expert_ids=ids, routing_weights=routing_weights, as_fp8=as_fp8)
        for x, ids, routing_weights in parts
    ]
    return replace(messages[0], words=jnp.concatenate([message.words for message in messages]))


def numpy_experts(numbers, x, expert_ids, routing_weights, *, as_fp8, nudge):
    """In float64. `nudge` decides the roundings to FP8 that are too close to call in float32."""

    def rounded(vector):
        if not as_fp8:
            return vector.astype(x.dtype).astype(np.float64)
        scale = np.abs(vector).max() / 448
        return (vector / scale * (1 + nudge)).astype(ml_dtypes.float8_e4m3fn).astype(np.float64) * scale

    out = np.zeros(x.shape)
    for (token, choice), expert in np.ndenumerate(expert_ids - FIRST_EXPERT):
        if 0 <= expert < LOCAL_EXPERTS:
            gate, up = (rounded(x[token]) @ matrix[expert] for matrix in numbers[:2])
            out[token] += routing_weights[token, choice] * (
                rounded(gate / (1 + np.exp(-gate)) * up) @ numbers[2][expert]
            )
    return out


def assert_same_sums(actual, expected):
    """Each token is right to its type's precision, relative to its own size. So zeros have to be exact."""
    precision = 2**-7 if actual.dtype == jnp.bfloat16 else 2e-6
    actual = np.asarray(actual, np.float64)
    expected = np.asarray(expected, np.float64)
    np.testing.assert_array_less(
        np.abs(actual - expected).max(axis=1), precision * np.abs(expected).max(axis=1) + 1e-30
    )
    assert np.isfinite(actual).all()


def interpreted():
    # The program is mostly calls into the interpreter, so optimising it only takes time.
    options = {"xla_backend_optimization_level": 0}
    return jax.jit(functools.partial(pallas.routed_experts, target=INTERPRETER), compiler_options=options)


run_reference = jax.jit(reference.routed_experts)


# FP8 is tried on float32 tokens, since bfloat16 ones often lie halfway between two FP8 values and may go to either.
@pytest.mark.parametrize(
    ("form", "dtype"), [("plain", jnp.bfloat16), ("blocks", jnp.float32), ("columns", jnp.float32)]
)
def test_the_reference_matches_numpy_and_drops_no_token(form, dtype):
    weights, numbers = make_weights(form, dtype)
    for choices in (range(EXPERTS), [4, 5, 7]):
        inputs = make_inputs(dtype, tokens=160, real=150, choices=choices)
        actual = run_reference(weights, gather(*inputs, as_fp8=form == "columns"), **WHERE)
        assert actual.dtype == dtype
        down, up = (numpy_experts(numbers, *inputs, as_fp8=form == "columns", nudge=nudge) for nudge in (-1e-6, 1e-6))
        is_down = np.abs(actual - down).max(axis=1) < np.abs(actual - up).max(axis=1)
        assert_same_sums(actual, np.where(is_down[:, None], down, up))


def test_every_member_of_an_expert_is_found_once_with_its_share_and_scale():
    rng = np.random.default_rng(2)
    experts = rng.integers(-1, 8, (TOP_K, 16, 128), np.int32)
    experts[:, :, 40:50] = -1
    experts[0, :, 127] = 5
    routing = Routing(experts, rng.random(experts.shape, np.float32), rng.random((16, 128), np.float32))
    find = jax.jit(functools.partial(find_members, count=256))
    tokens, routing_weights, scales = np.concatenate(
        [find(routing, expert=5, first=first) for first in (0, 256, 512)], axis=2
    )

    members = np.flatnonzero((experts == 5).any(axis=0))
    found = tokens[0, : len(members)].astype(int)
    assert sorted(found) == list(members)
    assert set(tokens[0, len(members) :]) == {-1}
    np.testing.assert_allclose(
        routing_weights[0, : len(found)], (routing.routing_weights * (experts == 5)).sum(axis=0).flat[found], 1e-6
    )
    np.testing.assert_array_equal(scales[0, : len(found)], routing.scales.flat[found])


@pytest.mark.parametrize(("form", "hidden"), [("columns", 640), ("plain", 384)])
def test_the_kernel_matches_the_reference_in_bfloat16(form, hidden):
    weights, _ = make_weights(form, jnp.bfloat16, hidden=hidden)
    inputs = make_inputs(jnp.bfloat16, tokens=48, real=40, hidden=hidden)
    tokens = gather(*inputs, as_fp8=form == "columns", senders=3)
    assert_same_sums(interpreted()(weights, tokens, **WHERE), run_reference(weights, tokens, **WHERE))


@pytest.mark.parametrize(
    ("format", "dtype", "as_fp8"),
    [(Format.NVFP4, jnp.bfloat16, True), pytest.param(Format.MXFP4, jnp.float32, False, marks=pytest.mark.thorough)],
)
def test_the_kernel_matches_the_reference_on_4_bit_weights(monkeypatch, format, dtype, as_fp8):
    small = {"columns": 128} | ({} if as_fp8 else {"width": 128})
    monkeypatch.setattr(pallas, "pick_tiles", lambda *arguments: replace(pick_tiles(*arguments), **small))
    weights = make_fp4_weights(format, takes_fp8=as_fp8)
    tokens = gather(*make_inputs(dtype, tokens=16, real=6, choices=[3, 5, 7, 8]), as_fp8=as_fp8)
    assert_same_sums(interpreted()(weights, tokens, **WHERE), run_reference(weights, tokens, **WHERE))


def test_the_sparse_cores_form_matches_the_reference_over_several_batches_rounds_and_sweeps(monkeypatch):
    small = {"batch_tokens": 48, "round_tiles": 8, "rows": 8, "batch_tiles": 24, "columns": 256}
    monkeypatch.setattr(pallas, "pick_tiles", lambda *arguments: replace(sparse_core_tiles(*arguments), **small))
    weights, _ = make_weights("blocks", jnp.bfloat16, hidden=512, width=128)
    x, expert_ids, routing_weights = make_inputs(jnp.bfloat16, tokens=96, real=95, choices=[3, 4, 5, 7], hidden=512)
    expert_ids[30:90] = -1
    tokens = gather(x, expert_ids, routing_weights, as_fp8=False, senders=3)
    assert_same_sums(interpreted()(weights, tokens, **WHERE), run_reference(weights, tokens, **WHERE))


@pytest.mark.parametrize(
    ("form", "tokens", "picked"), [("blocks", 8192, True), ("blocks", 2048, False), ("columns", 8192, False)]
)
def test_the_sparse_cores_get_only_the_batches_whose_sums_would_leave_vmem(form, tokens, picked):
    shapes = pallas.expert_shapes(*large_shapes(form, jnp.bfloat16, tokens=tokens))
    assert pick_tiles(shapes, Target().chip).on_sparse_cores == picked


@pytest.fixture(scope="module")
def cramped_kernel():
    """The kernel with tiles so small that it takes two batches, two blocks of width, three sweeps and many rounds.

    Returns a function of the tokens that gives the sums, the reference's, and the experts whose weights were fetched.
    """
    weights, _ = make_weights("blocks", jnp.float32)
    small = {"batch_tokens": 48, "round_tiles": 8, "width": 128, "columns": 128, "output_rows": 16}
    kernel = interpreted()
    copies = WeightStream._copies
    fetched = set()

    def recorded_copies(self, visit, *, expert):
        if not isinstance(expert, int):
            jax.debug.callback(lambda expert: fetched.add(int(expert) + FIRST_EXPERT), expert)
        return copies(self, visit, expert=expert)

    def run(inputs):
        fetched.clear()
        tokens = gather(*inputs, as_fp8=False, senders=3)
        sums = np.asarray(kernel(weights, tokens, **WHERE))
        jax.effects_barrier()
        return sums, run_reference(weights, tokens, **WHERE), fetched

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pallas, "pick_tiles", lambda *arguments: replace(pick_tiles(*arguments), **small))
        patch.setattr(WeightStream, "_copies", recorded_copies)
        run(make_inputs(jnp.float32, tokens=96, real=0))
    return run


def test_the_kernel_drops_no_token_when_all_pick_the_same_experts(cramped_kernel):
    x, expert_ids, routing_weights = make_inputs(jnp.float32, tokens=96, real=95, choices=[4, 5, 7])
    expert_ids[18:95] = -1  # leaves nine tiles in the first batch, which is two rounds, and one token in the second
    actual, expected, _ = cramped_kernel((x, expert_ids, routing_weights))
    assert_same_sums(actual, expected)


def test_the_kernel_reads_no_weights_of_an_expert_without_tokens(cramped_kernel):
    actual, expected, fetched = cramped_kernel(make_inputs(jnp.float32, tokens=96, real=5, choices=[3, 5, 8]))
    assert fetched == {5}
    assert_same_sums(actual, expected)


def test_padding_tokens_wake_no_expert_and_get_zeros(cramped_kernel):
    actual, _, fetched = cramped_kernel(make_inputs(jnp.float32, tokens=96, real=0))
    assert not fetched
    assert not actual.any()


def large_shapes(form, dtype, *, tokens, hidden=4096, width=1024):
    def matrix(inputs, outputs):
        values = jax.ShapeDtypeStruct((6, 64, inputs, outputs), dtype if form == "plain" else FP8)
        blocks = (1, outputs) if form == "columns" else (inputs // 128, outputs // 128)
        return Matrix(values, None if form == "plain" else jax.ShapeDtypeStruct((6, 64, *blocks), jnp.float32))

    inputs = (((tokens, hidden), dtype), ((tokens, 10), jnp.int32), ((tokens, 10), jnp.float32))
    pack = functools.partial(gather, as_fp8=form == "columns", senders=8)
    routed = jax.eval_shape(pack, *(jax.ShapeDtypeStruct(*spec) for spec in inputs))
    return ExpertWeights(matrix(hidden, width), matrix(hidden, width), matrix(width, hidden)), routed


def temporary_bytes(function, weights, tokens):
    def call(weights, tokens, first_expert, layer):
        return function(weights, tokens, first_expert=first_expert, layer=layer)

    # Pallas learns the chip from the mesh.
    with jax.sharding.use_abstract_mesh(jax.sharding.Mesh(ironwood_devices()[:1], "device").abstract_mesh):
        compiled = compile_for_ironwood(call, weights, tokens, np.int32(0), np.int32(0))
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("form", "dtype", "tokens"),
    [
        ("columns", jnp.bfloat16, 8192),
        ("plain", jnp.bfloat16, 512),
        ("blocks", jnp.bfloat16, 512),
        ("plain", jnp.float32, 512),
    ],
)
def test_the_kernel_compiles_for_the_397b_and_copies_no_weights(form, dtype, tokens):
    kernel = functools.partial(pallas.routed_experts, target=Target())
    # One layer of one FP8 matrix is 268 MB.
    assert temporary_bytes(kernel, *large_shapes(form, dtype, tokens=tokens)) < 150e6


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("format", "takes_fp8"), [(Format.NVFP4, True), pytest.param(Format.MXFP4, False, marks=pytest.mark.thorough)]
)
def test_the_kernel_compiles_for_the_397b_in_4_bits_and_widens_nothing_in_hbm(format, takes_fp8):
    def matrix(*sides):
        return stack_of(Form(format, "bfloat16", takes_fp8), *sides, leading=(6, 64))

    weights = ExpertWeights(matrix(4096, 1024), matrix(4096, 1024), matrix(1024, 4096))
    _, tokens = large_shapes("columns" if takes_fp8 else "blocks", jnp.bfloat16, tokens=512)
    # The parked sums are 8.5 MB, and one layer of one matrix's group scales is 8.4 MB or more.
    assert temporary_bytes(functools.partial(pallas.routed_experts, target=Target()), weights, tokens) < 16e6


@pytest.mark.compiler
def test_the_sparse_cores_form_compiles_for_the_397b_with_room_for_any_routing():
    kernel = functools.partial(pallas.routed_experts, target=Target())
    assert 8192 * 10 * 8192 < temporary_bytes(kernel, *large_shapes("plain", jnp.bfloat16, tokens=8192)) < 850e6


@pytest.mark.compiler
def test_the_reference_compiles_for_the_397b_with_small_temporaries():
    assert temporary_bytes(reference.routed_experts, *large_shapes("columns", jnp.bfloat16, tokens=8192)) < 300e6


@pytest.mark.parametrize(("width", "remedy"), [(192, "reference"), (4096, "give `weights` block scales")])
def test_an_unsupported_width_is_refused_with_the_remedy(width, remedy):
    kernel = functools.partial(pallas.routed_experts, **WHERE, target=Target())
    with pytest.raises(ValueError, match=remedy):
        jax.eval_shape(kernel, *large_shapes("columns", jnp.bfloat16, tokens=512, width=width))
