"""The parts of timing that need no TPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.profiler import ProfileData
from jax.sharding import NamedSharding, PartitionSpec

from benchmarks.schedule import Case
from benchmarks.timing import median_seconds, run_repeatedly
from vllm_ironwood.parallel.mesh import make_mesh

TIMED = 1
OTHER = 2


def plane(name, line, events):
    listed = " ".join(f"events {{ metadata_id: {kind} duration_ps: {us * 10**6} }}" for kind, us in events)
    names = " ".join(
        f'event_metadata {{ key: {kind} value {{ id: {kind} name: "{program}" }} }}'
        for kind, program in [(TIMED, "jit_timed(7)"), (OTHER, "jit_broadcast_in_dim(3)")]
    )
    return f'planes {{ name: "{name}" lines {{ name: "{line}" {listed} }} {names} }}'


def test_the_time_is_the_median_over_calls_of_the_quickest_device():
    profile = ProfileData.from_text_proto(
        plane("/device:TPU:0", "XLA Modules", [(OTHER, 1), (TIMED, 90), (TIMED, 20), (TIMED, 70)])
        + plane("/device:TPU:1", "XLA Modules", [(TIMED, 10), (TIMED, 80), (OTHER, 1), (TIMED, 30)])
        + plane("/device:TPU:2", "XLA Modules", [])
        + plane("/device:TPU:3", "XLA Ops", [(TIMED, 1)] * 3)
        + plane("/host:CPU", "XLA Modules", [(TIMED, 1)] * 3)
    )
    assert median_seconds(profile) == 20e-6


def test_a_profile_without_a_tpu_gives_no_time():
    with pytest.raises(RuntimeError, match="no call on a TPU"):
        median_seconds(ProfileData.from_text_proto(plane("/host:CPU", "XLA Modules", [(TIMED, 1)])))


def test_every_repeat_starts_from_fresh_caches_and_the_given_values():
    whole = NamedSharding(make_mesh(jax.devices(), dp=1, tp=1), PartitionSpec())
    arguments = jax.ShapeDtypeStruct((4,), jnp.float32), np.array([2], np.int32)
    case = Case(
        name="",
        work="",
        function=lambda cache, indices: cache.at[indices].add(1),
        arguments=arguments,
        donate=(0,),
        floor_seconds=0,
    )
    shapes = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=whole) for array in arguments)
    np.testing.assert_array_equal(run_repeatedly(case, shapes), [0, 0, 1, 0])
