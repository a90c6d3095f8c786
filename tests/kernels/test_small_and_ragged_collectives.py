"""The all-reduce of small messages, and the ragged all-to-all."""

import functools
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.sharding import NamedSharding

from tests.compile.traffic import butterfly_link_bytes
from tests.kernels.instruments import INTERPRETER
from tests.kernels.test_collectives import EAGER, SPLIT, on_mesh, run
from vllm_ironwood.compilation.topology import compile_only_devices
from vllm_ironwood.kernels.all_reduce import pallas as reduce_pallas
from vllm_ironwood.kernels.all_reduce import reference as reduce_reference
from vllm_ironwood.kernels.all_reduce.pallas import Butterfly
from vllm_ironwood.kernels.all_to_all import pallas as exchange_pallas
from vllm_ironwood.kernels.all_to_all import reference as exchange_reference
from vllm_ironwood.kernels.target import Target
from vllm_ironwood.parallel.mesh import ALL_AXES, make_mesh

TIMINGS = pytest.mark.parametrize("target", [INTERPRETER, EAGER], ids=["late", "eager"])


def all_reduce(target, axes=ALL_AXES):
    return functools.partial(reduce_pallas.all_reduce, axes=axes, target=target)


def compile_on(topology, function, shape, dtype):
    devices = compile_only_devices(topology)
    mesh = make_mesh(devices, dp=len(devices), tp=1)
    x = jax.ShapeDtypeStruct((len(devices) * shape[0], *shape[1:]), dtype, sharding=NamedSharding(mesh, SPLIT))
    return on_mesh(function, mesh).lower(x).compile().as_text()


@pytest.mark.parametrize(("devices", "tp", "columns"), [(1, 1, 128), (2, 2, 384), (8, 4, 256), (8, 8, 128)])
def test_the_all_reduce_matches_the_reference_within_each_rank(devices, tp, columns):
    x = np.random.default_rng(0).integers(-31, 32, (devices, 16, columns)).astype(jnp.bfloat16)
    expected = run(functools.partial(reduce_reference.all_reduce, axes=("tp",)), x, tp=tp)
    np.testing.assert_array_equal(expected[0], x[:tp].astype(np.float64).sum(axis=0))
    np.testing.assert_array_equal(run(all_reduce(INTERPRETER, ("tp",)), x, tp=tp), expected, strict=True)


@TIMINGS
def test_all_devices_get_the_same_bits_call_after_call(target):
    """Each routes the tokens for itself, and a last bit could change an expert."""
    x = np.random.default_rng(0).standard_normal((8, 16, 256), np.float32)
    sums = run(lambda own: jax.lax.map(lambda layer: all_reduce(target)(own * layer), jnp.arange(1.0, 4.0)), x)
    assert all(np.array_equal(own, sums[0]) for own in sums)
    np.testing.assert_allclose(sums[0], np.arange(1, 4)[:, None, None] * x.sum(axis=0), atol=1e-5)


def test_each_link_carries_what_the_arithmetic_says_and_both_are_busy_at_each_step(monkeypatch):
    sends = Counter()
    start = interpret_pallas_call.dma_start
    butterfly = Butterfly(8, columns=256)

    def record(*arguments, **keywords):
        if arguments[11] is not None and int(arguments[1]) // 2 != int(arguments[11]) // 2:
            sends[int(arguments[1]) // 2, int(arguments[11]) // 2] += 16 * 128 * 4
        return start(*arguments, **keywords)

    monkeypatch.setattr(interpret_pallas_call, "dma_start", record)
    run(all_reduce(INTERPRETER), np.ones((8, 16, 256), np.float32))
    links = [(chip, chip ^ axis) for chip in range(4) for axis in (1, 2)]
    assert sends == dict.fromkeys(links, butterfly_link_bytes(butterfly, 16 * 256 * 4))
    assert [{butterfly.bit(step, part) for part in (0, 1)} for step in (1, 2)] == [{2, 4}] * 2


@pytest.mark.compiler
@pytest.mark.parametrize(("rows", "dtype"), [(16, jnp.bfloat16), (112, jnp.float32)])
def test_the_all_reduce_compiles_for_ironwood_with_no_other_collective(rows, dtype):
    hlo = compile_on("tpu7x:2x2x1", all_reduce(Target()), (rows, 4096), dtype)
    assert hlo.count("tpu_custom_call") == 1 and "replica_groups" not in hlo


@TIMINGS
def test_each_device_gets_its_runs_in_order_and_can_send_them_back(target):
    rng = np.random.default_rng(0)
    rows = 8 * 32
    counts = 16 * rng.integers(0, 3, (8, 8), np.int32)
    counts[3] = 0
    counts[:, 5] = 0
    x = rng.standard_normal((8, rows, 128), np.float32)
    runs = [np.split(x[sender], np.cumsum(counts[sender])) for sender in range(8)]

    def there_and_back(all_to_all, own):
        there = all_to_all(own, counts=jnp.asarray(counts), rows=rows, axes=ALL_AXES)
        return jnp.stack([there, all_to_all(there, counts=jnp.asarray(counts.T), rows=rows, axes=ALL_AXES)])

    for form in (exchange_reference.all_to_all, functools.partial(exchange_pallas.all_to_all, target=target)):
        for device, (there, back) in enumerate(run(functools.partial(there_and_back, form), x, tp=2)):
            expected = np.concatenate([own[device] for own in runs])
            sent = counts[device].sum()
            np.testing.assert_array_equal(there[: len(expected)], expected)
            np.testing.assert_array_equal(back[:sent], x[device, :sent])


@pytest.mark.compiler
def test_the_all_to_all_compiles_for_64_devices_at_the_397bs_shapes():
    def exchange(x):
        counts = jnp.full((64, 64), 160)
        return exchange_pallas.all_to_all(x, counts=counts, rows=64 * 1024, axes=ALL_AXES, target=Target())

    hlo = compile_on("tpu7x:2x4x4", exchange, (11264, 1152), jnp.uint32)
    assert hlo.count("tpu_custom_call") == 1 and "replica_groups" not in hlo
