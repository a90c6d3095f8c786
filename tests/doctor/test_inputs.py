"""The inputs that NumPy makes, and its comparison of the results."""

import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from vllm_ironwood.doctor.compare import largest_error
from vllm_ironwood.doctor.survey import flagship_deployment
from vllm_ironwood.doctor.trials import gated_delta
from vllm_ironwood.doctor.trials.experts import pack_message
from vllm_ironwood.doctor.workload import Workload
from vllm_ironwood.kernels.experts.tokens import pack_tokens
from vllm_ironwood.kernels.matrix import round_to_fp8

NAN = np.nan


@pytest.mark.parametrize(
    ("actual", "expected", "allow_nan", "error"),
    [
        ([3, 4.5], [3, 4], False, 0.1),
        ([-0.0, 0], [0, 0], False, 0),
        ([1e-9, 0], [0, 0], False, np.inf),
        ([3, NAN], [3, NAN], False, np.inf),
        ([3.3, -NAN], [3, NAN], True, 0.1),
        ([3, NAN], [3, 4], True, np.inf),
        ([3, 4], [3, NAN], True, np.inf),
    ],
)
def test_an_error_is_relative_to_its_own_vector(actual, expected, allow_nan, error):
    actual, expected = (np.array([[1e6, 1e6], vector], np.float32) for vector in (actual, expected))
    assert largest_error(actual, expected, allow_nan=allow_nan) == (pytest.approx(error), [1 if error else 0])


@pytest.mark.parametrize(("dtype", "as_fp8"), [("bfloat16", True), ("bfloat16", False), ("float32", False)])
def test_a_message_is_packed_as_the_model_packs_it(dtype, as_fp8):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(16, 640)).astype(dtype)
    routing_weights = rng.random((16, 3), np.float32)
    routing = {"expert_ids": rng.integers(-1, 9, (16, 3), np.int32), "routing_weights": routing_weights}

    @jax.jit
    def pack(x):
        return pack_tokens(x, **routing, as_fp8=as_fp8), round_to_fp8(x) if as_fp8 else (x, jnp.ones((16, 1)))

    expected, (values, scales) = jax.device_get(pack(x))
    actual = pack_message(values, **routing, scales=scales, dtype=dtype)
    np.testing.assert_array_equal(actual.words, expected.words, strict=True)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)


@pytest.mark.parametrize(("max_num_seqs", "max_tokens", "ring"), list(itertools.product((1, 64), (1, 200), (1, 3, 32))))
def test_the_mixed_step_is_a_legal_one_for_any_flags(max_num_seqs, max_tokens, ring):
    deployment = replace(flagship_deployment(jax.devices()), max_num_seqs=max_num_seqs, max_tokens=max_tokens)
    deployment = replace(deployment, recurrent=replace(deployment.recurrent, replay_tokens=ring))
    workload = Workload.mixed(deployment)
    state_slots = gated_delta.trial(deployment, workload).inputs["slots"]
    decodes = slice(workload.decodes)
    assert min(workload.lengths) >= 1
    assert workload.tokens < workload.bucket
    assert workload.bucket == deployment.token_buckets[-1]
    ends = np.add(workload.contexts, workload.lengths)[decodes]
    assert (state_slots.stored[decodes] < ends).all()
    assert (ends <= state_slots.stored[decodes] + ring).all()
    assert state_slots.write[decodes].any()
