import dataclasses
import functools
import math
import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.sharding import NamedSharding, PartitionSpec

from tests.compile.traffic import tree_link_bytes
from tests.kernels.instruments import INTERPRETER, ironwood_devices
from tests.slices import describe_slice
from vllm_ironwood.costs.collectives import least_link_bytes
from vllm_ironwood.kernels.all_gather.reference import all_gather
from vllm_ironwood.kernels.reduce_scatter import pallas, reference
from vllm_ironwood.kernels.reduce_scatter.tree import Tree, micro_batch_rows
from vllm_ironwood.kernels.target import Target
from vllm_ironwood.parallel.mesh import ALL_AXES, make_mesh
from vllm_ironwood.specs.chip import TPU7X

SPLIT = PartitionSpec(ALL_AXES)
# Runs each DMA as soon as it starts, where the default runs it as late as it can.
EAGER = Target(interpret=dataclasses.replace(INTERPRETER.interpret, dma_execution_mode="eager"))


def kernel(target):
    return functools.partial(pallas.reduce_scatter, axes=ALL_AXES, target=target)


def on_mesh(function, mesh):
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=SPLIT, out_specs=SPLIT, check_vma=False))


def run(function, x, *, tp=1):
    """x and the result are [devices, ...]."""
    mesh = make_mesh(jax.devices(), dp=len(x) // tp, tp=tp)
    return np.asarray(on_mesh(lambda own: function(own[0])[None], mesh)(x))


def compile_on_host(function, devices, shape, dtype):
    mesh = make_mesh(ironwood_devices(), dp=devices, tp=1)
    x = jax.ShapeDtypeStruct((devices * shape[0], *shape[1:]), dtype, sharding=NamedSharding(mesh, SPLIT))
    return on_mesh(function, mesh).lower(x).compile()


def small_integers(devices, shard, dtype):
    """Every partial sum of these is exact in bfloat16, so every order of adding gives the same bits."""
    return np.random.default_rng(0).integers(-31, 32, (devices, devices * shard[0], *shard[1:])).astype(dtype)


def summed(x):
    return x.astype(np.float64).sum(axis=0).reshape(len(x), -1, *x.shape[2:])


@pytest.mark.parametrize(("devices", "tp"), [(1, 1), (3, 1), (8, 2)])
def test_the_reference_rounds_the_exact_sum_once(devices, tp):
    x = small_integers(devices, (5, 7), np.float32) * 2.0 ** np.arange(devices)[:, None, None]
    result = run(functools.partial(reference.reduce_scatter, axes=ALL_AXES), x.astype(jnp.bfloat16), tp=tp)
    np.testing.assert_array_equal(result, summed(x).astype(jnp.bfloat16), strict=True)


@pytest.mark.parametrize(("devices", "tp"), [(1, 1), (3, 1), (8, 2)])
def test_the_all_gather_gives_every_device_all_rows_in_order(devices, tp):
    x = np.random.default_rng(0).integers(0, 2**32, (devices, 16, 3, 128), dtype=np.uint32)
    for result in run(functools.partial(all_gather, axes=ALL_AXES), x, tp=tp):
        np.testing.assert_array_equal(result, x.reshape(-1, 3, 128), strict=True)


@pytest.mark.parametrize(
    ("devices", "tp", "shard", "dtype"),
    [
        (1, 1, (16, 128), jnp.bfloat16),
        (2, 1, (48, 384), jnp.float32),
        (4, 1, (64, 2, 128), jnp.bfloat16),
        (8, 1, (16, 3, 128), jnp.float32),
        (8, 2, (80, 128), jnp.bfloat16),
    ],
)
def test_the_kernel_matches_the_reference(devices, tp, shard, dtype):
    x = small_integers(devices, shard, dtype)
    expected = run(functools.partial(reference.reduce_scatter, axes=ALL_AXES), x, tp=tp)
    np.testing.assert_array_equal(run(kernel(INTERPRETER), x, tp=tp), expected, strict=True)


def test_a_device_adds_in_float32_and_keeps_nan_in_its_own_row():
    x = np.zeros((8, 8 * 16, 128), np.float32)
    # What the sibling and a neighbour add to device 0 would each be lost in a bfloat16 sum.
    x[0, 0] = 256
    x[1, 0] = 1
    x[2, 0] = 1
    x[5, 17] = np.nan
    np.testing.assert_array_equal(run(kernel(INTERPRETER), x.astype(jnp.bfloat16)).astype(np.float64), summed(x))


@pytest.mark.parametrize("target", [INTERPRETER, EAGER], ids=["late", "eager"])
def test_calls_in_a_loop_over_layers_do_not_disturb_each_other(target):
    """Nothing but the kernel ties the devices together, and three micro-batches reuse a buffer."""
    x = small_integers(8, (48, 128), np.float32)

    def layers(own):
        return jax.lax.map(lambda layer: kernel(target)(own * layer), jnp.arange(1.0, 4.0))

    np.testing.assert_array_equal(run(layers, x), np.stack([summed(x) * layer for layer in (1, 2, 3)], axis=1))


@pytest.mark.parametrize("devices", [4, 8])
def test_every_real_link_carries_the_least_possible_and_nothing_else_leaves_a_chip(devices, monkeypatch):
    sends = []
    start = interpret_pallas_call.dma_start

    def record(*arguments, **keywords):
        if arguments[11] is not None:
            sends.append((int(arguments[1]), int(arguments[11])))
        return start(*arguments, **keywords)

    monkeypatch.setattr(interpret_pallas_call, "dma_start", record)
    shard = (16, 128)  # one micro-batch, so that each DMA carries a whole shard
    run(kernel(INTERPRETER), small_integers(devices, shard, np.float32))

    shard_bytes = math.prod(shard) * 4
    carried = Counter()
    for source, destination in sends:
        if source // 2 != destination // 2:
            carried[source // 2, destination // 2] += shard_bytes
    chips = [device.coords for device in make_mesh(describe_slice(), dp=devices, tp=1).devices.flat[::2]]
    links = [(a, b) for a in range(len(chips)) for b in range(len(chips)) if math.dist(chips[a], chips[b]) == 1]
    assert carried == dict.fromkeys(links, {4: 2, 8: 3}[devices] * shard_bytes)
    assert carried == tree_link_bytes(Tree(devices), shard_bytes)
    assert max(carried.values()) == least_link_bytes(devices, shard_bytes)


@pytest.mark.parametrize("devices", [16, 32, 64])
def test_on_a_larger_slice_each_devices_rows_are_added_once_into_each_sum(devices):
    tree = Tree(devices)

    def terms(device, relay):
        """The (device, destination) of each term that a relay holds."""
        own = [(device, tree.destination(device, relay))]
        return own + [
            t for child in tree.children(relay) for t in terms(tree.neighbour(device, tree.level(child)), child)
        ]

    for device in range(devices):
        assert sorted(terms(device, 0)) == [(other, device) for other in range(devices)]


def test_on_two_hosts_only_real_links_are_used_and_the_busiest_is_near_the_least():
    chips = [device.coords for device in make_mesh(describe_slice("tpu7x:2x2x2"), dp=16, tp=1).devices.flat[::2]]
    carried = tree_link_bytes(Tree(16), 3)
    assert {math.dist(chips[a], chips[b]) for a, b in carried} == {1}
    assert (max(carried.values()), least_link_bytes(16, 3)) == (15, 14)


def test_both_links_of_a_chip_are_equally_busy_at_every_step():
    tree = Tree(8)
    for relay in (2, 4, 6):
        for chip in range(4):
            reached = {tree.neighbour(2 * chip + half, tree.level(relay)) // 2 for half in (0, 1)}
            assert reached == {chip ^ 1, chip ^ 2}


@pytest.mark.parametrize(("rows", "batches"), [(16, 1), (32, 2), (64, 2), (256, 4), (1024, 4), (8192, 32)])
def test_the_397b_moves_in_two_to_four_micro_batches_where_tiles_and_vmem_allow(rows, batches):
    assert micro_batch_rows(Tree(8), (rows, 4096), 2, TPU7X) * batches == rows


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("devices", "shard", "dtype"),
    [
        (8, (16, 4096), jnp.bfloat16),
        (8, (1024, 32, 128), jnp.bfloat16),
        (8, (8192, 4096), jnp.bfloat16),
        (4, (1024, 4096), jnp.float32),
        (2, (1024, 20, 128), jnp.bfloat16),
    ],
)
def test_the_kernel_compiles_for_ironwood_with_no_other_collective(devices, shard, dtype):
    hlo = compile_on_host(kernel(Target()), devices, (devices * shard[0], *shard[1:]), dtype).as_text()
    assert hlo.count("tpu_custom_call") == 1
    assert "replica_groups" not in hlo


@pytest.mark.compiler
def test_xlas_all_gather_runs_beside_the_tensor_core_on_both_links():
    """The reasons why there is no Pallas all-gather."""
    gather = functools.partial(all_gather, axes=ALL_AXES)
    hlo = compile_on_host(gather, 8, (1024, 1152), jnp.uint32).as_text()
    assert 'async_execution_thread="sparsecore"' in hlo
    first_axes = Counter(re.findall(r'"phase_rings":\[\{[^}]*"ICI_RING_DIM_(\w)_MESH"', hlo))
    assert first_axes["X"] == first_axes["Y"]
    assert first_axes["X"] > 0


@pytest.mark.parametrize(
    ("devices", "shape", "remedy"),
    [
        (3, (48, 128), "use a power of two up to 64"),
        (2, (33, 128), "pad them to a multiple"),
        (2, (24, 128), "pad the rows to a multiple of 16"),
        (2, (32, 100), "last axis to a multiple of 128"),
        (2, (32, 2**20), "split them over several calls"),
    ],
)
def test_what_the_kernel_cannot_do_is_refused_with_the_remedy(devices, shape, remedy):
    x = jax.ShapeDtypeStruct((devices * shape[0], *shape[1:]), jnp.float32)
    with pytest.raises(ValueError, match=remedy):
        on_mesh(kernel(Target()), make_mesh(describe_slice(), dp=devices, tp=1)).trace(x)
