"""The schedule reader, on matmuls whose cycles follow from the hardware: two units of 256 x 256, two rows a cycle."""

import dataclasses
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from benchmarks.schedule import Case, compile_schedule, describe, measure

pytestmark = pytest.mark.compiler

SIDE = 512
REPEATS = 40


def matmul_cycles(rows, inputs, outputs):
    return rows * (inputs // 256) * (outputs // 256) // (2 * 2)


def repeated_matmul(repeats, a, b):
    def body(repeats_smem, a_vmem, b_vmem, out_vmem):
        @pl.loop(0, repeats_smem[0])
        def _(_):
            out_vmem[...] += jnp.dot(a_vmem[...], b_vmem[...], preferred_element_type=jnp.float32)

    spaces = [pl.BlockSpec(memory_space=space) for space in (pltpu.SMEM, pltpu.VMEM, pltpu.VMEM)]
    out = jax.ShapeDtypeStruct(a.shape, jnp.float32)
    return pl.pallas_call(body, out, in_specs=spaces, name="repeated")(repeats, a, b)


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


CASE = Case(
    name="matmul",
    work="",
    function=repeated_matmul,
    arguments=(jax.ShapeDtypeStruct((1,), jnp.int32), bf16(SIDE, SIDE), bf16(SIDE, SIDE)),
    runs={"repeated": {"L1": REPEATS}},
    hbm_bytes=SIDE**2 * 8,
    bf16_flops=REPEATS * 2 * SIDE**3,
    floor_seconds=0,
)


@pytest.fixture(scope="module")
def fresh():
    """Calls a function in a process of its own: libtpu takes the dump flags only when it is first loaded."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def test_a_kernels_loop_holds_exactly_the_matrix_cycles_of_its_work(fresh):
    bound = fresh(measure, CASE)
    known = REPEATS * matmul_cycles(SIDE, SIDE, SIDE)
    assert bound.schedule.busy_cycles["MATMUL"] == known
    assert known < bound.schedule.cycles < 2 * known
    assert bound.seconds == bound.schedule.cycles / 2.2e9
    assert "vmatmul:128" in describe(bound.schedule)


def test_the_loops_of_xlas_own_matmul_are_counted_without_help(fresh):
    schedule = fresh(compile_schedule, jax.lax.dot, bf16(4096, 1024), bf16(1024, 2048))
    known = matmul_cycles(4096, 1024, 2048)
    assert max(operation.counts.max() for operation in schedule.operations) > 1
    assert known <= schedule.busy_cycles["MATMUL"] < 1.01 * known  # XLA's last window overhangs the rows
    assert known < schedule.cycles < 1.25 * known
    assert sum(operation.traced_bytes for operation in schedule.operations) == 2 * (4096 * 3072 + 1024 * 2048)


def ragged_copy(ends, pool):
    """Fetches `ends[r, 1] - ends[r, 0]` tiles for each row r, by a table that another kernel has made."""

    def subtract(ends_vmem, lengths_vmem):
        lengths_vmem[...] = ends_vmem[:, 1:] - ends_vmem[:, :1]

    def fetch(lengths_smem, pool_hbm, _, tile_vmem):
        @pl.loop(0, lengths_smem.shape[0])
        def _(row):
            pl.loop(0, lengths_smem[row, 0])(lambda tile: pltpu.sync_copy(pool_hbm.at[tile], tile_vmem))

    lengths = pl.pallas_call(subtract, jax.ShapeDtypeStruct((len(ends), 1), jnp.int32), name="subtract")(ends * 2)
    return pl.pallas_call(
        fetch,
        pool,
        in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec(memory_space=pltpu.HBM)],
        out_specs=pl.BlockSpec(memory_space=pltpu.HBM),
        scratch_shapes=[pltpu.VMEM(pool.shape[1:], pool.dtype)],
        input_output_aliases={1: 0},
        name="fetch",
    )(lengths, pool)


def test_given_values_steer_a_kernel_through_its_wrapper_and_a_donated_pool_is_not_copied(fresh):
    ends = np.cumsum(np.random.default_rng(0).integers(0, 9, (11, 2)), axis=1, dtype=np.int32)
    case = Case(name="", work="", function=ragged_copy, arguments=(ends, bf16(4096, SIDE, 128)), floor_seconds=0)
    bound = fresh(measure, dataclasses.replace(case, donate=(1,)))
    tiles = 2 * (ends[:, 1] - ends[:, 0]).sum()
    (fetch,) = [operation for operation in bound.schedule.operations if operation.kernel == "fetch"]
    assert fetch.counts.max() == tiles
    assert fetch.traced_bytes == tiles * SIDE * 128 * 2
    assert bound.hbm_bytes < 1.01 * fetch.traced_bytes


def test_executing_a_kernel_agrees_with_counting_it_by_hand(fresh):
    steered = dataclasses.replace(CASE, arguments=(np.array([REPEATS], np.int32), *CASE.arguments[1:]), runs={})
    assert fresh(measure, steered).schedule.cycles == fresh(measure, CASE).schedule.cycles


def test_many_bytes_make_hbm_the_bound(fresh):
    assert fresh(measure, dataclasses.replace(CASE, hbm_bytes=3.7e9)).seconds == 1e-3


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ({}, "path through repeated depends on the data"),
        ({"repeated": {}}, "Loop L1 has no count"),
        ({"repeated": {"L1": REPEATS // 2}}, "only 50% of the matrix work"),
        ({"repeated": {"L1": REPEATS, "L2": 1}}, "no region L2"),
        ({"renamed": {"L1": REPEATS}}, "no operation renamed"),
    ],
)
def test_counts_that_do_not_fit_the_schedule_are_refused(fresh, runs, message):
    with pytest.raises(ValueError, match=message):
        fresh(measure, dataclasses.replace(CASE, runs=runs))
