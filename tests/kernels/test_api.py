"""`vllm_ironwood.kernels` as another engine uses it: plain arrays, and a mesh of its own."""

import doctest
import functools
import importlib
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

from tests.kernels.instruments import INTERPRETER
from vllm_ironwood import kernels as api
from vllm_ironwood.doctor.faults import describe

WITH_EXAMPLES = ("gated_delta", "paged_attention", "reduce_scatter", "run_experts", "select_kernels")


def run_examples(name):
    names = {"jax": jax, "jnp": jnp} | {name: getattr(api, name) for name in api.__all__}
    test = doctest.DocTestParser().get_doctest(getattr(api, name).__doc__, names, name, None, 0)
    results = doctest.DocTestRunner(verbose=False).run(test)
    assert results.attempted
    assert not results.failed


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_a_docstrings_example_traces_to_the_shapes_that_it_shows(name):
    jax.eval_shape(lambda: run_examples(name))


@pytest.mark.thorough
@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_a_docstrings_example_runs(name):
    run_examples(name)


def test_the_folders_that_functions_hide_can_still_be_imported():
    for name in ("gated_delta", "reduce_scatter"):
        assert getattr(importlib.import_module(f"vllm_ironwood.kernels.{name}.pallas"), name) is getattr(api, name)


def on_mesh(function, sizes, in_specs, out_specs, *, axis_type=AxisType.Auto):
    mesh = jax.make_mesh(tuple(sizes.values()), tuple(sizes), (axis_type,) * len(sizes))
    mapped = jax.jit(jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False))
    shardings = tuple(jax.NamedSharding(mesh, spec) for spec in in_specs)
    return lambda *arguments: np.asarray(mapped(*jax.device_put(arguments, shardings)))


@pytest.mark.parametrize(
    ("sizes", "axes", "axis_type"),
    [
        ({"data": 2, "tensor": 2}, "data", AxisType.Explicit),
        ({"x": 2, "y": 2, "z": 2}, ("z", "x"), AxisType.Auto),
    ],
)
def test_the_reduce_scatter_sums_over_some_axes_of_any_mesh_in_any_order(sizes, axes, axis_type):
    x = np.random.default_rng(0).integers(-99, 99, (math.prod(sizes.values()) * 64, 128)).astype(np.float32)

    def run(function):
        return on_mesh(function, sizes, (P(tuple(sizes)),), P(tuple(sizes)), axis_type=axis_type)(x)

    expected = run(lambda x: jax.lax.psum_scatter(x, axes, tiled=True))
    np.testing.assert_array_equal(run(functools.partial(api.reduce_scatter, axes=axes, target=INTERPRETER)), expected)


def test_a_caller_can_choose_the_reduce_scatters_barrier():
    def traced(**keywords):
        function = functools.partial(api.reduce_scatter, axes="tensor", **keywords)
        return str(jax.make_jaxpr(function, axis_env=[("tensor", 2)])(jnp.ones((32, 128))))

    assert "collective_id=2," in traced()
    assert "collective_id=0," in traced(collective_id=0)


@pytest.mark.parametrize(
    ("sizes", "axes", "choice"),
    [
        ({"data": 2, "expert": 2}, "expert", {"name": "interpret"}),
        ({"a": 2, "b": 3}, ("b", "a"), {"name": "reference"}),
        pytest.param(
            {"ep": 3}, ("ep",), {"name": "interpret", "references": ("reduce_scatter",)}, marks=pytest.mark.thorough
        ),
    ],
)
def test_the_experts_run_on_any_mesh(sizes, axes, choice):
    rng = np.random.default_rng(0)
    tokens = 16 * math.prod(sizes.values())
    gate, up, down = rng.standard_normal((3, 1, 6, 128, 128), np.float32) / 12
    x = rng.standard_normal((tokens, 128), np.float32)
    expert_ids = rng.random((tokens, 6)).argsort()[:, :2].astype(np.int32)
    routing_weights = rng.random((tokens, 2), np.float32)
    gates, ups = (np.einsum("th,tkhw->tkw", x.astype(np.float64), matrix[0, expert_ids]) for matrix in (gate, up))
    expected = np.einsum("tk,tkw,tkwh->th", routing_weights, gates / (1 + np.exp(-gates)) * ups, down[0, expert_ids])

    def layer(weights, x, expert_ids, routing_weights):
        routing = {"expert_ids": expert_ids, "routing_weights": routing_weights}
        return api.run_experts(weights, x, **routing, layer=0, axes=axes, kernels=api.select_kernels(**choice))

    by_token = P(tuple(sizes))
    run = on_mesh(layer, sizes, (P(None, axes), by_token, by_token, by_token), by_token)
    actual = run(api.ExpertWeights(*map(api.Matrix, (gate, up, down))), x, expert_ids, routing_weights)
    np.testing.assert_allclose(actual, expected, atol=5e-6, rtol=0)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


