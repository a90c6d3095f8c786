import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from tests.compile.overlap import overlaps
from tests.kernels.instruments import ironwood_devices
from vllm_ironwood.compilation.hlo import parse
from vllm_ironwood.costs.experts import micro_batch_tokens
from vllm_ironwood.kernels.expert_parallel import route_to_experts, run_experts
from vllm_ironwood.kernels.experts.weights import ExpertWeights
from vllm_ironwood.kernels.matrix import Matrix, round_to_fp8
from vllm_ironwood.kernels.select import select_kernels
from vllm_ironwood.parallel.mesh import ALL_AXES, make_mesh
from vllm_ironwood.specs.chip import TPU7X

TOKENS = 128
EXPERTS = 16
TOP_K = 4
HIDDEN = 256
WIDTH = 128


def on_mesh(dp, tp, *, chip=TPU7X, devices=None, run=run_experts, form="reference"):
    kernels = select_kernels("pallas" if devices else form, chip=chip)

    @functools.partial(
        jax.shard_map,
        mesh=make_mesh(devices or jax.devices(), dp=dp, tp=tp),
        in_specs=(P(None, ALL_AXES), P(ALL_AXES), P(ALL_AXES), P(ALL_AXES)),
        out_specs=P(ALL_AXES),
        check_vma=False,
    )
    def layer(weights, x, expert_ids, routing_weights):
        return run(
            weights,
            x,
            expert_ids=expert_ids,
            routing_weights=routing_weights,
            layer=jnp.int32(1),
            axes=ALL_AXES,
            kernels=kernels,
        )

    return jax.jit(layer)


@pytest.mark.parametrize(
    ("run", "crowded"), [(run_experts, False), (route_to_experts, False), (route_to_experts, True)]
)
@pytest.mark.parametrize(("dp", "tp", "at_once"), [(1, 1, 128), (4, 2, 16), (1, 1, 48), (2, 1, 16)])
def test_each_token_gets_the_weighted_sum_of_its_experts_wherever_they_live(dp, tp, at_once, run, crowded):
    """When `crowded`, all tokens pick the same experts, and fill the buffers of the devices that hold them."""
    chip = replace(TPU7X, vmem_bytes=dp * tp * at_once * 8192)
    assert micro_batch_tokens(chip, own_tokens=TOKENS // dp // tp, devices=dp * tp) == at_once
    rng = np.random.default_rng(0)
    shapes = ((HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN))
    gate, up, down = (rng.standard_normal((2, EXPERTS, *shape), np.float32) / 16 for shape in shapes)
    x = rng.standard_normal((TOKENS, HIDDEN), np.float32)
    expert_ids = (rng.random((TOKENS, EXPERTS)) + crowded * np.arange(EXPERTS)).argsort()[:, :TOP_K].astype(np.int32)
    routing_weights = rng.random((TOKENS, TOP_K), np.float32)

    gates, ups = (np.einsum("th,ehw->tew", x.astype(np.float64), matrix[1]) for matrix in (gate, up))
    every_expert = np.einsum("tew,ewh->teh", gates / (1 + np.exp(-gates)) * ups, down[1])
    expected = np.einsum("tk,tkh->th", routing_weights, every_expert[np.arange(TOKENS)[:, None], expert_ids])
    padding = np.r_[10:32, 127]  # all of the second device's tokens among them
    x[padding] = np.nan
    routing_weights[padding] = np.nan
    expert_ids[padding] = -1
    expected[padding] = 0

    weights = ExpertWeights(Matrix(gate), Matrix(up), Matrix(down))
    actual = on_mesh(dp, tp, chip=chip, run=run)(weights, x, expert_ids, routing_weights)
    np.testing.assert_allclose(actual, expected, atol=5e-6, rtol=0)


def test_the_pallas_kernels_take_a_crowd_to_one_device_by_all_to_all():
    rng = np.random.default_rng(0)
    shapes = ((HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN))
    weights = ExpertWeights(*(Matrix(rng.standard_normal((2, 4, *shape), np.float32) / 16) for shape in shapes))
    routing = np.tile(np.int32([2, 3]), (32, 1)), rng.random((32, 2), np.float32)
    arguments = weights, rng.standard_normal((32, HIDDEN), np.float32), *routing
    actual = on_mesh(2, 1, run=route_to_experts, form="interpret")(*arguments)
    np.testing.assert_allclose(actual, on_mesh(2, 1)(*arguments), atol=5e-6, rtol=0)


def test_a_layer_sends_fp8_tokens_and_their_routing_in_one_all_gather():
    def arguments(tokens=8192, hidden=4096, top_k=10):
        shapes = ((hidden, WIDTH), (hidden, WIDTH), (WIDTH, hidden))
        weights = ExpertWeights(*(Matrix(*round_to_fp8(jnp.ones((2, EXPERTS, *shape)), axis=-2)) for shape in shapes))
        routing = jnp.zeros((tokens, top_k), jnp.int32), jnp.ones((tokens, top_k))
        return weights, jnp.ones((tokens, hidden), jnp.bfloat16), *routing

    (sharded,) = on_mesh(8, 1).trace(*jax.eval_shape(arguments)).jaxpr.eqns
    (gathered,) = [eqn.outvars[0].aval for eqn in sharded.params["jaxpr"].eqns if eqn.primitive.name == "all_gather"]
    assert gathered.size * gathered.dtype.itemsize == 8192 * (4096 + 4 * (10 + 10 + 1))


@pytest.mark.parametrize(("tokens", "parts"), [(1024, 1), (1072, 2), (2512, 3), (5008, 5), (8192, 8)])
def test_any_size_of_step_takes_the_fewest_micro_batches(tokens, parts):
    size = micro_batch_tokens(TPU7X, own_tokens=tokens, devices=8)
    assert -(-tokens // size) == parts
    assert size % 16 == 0
    assert size <= 1024


@pytest.mark.compiler
def test_the_second_micro_batch_travels_while_the_experts_work_on_the_first():
    def array(*shape, dtype=jnp.bfloat16):
        return jax.ShapeDtypeStruct(shape, dtype)

    weights = ExpertWeights(*(Matrix(array(2, 512, *shape)) for shape in ((512, 128), (512, 128), (128, 512))))
    routing = array(16384, 2, dtype=jnp.int32), array(16384, 2, dtype=jnp.float32)
    compiled = on_mesh(8, 1, devices=ironwood_devices()).lower(weights, array(16384, 512), *routing).compile()
    assert [overlap.kernels for overlap in overlaps(parse(compiled.as_text()))] == [[], ["routed_experts"]]