ONE = ones(1, dtype=np.int32)
BATCH = api.RaggedBatch(np.int32([0, 5]), ONE, ONE, 0, 1)
MATRIX = api.Matrix(ones(1, 2, 128, 256))


def gated_delta(value_heads=2, **changes):
    heads = {"key_heads": 1, "value_heads": value_heads, "key_dim": 128, "value_dim": 128, "conv_taps": 4}
    layout = api.RecurrentLayout(**heads, layers=1, replay_tokens=16, state_dtype="float32", conv_dtype="float32")
    arguments = {
        "cache": api.RecurrentCache.zeros(layout, state_slots=2, max_num_seqs=1),
        "qkv": ones(16, layout.conv_channels),
        "conv_weight": ones(4, layout.conv_channels),
        "log_decay": ones(16, value_heads),
        "beta": ones(16, value_heads),
        "batch": BATCH,
        "slots": api.StateSlots(ONE, ONE, ONE, ONE),
    }
    return api.gated_delta(**arguments | changes, layer=0)


def paged_attention(**changes):
    cache = api.PagedCache.zeros(api.PagedLayout(1, 1, 128, 128, "float32"), pages=2)
    arguments = {"q": ones(16, 256), "k": ones(16, 128), "v": ones(16, 128), "page_table": ones(1, 128, dtype=np.int32)}
    return api.paged_attention(cache, **arguments | {"batch": BATCH} | changes, layer=0)


def run_experts(**changes):
    arguments = {
        "weights": api.ExpertWeights(MATRIX, MATRIX, api.Matrix(ones(1, 2, 256, 128))),
        "x": ones(16, 128),
        "expert_ids": ones(16, 2, dtype=np.int32),
        "routing_weights": ones(16, 2),
    }
    return api.run_experts(**arguments | changes, layer=0, axes="expert", kernels=api.select_kernels("pallas"))


@pytest.mark.parametrize(
    ("function", "changes", "message"),
    [
        (gated_delta, {"qkv": ones(16, 512, dtype=jnp.bfloat16)}, r"`qkv` is bfloat16\[16, 512\]; pass float32\["),
        (gated_delta, {"qkv": ones(16, 384)}, "`qkv` has 384 channels"),
        (gated_delta, {"conv_weight": ones(512, 4)}, r"`conv_weight` .* pass \[taps=4, channels=512\]"),
        (gated_delta, {"beta": ones(16, 1)}, "`beta` .* value_heads=2"),
        (gated_delta, {"slots": api.StateSlots(ONE, ONE, ONE, np.int32([1, 2]))}, r"`slots.write_at` .*\[seqs=1\]"),
        (gated_delta, {"batch": api.RaggedBatch(ONE, ONE, ONE, 0, 1)}, "`batch.starts` .* pass int32"),
        (gated_delta, {"batch": api.RaggedBatch(BATCH.starts, ones(1), ONE, 0, 1)}, "`batch.context` .* pass int32"),
        (gated_delta, {"batch": api.RaggedBatch(BATCH.starts, ONE, ONE, 0, 1, 32)}, "replay_tokens=32 or more"),
        (api.PagedCache.zeros, {"layout": api.PagedLayout(1, 1, 128, 128, "fp8"), "pages": 2}, "one of .*e4m3fn"),
        (paged_attention, {"q": ones(16, 2, 128)}, r"`q` is float32\[16, 2, 128\]; pass \[tokens, \w+=256\]"),
        (paged_attention, {"v": ones(16, 256)}, "`v` .* kv_heads_x_head_dim=128"),
        (paged_attention, {"page_table": ones(128, dtype=np.int32)}, r"`page_table` .*\[max_num_seqs, max_pages\]"),
        (paged_attention, {"batch": api.RaggedBatch(BATCH.starts, ONE, ones(1), 0, 1)}, "`batch.req_indices`"),
        (run_experts, {"weights": api.ExpertWeights(MATRIX, MATRIX, MATRIX)}, "`weights` .* down as"),
        (run_experts, {"x": ones(16, 256)}, "`x` .* hidden=128"),
        (run_experts, {"expert_ids": ones(8, 2, dtype=np.int32)}, r"`expert_ids` .*\[tokens=16, top_k\]"),
        (run_experts, {"routing_weights": ones(16, 2, dtype=jnp.bfloat16)}, "`routing_weights` .* pass float32"),
        (api.select_kernels, {"name": "tpu"}, "`name` must be one of"),
        (api.select_kernels, {"name": "pallas", "references": ("experts",)}, "`references` a tuple of"),
    ],
)
def test_a_wrong_argument_is_named_with_what_to_pass(function, changes, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: function(**changes))


def test_only_the_server_names_a_flag_when_the_heads_overflow_vmem():
    with pytest.raises(ValueError, match=r"MiB of VMEM .* pass qkv in bfloat16\.") as refusal:
        jax.eval_shape(lambda: gated_delta(value_heads=128))
    assert describe(refusal.value).splitlines()[0].endswith("; use --dtype bfloat16.")
